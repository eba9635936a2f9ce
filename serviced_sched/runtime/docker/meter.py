"""Measures containers: from their cgroups if the agent sees those, or else by asking Docker."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from docker.errors import APIError

from serviced_sched.runtime.docker.cgroups import Cgroups, working_set
from serviced_sched.runtime.docker.container import Document
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.interface import CopyRef, Observed, Reading, RuntimeFailure

# The CPU seconds that one answer costs Docker and the threads that ask; see benchmarks/stats.py.
_COST_OF_ASKING = 0.01
# Docker 20.10 answers all waiting requests together, once a second.
_REQUESTS_AT_ONCE = 25
_TIMEOUT = 10


class ContainerMeter:
    def __init__(self, engine: Engine, cgroups: Cgroups) -> None:
        self._engine, self._cgroups = engine, cgroups

    def measure(self, containers: Sequence[Observed]) -> dict[CopyRef, Reading]:
        visible = self._cgroups.locate([(each.id, each.started_at) for each in containers])
        hidden = [each for each in containers if each.id not in visible]
        readings = dict(self._read([each for each in containers if each.id in visible]))
        if hidden:
            threads = min(len(hidden), _REQUESTS_AT_ONCE)
            with ThreadPoolExecutor(threads, "measure") as pool:
                for part in pool.map(self._ask, (hidden[n::threads] for n in range(threads))):
                    readings |= part
        return readings

    def _read(self, containers: Sequence[Observed]) -> Iterator[tuple[CopyRef, Reading]]:
        for container in containers:
            try:
                cpu, now = self._cgroups.cpu_seconds(container.id), time.monotonic()
            except OSError:
                continue
            memory, cache = None, 0
            with suppress(OSError):
                memory, cache = self._cgroups.memory(container.id)
            yield container.ref, Reading(now, cpu, memory, cache=cache)

    def _ask(self, containers: Sequence[Observed]) -> dict[CopyRef, Reading]:
        """Returns what Docker gives before it fails. The worker reports Docker's faults itself."""
        readings = {}
        with suppress(RuntimeFailure), self._engine.session("measure", _TIMEOUT) as api:
            for container in containers:
                with suppress(APIError):  # It has been removed.
                    answer = api.stats(container.id, stream=False, one_shot=True)
                    if reading := _reading_in(answer):
                        readings[container.ref] = reading
        return readings


def _reading_in(answer: Document) -> Reading | None:
    """Docker gives zeros for a container that has ended, and for what the kernel does not count."""
    nanoseconds = answer.get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage")
    memory = answer.get("memory_stats", {})
    usage = memory.get("usage")
    used, cache = working_set(usage, memory.get("stats") or {}) if usage else (None, 0)
    if not nanoseconds:
        return None
    return Reading(time.monotonic(), nanoseconds / 1e9, used, _COST_OF_ASKING, cache)
