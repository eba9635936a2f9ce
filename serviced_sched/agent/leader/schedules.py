"""The controller that runs each schedule's command when it is due."""

from functools import partial
from math import inf

from serviced_sched.agent.leader.commands import NO_CHANGE, Decision
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.errors import BadInput
from serviced_sched.model.schedule import Schedule
from serviced_sched.operations import schedule_runs
from serviced_sched.operations.cron import next_occurrence
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes

_ATTEMPTS = 5  # in one step, while operators' commands keep coming first


class ScheduleRunner(Controller):
    """Runs all due schedules before planning, so that a missed stop and start restart nothing."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._next_times: dict[Schedule, float] = {}
        self._soonest = inf
        self._has_changes = True

    def notice(self, changes: Changes) -> None:
        self._has_changes |= records.SCHEDULES in changes.kinds

    def step(self, now: float) -> None:
        if self._has_changes:
            self._update_next_times()
        if now >= self._soonest:
            self._run_due(now)
            self.leader.catch_up()

    def _update_next_times(self) -> None:
        known, stored = self._next_times, self.leader.view.snapshot.schedules.values()
        self._next_times = {s: known.get(s) or next_occurrence(s, s.handled) for s in stored}
        self._soonest = min(self._next_times.values(), default=inf)
        self._has_changes = False

    def _run_due(self, now: float) -> None:
        for _ in range(_ATTEMPTS):
            with self.leader.cache.current() as latest:
                stored = latest.snapshot.schedules.values()
                candidates = (s for s in stored if self._next_times.get(s, now) <= now)
                due = schedule_runs.find_due(candidates, now)
            if not due:  # This last read has also brought the stored commands into the cache.
                return
            for time, schedule in due:
                if not self._run(schedule, time, now):
                    break  # Start again, so that no later schedule runs before this one.

    def _run(self, schedule: Schedule, time: float, now: float) -> bool:
        """Returns False if an operator's command came first."""

        def decide(store_error: str, latest: StoreCache) -> Decision:
            if latest.snapshot.schedules.get(schedule.name) != schedule:
                return NO_CHANGE
            if store_error:
                return schedule_runs.record_outcome(schedule, time, now, "failed", store_error)
            return schedule_runs.fire(latest.snapshot, latest.tokens, schedule, time, now)

        try:
            return self.leader.commands.commit(partial(decide, ""))
        except BadInput as error:  # The change is too large to store.
            return self.leader.commands.commit(partial(decide, str(error)))
