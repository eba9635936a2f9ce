"""The cluster at a glance, as JSON: much less than the listings, but of everything."""

from collections.abc import Collection, Iterator, Mapping
from heapq import merge
from itertools import islice
from operator import attrgetter

from serviced_sched.api.balancing import score_report
from serviced_sched.api.jobs import jobs_report
from serviced_sched.api.listings.instance_rows import instances_of
from serviced_sched.api.redundancy import check_report
from serviced_sched.api.views import Json, Views, brake_report, event_row, slot
from serviced_sched.model.events import Event, EventPage
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import BY_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.placement.quotas import sized
from serviced_sched.store import journal

MAX_JOBS = MAX_EVENTS = 50
_SOLVER_TIME = 1.0  # `check` itself gives the solver longer
_HOST_FIELDS = ("name", "state", "lost", "pool", "capacity", "reserved")
_SERVICE_FIELDS = (
    *("app", "service", "state", "wanted", "ready", "settled"),
    *("reason", "held", "stalled", "rolled_back", "healthy", "completed"),
)
_READY, _FAILING, _OTHER = range(3)


class Overview:
    """Worked out once for the whole cluster, and then cut down for each token."""

    def __init__(self, views: Views, event_pages: Mapping[str, EventPage]) -> None:
        snapshot = views.snapshot
        self._event_pages, self._brake = event_pages, brake_report(snapshot)
        self._hosts = [_host(snapshot, row) for row in views.hosts()]
        self._services = [_service(snapshot, row) for row in views.services()]
        self._pending = list(_pending(views, self._services))
        self._jobs = sorted(jobs_report(snapshot), key=_job_order)

    def within(self, apps: Collection[str]) -> Json:
        """With no apps, all of it."""

        def shows(key: str) -> bool:
            return not apps or split_key(key)[0] in apps

        def own(rows: list[Json]) -> list[Json]:
            return [row for row in rows if not apps or row["app"] in apps]

        def cut(host: Json) -> Json:
            return host | {"services": {k: n for k, n in host["services"].items() if shows(k)}}

        events = (event for event in _latest(self._event_pages) if shows(event.service))
        return {
            "brake": self._brake,
            "hosts": list(map(cut, self._hosts)) if apps else self._hosts,
            "services": own(self._services),
            "pending": own(self._pending),
            "jobs": own(self._jobs)[:MAX_JOBS],
            "events": list(map(event_row, islice(events, MAX_EVENTS))),
        }


def assessment(snapshot: Snapshot, now: float, schedulers: Collection[str] = ()) -> Json:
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


def _failures(report: Json) -> list[Json]:
    fields = ("lose", "verdict", "unplaced", "blocked_by")
    return [{name: failure[name] for name in fields} for failure in report["failures"]]


def _host(snapshot: Snapshot, row: Json) -> Json:
    counts: dict[str, list[int]] = {}
    document, reachable = snapshot.assignments.get(row["name"]), row["state"] != "unreachable"
    for copy in document.copies if document else ():
        if copy.takes_room:
            report, condition = snapshot.report(copy), _OTHER
            if reachable and copy.goal != "stop":
                condition = _FAILING if report.is_failing else _READY if report.ready else _OTHER
            counts.setdefault(copy.service, [0, 0, 0])[condition] += 1
    kept = {name: row[name] for name in _HOST_FIELDS}
    return kept | {"zone": row["labels"].get("zone"), "services": counts}


def _service(snapshot: Snapshot, row: Json) -> Json:
    service = sized(snapshot, snapshot.services[service_key(row["app"], row["service"])])
    update = snapshot.status(snapshot.jobs[row["job"]]) if row["job"] else None
    return {name: row[name] for name in _SERVICE_FIELDS} | {
        "cpu": to_cores(service.cpu),
        "memory": service.memory,
        "rollout": {"done": update.done, "total": update.total} if update else None,
    }


def _pending(views: Views, services: list[Json]) -> Iterator[Json]:
    """One row for all of a service's instances that wait for the same reason."""
    keys = (service_key(row["app"], row["service"]) for row in services if not row["settled"])
    for service, standing in views.survey.standings(views.snapshot.services[key] for key in keys):
        rows: dict[str, Json] = {}
        for instance in instances_of(views.survey, service.key, standing, ()):
            if (reason := instance.reason) not in rows:
                rows[reason] = slot(service.key, instance.slot) | {"reason": reason, "count": 0}
            rows[reason]["count"] += 1
        yield from rows.values()


def _job_order(job: Json) -> tuple[bool, bool, float]:
    """Those that run, the other open ones, and then the latest to end."""
    ended = job["ended"]
    return job["state"] != "running", ended is not None, -ended if ended else job["submitted"]


def _latest(pages: Mapping[str, EventPage]) -> Iterator[Event]:
    rings = (reversed(journal.pages_of(pages, source)) for source in journal.SOURCES)
    backwards = [(event for page in ring for event in reversed(page.events)) for ring in rings]
    return merge(*backwards, key=attrgetter("time"), reverse=True)
