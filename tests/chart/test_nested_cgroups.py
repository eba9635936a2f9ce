"""The dind sidecar's start script, with a real Docker daemon on cgroup v2.

A limit on a cgroup covers all that are below it, so this checks where a nested container is. That
also works on a machine whose memory controller is on cgroup v1.
"""

import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import docker
import psutil
import pytest

from tests.chart.helm import MODES
from tests.support import programs
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

# The test's own cgroup becomes the top of a node's tree, and the sidecar starts in /pod/sidecar.
_ENTER_NODE = 'echo $$ > "$0/cgroup.procs"; exec unshare --cgroup --mount --net --pid --fork '
_ENTER_NODE += '--kill-child --mount-proc "$@"'
_ENTER_SIDECAR = """
mount -t tmpfs tmpfs /run
[ ! -d /etc/docker ] || mount -t tmpfs tmpfs /etc/docker
mount -t tmpfs tmpfs /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup
mkdir -p /sys/fs/cgroup/pod/sidecar && echo $$ > /sys/fs/cgroup/pod/sidecar/cgroup.procs
exec "$@"
"""


@pytest.fixture
def node_cgroup():
    mounts = [each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if os.geteuid() or not mounts:
        programs.missing("Root, with cgroup v2 mounted,", "run as root on a current Linux")
    (top := Path(mounts[0].mountpoint, f"sched-test-{secrets.token_hex(4)}")).mkdir()
    yield top
    until(lambda: "populated 0" in (top / "cgroup.events").read_text(), what="the node to end")
    for folder, _, _ in os.walk(top, topdown=False):
        Path(folder).rmdir()


@pytest.mark.parametrize(("with_script", "parent"), [(True, "pod/sidecar"), (False, ".")])
def test_only_the_script_keeps_a_nested_container_below_the_sidecars_limit(
    helm, docker_client, busybox_image, node_cgroup, with_script, parent
):
    pod = helm.render(MODES["dind"]).pods()["worker"]["spec"]
    [sidecar] = [each for each in pod["initContainers"] if each["name"] == "docker"]
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sched-dind-")))
        (entrypoint := folder / "dockerd-entrypoint.sh").write_text('#!/bin/sh\nexec "$@"\n')
        entrypoint.chmod(0o755)
        # Kubernetes would turn $$ into $, and replace $(NAME) for a variable of the container.
        assert "$$" not in sidecar["command"][2]
        command = sidecar["command"] if with_script else [programs.program("dockerd")]
        flags = [f"--host=unix://{folder}/socket", f"--data-root={folder}/data", "--bridge=none"]
        flags += ["--iptables=false", "--exec-opt=native.cgroupdriver=cgroupfs"]
        inside = ["sh", "-ec", _ENTER_SIDECAR, "sidecar", *command, *flags]
        node = subprocess.Popen(
            ["sh", "-ec", _ENTER_NODE, node_cgroup, *inside],
            env={"PATH": f"{folder}:{os.environ['PATH']}"},
        )
        cleanup.callback(node.wait)
        cleanup.callback(node.kill)
        until(lambda: node.poll() is not None or (folder / "socket").exists(), what="the daemon")
        engine = cleanup.enter_context(closing(docker.DockerClient(f"unix://{folder}/socket")))
        engine.images.load(b"".join(docker_client.api.get_image(busybox_image)))
        container = engine.containers.run(busybox_image, detach=True, network_mode="none")
        cleanup.callback(container.remove, force=True)

        [cgroup] = node_cgroup.rglob(container.id)
        assert (cgroup / "cgroup.procs").read_text()
        assert cgroup == node_cgroup / parent / "docker" / container.id
        # Only a cgroup with no process of its own can pass the memory controller on.
        assert with_script != bool((node_cgroup / "pod/sidecar/cgroup.procs").read_text())
