"""Lets a scheduler notice that the store has gone back to before what the scheduler has seen."""

import logging
from collections.abc import Callable
from contextlib import suppress

from serviced_sched.agent.saved_state import SavedState, State
from serviced_sched.model.access import ADMIN
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority
from serviced_sched.store import layout, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Operation, Put, Store, StoreUnavailable
from serviced_sched.store.records import AUTHORITIES, IDENTITIES, JOIN_TOKENS, keys_of_member

log = logging.getLogger(__name__)

_KEPT_REVOCATIONS = 1000  # of tokens, and of join tokens
_JOIN_MARK = "join:"


class RewindGuard:
    """Sets the brake on a store that has gone back, and takes away the access that has returned.

    That is tokens, join tokens, removed hosts, and a CA that had been replaced.
    """

    def __init__(
        self, store: Store, cache: StoreCache, saved: SavedState, clock: Callable[[], float]
    ) -> None:
        self._store, self._cache, self._saved, self._clock = store, cache, saved, clock

    def step(self) -> bool:
        """Returns whether the scheduler may lead now. If not, call this again later."""
        saved = self._saved.state
        with self._cache.current(fresh=False) as cache:
            looks_different = _differs(cache, saved)
        # Without a fresh read, a lagging ZooKeeper member would look like a store that went back.
        with self._cache.current(fresh=looks_different) as cache:
            if not cache.cluster or cache.cluster.id != saved.cluster:
                return False
            if not looks_different and _differs(cache, saved):
                return False  # The store changed between the two reads.
            commits = self._repair_commits(cache, saved)
            epoch, writes, tokens = cache.epoch, cache.writes, _token_hashes(cache)
            authority = _stored_authority(cache) or saved.authority
        if commits:
            with suppress(Conflict):  # Another scheduler is doing the same.
                for commit in commits:
                    self._store.commit(commit)
            return False
        gone = sorted(set(saved.tokens).difference(tokens))
        revoked = _keep_latest((*saved.revoked, *gone)) if gone else saved.revoked
        self._saved.update(
            epoch=epoch, writes=writes, tokens=tokens, revoked=revoked, authority=authority
        )
        return True

    def check_ca(self) -> None:
        """Raises until `step` has repaired the CA. Call it while the cache is locked.

        A host that got a certificate from a CA that has returned would be locked out by the repair.
        """
        if _repaired_authority(self._cache, self._saved.state):
            raise StoreUnavailable("the store has lost the latest state of the CA; try again")

    def _repair_commits(self, cache: StoreCache, saved: State) -> list[list[Operation]]:
        now = self._clock()
        if _is_behind(cache, saved) and not cache.snapshot.restored:
            log.warning("the store has gone back in time; nothing changes until `brake release`")
            return [[Put(layout.RESTORED, layout.EMPTY, None)]]
        if authority := _repaired_authority(cache, saved):
            authorities = [authority]
            events = [Event(now, "ca", "put back, as the store had lost its latest state")]
        else:
            authority, authorities, events = _stored_authority(cache), [], []
        revoked, keys = set(saved.revoked), []
        for key, digest in sorted(_hashes_by_key(cache).items()):
            if digest in revoked:
                kind, name = key.split("/")
                message = f"{name} revoked again, as it had returned"
                events.append(Event(now, kind.removesuffix("s"), message))
                keys.append(key)
        for name in _returned_hosts(cache, authority):
            events.append(Event(now, "remove-host", "removed again, as it had returned", host=name))
            keys += keys_of_member(name)
        return transactions.commits(cache, authorities, events, keys) if events else []


def _is_behind(cache: StoreCache, saved: State) -> bool:
    """A later epoch starts the count again, because `restore` raises one and resets the other."""
    return cache.writes < saved.writes and cache.epoch <= saved.epoch


def _differs(cache: StoreCache, saved: State) -> bool:
    return (
        _is_behind(cache, saved)
        or _token_hashes(cache) != saved.tokens
        or _stored_authority(cache) != saved.authority
    )


def _stored_authority(cache: StoreCache) -> Authority | None:
    return cache.table(AUTHORITIES).get("hosts")


def _repaired_authority(cache: StoreCache, saved: State) -> Authority | None:
    """Returns what the hosts' authority should be, or None if it is in order."""
    stored = _stored_authority(cache)
    if not saved.authority or not stored or AUTHORITIES.key("hosts") in cache.corrupt:
        return saved.authority
    if stored == saved.authority:
        return None
    if cache.snapshot.restored or _is_behind(cache, saved):
        repaired = stored.merged_with(saved.authority)
    else:  # The cluster may have gone on from a restore while this scheduler was away.
        repaired = stored.with_removed(saved.authority.removed)
    return repaired if repaired != stored else None


def _returned_hosts(cache: StoreCache, authority: Authority | None) -> list[str]:
    if not (authority and authority.removed):
        return []
    identities = cache.table(IDENTITIES).values()
    return sorted(each.name for each in identities if each.id in authority.removed)


def _hashes_by_key(cache: StoreCache) -> dict[str, str]:
    """Leaves out the administrator's token, which schedulers store whenever they join."""
    tokens, join_tokens = cache.tokens.items(), cache.table(JOIN_TOKENS).items()
    return {
        **{layout.key(layout.TOKENS, name): each.sha256 for name, each in tokens if name != ADMIN},
        **{JOIN_TOKENS.key(name): _JOIN_MARK + each.sha256 for name, each in join_tokens},
    }


def _token_hashes(cache: StoreCache) -> tuple[str, ...]:
    return tuple(sorted(_hashes_by_key(cache).values()))


def _keep_latest(revoked: tuple[str, ...]) -> tuple[str, ...]:
    """Join tokens expire by the hundred, and must not push the others out."""
    join_tokens = [each for each in revoked if each.startswith(_JOIN_MARK)]
    tokens = [each for each in revoked if not each.startswith(_JOIN_MARK)]
    return (*tokens[-_KEPT_REVOCATIONS:], *join_tokens[-_KEPT_REVOCATIONS:])
