"""The controller that makes the counts of autoscaled services follow their load."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from math import inf

from msgspec.structs import replace

from serviced_sched.agent.leader.commands import NO_CHANGE
from serviced_sched.agent.leader.commands import Decision as Writes
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.agent.leader.prometheus import QueryPoller
from serviced_sched.agent.leader.rounds import Rounds
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.autoscale import (
    BLOCKED_STATES,
    NOT_MEASURED,
    AutoscaleState,
    AutoscaleStatus,
)
from serviced_sched.model.brake import brakes
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.service import Service
from serviced_sched.operations import services
from serviced_sched.operations.operation import ClusterView
from serviced_sched.placement.usage.quotas import limits_of
from serviced_sched.planning.autoscale.decide import NO_TREND, Decision, Trend, decide
from serviced_sched.planning.autoscale.load import (
    Obstacle,
    ReadyTimes,
    find_load,
    revise_ready_times,
)
from serviced_sched.planning.autoscale.obstacles import limit_to_quota, why_left_alone, why_pending
from serviced_sched.planning.autoscale.room import limit_to_room
from serviced_sched.planning.quotas import demand_of
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.interface import Operation

_INTERVAL = 2.0  # between two rounds over all autoscaled services
# A round takes several steps if need be, so that it never holds up planning for long. A step looks
# at this many instances, and a commit or a search counts as the second number.
_WORK_PER_STEP, _SLOW_WORK = 2000, 200
_PAUSE_IN_ROUND = 0.05
_RETRY_WITHOUT_ROOM = 10.0
# The stored status must have been wrong for this long, so that a wavering load writes little.
_STATUS_DELAY = 20.0
_EPISODE_GAP = 600.0  # An obstacle that returns sooner than this makes no new event.
# These follow from a command, so they are shown at once.
_COMMANDED_STATES: frozenset[AutoscaleState] = frozenset(("inactive", "held"))


@dataclass
class _Tracked:
    """What this leader knows about one autoscaled service."""

    status: AutoscaleStatus = NOT_MEASURED  # as it is stored
    wrong_since: float | None = None
    trend: Trend = NO_TREND
    no_room: tuple[float, Obstacle] | None = None  # when a search last found none, and why
    ready_times: ReadyTimes = field(default_factory=dict)
    last_in_state: dict[AutoscaleState, float] = field(default_factory=dict)


class Autoscaler(Controller):
    """Changes a count by running `scale`, and stores a status that says why it does not."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        snapshot = leader.cache.snapshot
        self._queries = QueryPoller(leader.background.queries)
        self._waiting = dict(snapshot.waiting)
        self._tracked = {key: _Tracked() for key, s in snapshot.services.items() if s.autoscale}
        for key, status in snapshot.autoscaling.items():
            self._tracked[key] = _Tracked(status, last_in_state={status.state: leader.now})
        self._rounds = Rounds(_INTERVAL, self._tracked.keys)
        self._work = 0
        self._demands: dict[str, Counter[str]] = {}  # by app, until the next step or commit

    def notice(self, changes: Changes) -> None:
        for key, service in changes.of(records.SERVICES).items():
            if service and service.autoscale:
                self._tracked.setdefault(key, _Tracked())
        for key, waiting in changes.of(records.WAITING).items():
            self._waiting.pop(key, None)
            if waiting:
                self._waiting[key] = waiting

    def max_sleep(self, now: float) -> float:
        if self._rounds.left and not self.leader.is_paused:
            return _PAUSE_IN_ROUND
        return _INTERVAL if self._tracked else inf

    def step(self, now: float) -> None:
        if not (due := self._rounds.due(now)):
            return
        braked_pools, self._work, self._demands = brakes(self.leader.view.snapshot), 0, {}
        while due and self._work < _WORK_PER_STEP:
            key = due.popleft()
            service, self._work = self.leader.view.snapshot.services.get(key), self._work + 1
            if not (service and service.autoscale) or service.state == "removed":
                self._forget(key)
            elif obstacle := why_left_alone(service, braked_pools):
                self._tracked[key].trend = NO_TREND
                self._queries.forget(key)
                self._show(key, obstacle, now)
            else:
                self._follow_load(service, now)

    def _forget(self, key: str) -> None:
        del self._tracked[key]
        self._queries.forget(key)
        self.leader.writer.queue_records({records.AUTOSCALING.key(key): None})

    def _follow_load(self, service: Service, now: float) -> None:
        key, view = service.key, self.leader.view
        assignments = view.state.ledger.assignments_of(key)
        self._work += len(assignments)
        decision = self._decide(service, assignments, now)
        if decision.instances != service.instances:
            obstacle = self._change_count(service, decision, now)
        else:
            obstacle = Obstacle(decision.state, decision.reason)
            if decision.state in ("steady", "measuring", "at-max"):
                waiting = self._waiting.get(key, ())
                obstacle = why_pending(view.snapshot, service, assignments, waiting) or obstacle
        if obstacle:
            self._show(key, obstacle, now)

    def _decide(self, service: Service, assignments: list[Assignment], now: float) -> Decision:
        assert service.autoscale
        snapshot, tracked, answer = self.leader.view.snapshot, self._tracked[service.key], None
        if query := service.autoscale.query:
            answer = self._queries.poll(service.key, snapshot.settings.prometheus_url, query, now)
        samples = self.leader.background.samples({each.host for each in assignments})
        tracked.ready_times = revise_ready_times(tracked.ready_times, snapshot, assignments, now)
        load = find_load(snapshot, service, assignments, tracked.ready_times, samples, answer, now)
        decision = decide(service, load, tracked.trend, now)
        tracked.trend = decision.trend
        return decision

    def _change_count(self, service: Service, decision: Decision, now: float) -> Obstacle | None:
        """Returns why the count cannot change, if so."""
        assert isinstance(service.instances, int)
        key, old = service.key, service.instances
        new, reason = decision.instances, decision.reason
        if new > old >= service.min_instances:
            added, obstacle = self._limit_step_up(service, new - old, now)
            if not added:
                return obstacle
            new, reason = old + added, f"{reason}; {obstacle.reason}" if obstacle else reason
        # A rise ends the step, so that its instances are placed before another service seeks room.
        self._work += _WORK_PER_STEP if new > old else _SLOW_WORK
        message = f"from {old} to {new}: {reason}"
        status = AutoscaleStatus("steady", "", message, now)
        try:
            is_stored = self.leader.writer.commit_with_command(
                records.AUTOSCALING.key(key),
                status,
                Event(now, "autoscale", message, key),
                partial(self._scale, service, new, now),
            )
        except (BadInput, Blocked) as error:
            return Obstacle("refused", str(error))
        # If an operator's command came first, the next round decides again.
        if is_stored:
            self._tracked[key].status, self._tracked[key].wrong_since = status, None
            self._demands = {}
            self.leader.catch_up(fresh=True)
        return None

    def _limit_step_up(
        self, service: Service, added: int, now: float
    ) -> tuple[int, Obstacle | None]:
        """Returns how many instances the quota and the hosts allow, and why if that is not all."""
        view, tracked, over_quota = self.leader.view, self._tracked[service.key], None
        if limits_of(view.snapshot, service.app):
            demand = self._demand_of(service.app)
            added, over_quota = limit_to_quota(view.snapshot, service, demand, added)
            if not added:
                return 0, over_quota
        if tracked.no_room and 0 <= now - tracked.no_room[0] < _RETRY_WITHOUT_ROOM:
            return 0, tracked.no_room[1]
        self._work += _SLOW_WORK
        added, no_room = limit_to_room(view.state, service.key, added)
        tracked.no_room = (now, no_room) if no_room and not added else None
        return added, no_room or over_quota

    def _demand_of(self, app: str) -> Counter[str]:
        if app not in self._demands:
            self._work += _SLOW_WORK
            self._demands[app] = demand_of(self.leader.view.state.ledger, app)
        return self._demands[app]

    def _scale(self, service: Service, instances: int, now: float, along: list[Operation]) -> bool:
        """Returns False if an operator's command came first.

        The command's own event is left out, or autoscaling would crowd operators' commands out of
        their log. So are its changes to schedules, since only a manual command overrides those.
        """
        stored: list[Service] = []

        def run_command(latest: StoreCache) -> Writes:
            if latest.snapshot.services.get(service.key) != service:
                return NO_CHANGE
            request = services.ScaleRequest(service.key, instances, skip_warnings=True)
            change = services.scale(ClusterView(latest.snapshot, now), request)
            stored.extend(each for each in change.records if isinstance(each, Service))
            return stored, ()

        return self.leader.commands.commit(run_command, along) and bool(stored)

    def _show(self, key: str, shown: Obstacle, now: float) -> None:
        """Stores the status once it has lasted, with an event if it begins an obstacle."""
        tracked, (state, reason) = self._tracked[key], shown
        status = replace(tracked.status, state=state, reason=reason)
        if status == tracked.status:
            tracked.wrong_since, tracked.last_in_state[state] = None, now
            return
        if tracked.wrong_since is None or tracked.wrong_since > now:
            tracked.wrong_since = now
        is_commanded = not _COMMANDED_STATES.isdisjoint((state, tracked.status.state))
        is_first_result = tracked.status.state == "measuring" and state not in BLOCKED_STATES
        if not (is_commanded or is_first_result or now - tracked.wrong_since >= _STATUS_DELAY):
            return
        is_new = now - tracked.last_in_state.get(state, -inf) > _EPISODE_GAP
        if is_new and state in BLOCKED_STATES:
            self.leader.writer.events.append(Event(now, "autoscale", f"{state}: {reason}", key))
        tracked.last_in_state[state] = now
        tracked.status, tracked.wrong_since = status, None
        self.leader.writer.queue_records({records.AUTOSCALING.key(key): status})
