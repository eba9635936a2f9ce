"""Elects a leader, and fences its writes, so that they fail once it has stopped leading.

A leader may be paused or cut off without knowing it, so the store decides, at each commit.
Checking the lock is not enough, because a rival's lock has the same key and version. But whoever
takes the lock raises the epoch in the same commit. So if the epoch is unchanged and the lock
exists, the lock is still the leader's own.
"""

from collections.abc import Sequence
from contextlib import suppress

from serviced_sched.model.value import Value
from serviced_sched.store import layout, records
from serviced_sched.store.interface import (
    Check,
    Conflict,
    Delete,
    Operation,
    Put,
    Record,
    Store,
)

LOCK = records.LOCK.path  # It is ephemeral.
EPOCH = records.EPOCH.path  # It is never deleted, because that would restart its version.


class Deposed(Exception):
    """The term is over, and nothing was written."""


class Holder(Value, frozen=True):
    name: str  # of the agent
    run: str  # tells one process of that agent from the next


def holder(record: Record) -> Holder:
    """Returns who holds the lock, given its record. Raises CorruptRecord."""
    return layout.decode_write_once(record, Holder)


def _run_of(lock: Record) -> str | None:
    try:
        return holder(lock).run
    except layout.CorruptRecord:
        return None


class Term:
    """One unbroken period as leader. Epochs count from 1."""

    def __init__(self, store: Store, epoch: int) -> None:
        self.epoch = epoch
        self._store = store
        self._fence = (Check(EPOCH, epoch - 1), Check(LOCK, 0))

    def commit(self, operations: Sequence[Operation]) -> None:
        """Like `Store.commit`, but adds two checks to it. Raises Deposed if the term is over.

        After StoreUnavailable the write may still arrive. A new campaign makes it fail.
        """
        try:
            self._store.commit([*self._fence, *operations])
        except Conflict as conflict:
            if conflict.key in (EPOCH, LOCK):
                raise Deposed(f"the term of epoch {self.epoch} is over") from conflict
            raise


class Election:
    """One agent's part in elections. Follow LOCK with a feed to learn when to campaign.

    Both methods may raise StoreUnavailable. A conflict means that the lock or the epoch changed
    after it was read, so they read it again.
    """

    def __init__(self, store: Store, name: str, run: str) -> None:
        self._store = store
        self._candidate = Holder(name, run)

    def campaign(self, supersede: str | None = None) -> Term | None:
        """Begins a new term, which ends any earlier one of this run. Returns None if another leads.

        `supersede` is a run that is known to be dead, so there is no need to wait for its lock.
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
                if run not in (None, supersede):  # An unreadable lock has no holder.
                    return None
                self._free(epoch, lock)

    def resign(self) -> None:
        """Frees the lock, if this run holds it."""
        while True:
            epoch, lock = self._read()
            if lock is None or _run_of(lock) != self._candidate.run:
                return
            with suppress(Conflict):
                self._free(epoch, lock)
                return

    def _read(self) -> tuple[Record | None, Record | None]:
        # The epoch is read first, because checking it protects only a lock that was read later.
        found = self._store.read([EPOCH, LOCK])
        return found.get(EPOCH), found.get(LOCK)

    def _begin_term(self, epoch: Record | None, hold_lock: Operation) -> Term:
        version = epoch.version if epoch else None
        number = 1 if version is None else version + 2
        self._store.commit([Put(EPOCH, b"%d" % number, version), hold_lock])
        return Term(self._store, number)

    def _free(self, epoch: Record | None, lock: Record) -> None:
        guard = [Check(EPOCH, epoch.version)] if epoch else []
        self._store.commit([*guard, Delete(LOCK, lock.version)])
