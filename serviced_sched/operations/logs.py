"""Lists the containers that have output, and finds the one that each instance has replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf

from msgspec import Struct

from serviced_sched.model import api
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import BadInput, NotFound, parsed_field
from serviced_sched.model.events import EventPage
from serviced_sched.model.host import Host
from serviced_sched.model.logs import KeptLog, has_failed
from serviced_sched.model.names import check_name, is_run_key, split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.rows import slot_row
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.permissions import check_app
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_names

_HOSTS_AT_ONCE = 200  # as many as can answer within the time that one round of calls has


class LogListRequest(Struct, frozen=True):
    services: Sequence[str] = ()  # empty means all the services of `app`
    app: str | None = None
    max_hosts: int | None = None  # By default every host is asked.


@query("viewer", per_app=True)
def list_logs(cluster: ClusterView, request: LogListRequest) -> api.LogList:
    if not request.services and request.app is None:
        raise BadInput("name some services, or an app")
    if request.app is not None:
        check_app(cluster.token, parsed_field("app", check_name, request.app))
    keys = {_find_key(cluster, name, request.app) for name in request.services}
    app = None if keys else request.app

    def is_wanted(key: str) -> bool:
        return key in keys or (split_key(key)[0] == app and not is_run_key(key))

    # A viewer's snapshot has other revisions than the workers know. No row shows a revision.
    with cluster.cache.current() as cache:
        snapshot, pages = cache.snapshot.fork(), list(cache.event_pages.values())
    live = [each for each in snapshot.assignments() if is_wanted(each.service)]
    hosts = _hosts_to_ask(snapshot, live, pages, is_wanted)
    asked = hosts[: request.max_hosts]
    kept: dict[str, list[KeptLog]] = {}
    unreachable: dict[str, str] = {}
    for start in range(0, len(asked), _HOSTS_AT_ONCE):
        some = asked[start : start + _HOSTS_AT_ONCE]
        found, failures = cluster.agent.find_kept_logs(some, sorted(keys), app)
        kept |= {host: [e for e in logs if is_wanted(e.service)] for host, logs in found.items()}
        unreachable |= failures
    return {
        "logs": log_rows(snapshot, live, kept),
        "unreachable": unreachable,
        "not_asked": len(hosts) - len(asked),
    }


def _find_key(cluster: ClusterView, name: str, app: str | None) -> str:
    """A service that is gone may still have logs, so its app and name are taken on trust."""
    try:
        return find_service(cluster.snapshot, resolve_names(cluster, [name], app)[0], app).key
    except NotFound:
        if "." not in name and app is None:
            raise
    key = name if "." in name else f"{app}.{name}"
    check_app(cluster.token, split_key(key)[0])
    return key


def _hosts_to_ask(
    snapshot: Snapshot,
    live: Iterable[Assignment],
    pages: Iterable[EventPage],
    is_wanted: Callable[[str], bool],
) -> list[str]:
    """No record says where a log is kept, so this returns all hosts, the likeliest first."""
    events = (event for page in pages for event in page.events if is_wanted(event.service))
    pools = {service.pool for key, service in snapshot.services.items() if is_wanted(key)}
    likely = dict.fromkeys(event.host for event in sorted(events, key=lambda event: -event.time))
    likely |= dict.fromkeys(assignment.host for assignment in live)
    others = sorted(snapshot.hosts, key=lambda name: snapshot.hosts[name].pool not in pools)
    hosts = (snapshot.hosts.get(name) for name in likely | dict.fromkeys(others))

    def may_have_run_it(host: Host) -> bool:
        """Old events are dropped, and those of a large change name no host."""
        return host.name in likely or host.pool in pools or not pools

    # A host that is down gives only a warning, which another pool's host is not worth.
    return [host.name for host in hosts if host and (host.reachable or may_have_run_it(host))]


def log_rows(
    snapshot: Snapshot, live: Iterable[Assignment], kept: Mapping[str, Sequence[KeptLog]]
) -> list[api.LogRow]:
    """Returns each slot's containers in the order in which they were replaced, and then the rest.

    The last replaced one is the slot's `previous`. After a rollback that is the container that
    failed, even if it started beside the present one and never took over.
    """
    slots = defaultdict[tuple[str, int], list[tuple[str, KeptLog]]](list)
    for host, logs in kept.items():
        for each in logs:
            slots[each.service, each.index].append((host, each))
    replaced: dict[tuple[str, int], list[api.LogRow]] = defaultdict(list)
    for slot, entries in slots.items():
        replaced[slot] += (_kept_row(snapshot, *entry) for entry in _in_order_of_end(entries))
    present: dict[tuple[str, int], list[api.LogRow]] = defaultdict(list)
    for assignment in live:
        slot, row = (assignment.service, assignment.index), _live_row(snapshot, assignment)
        same = (row["id"], row["started_at"])
        is_kept = any((each["id"], each["started_at"]) == same for each in replaced[slot])
        if snapshot.report(assignment).container and not is_kept:
            (replaced if assignment.goal == "stop" else present)[slot].append(row)
    for rows in filter(None, replaced.values()):
        rows[-1]["previous"] = True
    return [row for slot in sorted(replaced) for row in (*replaced[slot], *present[slot])]


def _in_order_of_end(entries: Sequence[tuple[str, KeptLog]]) -> Iterator[tuple[str, KeptLog]]:
    """A container on a lost host ends long after it was replaced, which the next start shows."""
    starts = [each.started_at for _, each in entries if each.started_at]

    def replaced_at(entry: tuple[str, KeptLog]) -> float:
        each = entry[1]
        later = (start for start in starts if each.was_lost and start > (each.started_at or 0))
        return min(each.ended_at, min(later, default=inf))

    return iter(sorted(entries, key=replaced_at))


def _kept_row(snapshot: Snapshot, host: str, kept: KeptLog) -> api.LogRow:
    return {
        **slot_row(kept.service, kept.index),
        "host": host,
        "id": f"{host}-{kept.serial}",
        "number": kept.number,
        "version": _version_of(snapshot, kept.service, kept.revision, kept.ended_at),
        "previous": False,
        "ready": False,
        "failed": kept.failed,
        "exit_code": kept.exit_code,
        "started_at": kept.started_at,
        "ended_at": kept.ended_at,
        "complete": kept.is_complete,
    }


def _live_row(snapshot: Snapshot, assignment: Assignment) -> api.LogRow:
    report = snapshot.report(assignment)
    return {
        **slot_row(assignment.service, assignment.index),
        "host": assignment.host,
        "id": assignment.id,
        "number": None,
        "version": _version_of(snapshot, assignment.service, assignment.revision, inf),
        "previous": False,
        "ready": report.ready,
        "failed": has_failed(report),
        "exit_code": report.exit_code,
        "started_at": report.started_at,
        "ended_at": None,
        "complete": True,
    }


def _version_of(snapshot: Snapshot, key: str, revision: str, ended_at: float) -> int | None:
    """Several versions may have one revision. This is the last that the container lived to see."""
    service = snapshot.services.get(key)
    versions = snapshot.versions(service) if service else ()
    numbers = (v.version for v in versions if v.revision == revision and v.applied <= ended_at)
    return max(numbers, default=None)
