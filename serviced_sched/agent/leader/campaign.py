"""The leader loop: stand by, take the lock, then plan and commit under its fence."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

from serviced_sched.agent.leader.background import Balancer, Optimizer
from serviced_sched.agent.leader.cycle import LeaderCycle
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.model.events import Event
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Deposed, Election
from serviced_sched.store.interface import Conflict

log = logging.getLogger(__name__)

_LONGEST_YIELD = 0.5
_YIELDING_REST = 0.01


class Leader:
    def __init__(
        self,
        election: Election,
        cache: StoreCache,
        name: str,
        run: str,
        clock: Callable[[], float],
        wake: Callable[[], None],
        executor: Callable[[int, str], Executor],
    ) -> None:
        self._wake, self._solver = wake, executor(1, "solver")
        self._searcher = executor(1, "balancer")  # so that it delays no solver
        self._election, self._cache, self._clock = election, cache, clock
        self._name, self._run = name, run
        self.meters = LeaderMetrics()
        self.is_rushed: Callable[[], bool] = lambda: False
        self._yielding_since: float | None = None
        self._cycle: LeaderCycle | None = None
        self._was_elected = False  # outlasts a reign that an outage ends, so the loss is logged

    @property
    def is_leading(self) -> bool:
        return self._cycle is not None

    def rest(self, usual: float) -> float:
        """How long the loop may sleep, unless it is woken."""
        cycle = self._cycle
        if cycle and self._yielding_since is not None:
            return _YIELDING_REST
        return cycle.optimizer.rest(self._clock(), usual) if cycle else usual

    def step(self, cluster: str, predecessor: str | None = None) -> None:
        self._cache.heed_reports(True)  # before the poll, so that none falls between
        self._take_turn(cluster, predecessor)
        self._cache.heed_reports(self._cycle is not None and self._cycle.awaits_reports)

    def resign(self) -> None:
        self._cycle, self._was_elected = None, False
        self._election.resign()

    def _take_turn(self, cluster: str, predecessor: str | None) -> None:
        with self._cache.current(fresh=False) as cache:
            holder = cache.leader.run if cache.leader else None
        if self._was_elected and holder != self._run:
            log.warning("no longer the leader")
            self._cycle, self._was_elected = None, False
        if not self._cycle and holder in (None, self._run, predecessor):
            self._campaign(cluster, predecessor)
        if not self._cycle or self._yields():
            return
        try:
            self._cycle.step()
        except Deposed:
            log.warning("no longer the leader: the store refused a write")
            self._cycle, self._was_elected = None, False
        except Conflict as conflict:  # such as a host's return, just as it was being given up
            log.info("planning afresh: %s", conflict)
            self._cycle = None
            self._wake()
        except BaseException:
            # The working state may be ahead of the store. A new term rereads it, and fences off
            # whatever is still on its way.
            self._cycle = None
            raise

    def _yields(self) -> bool:
        """Each cycle rewrites the documents that it touches, so a rush is planned in few."""
        now, since = self._clock(), self._yielding_since
        since = now if since is None else since
        yields = self.is_rushed() and 0 <= now - since < _LONGEST_YIELD
        self._yielding_since = since if yields else None
        return yields

    def _campaign(self, cluster: str, predecessor: str | None) -> None:
        if term := self._election.campaign(predecessor):
            log.info("leading, in epoch %d", term.epoch)
            self._was_elected = True
            news = Event(self._clock(), "leader", f"{self._name} leads, in epoch {term.epoch}")
            optimizer = Optimizer(self._solver, self._wake)
            balancer = Balancer(self._searcher, self._wake)
            self._cycle = LeaderCycle(
                term, self._cache, cluster, news, self.meters, optimizer, balancer
            )
            self.meters.terms.inc()
