"""A scheduler's check that the store has not gone back behind what the scheduler has seen."""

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
        """Returns whether the scheduler may lead now. If not, it is to call this again."""
        known = self._saved.state
        with self._cache.current(fresh=False) as cache:
            is_in_doubt = _is_behind(cache, known) or _tokens(cache) != known.tokens
        # A ZooKeeper member that lags would otherwise pass for a store that has gone back.
        with self._cache.current(fresh=is_in_doubt) as cache:
            if not cache.cluster or cache.cluster.id != known.cluster:
                return False
            if not is_in_doubt and (_is_behind(cache, known) or _tokens(cache) != known.tokens):
                return False  # it changed between the two readings
            commits = self._repairs(cache, known)
            epoch, writes, tokens = cache.epoch, cache.writes, _tokens(cache)
        if commits:
            with suppress(Conflict):  # another scheduler is doing the same
                for commit in commits:
                    self._store.commit(commit)
            return False
        gone = sorted(set(known.tokens).difference(tokens))
        revoked = (*known.revoked, *gone)[-_KEPT_REVOCATIONS:]
        self._saved.update(epoch=epoch, writes=writes, tokens=tokens, revoked=revoked)
        return True

    def _repairs(self, cache: StoreCache, known: State) -> list[list[Operation]]:
        now = self._clock()
        if _is_behind(cache, known) and not cache.snapshot.restored:
            log.warning("the store has gone back in time; nothing changes until `brake release`")
            return [[Put(layout.RESTORED, layout.EMPTY, None)]]
        returned = set(known.revoked).intersection(_tokens(cache))
        names = sorted(name for name, token in cache.tokens.items() if token.sha256 in returned)
        news = [Event(now, "token", f"{name} revoked again, as it had returned") for name in names]
        keys = [layout.key(layout.TOKENS, name) for name in names]
        return transactions.commits(cache, [], news, keys) if names else []


def _is_behind(cache: StoreCache, known: State) -> bool:
    """A later epoch starts the count again, because `restore` raises one and resets the other."""
    return cache.writes < known.writes and cache.epoch <= known.epoch


def _tokens(cache: StoreCache) -> tuple[str, ...]:
    """The schedulers store the administrator's token themselves whenever they join."""
    return tuple(sorted(token.sha256 for name, token in cache.tokens.items() if name != ADMIN))
