"""Runs slow work on copies in the background, so that one hung pull delays nothing else."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future, wait
from typing import Generic, NamedTuple, TypeVar

from serviced_sched.model.host import MAX_INSTANCES_PER_HOST
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=str)

# Each kind has its own share of the threads, so that no kind starves another.
_AT_ONCE = {
    "prepare": 16,
    "start": 4,
    "pause": 4,
    "resume": 4,
    "remove": 32,
    "probe": 16,
    "discard": 8,
    "fence": MAX_INSTANCES_PER_HOST,  # it has a deadline; threads are created only when needed
}
THREADS = sum(_AT_ONCE.values())
STARTS_AT_ONCE = _AT_ONCE["start"]


class Finished(NamedTuple, Generic[Kind]):
    ref: CopyRef
    kind: Kind
    error: str | None


class CopyExecutor(Generic[Kind]):
    """Runs at most one operation for each copy at a time."""

    def __init__(self, executor: Executor, on_end: Callable[[], None]) -> None:
        self._executor, self._on_end = executor, on_end
        self._running: dict[CopyRef, tuple[Kind, Future[None]]] = {}
        self._count: Counter[str] = Counter()
        self._locks: dict[CopyRef, str] = {}

    def running(self, ref: CopyRef) -> Kind | None:
        return self._running[ref][0] if ref in self._running else None

    def refs(self) -> Collection[CopyRef]:
        """Returns the copies that have an operation running."""
        return self._running.keys()

    def begin(self, ref: CopyRef, kind: Kind, work: Callable[[], None], lock: str = "") -> bool:
        """Returns False if the work must wait. Operations with the same `lock` run in turn."""
        if ref in self._running or self._count[kind] >= _AT_ONCE[kind]:
            return False
        if lock and lock in self._locks.values():
            return False
        future = self._executor.submit(work)  # first, since it fails if no thread can be started
        if lock:
            self._locks[ref] = lock
        self._running[ref] = kind, future
        self._count[kind] += 1
        future.add_done_callback(lambda _: self._on_end())
        return True

    def collect_finished(self) -> Iterator[Finished[Kind]]:
        for ref, (kind, future) in list(self._running.items()):
            if future.done():
                del self._running[ref]
                self._locks.pop(ref, None)
                self._count[kind] -= 1
                error = future.exception()
                if error and not isinstance(error, RuntimeFailure):
                    log.error("%s of %s/%d failed", kind, ref.service, ref.slot, exc_info=error)
                yield Finished(ref, kind, None if error is None else str(error) or repr(error))

    def wait_for(self, *kinds: Kind) -> None:
        wait([future for kind, future in self._running.values() if kind in kinds])
