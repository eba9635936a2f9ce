"""Defines a controller, which is one task of the leader, and what all controllers share.

To add a task, write a subclass of `Controller`, and list it in `CONTROLLERS` in `cycle.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor
from math import inf
from typing import NamedTuple

from serviced_sched.agent.leader.commands import LeaderCommands
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.agent.leader.plan_writer import PlanWriter
from serviced_sched.agent.leader.view import LeaderView
from serviced_sched.model.samples import HostSamples
from serviced_sched.planning.planner import Plan
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.election import Term

LatestSamples = Callable[[Collection[str]], Mapping[str, HostSamples]]


class Background(NamedTuple):
    """What works on other threads than the leader's. It outlasts a term."""

    solver: Executor
    rebalancer: Executor  # It is separate, so that a long search never delays the solver.
    reliever: Executor  # A host that is short of memory cannot wait for either.
    queries: Executor  # for Prometheus
    wake: Callable[[], None]  # makes the leader start its next cycle now
    samples: LatestSamples  # returns what has arrived from these hosts, with no I/O


class Controller(ABC):
    """One task of the leader. A new controller is made for each term, while the cache is locked.

    In each cycle, every controller is given the changes, and then each takes its step in turn.
    """

    # Most controllers take no step while `LeaderContext.is_paused` is true.
    runs_while_paused = False

    def __init__(self, leader: "LeaderContext") -> None:
        self.leader = leader

    def notice(self, changes: Changes) -> None:  # noqa: B027 (a controller may need no changes)
        """Remembers what `step` has to do. It must be quick, and must not write to the store.

        The cache is locked, and already holds the changes. `leader.view` does not hold them yet,
        so it still has the old values. This is also called when nothing has changed.
        """

    @abstractmethod
    def step(self, now: float) -> None:
        """Does the work that is due. Any exception ends the term."""

    @property
    def awaits_reports(self) -> bool:
        """Whether a worker's report should wake the leader at once."""
        return False

    def max_sleep(self, now: float) -> float:
        """Returns how soon the next step is needed, if that is sooner than the usual interval."""
        return inf


class LeaderContext:
    """What the controllers of one term share. Make it while the cache is locked."""

    def __init__(
        self,
        term: Term,
        cache: StoreCache,
        cluster: str,
        metrics: LeaderMetrics,
        background: Background,
        now: float,
    ) -> None:
        self.term, self.cache, self.cluster = term, cache, cluster
        self.metrics, self.background = metrics, background
        self.writer = PlanWriter(term, cache, cluster, metrics)  # for the leader's own records
        self.commands = LeaderCommands(term, cache)  # for records that operators also write
        self.view = LeaderView(cache, self.writer, metrics)
        self.controllers: list[Controller] = []
        self.now = now  # the time of the last `catch_up`
        # While this is true, the leader waits for a worker to offer its host's lost assignments.
        self.awaits_offer = False
        # These two describe the current cycle, for the controllers that come later in it.
        self.plan: Plan | None = None
        self.adopted: dict[str, set[str]] = {}  # by host: the services that were or are on it
        self._subscription = cache.subscribe()

    @property
    def is_paused(self) -> bool:
        """Whether the store may not show what really runs, so that nothing may be planned."""
        return self.view.snapshot.restored or self.awaits_offer

    def catch_up(self, *, fresh: bool = False) -> None:
        """Gives the store's changes to all controllers, and then to the view.

        A controller calls this if later controllers must see what it has just committed.
        """
        with self.cache.current(fresh=fresh) as cache:
            # The cache judged the hosts' absences at this time, so the plan must use it too.
            self.now = cache.liveness.now
            changes = self._subscription.take()
            self.writer.notice(changes, cache.versions)
            for controller in self.controllers:
                controller.notice(changes)
            self.view.notice(changes, cache, self.now)
        self.view.update_planner(self.now)
