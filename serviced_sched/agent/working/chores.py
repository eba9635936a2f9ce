"""Slow work on copies, done in the background so that one hung pull holds up nothing else."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from typing import Generic, NamedTuple, TypeVar

from serviced_sched.model.host import MAX_INSTANCES_PER_HOST
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=str)

# Each kind has its own share of the threads, so that no kind starves another.
_AT_ONCE = {"prepare": 16, "start": 4, "pause": 4, "resume": 4, "remove": 32, "probe": 16}
_AT_ONCE["discard"] = 8
_AT_ONCE["fence"] = MAX_INSTANCES_PER_HOST  # it has a deadline; threads are made only when needed
THREADS = sum(_AT_ONCE.values())
STARTS_AT_ONCE = _AT_ONCE["start"]


class Ended(NamedTuple, Generic[Kind]):
    ref: CopyRef
    kind: Kind
    error: str | None


class Chores(Generic[Kind]):
    """At most one for each copy."""

    def __init__(self, executor: Executor, on_end: Callable[[], None]) -> None:
        self._executor, self._on_end = executor, on_end
        self._running: dict[CopyRef, tuple[Kind, Future[None]]] = {}
        self._count: Counter[str] = Counter()
        self._held: dict[CopyRef, str] = {}

    def doing(self, ref: CopyRef) -> Kind | None:
        return self._running[ref][0] if ref in self._running else None

    def begin(self, ref: CopyRef, kind: Kind, work: Callable[[], None], alone: str = "") -> bool:
        """False if it has to wait. Chores that name the same `alone` run one after another."""
        if ref in self._running or self._count[kind] >= _AT_ONCE[kind]:
            return False
        if alone and alone in self._held.values():
            return False
        future = self._executor.submit(work)  # first, as it fails when no thread is to be had
        if alone:
            self._held[ref] = alone
        self._running[ref] = kind, future
        self._count[kind] += 1
        future.add_done_callback(lambda _: self._on_end())
        return True

    def ended(self) -> Iterator[Ended[Kind]]:
        for ref, (kind, future) in list(self._running.items()):
            if future.done():
                del self._running[ref]
                self._held.pop(ref, None)
                self._count[kind] -= 1
                error = future.exception()
                if error and not isinstance(error, RuntimeFailure):
                    log.error("%s of %s/%d failed", kind, ref.service, ref.slot, exc_info=error)
                yield Ended(ref, kind, None if error is None else str(error) or repr(error))

    def wait_for(self, *kinds: Kind) -> None:
        wait([future for kind, future in self._running.values() if kind in kinds])
