"""Reads containers' CPU time and memory from the kernel's control groups, version 1 or 2.

A container's group is found by its name, which holds the container's id. No other container on any
machine has that id. So a group that is found is the right one, whichever namespaces the agent is
in, and whichever driver and parent the daemon uses. A process id would give no such certainty.
"""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from serviced_sched.model.pressure import Supply
from serviced_sched.runtime.supplies import (
    CGROUP_ROOT,
    memory_hierarchy,
    memory_supplies,
    read_counters,
)

# Docker's `cgroupfs` driver uses the bare id, and its `systemd` driver a scope.
_CONTAINER_GROUP = re.compile(r"(?:docker-)?([0-9a-f]{64})(?:\.scope)?")


def working_set(usage: int, counters: Mapping[str, int]) -> tuple[int, int]:
    """Returns the working set, and the part of it that is cached files.

    It leaves out the file cache that the kernel would drop first, as `docker stats` does.
    """
    active = counters.get("total_active_file", counters.get("active_file", 0))
    inactive = counters.get("total_inactive_file", counters.get("inactive_file", 0))
    return usage - inactive if inactive < usage else usage, active


class Cgroups:
    def __init__(self, root: Path = CGROUP_ROOT) -> None:
        self._root, self._is_unified = root, memory_hierarchy(root) == root
        self._cpu = _Hierarchy(root if self._is_unified else root / "cpuacct")
        self._memory = self._cpu if self._is_unified else _Hierarchy(root / "memory")
        self._parents: set[Path] = set()  # They are kept while no container runs.

    def locate(self, runs: Collection[tuple[str, float | None]]) -> set[str]:
        """Returns the ids of the containers that can be read. Each run is an id and its start."""
        found = self._cpu.locate(runs) & self._memory.locate(runs)
        parents = [set(folder.parents) for folder in self._memory.folders.values()]
        # A limit over only some containers, as `cgroup_parent` sets, is not the host's.
        self._parents = set.intersection(*parents) if parents else self._parents
        return found

    def supplies(self) -> list[Supply]:
        """Returns the memory limits over all the containers that `locate` last found."""
        return memory_supplies(self._parents, self._root)

    def cpu_seconds(self, container: str) -> float:
        """Raises OSError if the container has ended."""
        folder = self._cpu.folders[container]
        if self._is_unified:
            return read_counters(folder / "cpu.stat")["usage_usec"] / 1e6
        return int((folder / "cpuacct.usage").read_bytes()) / 1e9

    def memory(self, container: str) -> tuple[int, int]:
        """Returns its `working_set`. Raises OSError if it has ended, or if that is not counted."""
        folder = self._memory.folders[container]
        usage = folder / ("memory.current" if self._is_unified else "memory.usage_in_bytes")
        return working_set(int(usage.read_bytes()), read_counters(folder / "memory.stat"))


class _Hierarchy:
    def __init__(self, root: Path) -> None:
        self.folders: dict[str, Path] = {}  # by container id
        self._root = root
        self._sought: set[tuple[str, float | None]] = set()

    def locate(self, runs: Collection[tuple[str, float | None]]) -> set[str]:
        """Searches once for each run, since a group exists from before its run starts."""
        wanted = {container for container, _ in runs}
        new = {container for container, _ in set(runs) - self._sought} - self.folders.keys()
        # A daemon keeps its containers in one parent, so the whole tree is seldom searched.
        for top in [*{folder.parent for folder in self.folders.values()}, self._root]:
            if new:
                self.folders |= _search(top, new)
                new -= self.folders.keys()
        self.folders = {key: folder for key, folder in self.folders.items() if key in wanted}
        self._sought = set(runs)
        return set(self.folders)


def _search(top: Path, containers: set[str]) -> dict[str, Path]:
    found = {}
    for parent, children, _ in os.walk(top):
        for name in children:
            if (match := _CONTAINER_GROUP.fullmatch(name)) and match[1] in containers:
                found[match[1]] = Path(parent, name)
        if len(found) == len(containers):
            break
    return found
