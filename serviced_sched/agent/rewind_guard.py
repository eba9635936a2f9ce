"""Lets a scheduler notice that the store has gone back to before what the scheduler has seen."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from serviced_sched.agent.saved_state import SavedState, State
from serviced_sched.model.access import ADMIN
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority
from serviced_sched.store import layout, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Operation, Put, Store
from serviced_sched.store.records import AUTHORITIES, IDENTITIES, JOIN_TOKENS

log = logging.getLogger(__name__)

_KEPT_REVOCATIONS = 1000  # of each kind


class RewindGuard:
    """Sets the brake on a store that has gone back, and takes away the access that has returned.

    That is tokens, join tokens, identities, and a CA that had been replaced.
    """

    def __init__(
        self, store: Store, cache: StoreCache, saved: SavedState, clock: Callable[[], float]
    ) -> None:
        self._store, self._cache, self._saved, self._clock = store, cache, saved, clock

    def step(self) -> bool:
        """Returns whether the scheduler may lead now. If not, call this again later."""
        saved = self._saved.state
        with self._cache.current(fresh=False) as cache:
            looks_different = _is_behind(cache, saved) or _differs(cache, saved)
        # Without a fresh read, a lagging ZooKeeper member would look like a store that went back.
        with self._cache.current(fresh=looks_different) as cache:
            if not cache.cluster or cache.cluster.id != saved.cluster:
                return False
            if not looks_different and (_is_behind(cache, saved) or _differs(cache, saved)):
                return False  # The store changed between the two reads.
            commits = self._repair_commits(cache, saved)
            epoch, writes, tokens = cache.epoch, cache.writes, _fingerprints(cache)
            authority = _authority(cache) or saved.authority
        if commits:
            with suppress(Conflict):  # Another scheduler is doing the same.
                for commit in commits:
                    self._store.commit(commit)
            return False
        gone = sorted(set(saved.tokens).difference(tokens))
        revoked = _latest_of_each_kind((*saved.revoked, *gone)) if gone else saved.revoked
        self._saved.update(
            epoch=epoch, writes=writes, tokens=tokens, revoked=revoked, authority=authority
        )
        return True

    def _repair_commits(self, cache: StoreCache, saved: State) -> list[list[Operation]]:
        now = self._clock()
        if _is_behind(cache, saved) and not cache.snapshot.restored:
            log.warning("the store has gone back in time; nothing changes until `brake release`")
            return [[Put(layout.RESTORED, layout.EMPTY, None)]]
        revoked = set(saved.revoked)
        returned = sorted(each for each in _credentials(cache) if each.fingerprint in revoked)
        events = [each.describe_return(now) for each in returned]
        authorities = []
        if saved.authority and _has_lost(cache, saved.authority):
            authorities.append(saved.authority)
            events.append(Event(now, "ca", "put back, as the store had lost its latest state"))
        keys = [each.key for each in returned]
        return transactions.commits(cache, authorities, events, keys) if events else []


def _is_behind(cache: StoreCache, saved: State) -> bool:
    """A later epoch starts the count again, because `restore` raises one and resets the other."""
    return cache.writes < saved.writes and cache.epoch <= saved.epoch


def _differs(cache: StoreCache, saved: State) -> bool:
    return _fingerprints(cache) != saved.tokens or _authority(cache) != saved.authority


def _authority(cache: StoreCache) -> Authority | None:
    return cache.table(AUTHORITIES).get("hosts")


def _has_lost(cache: StoreCache, saved: Authority) -> bool:
    stored = _authority(cache)
    return (
        not stored or stored.progress < saved.progress or AUTHORITIES.key("hosts") in cache.corrupt
    )


class _Credential(NamedTuple):
    folder: str
    name: str
    fingerprint: str  # No later record of this name has the same one.

    @property
    def key(self) -> str:
        return layout.key(self.folder, self.name)

    def describe_return(self, now: float) -> Event:
        if self.folder == IDENTITIES.folder:
            return Event(now, "remove-host", "locked out again, as it had returned", host=self.name)
        kind = "token" if self.folder == layout.TOKENS else "join-token"
        return Event(now, kind, f"{self.name} revoked again, as it had returned")


def _credentials(cache: StoreCache) -> Iterator[_Credential]:
    """Leaves out the administrator's token, which schedulers store whenever they join."""
    for name, token in cache.tokens.items():
        if name != ADMIN:
            yield _Credential(layout.TOKENS, name, token.sha256)
    for name, join_token in cache.table(JOIN_TOKENS).items():
        yield _Credential(JOIN_TOKENS.folder, name, f"join:{join_token.sha256}")
    for name, identity in cache.table(IDENTITIES).items():
        yield _Credential(IDENTITIES.folder, name, f"host:{identity.id}")


def _fingerprints(cache: StoreCache) -> tuple[str, ...]:
    return tuple(sorted(each.fingerprint for each in _credentials(cache)))


def _latest_of_each_kind(fingerprints: Iterable[str]) -> tuple[str, ...]:
    """Join tokens expire by the hundred, and must not push the others out."""
    by_kind = defaultdict[str, list[str]](list)
    for each in fingerprints:
        by_kind[each.rpartition(":")[0]].append(each)
    return tuple(each for kind in by_kind.values() for each in kind[-_KEPT_REVOCATIONS:])
