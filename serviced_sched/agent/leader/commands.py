"""The intents that the leader changes as an operator would, but under its fence."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.job import Job
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import Service
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.operations import schedules as firing
from serviced_sched.operations.cron import following
from serviced_sched.planning import versions
from serviced_sched.store import transactions, upgrade
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict

Decision = tuple[Sequence[transactions.Record], Sequence[Event]]

_NOTHING: Decision = (), ()
_ATTEMPTS = 5  # in one step, while operators keep getting in first


class LeaderCommands:
    """For one term."""

    def __init__(self, term: Term, cache: StoreCache) -> None:
        self._term, self._cache = term, cache
        self._schedules: Mapping[str, Schedule] | None = None
        self._times: dict[Schedule, float] = {}  # of each one's next occurrence
        self._soonest = inf

    def roll_forward(self, *, only_revisions: bool = False) -> None:
        """Turns a staged change into ordinary records."""
        fresh = False
        while self._cache.overlay.is_pending:
            with self._cache.current(fresh=fresh) as latest:
                versions = dict(latest.versions)
                steps = list(
                    latest.overlay.rolling_forward(versions, only_revisions=only_revisions)
                )
            with suppress(Conflict):  # someone else is at it too
                for step in steps:
                    self._term.commit(step)
                return
            fresh = True

    def raise_format(self, now: float) -> None:
        """Does nothing while some agent is not known to read the current format."""
        for fresh in (False, True):  # the cheap reading is enough to tell that it is too early
            with self._cache.current(fresh=fresh) as latest:
                if hosts_to_upgrade(latest.snapshot, latest.agents):
                    return
                batches = upgrade.commits(latest, now) if fresh else []
        with suppress(Conflict):  # an operator was quicker; the next step tries again
            for batch in batches:
                self._term.commit(batch)

    def roll_back(self, planned_on: Service, service: Service, now: float) -> None:
        news = Event(now, "rollback", versions.describe(service), service.key)

        def decide(latest: StoreCache) -> Decision:
            is_unchanged = latest.snapshot.services.get(service.key) == planned_on
            return ([service], [news]) if is_unchanged else _NOTHING

        self._command(decide)

    def record_builds(self, services: Sequence[Service]) -> None:
        """Each differs from the stored service in its build alone, unless that has changed."""

        def decide(latest: StoreCache) -> Decision:
            stored = latest.snapshot.services.get
            return [s for s in services if stored(s.key) == replace(s, reported_build="")], []

        if services:
            self._command(decide)

    def store_plan(self, job: Job) -> None:
        plan = {"moves": job.moves, "planned": job.planned}
        self._command(lambda latest: ([replace(latest.snapshot.jobs[job.id], **plan)], []))

    def fire_schedules(self, schedules: Mapping[str, Schedule], now: float) -> bool:
        """Returns whether any was due. Give the same mapping for as long as none changes."""
        if schedules is not self._schedules:
            known, self._schedules = self._times, schedules
            self._times = {s: known.get(s) or following(s, s.handled) for s in schedules.values()}
            self._soonest = min(self._times.values(), default=inf)
        if now < self._soonest:
            return False
        for _ in range(_ATTEMPTS):
            with self._cache.current() as latest:
                stored = latest.snapshot.schedules.values()
                due = firing.all_due((s for s in stored if self._times.get(s, now) <= now), now)
            if not due:  # the last reading has also taken in what was fired
                break
            for time, schedule in due:
                if not self._fire(schedule, time, now):
                    break  # so that no later one overtakes it
        return True

    def _fire(self, schedule: Schedule, time: float, now: float) -> bool:
        def decide(too_large: str, latest: StoreCache) -> Decision:
            if latest.snapshot.schedules.get(schedule.name) != schedule:
                return _NOTHING
            if too_large:
                return firing.noted(schedule, time, now, "failed", too_large)
            return firing.fire(latest.snapshot, latest.tokens, schedule, time, now)

        try:
            return self._command(partial(decide, ""))
        except BadInput as error:
            return self._command(partial(decide, str(error)))

    def _command(self, decide: Callable[[StoreCache], Decision]) -> bool:
        """False if an operator was quicker, so that it has to be decided again."""
        with self._cache.current() as latest:
            records, events = decide(latest)
            batches = transactions.commits(latest, records, events) if records else []
        try:
            for batch in batches:
                self._term.commit(batch)
        except Conflict:
            return False
        return True
