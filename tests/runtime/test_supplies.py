"""What each runtime finds of its host's memory and disks."""

import os

import psutil
import pytest

from serviced_sched.model.pressure import Supply
from serviced_sched.runtime import supplies
from serviced_sched.runtime.docker import supplies as docker_supplies
from serviced_sched.runtime.docker.cgroups import Cgroups
from tests.runtime.test_measure import A, B, write

V1 = {
    "memory.limit_in_bytes": "1000\n",
    "memory.usage_in_bytes": "900\n",
    "memory.kmem.usage_in_bytes": "50\n",
    "memory.stat": "total_active_file 100\ntotal_inactive_file 150\ntotal_shmem 200\n",
}
V2 = {
    "memory.max": "1000\n",
    "memory.current": "900\n",
    "memory.stat": "active_file 100\ninactive_file 150\nslab_reclaimable 50\nshmem 200\n",
}


@pytest.mark.parametrize("kind", ["in_memory", "as_process", "in_docker"])
def test_every_runtime_finds_memory_and_a_disk_before_anything_runs(request, kind):
    found = request.getfixturevalue(kind).runtime.supplies()
    assert {each.resource for each in found} == {"memory", "disk"}
    assert all(each.free <= each.total > 0 for each in found)


def test_a_daemon_on_another_machine_is_not_judged_by_this_one(monkeypatch, in_docker):
    monkeypatch.setattr(docker_supplies.platform, "release", lambda: "another kernel")
    assert in_docker.runtime.supplies() == []


def test_a_file_system_counts_once_and_without_its_reserved_blocks(tmp_path, monkeypatch):
    disk = os.statvfs_result((4096, 4096, 1000, 900, 300, 0, 0, 0, 0, 255))  # as Btrfs: no inodes
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    found = supplies.disk_supplies([tmp_path / "missing", tmp_path, tmp_path.parent])
    assert found == [Supply("space", f"at {tmp_path}", 300 * 4096, 1000 * 4096)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_over_all_containers_counts_without_caches(tmp_path, version):
    top, limit = (tmp_path / "memory", V1) if version == 1 else (tmp_path, V2)
    unlimited = {"memory.limit_in_bytes": f"{2**63 - 4096}\n", "memory.max": "max\n"}
    write(tmp_path, {"cgroup.controllers": ""} if version == 2 else {})
    write(top / "pod", limit)
    write(top / "pod/docker", limit | unlimited)
    write(top / "pod/docker" / A, limit)
    write(top / "pod/docker/one-service", limit)
    write(top / "pod/docker/one-service" / B, limit)
    cgroups, expected = Cgroups(tmp_path), [Supply("memory", "in cgroup /pod", 400, 1000)]
    cgroups.locate([(A, 1.0), (B, 1.0)])
    assert cgroups.supplies() == expected
    cgroups.locate([])
    assert cgroups.supplies() == expected


@pytest.mark.parametrize(
    ("files", "group"), [({}, "memory/one"), ({"cgroup.controllers": ""}, "two")]
)
def test_the_agents_own_group_is_found(tmp_path, files, group):
    write(tmp_path, files | {"listing": "5:cpu,cpuacct:/\n4:memory:/one\n0::/two\n"})
    assert supplies.own_memory_group(tmp_path, tmp_path / "listing") == tmp_path / group


def test_the_cache_of_zfs_counts_as_free(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=10)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    write(tmp_path, {"arc": "9 1 0x01 147 39984 1 2\nname type data\nc_min 4 100\nsize 4 700\n"})
    assert supplies.machine_memory(tmp_path / "arc").free == 610
    assert supplies.machine_memory(tmp_path / "none").free == 10
