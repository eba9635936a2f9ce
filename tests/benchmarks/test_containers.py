import json
import subprocess
import sys

import pytest

from benchmarks import containers as benchmark


@pytest.mark.full
def test_the_benchmark_times_both_sides_and_leaves_no_container(docker_client, busybox_image):
    options = ["--containers", "2", "--ps-runs", "1", "--image", busybox_image]
    figures = json.loads(subprocess.check_output([sys.executable, benchmark.__file__, *options]))
    assert figures["containers"] == 2
    assert 0 < figures["apply_to_running_seconds"] <= figures["apply_to_ready_seconds"]
    assert min(figures["sdk_seconds"], figures["ps_seconds"]) > 0
    commands = docker_client.api.containers(all=True, filters={"ancestor": busybox_image})
    assert " ".join(benchmark.COMMAND) not in [each["Command"] for each in commands]
