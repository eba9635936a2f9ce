"""Measures the process runtime's copies. A copy is everything that descends from its supervisor."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from serviced_sched.runtime.interface import CopyRef, Reading
from serviced_sched.runtime.processes import all_processes


def measure_trees(supervisors: Mapping[CopyRef, int]) -> Iterator[tuple[CopyRef, Reading]]:
    """Yields a reading for each copy that still runs, given its supervisor's process id."""
    children = defaultdict(list)
    for process in all_processes() if supervisors else ():
        with suppress(psutil.Error):
            children[process.ppid()].append(process)
    for ref, supervisor in supervisors.items():
        tree = list(children[supervisor])
        for process in tree:  # The list grows meanwhile, and parents come before their children.
            tree += children[process.pid]
        if tree:
            with suppress(psutil.Error):
                yield ref, _read(psutil.Process(supervisor), tree)


def _read(supervisor: psutil.Process, tree: Sequence[psutil.Process]) -> Reading:
    """A process that ends passes its CPU time to its parent. The supervisor adopts all orphans."""
    times, memory = supervisor.cpu_times(), 0
    cpu = times.children_user + times.children_system
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            cpu += times.user + times.system + times.children_user + times.children_system
    now = time.monotonic()
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            memory += _memory_of(process, is_alone=len(tree) == 1)
    return Reading(now, cpu, memory)


def _memory_of(process: psutil.Process, *, is_alone: bool) -> int:
    """Forked workers share most of their pages, so each counts only for its part of those.

    Only Linux gives that figure, and it is slow to compute for a large process.
    """
    if psutil.LINUX and not is_alone:
        with suppress(psutil.AccessDenied):
            return process.memory_full_info().pss
    return process.memory_info().rss
