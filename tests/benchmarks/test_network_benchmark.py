import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_benchmark_measures_every_path_and_both_kinds_of_instance():
    counts = [f"--{name}=1" for name in ("runs", "instances", "wait", "apps")]
    command = [sys.executable, "-m", "benchmarks.network", *counts]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()
    wireguard, vxlan = map(json.loads, lines)
    assert (wireguard["tunnel"], vxlan["tunnel"]) == ("wireguard", "vxlan")
    for figures in wireguard, vxlan:
        for path in "by_hand", "instance", "service":
            assert min(figures[f"{path}_gbit_s"], figures[f"{path}_round_trip_us"]) > 0
    assert min(wireguard[name] for name in ("scale_up_worst_s", "late_worst_s", "apps_s")) > 0
