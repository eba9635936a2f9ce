"""Measures what a runtime's instances share: memory, cgroups' limits on it, and file systems."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from serviced_sched.model.pressure import Supply

CGROUP_ROOT = Path("/sys/fs/cgroup")

_ZFS_CACHE = Path("/proc/spl/kstat/zfs/arcstats")
_NO_LIMIT = 2**62  # Version 1 writes a number above this for a group that has no limit.
# The kernel frees all of these before it kills a process.
_CACHES_V1 = "total_active_file", "total_inactive_file"
_CACHES_V2 = "active_file", "inactive_file", "slab_reclaimable"


def machine_memory(zfs_cache: Path = _ZFS_CACHE) -> Supply:
    """ZFS gives its cache back on demand, but the kernel does not count that as available."""
    memory, cached = psutil.virtual_memory(), 0
    with suppress(OSError, KeyError, ValueError):
        rows = (line.split() for line in zfs_cache.read_text().splitlines()[2:])
        counters = {name: value for name, _, value in rows}
        cached = max(int(counters["size"]) - int(counters["c_min"]), 0)
    return Supply("memory", "on the machine", memory.available + cached, memory.total)


def disk_supplies(folders: Iterable[Path]) -> list[Supply]:
    """Returns the space and inodes of each file system. It skips a folder that it cannot see."""
    supplies, seen = [], set[int]()
    for folder in folders:
        with suppress(OSError):
            device, disk = folder.stat().st_dev, os.statvfs(folder)
            if device in seen:
                continue
            seen.add(device)
            where, block = f"at {folder}", disk.f_frsize
            supplies += [
                Supply("space", where, disk.f_bavail * block, disk.f_blocks * block),
                Supply("inodes", where, disk.f_favail, disk.f_files),
            ]
    # Some file systems, such as Btrfs, have no fixed number of inodes, and report none.
    return [supply for supply in supplies if supply.total]


def memory_hierarchy(root: Path) -> Path:
    """Returns the top group of the memory controller, in cgroups version 1 or 2."""
    return root if (root / "cgroup.controllers").exists() else root / "memory"


def own_memory_group(root: Path = CGROUP_ROOT, listing: Path = Path("/proc/self/cgroup")) -> Path:
    """Returns this process's group. In a container, only the top of that path may exist."""
    top = memory_hierarchy(root)
    controller = "" if top == root else "memory"
    with suppress(OSError):
        for line in listing.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return top / path.lstrip("/")
    return top


def memory_supplies(groups: Iterable[Path], root: Path = CGROUP_ROOT) -> list[Supply]:
    """Returns each memory limit that is set on one of the groups, or on a group above them."""
    top = memory_hierarchy(root)
    above = {each for group in groups for each in (group, *group.parents)}
    folders = sorted(folder for folder in above if folder.is_relative_to(top))
    return [supply for folder in folders for supply in _memory_limit(folder, top, top == root)]


def read_counters(path: Path) -> dict[str, int]:
    words = path.read_bytes().decode().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _memory_limit(folder: Path, top: Path, is_unified: bool) -> Iterator[Supply]:
    limit_file = "memory.max" if is_unified else "memory.limit_in_bytes"
    usage_file = "memory.current" if is_unified else "memory.usage_in_bytes"
    with suppress(OSError):
        text = (folder / limit_file).read_text().strip()
        if text == "max" or (limit := int(text)) >= _NO_LIMIT:
            return
        counters = read_counters(folder / "memory.stat")
        caches = _CACHES_V2 if is_unified else _CACHES_V1
        used = int((folder / usage_file).read_bytes()) - sum(counters.get(c, 0) for c in caches)
        if not is_unified:  # Most of this is cached names of files, and version 1 says no more.
            with suppress(OSError):
                used -= int((folder / "memory.kmem.usage_in_bytes").read_bytes())
        name = Path("/", folder.relative_to(top))
        yield Supply("memory", f"in cgroup {name}", limit - max(used, 0), limit)
