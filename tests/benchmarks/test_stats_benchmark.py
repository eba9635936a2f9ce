import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks.stats", *arguments, "--seconds", "1"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def test_a_worker_is_measured_with_and_without_its_cgroups():
    figures = run("worker", "--containers", "2")
    assert figures["containers"] == 2
    assert min(figures[way]["interval_s"] for way in ("cgroups", "docker_api")) >= 5


def test_the_leader_is_measured_once_every_host_has_sent_samples():
    figures = run("leader", "--hosts", "10")
    assert (figures["hosts"], figures["instances"]) == (10, 100)
    assert figures["connect_s"] > 0
