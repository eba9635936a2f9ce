"""Makes a scheduler wait for the leader's lock, take it, and run cycles while it holds it."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

from serviced_sched.agent.leader import prometheus
from serviced_sched.agent.leader.controller import Background, LatestSamples
from serviced_sched.agent.leader.cycle import LeaderCycle
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.model.events import Event
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Deposed, Election
from serviced_sched.store.interface import Conflict

log = logging.getLogger(__name__)

# While commands arrive in a rush, the leader puts off its next cycle. Both are in seconds.
_MAX_YIELD = 0.5
_SLEEP_WHILE_YIELDING = 0.01


class Leader:
    """A scheduler's part in leading. Every scheduler has one, whether it leads or not."""

    def __init__(
        self,
        election: Election,
        cache: StoreCache,
        name: str,
        run: str,
        clock: Callable[[], float],
        wake: Callable[[], None],
        executor: Callable[[int, str], Executor],
        samples: LatestSamples,
    ) -> None:
        self.metrics = LeaderMetrics()
        self.is_rushed: Callable[[], bool] = lambda: False  # whether commands are queuing up
        solver, balancer = executor(1, "solver"), executor(1, "balancer")
        reliever = executor(1, "reliever")
        queries = executor(prometheus.THREADS, "prometheus")
        self._background = Background(solver, balancer, reliever, queries, wake, samples)
        self._election, self._cache, self._clock = election, cache, clock
        self._name, self._run = name, run
        self._yielding_since: float | None = None
        self._cycle: LeaderCycle | None = None
        # This stays true when an outage ends the term, so that the loss of the lock is logged.
        self._was_elected = False

    @property
    def is_leading(self) -> bool:
        return self._cycle is not None

    def sleep_time(self, usual: float) -> float:
        """Returns how long the loop may sleep, unless it is woken."""
        if not (cycle := self._cycle):
            return usual
        if self._yielding_since is not None:
            return _SLEEP_WHILE_YIELDING
        return min(usual, cycle.max_sleep(self._clock()))

    def step(self, cluster: str, predecessor: str | None = None) -> None:
        """`predecessor` is an earlier run of this agent that has died, and may hold the lock."""
        self._cache.set_wake_on_reports(True)  # before the poll, so that no report is missed
        self._campaign_or_lead(cluster, predecessor)
        self._cache.set_wake_on_reports(self._cycle is not None and self._cycle.awaits_reports)

    def resign(self) -> None:
        """Another thread may call this during a step, so it leaves the cycle intact."""
        self._cycle, self._was_elected = None, False
        self._election.resign()

    def _campaign_or_lead(self, cluster: str, predecessor: str | None) -> None:
        with self._cache.current(fresh=False) as cache:
            holder = cache.leader.run if cache.leader else None
        if self._was_elected and holder != self._run:
            log.warning("no longer the leader")
            self._end_term()
            self._was_elected = False
        if not self._cycle and holder in (None, self._run, predecessor):
            self._campaign(cluster, predecessor)
        if not self._cycle or self._should_yield():
            return
        try:
            self._cycle.step()
        except Deposed:
            log.warning("no longer the leader: the store refused a write")
            self._end_term()
            self._was_elected = False
        except Conflict as conflict:  # For example, a host returned as it was being marked as lost.
            log.info("planning again: %s", conflict)
            self._end_term()
            self._background.wake()
        except BaseException:
            # The planner's state may be ahead of the store. A new term reads the store again, and
            # its fence rejects any write that is still on its way.
            self._end_term()
            raise

    def _should_yield(self) -> bool:
        """Each cycle rewrites the documents that it touches, so fewer, larger cycles cost less."""
        now = self._clock()
        since = now if self._yielding_since is None else self._yielding_since
        should_yield = self.is_rushed() and 0 <= now - since < _MAX_YIELD
        self._yielding_since = since if should_yield else None
        return should_yield

    def _campaign(self, cluster: str, predecessor: str | None) -> None:
        if term := self._election.campaign(predecessor):
            log.info("leading, in epoch %d", term.epoch)
            self._was_elected = True
            elected = Event(self._clock(), "leader", f"{self._name} leads, in epoch {term.epoch}")
            self._cycle = LeaderCycle(
                term, self._cache, cluster, elected, self.metrics, self._background
            )
            self.metrics.terms.inc()

    def _end_term(self) -> None:
        cycle, self._cycle = self._cycle, None
        if cycle:
            cycle.close()
