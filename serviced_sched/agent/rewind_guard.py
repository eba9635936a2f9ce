"""Lets a scheduler notice that the store has gone back to before what the scheduler has seen."""

import logging
from collections.abc import Callable
from contextlib import suppress

from serviced_sched.agent.saved_state import SavedState, State
from serviced_sched.model.access import ADMIN
from serviced_sched.model.events import Event
from serviced_sched.store import layout, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Operation, Put, Store

log = logging.getLogger(__name__)

_KEPT_REVOCATIONS = 1000


class RewindGuard:
    """Sets the brake on a store that has gone back, and revokes again the tokens that returned."""

    def __init__(
        self, store: Store, cache: StoreCache, saved: SavedState, clock: Callable[[], float]
    ) -> None:
        self._store, self._cache, self._saved, self._clock = store, cache, saved, clock

    def step(self) -> bool:
        """Returns whether the scheduler may lead now. If not, call this again later."""
        saved = self._saved.state
        with self._cache.current(fresh=False) as cache:
            looks_different = _is_behind(cache, saved) or _token_hashes(cache) != saved.tokens
        # Without a fresh read, a lagging ZooKeeper member would look like a store that went back.
        with self._cache.current(fresh=looks_different) as cache:
            if not cache.cluster or cache.cluster.id != saved.cluster:
                return False
            if not looks_different and (
                _is_behind(cache, saved) or _token_hashes(cache) != saved.tokens
            ):
                return False  # The store changed between the two reads.
            commits = self._repair_commits(cache, saved)
            epoch, writes, tokens = cache.epoch, cache.writes, _token_hashes(cache)
        if commits:
            with suppress(Conflict):  # Another scheduler is doing the same.
                for commit in commits:
                    self._store.commit(commit)
            return False
        gone = sorted(set(saved.tokens).difference(tokens))
        revoked = (*saved.revoked, *gone)[-_KEPT_REVOCATIONS:]
        self._saved.update(epoch=epoch, writes=writes, tokens=tokens, revoked=revoked)
        return True

    def _repair_commits(self, cache: StoreCache, saved: State) -> list[list[Operation]]:
        now = self._clock()
        if _is_behind(cache, saved) and not cache.snapshot.restored:
            log.warning("the store has gone back in time; nothing changes until `brake release`")
            return [[Put(layout.RESTORED, layout.EMPTY, None)]]
        returned = set(saved.revoked).intersection(_token_hashes(cache))
        names = sorted(name for name, token in cache.tokens.items() if token.sha256 in returned)
        events = [
            Event(now, "token", f"{name} revoked again, as it had returned") for name in names
        ]
        keys = [layout.key(layout.TOKENS, name) for name in names]
        return transactions.commits(cache, [], events, keys) if names else []


def _is_behind(cache: StoreCache, saved: State) -> bool:
    """A later epoch starts the count again, because `restore` raises one and resets the other."""
    return cache.writes < saved.writes and cache.epoch <= saved.epoch


def _token_hashes(cache: StoreCache) -> tuple[str, ...]:
    """Leaves out the administrator's token, which schedulers store whenever they join."""
    return tuple(sorted(token.sha256 for name, token in cache.tokens.items() if name != ADMIN))
