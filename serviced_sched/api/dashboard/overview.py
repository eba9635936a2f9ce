"""Summarises the whole cluster for the dashboard, and caches the summary.

The cache makes open dashboards cheap, however many they are. Nothing is computed until someone
asks, nor again until its inputs have changed. Even then each part waits in proportion to what it
last cost, since this process may be the leader's.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from serviced_sched.model import api
from serviced_sched.model.events import Event, EventPage
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import BY_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.jobs import jobs_report
from serviced_sched.operations.listings.instances import iter_instances
from serviced_sched.operations.listings.rows import brake_report, event_row, slot_with_reason
from serviced_sched.operations.listings.views import Views, ViewsFactory
from serviced_sched.operations.rebalance import score_report
from serviced_sched.operations.redundancy import check_report
from serviced_sched.placement.usage.quotas import sized
from serviced_sched.store import event_log
from serviced_sched.store.cache import StoreCache

log = logging.getLogger(__name__)

MAX_JOBS = MAX_EVENTS = 50
_SOLVER_TIME = 1.0  # `check` itself gives the solver longer
_READY, _FAILING, _OTHER = range(3)

# Of one core, while the cluster keeps changing.
OVERVIEW_SHARE = 0.04
ASSESSMENT_SHARE = 0.02
SAVED_UP = 10.0  # seconds of unused share that count, so that a few changes in a row show at once
# An assessment waits for placements to stand still, which is when the leader has time to spare.
LULL = 1.0
LONGEST_WAIT_FOR_LULL = 60.0

Clock = Callable[[], float]
_Row = TypeVar("_Row", api.OverviewService, api.PendingGroup, api.JobRow)


class Overview:
    """Worked out once for the whole cluster, and then cut down for each token."""

    def __init__(self, views: Views, event_pages: Mapping[str, EventPage]) -> None:
        snapshot = views.snapshot
        self._event_pages, self._brake = event_pages, brake_report(snapshot)
        self._hosts = [_host(snapshot, row) for row in views.hosts()]
        self._services = [_service(snapshot, row) for row in views.services()]
        self._pending = list(_pending(views, self._services))
        self._jobs = sorted(jobs_report(snapshot), key=_job_order)

    def within(self, apps: Collection[str]) -> api.OverviewRows:
        """With no apps, all of it."""

        def shows(key: str) -> bool:
            return not apps or split_key(key)[0] in apps

        def own(rows: list[_Row]) -> list[_Row]:
            return [row for row in rows if not apps or row["app"] in apps]

        def cut(host: api.OverviewHost) -> api.OverviewHost:
            return {**host, "services": {k: n for k, n in host["services"].items() if shows(k)}}

        events = (event for event in _latest(self._event_pages) if shows(event.service))
        return {
            "brake": self._brake,
            "hosts": list(map(cut, self._hosts)) if apps else self._hosts,
            "services": own(self._services),
            "pending": own(self._pending),
            "jobs": own(self._jobs)[:MAX_JOBS],
            "events": list(map(event_row, islice(events, MAX_EVENTS))),
        }


def assessment(
    snapshot: Snapshot, now: float, schedulers: Collection[str] = ()
) -> api.AssessmentResult:
    """The expensive part: the score, and `check` by host and by each label that a pool requires."""
    labels = {label for host in snapshot.hosts.values() for label in host.labels}
    labels.update(label for h in snapshot.hosts.values() for label in snapshot.pool(h.pool).labels)
    required = {pool.redundancy for pool in snapshot.pools.values()} & labels - {BY_HOST}
    by_host, *by_labels = (
        check_report(snapshot, now, label, _SOLVER_TIME, schedulers)
        for label in (BY_HOST, *sorted(required))
    )
    return {
        "time": now,
        "score": score_report(snapshot)["score"],
        "redundant": by_host["redundant"],
        "unreserved": by_host["unreserved"],
        "failures": _failures(by_host),
        "labels": {report["by"]: _failures(report) for report in by_labels},
    }


def _failures(report: api.CheckResult) -> list[api.LossSummary]:
    return [
        {
            "lose": failure["lose"],
            "verdict": failure["verdict"],
            "unplaced": failure["unplaced"],
            "blocked_by": failure["blocked_by"],
        }
        for failure in report["failures"]
    ]


def _host(snapshot: Snapshot, row: api.HostRow) -> api.OverviewHost:
    counts: dict[str, list[int]] = {}
    document, reachable = snapshot.host_assignments.get(row["name"]), row["state"] != "unreachable"
    for assignment in document.assignments if document else ():
        if assignment.takes_room:
            report, condition = snapshot.report(assignment), _OTHER
            if reachable and assignment.goal != "stop":
                condition = _FAILING if report.is_failing else _READY if report.ready else _OTHER
            counts.setdefault(assignment.service, [0, 0, 0])[condition] += 1
    return {
        "name": row["name"],
        "state": row["state"],
        "lost": row["lost"],
        "pool": row["pool"],
        "capacity": row["capacity"],
        "reserved": row["reserved"],
        "zone": row["labels"].get("zone"),
        "services": counts,
    }


def _service(snapshot: Snapshot, row: api.ServiceRow) -> api.OverviewService:
    service = sized(snapshot, snapshot.services[service_key(row["app"], row["service"])])
    update = snapshot.status(snapshot.jobs[row["job"]]) if row["job"] else None
    return {
        "app": row["app"],
        "service": row["service"],
        "state": row["state"],
        "wanted": row["wanted"],
        "ready": row["ready"],
        "settled": row["settled"],
        "reason": row["reason"],
        "held": row["held"],
        "stalled": row["stalled"],
        "rolled_back": row["rolled_back"],
        "healthy": row["healthy"],
        "completed": row["completed"],
        "cpu": to_cores(service.cpu),
        "memory": service.memory,
        "rollout": {"done": update.done, "total": update.total} if update else None,
    }


def _pending(views: Views, services: list[api.OverviewService]) -> Iterator[api.PendingGroup]:
    """One row for all of a service's instances that wait for the same reason."""
    keys = (service_key(row["app"], row["service"]) for row in services if not row["settled"])
    for service, summary in views.index.summarise_slots(
        views.snapshot.services[key] for key in keys
    ):
        rows: dict[str, api.PendingGroup] = {}
        for instance in iter_instances(views.index, service.key, summary, ()):
            if (reason := instance.reason) not in rows:
                rows[reason] = {**slot_with_reason(service.key, instance.slot, reason), "count": 0}
            rows[reason]["count"] += 1
        yield from rows.values()


def _job_order(job: api.JobRow) -> tuple[bool, bool, float]:
    """Those that run, the other open ones, and then the latest to end."""
    ended = job["ended"]
    return job["state"] != "running", ended is not None, -ended if ended else job["submitted"]


def _latest(pages: Mapping[str, EventPage]) -> Iterator[Event]:
    rings = (reversed(event_log.pages_of(pages, source)) for source in event_log.SOURCES)
    backwards = [(event for page in ring for event in reversed(page.events)) for ring in rings]
    return merge(*backwards, key=attrgetter("time"), reverse=True)


class OverviewResult(NamedTuple):
    tag: str  # changes when the content does
    lag: float  # the most seconds by which the content may be behind
    content: api.OverviewContent


class CpuBudget:
    """Holds recurring work to a share of the time."""

    def __init__(self, share: float, clock: Clock, spent: Clock = time.thread_time) -> None:
        self._share, self._clock, self._spent = share, clock, spent
        self._due = clock() - SAVED_UP

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        start, spent = max(self._due, self._clock() - SAVED_UP), self._spent()
        try:
            yield
        finally:
            self._due = start + (self._spent() - spent) / self._share


class Assessor:
    """Works on a thread of its own, so that no poll waits for it."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._ration = clock, CpuBudget(ASSESSMENT_SHARE, clock)
        self._seen: object = None
        self._seen_since = self._current_at = clock()
        # The inputs of the last assessment, and its result.
        self._done: tuple[object, api.AssessmentResult | None] = None, None
        self._thread: threading.Thread | None = None

    def latest(self, snapshot: Snapshot, schedulers: Collection[str]) -> api.Assessment | None:
        basis, now = (_placement_basis(snapshot), schedulers), self._clock()
        if basis != self._seen:
            self._seen, self._seen_since = basis, now
        is_busy = self._thread is not None and self._thread.is_alive()
        assessed, result = self._done
        if is_current := basis == assessed:
            self._current_at = now
        elif not is_busy and self._ration.is_due and self._is_good_time(now):
            self._current_at = now
            self._thread = threading.Thread(
                target=self._assess,
                args=(snapshot, schedulers, basis),
                name="assessment",
                daemon=True,
            )
            self._thread.start()
        return {**result, "current": is_current} if result else None

    def _is_good_time(self, now: float) -> bool:
        return now - self._seen_since >= LULL or now - self._current_at >= LONGEST_WAIT_FOR_LULL

    def _assess(self, snapshot: Snapshot, schedulers: Collection[str], basis: object) -> None:
        with self._ration.spending():
            try:
                self._done = basis, assessment(snapshot.fork(), time.time(), schedulers)
            except Exception:
                log.exception("the dashboard's redundancy check failed")
                self._done = basis, None


class OverviewCache:
    def __init__(
        self,
        cache: StoreCache,
        views_factory: ViewsFactory,
        clock: Clock = time.monotonic,
        schedulers: Callable[[], Collection[str]] = frozenset,
    ) -> None:
        self._schedulers = schedulers
        self._cache, self._views_factory, self._clock = cache, views_factory, clock
        self._ration, self._assessor = CpuBudget(OVERVIEW_SHARE, clock), Assessor(clock)
        self._lock = threading.Lock()
        self._basis: object = None
        self._current_at = clock()
        self._overview: Overview | None = None
        # The rows for each set of apps, with their hash.
        self._cuts: dict[tuple[str, ...], tuple[str, api.OverviewRows]] = {}

    def assessment(self, snapshot: Snapshot) -> api.Assessment | None:
        """The latest that has been worked out. Asking starts a new one, if one is due."""
        with self._lock:
            return self._assessor.latest(snapshot, self._schedulers())

    def overview(self, apps: tuple[str, ...]) -> OverviewResult:
        """As a token with these apps may see it."""
        with self._lock:  # from the reading on, or an older one could replace a newer
            with self._cache.current() as cache:
                snapshot, pages = cache.snapshot.fork(), dict(cache.event_pages)
                leader, corrupt = cache.leader, len(cache.corrupt)
            basis, now = (_shown_basis(snapshot), pages), self._clock()
            if self._overview and basis == self._basis:
                self._current_at = now
            elif not self._overview or self._ration.is_due:
                with self._ration.spending():
                    self._overview = Overview(self._views_factory.make_views(snapshot), pages)
                self._basis, self._current_at, self._cuts = basis, now, {}
            if apps not in self._cuts:
                content = self._overview.within(apps)
                self._cuts[apps] = _hash(content), content
            digest, rows = self._cuts[apps]
            leader_name, corrupt = leader.name if leader else None, 0 if apps else corrupt
            latest = None if apps else self._assessor.latest(snapshot, self._schedulers())
            lag = round(max(0.0, now - self._current_at), 1)
        rest = {"leader": leader_name, "corrupt": corrupt, "assessment": latest}
        return OverviewResult(
            _hash((digest, rest)),
            lag,
            {"leader": leader_name, "corrupt": corrupt, "assessment": latest, **rows},
        )


# Records are immutable and shared between snapshots, so comparing these is mostly by identity.


def _shown_basis(snapshot: Snapshot) -> object:
    """A report that only brings a new load changes nothing."""
    assignments = {host: report.assignments for host, report in snapshot.reports.items()}
    return replace(snapshot, reports={}), assignments, _lost(snapshot)


def _placement_basis(snapshot: Snapshot) -> object:
    s = snapshot
    records = s.hosts, s.services, s.host_assignments, s.pools, s.datastores, s.grants
    return records, s.settings, s.restored, _failing_dependencies(snapshot)


def _failing_dependencies(snapshot: Snapshot) -> list[str]:
    """They would hold up the repair of the services that depend on them."""
    services = (service for service in snapshot.services.values() if service.depends_on)
    keys = {key for service in services for key in service.dependencies}
    assignments = (
        (assignment for assignment in snapshot.assignments() if assignment.service in keys)
        if keys
        else ()
    )
    return [assignment.id for assignment in assignments if snapshot.report(assignment).is_failing]


def _lost(snapshot: Snapshot) -> list[str]:
    """Any report from a lost host, even one that says nothing new, shows that it lives."""
    return [
        name
        for name, host in snapshot.hosts.items()
        if not host.reachable and snapshot.is_lost(name)
    ]


def _hash(content: object) -> str:
    return sha256(msgspec.json.encode(content)).hexdigest()[:24]
