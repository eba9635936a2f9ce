"""Samples the resources of the agents and ZooKeeper, and checks that none grows without bound."""

from collections import Counter
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil

from serviced_sched.agent.leader.maintenance import KEPT_JOBS
from serviced_sched.store import event_log, layout

_VERSIONS = 11  # for each service: the present one, and the ten before it
_SPARE_ZNODES = 3  # in each folder, for a record that is made when first needed
_WATCHES_BESIDE_ZNODES = 40  # for each agent, on folders and keys that do not exist yet
# Thread pools and the allocator keep their peak size, and the event log takes 5 MiB.
_ALLOWANCE = {"mebibytes": 12, "threads": 8, "files": 8}
_MEBIBYTES_PER_ZNODE = 4 / 1024  # for decoding it into the store cache, and watching it
_MIN_SAMPLES = 8


class Usage(NamedTuple):
    pid: int
    mebibytes: float  # resident
    threads: int
    files: int


class Sample(NamedTuple):
    seconds: float
    agents: dict[str, Usage]  # those that run
    znodes: int
    watches: int  # on the members that serve


def take_sample(rig, seconds):
    agents = {}
    for agent in rig.agents:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(agent.process.pid)
            memory = round(process.memory_info().rss / 2**20, 1)
            agents[agent.name] = Usage(
                process.pid, memory, process.num_threads(), process.num_fds()
            )
    stats = [member.stats() for member in rig.ensemble.members]
    znodes = max(int(each.get("zk_znode_count", 0)) for each in stats)
    watches = sum(int(each.get("zk_watch_count", 0)) for each in stats)
    return Sample(round(seconds), agents, znodes, watches)


def process_leaks(samples, names):
    """Returns the leaks in these agents.

    The first quarter of the samples is warm-up. The medians of the second and the last are
    compared.
    """
    if len(samples) < _MIN_SAMPLES:
        return [f"{len(samples)} samples are too few to judge leaks by; run for longer"]
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    # Memory is seldom returned to the system, so the peak number of znodes is what counts.
    more_znodes = max(s.znodes for s in samples) - median(s.znodes for s in early)
    allowance = Counter(_ALLOWANCE) + Counter(mebibytes=more_znodes * _MEBIBYTES_PER_ZNODE)
    problems = []
    for name in names:
        if len({s.agents[name].pid if name in s.agents else None for s in samples}) > 1:
            problems.append(f"agent {name} did not live through the run")
            continue
        for what, allowed in allowance.items():
            before, after = (
                median(getattr(s.agents[name], what) for s in part) for part in (early, late)
            )
            if after - before > allowed:
                problems.append(f"agent {name} went from {before:g} to {after:g} {what}")
    return problems


def znode_leaks(before, after, services):
    """Returns the folders that hold too many znodes.

    `before` and `after` count each folder's znodes at rest. The leader must have swept since the
    work.
    """
    bounded = {
        layout.EVENTS: event_log.PAGES * len(event_log.SOURCES),
        layout.JOBS: KEPT_JOBS,
        layout.PROGRESS: KEPT_JOBS,
        layout.HISTORY: _VERSIONS * services,
        layout.REVISIONS: _VERSIONS * services,
    }
    bounds = {
        folder: bounded.get(folder, before.get(folder, 0)) + _SPARE_ZNODES for folder in after
    }
    return [
        f"{folder} holds {after[folder]} znodes, and should hold at most {bound}"
        for folder, bound in bounds.items()
        if after[folder] > bound
    ]


def watch_leaks(sample):
    """Reports too many watches. At rest, no agent needs more than one on each znode."""
    bound = len(sample.agents) * (sample.znodes + _WATCHES_BESIDE_ZNODES)
    return [f"{sample.watches} watches on {sample.znodes} znodes"] if sample.watches > bound else []
