"""The controller that takes each rotation of a CA through its steps."""

from contextlib import suppress
from math import inf

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority, advance_rotation
from serviced_sched.operations.identity.rotation import holders_of
from serviced_sched.store import records, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.interface import Check, Conflict, Operation

_FOLLOWED = frozenset({records.AUTHORITIES, records.IDENTITIES, records.ENSEMBLE, records.AGENTS})
_RECHECK_INTERVAL = 5.0  # No record changes when the certificate of an absent host expires.


class CARotation(Controller):
    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._due = -inf

    def notice(self, changes: Changes) -> None:
        if not _is_rotating(self.leader.cache):
            self._due = inf
        elif not _FOLLOWED.isdisjoint(changes.kinds):
            self._due = -inf

    def step(self, now: float) -> None:
        if now < self._due:
            return
        self._due = now + _RECHECK_INTERVAL
        for fresh in (False, True):  # The cheap read is enough to tell that it is too early.
            with self.leader.cache.current(fresh=fresh) as latest:
                if not (advanced := _advanced_authorities(latest, now)):
                    return
                commits = _commits(latest, advanced, now) if fresh else []
        self._due = -inf
        with suppress(Conflict):  # A command came first. The next step tries again.
            for commit in commits:
                self.leader.term.commit(commit)


def _is_rotating(cache: StoreCache) -> bool:
    return any(each.is_rotating for each in cache.table(records.AUTHORITIES).values())


def _advanced_authorities(cache: StoreCache, now: float) -> list[Authority]:
    return [
        new
        for old in cache.table(records.AUTHORITIES).values()
        if old.is_rotating
        if (new := advance_rotation(old, holders_of(cache, old, now).values())) != old
    ]


def _commits(cache: StoreCache, advanced: list[Authority], now: float) -> list[list[Operation]]:
    events = [Event(now, "ca", _describe(each)) for each in advanced]
    *earlier, last = transactions.commits(cache, advanced, events)
    if any(each.purpose == "zookeeper" for each in advanced):  # No command writes that record.
        last.append(Check(records.ENSEMBLE.path, cache.versions[records.ENSEMBLE.path]))
    return [*earlier, last]


def _describe(authority: Authority) -> str:
    if authority.is_rotating:
        return f"the new CA for {authority.purpose} has started to sign"
    return f"the old CA for {authority.purpose} is no longer trusted; take a new backup"
