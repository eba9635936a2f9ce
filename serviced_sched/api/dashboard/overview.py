"""Summarises the whole cluster for the dashboard, and caches the summary.

The cache keeps the cost low, however many dashboards are open. Nothing is computed until someone
asks, and nothing is computed again until its inputs have changed. Even then each part waits in
proportion to what it last cost, because this process may be the leader.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from serviced_sched.api.dashboard.assessment import Assessor
from serviced_sched.api.dashboard.cpu_budget import Clock, CpuBudget
from serviced_sched.model import api
from serviced_sched.model.control_plane import ControlPlane
from serviced_sched.model.events import Event, EventPage
from serviced_sched.model.names import parent_key, service_key, split_key
from serviced_sched.model.quoted_output import hide_quotes
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.jobs import jobs_report
from serviced_sched.operations.listings.instances import iter_instances
from serviced_sched.operations.listings.rows import brake_report, event_row, slot_with_reason
from serviced_sched.operations.listings.views import Views, ViewsFactory
from serviced_sched.placement.usage.quotas import with_default_size
from serviced_sched.store import event_log
from serviced_sched.store.cache import StoreCache

MAX_JOBS = MAX_EVENTS = 50
_READY, _FAILING, _OTHER = range(3)

OVERVIEW_SHARE = 0.04  # of one core, while the cluster keeps changing

_Row = TypeVar("_Row", api.OverviewService, api.PendingGroup, api.JobRow)


class Overview:
    """The summary of the whole cluster, which is computed once and then filtered for each token."""

    def __init__(self, views: Views, event_pages: Mapping[str, EventPage]) -> None:
        snapshot = views.snapshot
        self._event_pages, self._brake = event_pages, brake_report(snapshot)
        self._hosts = [_host_summary(snapshot, row) for row in views.hosts()]
        self._services = [_service_summary(snapshot, row) for row in views.services()]
        self._pending_groups = list(_pending_groups(views, self._services))
        self._jobs = sorted(jobs_report(snapshot), key=_job_order)

    def for_apps(self, apps: Collection[str]) -> api.OverviewRows:
        """Returns the rows of these apps, or of all apps if none is given."""

        def is_visible(key: str) -> bool:
            return not apps or split_key(key)[0] in apps

        def visible_rows(rows: list[_Row]) -> list[_Row]:
            return [row for row in rows if not apps or row["app"] in apps]

        def filter_host(host: api.OverviewHost) -> api.OverviewHost:
            return {
                **host,
                "services": {k: n for k, n in host["services"].items() if is_visible(k)},
            }

        events = (event for event in _newest_events(self._event_pages) if is_visible(event.service))
        return {
            "brake": self._brake,
            "hosts": list(map(filter_host, self._hosts)) if apps else self._hosts,
            "services": visible_rows(self._services),
            "pending": visible_rows(self._pending_groups),
            "jobs": visible_rows(self._jobs)[:MAX_JOBS],
            "events": list(map(event_row, islice(events, MAX_EVENTS))),
        }


class OverviewResult(NamedTuple):
    tag: str  # changes when the content does
    lag: float  # the content is out of date by at most this many seconds
    content: api.OverviewContent


class OverviewCache:
    def __init__(
        self,
        cache: StoreCache,
        views_factory: ViewsFactory,
        clock: Clock = time.monotonic,
        control_plane: Callable[[], ControlPlane] = ControlPlane,
    ) -> None:
        self._control_plane = control_plane
        self._cache, self._views_factory, self._clock = cache, views_factory, clock
        self._budget, self._assessor = CpuBudget(OVERVIEW_SHARE, clock), Assessor(clock)
        self._lock = threading.Lock()
        self._inputs: object = None
        self._current_at = clock()
        self._overview: Overview | None = None
        # The rows for each set of apps, with and without values, and their hash.
        self._rows_by_apps: dict[tuple[tuple[str, ...], bool], tuple[str, api.OverviewRows]] = {}

    def assessment(self, snapshot: Snapshot) -> api.Assessment | None:
        """Returns the latest assessment, and starts a new one if one is due."""
        with self._lock:
            return self._assessor.latest(snapshot, self._control_plane())

    def overview(self, apps: tuple[str, ...], sees_values: bool = True) -> OverviewResult:
        """Returns the overview as a token that is limited to these apps may see it."""
        # The lock also covers reading the cluster, or an older snapshot could replace a newer one.
        with self._lock:
            with self._cache.current() as cache:
                snapshot, pages = cache.snapshot.fork(), dict(cache.event_pages)
                leader, corrupt = cache.leader, len(cache.corrupt)
            inputs, now = (_overview_inputs(snapshot), pages), self._clock()
            if self._overview and inputs == self._inputs:
                self._current_at = now
            elif not self._overview or self._budget.is_due:
                with self._budget.spending():
                    self._overview = Overview(self._views_factory.make_views(snapshot), pages)
                self._inputs, self._current_at, self._rows_by_apps = inputs, now, {}
            if (apps, sees_values) not in self._rows_by_apps:
                content = self._overview.for_apps(apps)
                # This comes before the hash, against which a viewer could test guesses.
                content = content if sees_values else hide_quotes(content)
                self._rows_by_apps[apps, sees_values] = _hash(content), content
            digest, rows = self._rows_by_apps[apps, sees_values]
            leader_name, corrupt = leader.name if leader else None, 0 if apps else corrupt
            latest = None if apps else self._assessor.latest(snapshot, self._control_plane())
            lag = round(max(0.0, now - self._current_at), 1)
        rest = {"leader": leader_name, "corrupt": corrupt, "assessment": latest}
        return OverviewResult(
            _hash((digest, rest)),
            lag,
            {"leader": leader_name, "corrupt": corrupt, "assessment": latest, **rows},
        )


def _host_summary(snapshot: Snapshot, row: api.HostRow) -> api.OverviewHost:
    counts: dict[str, list[int]] = {}
    document, reachable = snapshot.host_assignments.get(row["name"]), row["state"] != "unreachable"
    assignments = document.assignments if document else ()
    for assignment in assignments:
        if assignment.takes_room:
            report, condition = snapshot.report(assignment), _OTHER
            if reachable and assignment.goal != "stop":
                condition = _FAILING if report.is_failing else _READY if report.ready else _OTHER
            counts.setdefault(parent_key(assignment.service), [0, 0, 0])[condition] += 1
    return {
        "name": row["name"],
        "state": row["state"],
        "lost": row["lost"],
        "pool": row["pool"],
        "capacity": row["capacity"],
        "reserved": row["reserved"],
        "pressure": row["pressure"],
        "zone": row["labels"].get("zone"),
        "services": counts,
    }


def _service_summary(snapshot: Snapshot, row: api.ServiceRow) -> api.OverviewService:
    service = with_default_size(
        snapshot, snapshot.services[service_key(row["app"], row["service"])]
    )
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
        "batch": row["batch"],
        "cpu": to_cores(service.cpu),
        "memory": service.memory,
        "rollout": {"done": update.done, "total": update.total} if update else None,
    }


def _pending_groups(
    views: Views, services: list[api.OverviewService]
) -> Iterator[api.PendingGroup]:
    """Yields one row for all of a service's instances that wait for the same reason."""
    keys = [service_key(row["app"], row["service"]) for row in services if not row["settled"]]
    keys += sorted(key for key, service in views.snapshot.services.items() if service.run)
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
    """Sorts running jobs first, then other open jobs, and then ended jobs, newest first."""
    ended = job["ended"]
    return job["state"] != "running", ended is not None, -ended if ended else job["submitted"]


def _newest_events(pages: Mapping[str, EventPage]) -> Iterator[Event]:
    rings = (reversed(event_log.pages_of(pages, source)) for source in event_log.SOURCES)
    backwards = [(event for page in ring for event in reversed(page.events)) for ring in rings]
    return merge(*backwards, key=attrgetter("time"), reverse=True)


def _overview_inputs(snapshot: Snapshot) -> object:
    """Returns what the overview depends on, which leaves out the load in the hosts' reports.

    Records are immutable and shared between snapshots, so comparing these is mostly by identity.
    """
    assignments = {host: report.assignments for host, report in snapshot.reports.items()}
    return replace(snapshot, reports={}), assignments, _lost_hosts(snapshot)


def _lost_hosts(snapshot: Snapshot) -> list[str]:
    """Returns the lost hosts. Any report, even with nothing new, takes a host off this list."""
    return [
        name
        for name, host in snapshot.hosts.items()
        if not host.reachable and snapshot.is_lost(name)
    ]


def _hash(content: object) -> str:
    return sha256(msgspec.json.encode(content)).hexdigest()[:24]
