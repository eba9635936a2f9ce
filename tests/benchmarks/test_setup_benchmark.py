import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_benchmark_times_both_sides():
    command = [sys.executable, "-m", "benchmarks.setup", "--runs=1"]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert min(figures["serviced_sched_s"], figures["swarm_s"]) > 0
