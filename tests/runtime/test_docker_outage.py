import gc
import socket

import psutil
import pytest

from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeDown


def test_a_refused_connection_to_the_daemon_leaves_no_socket_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # as a socket's path must be short
    with socket.socket(socket.AF_UNIX) as not_listening:
        not_listening.bind("docker.sock")
    monkeypatch.setenv("DOCKER_HOST", "unix:///proc/self/cwd/docker.sock")
    runtime = DockerRuntime("cluster", "a", "")
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        for _ in range(20):
            with pytest.raises(RuntimeDown, match="Connection refused"):
                runtime.observe()
        assert psutil.Process().num_fds() - before < 5  # other tests' threads may open a few
    finally:
        gc.enable()
