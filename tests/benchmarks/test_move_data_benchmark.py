import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_benchmark_moves_a_volume_and_times_both_sides():
    """The benchmark itself fails if the copy differs."""
    options = ["--mib=48", "--runs=1", "--layout=pages", "--mbit=0"]
    command = [sys.executable, "-m", "benchmarks.move_data", *options]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert min(figures["restart_pause_s"], figures["move_pause_s"], figures["link_ratio"]) > 0
