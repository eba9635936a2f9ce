"""Leader election, with writes that fail once their author has stopped leading.

A leader may be paused or cut off without knowing it, so it is the store that decides, at each
commit. The lock alone cannot tell it: a rival's lock has the same key and version. But whoever
takes the lock bumps the epoch in the same commit, so "the epoch is unchanged and the lock exists"
means "the lock is still that one".
"""

from collections.abc import Sequence
from contextlib import suppress

from serviced_sched.model.value import Value
from serviced_sched.store import layout
from serviced_sched.store.interface import (
    Check,
    Conflict,
    Delete,
    Operation,
    Put,
    Record,
    Store,
)

LOCK = "leader/lock"  # ephemeral
EPOCH = "leader/epoch"  # never deleted, which would restart its version


class Deposed(Exception):
    """The term is over, and nothing was written."""


class Holder(Value, frozen=True):
    name: str  # the agent's
    run: str  # tells one process of that agent from the next


def holder(record: Record) -> Holder:
    """Who holds the lock, given its record. Raises CorruptRecord."""
    return layout.decode_unchanged(record, Holder)


def _run_of(lock: Record) -> str | None:
    try:
        return holder(lock).run
    except layout.CorruptRecord:
        return None


class Term:
    """One spell as leader. Epochs count from 1."""

    def __init__(self, store: Store, epoch: int) -> None:
        self.epoch = epoch
        self._store = store
        self._fence = (Check(EPOCH, epoch - 1), Check(LOCK, 0))

    def commit(self, operations: Sequence[Operation]) -> None:
        """As Store.commit, less the room of two checks. Raises Deposed if the term is over.

        After StoreUnavailable the write may still arrive. Campaigning again shuts it out.
        """
        try:
            self._store.commit([*self._fence, *operations])
        except Conflict as conflict:
            if conflict.key in (EPOCH, LOCK):
                raise Deposed(f"the term of epoch {self.epoch} is over") from conflict
            raise


class Election:
    """Follow LOCK with a feed to learn when to campaign. Both methods may raise StoreUnavailable.

    A conflict means that the lock or the epoch moved after it was read, so they look again.
    """

    def __init__(self, store: Store, name: str, run: str) -> None:
        self._store = store
        self._candidate = Holder(name, run)

    def campaign(self, supersede: str | None = None) -> Term | None:
        """A new term, which ends any earlier one of this run; None if another run leads.

        `supersede` is a run known to be dead, whose lock need not be waited out.
        """
        while True:
            epoch, lock = self._read()
            with suppress(Conflict):
                if lock is None:
                    claim = layout.encode(self._candidate)
                    return self._begin_term(epoch, Put(LOCK, claim, None, ephemeral=True))
                run = _run_of(lock)
                if run == self._candidate.run:
                    return self._begin_term(epoch, Check(LOCK, lock.version))
                if run not in (None, supersede):  # nobody leads by an unreadable lock
                    return None
                self._free(epoch, lock)

    def resign(self) -> None:
        """Free the lock, if this run holds it."""
        while True:
            epoch, lock = self._read()
            if lock is None or _run_of(lock) != self._candidate.run:
                return
            with suppress(Conflict):
                self._free(epoch, lock)
                return

    def _read(self) -> tuple[Record | None, Record | None]:
        # The epoch comes first: it vouches only for a lock that was read after it.
        records = self._store.read([EPOCH, LOCK])
        return records.get(EPOCH), records.get(LOCK)

    def _begin_term(self, epoch: Record | None, hold_lock: Operation) -> Term:
        version = epoch.version if epoch else None
        number = 1 if version is None else version + 2
        self._store.commit([Put(EPOCH, b"%d" % number, version), hold_lock])
        return Term(self._store, number)

    def _free(self, epoch: Record | None, lock: Record) -> None:
        guard = [Check(EPOCH, epoch.version)] if epoch else []
        self._store.commit([*guard, Delete(LOCK, lock.version)])
