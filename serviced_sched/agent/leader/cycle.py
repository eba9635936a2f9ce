"""Runs the leader's cycle: read what has changed, then let each controller take its step."""

from serviced_sched.agent.leader.autoscaler import Autoscaler
from serviced_sched.agent.leader.background import AutoRebalancer, RebalancePlanner
from serviced_sched.agent.leader.controller import Background, Controller, LeaderContext
from serviced_sched.agent.leader.endpoints import EndpointPublisher
from serviced_sched.agent.leader.estimates import UseEstimator
from serviced_sched.agent.leader.maintenance import (
    FormatUpgrade,
    HostAdoption,
    RecordRepair,
    Sweeper,
)
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.agent.leader.network_records import NetworkPublisher
from serviced_sched.agent.leader.planning import PlanCommitter, PlanMaker, PlanRecorder
from serviced_sched.agent.leader.relief import PressureRelief
from serviced_sched.agent.leader.rotation import CARotation
from serviced_sched.agent.leader.runs import RunStarter
from serviced_sched.agent.leader.schedules import ScheduleRunner
from serviced_sched.agent.leader.sessions import SessionExpiry
from serviced_sched.agent.leader.use_history import UseHistorian
from serviced_sched.model.events import Event
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term

# The controllers take their steps in this order, so this is also the order of their writes.
CONTROLLERS: list[type[Controller]] = [
    # These make the store fit to plan on.
    FormatUpgrade,
    RecordRepair,
    HostAdoption,
    # These change what should run, as an operator would. The plan of the same cycle sees it.
    ScheduleRunner,
    RunStarter,
    Autoscaler,
    # These decide.
    PlanMaker,
    PressureRelief,
    AutoRebalancer,
    # These queue their writes, and the last one commits them. Assignments come before the records
    # that send traffic to them.
    PlanRecorder,
    NetworkPublisher,
    EndpointPublisher,
    PlanCommitter,
    # No worker is waiting for these.
    SessionExpiry,
    UseEstimator,
    RebalancePlanner,
    CARotation,
    UseHistorian,
    Sweeper,
]


class LeaderCycle:
    """The leader's work during one term."""

    def __init__(
        self,
        term: Term,
        cache: StoreCache,
        cluster: str,
        elected: Event,
        metrics: LeaderMetrics,
        background: Background,
    ) -> None:
        with cache.current():
            leader = LeaderContext(term, cache, cluster, metrics, background, elected.time)
            leader.controllers += (make(leader) for make in CONTROLLERS)
        leader.view.start_planner()
        leader.writer.events.append(elected)
        self._leader = leader

    @property
    def awaits_reports(self) -> bool:
        return any(controller.awaits_reports for controller in self._leader.controllers)

    def max_sleep(self, now: float) -> float:
        return min(controller.max_sleep(now) for controller in self._leader.controllers)

    def step(self) -> None:
        leader = self._leader
        leader.metrics.start_cycle()
        leader.plan, leader.adopted = None, {}
        leader.catch_up()
        for controller in leader.controllers:
            if controller.runs_while_paused or not leader.is_paused:
                controller.step(leader.now)

    def close(self) -> None:
        """Frees the term's memory now. The controllers and their context refer to each other."""
        self._leader.controllers = []
