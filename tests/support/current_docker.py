"""Run a command on a simulated host whose Docker is a current one, and exit with its status.

    python -m tests.support.current_docker pytest -m '' tests/runtime

This machine's own Docker daemon and network are not touched.
"""

import os
import sys
import tempfile
from contextlib import closing

import pytest

from tests.support import programs
from tests.support.docker_host import DockerHost
from tests.support.testbed import open_network

ENGINE = programs.TOOLS.parent / "current-docker"
# The default of new installations since Docker 29. The other tests cover the older image store.
SETTINGS = {"features": {"containerd-snapshotter": True}}


def run_on_current_docker(command):
    if not ENGINE.exists():
        programs.missing("A current Docker", "run `scripts/install-test-programs --full`")
    with open_network() as network, tempfile.TemporaryDirectory() as private:
        node, gateway = network.add("current"), network.add("hub")
        with closing(DockerHost("current", node, gateway, private, ENGINE, SETTINGS)) as host:
            host.power_on()
            host.start_docker()
            print(f"Docker {host.docker.version()['Version']}", flush=True)
            return host.spawn(command, env=os.environ | {"DOCKER_HOST": host.docker_url}).wait()


if __name__ == "__main__":
    try:
        sys.exit(run_on_current_docker(sys.argv[1:]))
    except pytest.skip.Exception as missing:
        print(f"Skipped. {missing}", file=sys.stderr)
