"""A real memory hog is moved off a small host. Each host has a Docker daemon of its own."""

import time
from pathlib import Path

import pytest

from serviced_sched.runtime.supplies import CGROUP_ROOT, memory_hierarchy
from tests.support.waiting import until

SMALL = 256 * 1024**2  # It is short with less than a tenth of that free.
QUIET = {"name": "quiet", "image": "box:1", "instances": 2, "stop_grace_period": 0}
# It takes 235M, and keeps it since nothing reads the pipe. Its limit protects this machine.
HOG = {
    "name": "hog",
    "image": "box:1",
    "command": [
        "sh",
        "-c",
        "until [ -e /go ]; do sleep 0.2; done; dd if=/dev/zero bs=235M count=1 | sleep 600",
    ],
    "limits": {"memory": "300M"},
    "stop_grace_period": 0,
}


def limit_containers(host):
    """Makes the kernel kill a container once all of the host's hold more than `SMALL`."""
    group = Path(top := memory_hierarchy(CGROUP_ROOT), host.node.namespace)
    group.mkdir(exist_ok=True)
    (group / ("memory.max" if top == CGROUP_ROOT else "memory.limit_in_bytes")).write_text(
        str(SMALL)
    )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("bound", ["cgroup", pytest.param("declared", marks=pytest.mark.full)])
def test_the_hog_is_moved_before_the_kernel_kills_anything(testbed, bound):
    small, big = testbed.add_hosts("small", "big")
    if bound == "cgroup":
        limit_containers(small)
    size = {"memory": SMALL} if bound == "declared" else {}
    testbed.join(testbed.launch("big"), testbed.launch("small", role="worker", **size))
    client = testbed.client
    client.cordon("big")
    app = testbed.deploy(QUIET, HOG)
    client.uncordon("big")
    client.configure({"auto-rebalance": "yes", "rebalance-gain": "100"})

    def containers(host, name):
        return [
            each for each in host.docker.containers.list(ignore_removed=True) if name in each.name
        ]

    neighbours, [hog] = containers(small, "quiet"), containers(small, "hog")
    began = time.time()
    hog.exec_run(["touch", "/go"])
    until(lambda: containers(big, "hog") and not containers(small, "hog"), 90, "the hog to move")
    print(f"the hog had left after {time.time() - began:.1f} s")

    testbed.settle(app)
    assert len(neighbours) == 2
    assert set(containers(small, "quiet")) == set(neighbours)
    assert list(small.docker.events(began, time.time(), {"event": "oom"})) == []
    assert [job["kind"] for job in client.jobs()] == ["relieve"]
    assert "short of memory" in testbed.run("hosts").stdout
    [event] = (each for each in client.events()["events"] if each["kind"] == "pressure")
    assert event["host"] == "small"
    assert ("in cgroup" if bound == "cgroup" else "of its declared total") in event["message"]


@pytest.mark.full
@pytest.mark.timeout(300)
def test_a_host_whose_disk_fills_gets_no_work_until_it_is_cleared(testbed):
    [host] = testbed.add_hosts("a")
    volumes = Path(host.docker.info()["DockerRootDir"], "volumes")
    host.run("mount", "-t", "tmpfs", "-o", "size=20M", "tmpfs", volumes)
    testbed.start("a")
    client, filler = testbed.client, host.path(volumes / "filler")
    filler.write_bytes(bytes(20_000 * 1024))
    until(lambda: client.status()["short_hosts"] == {"a": ["disk"]}, what="the host to be short")
    app = testbed.apply(QUIET)
    why = f"a is short of disk (480K of 20M was free at {volumes})"
    until(lambda: why in testbed.run("ps").stdout, what="the reason")
    assert "a (disk)" in testbed.run("status").stdout
    filler.unlink()
    testbed.settle(app, timeout=90)
