import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import program

FOLDER = Path(__file__).parents[2] / "benchmarks"


def run(script, *options):
    program("java")
    size = ["--hosts=40", "--services=4", "--replicas=9"]
    return json.loads(subprocess.check_output([sys.executable, FOLDER / script, *size, *options]))


def test_constrained_work_is_placed_and_read_back():
    figures = run("throughput.py", "--constrained")
    assert (figures["instances"], figures["verified"]) == (36, 86)
    assert figures["max_replicas_on_one_host"] == 1


@pytest.mark.full
def test_a_lost_zone_is_replaced_on_the_others():
    figures = run("scenarios.py", "zone")
    assert (figures["hosts_lost"], figures["verified"]) == (12, 36)
    assert figures["replaced"] > 0


@pytest.mark.full
def test_each_new_leader_places_one_more():
    assert run("scenarios.py", "failover")["verified"] == 38
