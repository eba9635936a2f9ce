"""Both runtimes' readings of a known load, and each way of reading a container."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from serviced_sched.model.units import parse_size
from serviced_sched.runtime.docker import runtime as docker_runtime
from serviced_sched.runtime.docker.cgroups import Cgroups
from serviced_sched.runtime.supplies import CGROUP_ROOT
from tests.runtime.benches import OTHER, WEB
from tests.support.waiting import until

M = 1024**2
# The kernel ends the loop after about a second of CPU, and `times` says exactly how much. The file
# fills the cache, which must not count. Then `dd` holds its buffer, as nothing reads the pipe.
KNOWN_LOAD = """
sh -c 'ulimit -t 1; while :; do :; done'
dd if=/dev/zero of=cached bs=1M count=40; sync cached; times
dd if=/dev/zero bs=64M count=1 | (head -c 1 >/dev/null; echo loaded; exec sleep 600)
"""
A, B = "a" * 64, "b" * 64


@pytest.fixture
def without_cgroups(request, monkeypatch, tmp_path):
    """Docker, as seen from a pod or from another machine."""
    monkeypatch.setattr(docker_runtime, "Cgroups", lambda: Cgroups(tmp_path / "none"))
    return request.getfixturevalue("in_docker")


def measure(bench):
    return bench.runtime.measure([c for c in bench.runtime.observe() if c.state != "exited"])


@pytest.mark.parametrize(
    "kind",
    [
        "in_memory",
        "as_process",
        "in_docker",
        pytest.param("without_cgroups", marks=pytest.mark.full),
    ],
)
def test_a_copy_is_read_for_as_long_as_it_exists(request, kind):
    bench = request.getfixturevalue(kind)
    assert measure(bench) == {}
    bench.run()
    bench.run(ref=OTHER)
    copies, first = bench.runtime.observe(), measure(bench)
    bench.runtime.pause(WEB)
    bench.runtime.remove(OTHER)
    second = bench.runtime.measure(copies)
    assert (set(first), set(second)) == ({WEB, OTHER}, {WEB})
    assert second[WEB].time > first[WEB].time
    assert second[WEB].cpu_seconds >= first[WEB].cpu_seconds
    assert second[WEB].memory > 0


@pytest.mark.full
@pytest.mark.parametrize("kind", ["as_process", "in_docker", "without_cgroups"])
def test_a_known_load_is_measured(request, kind):
    bench = request.getfixturevalue(kind)
    bench.run(KNOWN_LOAD)
    bench.run(ref=OTHER)
    bench.printed("loaded")
    readings = measure(bench)
    spent = sum(map(float, re.findall(r"\b0m([0-9.]+)s", bench.log())))
    assert 0.5 < spent - 0.05 < readings[WEB].cpu_seconds < spent + 0.4
    assert 64 * M < readings[WEB].memory < 72 * M
    assert readings[OTHER].cpu_seconds < 0.3
    assert readings[OTHER].memory < 8 * M
    assert bool(readings[WEB].cost) == (kind == "without_cgroups")
    if kind != "as_process" and shutil.which("docker"):
        command = ["docker", "stats", "--no-stream", "--format={{json .}}", bench.seen().id]
        shown = json.loads(subprocess.check_output(command))["MemUsage"].split()[0]
        assert readings[WEB].memory == pytest.approx(parse_size(shown), rel=0.01)


@pytest.mark.full
def test_pages_that_forked_processes_share_count_once(as_process):
    program = (
        "import os, time; kept = b'x' * 2**26; os.fork(); os.fork(); print(1); time.sleep(600)"
    )
    as_process.run(command=(sys.executable, "-IuSc", program))
    until(lambda: as_process.log().count("1") == 4)
    assert 64 * M < measure(as_process)[WEB].memory < 90 * M


@pytest.mark.full
def test_version_2_counts_the_same_cpu_time_as_version_1(in_docker):
    """A machine with both versions has the second one's CPU time too, but not its memory."""
    if not (CGROUP_ROOT / "unified").is_dir():
        pytest.skip("this machine has only one version, which the other tests read")
    in_docker.run(KNOWN_LOAD)
    in_docker.printed("loaded")
    container, unified = in_docker.seen().id, Cgroups(CGROUP_ROOT / "unified")
    assert unified.locate([(container, 0.0)]) == {container}
    expected = measure(in_docker)[WEB].cpu_seconds
    assert unified.cpu_seconds(container) == pytest.approx(expected, abs=0.05)


# In a namespace of its own, the program can choose the next process id.
REUSED_ID = """
import os, subprocess, time
from pathlib import Path
from serviced_sched.runtime.process.meter import measure_trees

def ticks():
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))

for _ in range(2):
    Path("/proc/sys/kernel/ns_last_pid").write_text("499")
    child, started = subprocess.Popen(["sleep", "600"]), ticks()
    print(child.pid, len(dict(measure_trees({"web": os.getpid()}))))
    child.kill()
    child.wait()
    while ticks() == started:  # Processes are told apart by the tick in which they started.
        pass
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can choose a process id")
def test_a_process_is_measured_though_an_earlier_one_had_its_id():
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", REUSED_ID]
    assert subprocess.check_output(command, text=True).splitlines() == ["500 1", "500 1"]


def write(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(text)


@pytest.mark.parametrize(
    "group", ["docker/{}", "system.slice/docker-{}.scope", "kubepods/pod1/sidecar/docker/{}"]
)
def test_version_2_is_read_under_any_driver_and_parent(tmp_path, group):
    write(tmp_path, {"cgroup.controllers": "cpu memory\n"})
    cgroups = Cgroups(tmp_path)
    assert cgroups.locate([(A, 1.0)]) == set()
    files = {
        "cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\n",
        "memory.current": "1000\n",
        "memory.stat": "anon 600\nfile 400\ninactive_file 300\nactive_file 100\n",
    }
    write(tmp_path / group.format(A), files)
    write(tmp_path / "other-parent" / B, {"cpu.stat": "usage_usec 1\n"})

    assert cgroups.locate([(A, 2.0)]) == {A}
    assert cgroups.locate([(A, 2.0), (B, 2.0)]) == {A, B}
    assert (cgroups.cpu_seconds(A), cgroups.memory(A)) == (2.5, (700, 100))
    with pytest.raises(FileNotFoundError):
        cgroups.memory(B)


def test_a_pods_own_group_is_not_taken_for_a_containers(tmp_path):
    own = {"cgroup.controllers": "", "cpu.stat": "usage_usec 1\n", "memory.current": "1\n"}
    write(tmp_path, own)
    assert Cgroups(tmp_path).locate([(A, 1.0)]) == set()
