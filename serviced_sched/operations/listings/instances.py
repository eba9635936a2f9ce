"""The listing of instances, with a row for each assignment and for each pending slot."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from heapq import merge
from operator import itemgetter
from typing import NamedTuple, get_args

from serviced_sched.model import api
from serviced_sched.model.assignment import Assignment, Goal
from serviced_sched.model.builds import short_digest
from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.names import split_key
from serviced_sched.model.report import NOT_REPORTED, AssignmentReport, Endpoint, HostReport, Phase
from serviced_sched.model.service import Service
from serviced_sched.model.service_state import derive_service_state
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import claimed_disks
from serviced_sched.operations.listings.index import ListingIndex, SlotSummary, assignment_order
from serviced_sched.operations.listings.query import Page, Paging, Selection
from serviced_sched.planning.slots import Vacancy, is_current

RESTORED_REASON = "the store has gone back in time, so nothing is started, stopped or moved"
_BRAKE_REASON = f"waiting for `brake release`: {RESTORED_REASON}"
_UNPLACED_REASON = "not placed yet"
_UNDEFINED_REASON = "its service has no definition, so it is left alone; apply one"
INSTANCE_STATES: tuple[api.InstanceState, ...] = get_args(api.InstanceState)
_NO_REPORT = HostReport()

# Rows are sorted first by service: whether it has no definition, its app and its name. Within a
# service they are sorted by index, by whether they are pending, and by `since`, host and serial.
_SortKey = tuple[tuple[bool, str, str], tuple[int, bool, int, str, int]]


class Instance(NamedTuple):
    """The facts needed to filter and count an instance. Only those shown become full rows."""

    service: str
    slot: int
    state: api.InstanceState
    reason: str
    assignment: Assignment | None = None
    report: AssignmentReport = NOT_REPORTED
    outdated: bool = False

    @property
    def ready(self) -> bool:
        return self.report.ready and self.state in ("running", "completed")

    @property
    def order(self) -> tuple[int, bool, int, str, int]:
        if assignment := self.assignment:
            return self.slot, False, assignment.since, assignment.host, assignment.serial
        return self.slot, True, 0, "", 0


class InstanceCounts(NamedTuple):
    states: Counter[api.CountedInstanceState]  # `unhealthy` if it runs, but fails its check
    pending: set[str]  # the keys of the services that have pending instances
    services: Counter[api.CountedServiceState]


def list_instances(
    listing_index: ListingIndex, selection: Selection, paging: Paging
) -> Page[api.InstanceRow]:
    selection.check(listing_index.snapshot, INSTANCE_STATES)
    page, cursor = paging.take(_select_instances(listing_index, selection, paging.start(_SortKey)))
    return Page((_instance_row(listing_index, instance) for instance in page), cursor)


def iter_instances(
    listing_index: ListingIndex,
    key: str,
    summary: SlotSummary,
    assignments: Iterable[Assignment],
    first: int = 0,
) -> Iterator[Instance]:
    """Yields a service's instances in order.

    They are these assignments, and the service's pending slots from the index `first` on.
    """
    snapshot = listing_index.snapshot
    service, reasons = snapshot.services.get(key), waiting_reasons(snapshot, key)
    vacancies = list(_pending_vacancies(service, summary)) if service else []
    superseded = {vacancy.lost for vacancy in vacancies if vacancy.lost}

    def make_placed(assignment: Assignment) -> Instance:
        report, reachable = snapshot.report(assignment), snapshot.hosts[assignment.host].reachable
        waiting_reason = reasons.get(assignment.index, "") if service else _UNDEFINED_REASON
        reason = (report.message if reachable else "") or waiting_reason
        if assignment.build and not reason:
            reason = _describe_other_build(snapshot, assignment)
        outdated = service is not None and not is_current(assignment, service)
        state = _instance_state(assignment.goal, report.phase, reachable)
        return Instance(key, assignment.index, state, reason, assignment, report, outdated)

    def make_pending(index: int) -> Instance:
        reason = _BRAKE_REASON if snapshot.restored else reasons.get(index, _UNPLACED_REASON)
        return Instance(key, index, "pending", reason)

    if not vacancies:
        return map(make_placed, assignments)
    indexes = sorted(vacancy.slot for vacancy in vacancies if vacancy.slot >= first)
    shown = (make_placed(assignment) for assignment in assignments if assignment not in superseded)
    return merge(shown, map(make_pending, indexes), key=itemgetter(1))


def count_instances(listing_index: ListingIndex, services: list[Service]) -> InstanceCounts:
    """Counts the instances and the services by state.

    The counts agree with the listing, but take one pass that builds no `Instance` objects.
    """
    snapshot, keys = listing_index.snapshot, {service.key for service in services}
    kinds: Counter[tuple[Goal, Phase, bool, bool, str]] = Counter()
    for host, document in snapshot.host_assignments.items():
        if document.assignments:
            reachable = snapshot.hosts[host].reachable
            report_of = snapshot.reports.get(host, _NO_REPORT).assignments.get
            kinds.update(
                (
                    assignment.goal,
                    report.phase,
                    reachable,
                    is_unhealthy := report.health == "unhealthy",
                    assignment.service if is_unhealthy or report.phase != "running" else "",
                )
                for assignment in document.assignments
                if assignment.service in keys
                and (report := report_of(assignment.serial, NOT_REPORTED))
            )
    states, pending = Counter[api.CountedInstanceState](), set()
    by_service = Counter[tuple[str, str]]()
    for (goal, phase, reachable, is_unhealthy, key), number in kinds.items():
        state = _instance_state(goal, phase, reachable)
        shown: api.CountedInstanceState = (
            "unhealthy" if is_unhealthy and state == "running" else state
        )
        states[shown] += number
        by_service[key, shown] += number
    service_states = Counter[api.CountedServiceState]()
    for service, summary in listing_index.summarise_slots(services):
        wanted, completed = summary.wanted, by_service.get((service.key, "completed"), 0)
        has_failed = False
        if service.batch and not service.run:
            wanted, completed = listing_index.task_counts(service)
            if run := listing_index.decisive_run(service):
                has_failed = listing_index.run_status(run).result not in (None, "succeeded")
        service_state = derive_service_state(
            service.state,
            wanted=wanted,
            unhealthy=by_service.get((service.key, "unhealthy"), 0),
            completed=completed,
            has_failed=has_failed,
        )
        service_states[service_state] += not service.run
        if vacancies := list(_pending_vacancies(service, summary)):
            pending.add(service.key)
            states["pending"] += len(vacancies)
            states["unreachable"] -= sum(vacancy.lost is not None for vacancy in vacancies)
    return InstanceCounts(+states, pending, +service_states)


def waiting_reasons(snapshot: Snapshot, key: str) -> dict[int, str]:
    waiting = snapshot.waiting.get(key, ())
    return {index: entry.reason for entry in waiting for index in entry.indexes()}


def datastores_of(assignment: Assignment) -> dict[str, str]:
    return {volume: claim.datastore for volume, claim in claimed_disks(assignment.claims).items()}


def _describe_other_build(snapshot: Snapshot, assignment: Assignment) -> str:
    """Returns a message if the instance runs a different build from the one that is recorded.

    The previous release may have started it from another image with the same tag.
    """
    build = snapshot.reports.get(assignment.host, _NO_REPORT).builds.get(assignment.serial)
    if not build:
        return ""
    running, recorded = short_digest(build), short_digest(assignment.build)
    if running == recorded:  # Its worker has not read the assignment yet.
        return ""
    return f"it runs build {running}, and its version has {recorded}; `restart` the service"


def _select_instances(
    listing_index: ListingIndex, selection: Selection, start: _SortKey | None
) -> Iterator[tuple[_SortKey, Instance]]:
    snapshot, only_pending = listing_index.snapshot, set(selection.states) == {"pending"}
    for service_order, key, summary in _select_services(listing_index, selection, start):
        assigned = listing_index.by_service.of(key)
        if only_pending:
            assignments = []
        elif selection.host is None:
            assignments = assigned.assignments
        else:
            assignments = sorted(assigned.by_host[selection.host], key=assignment_order)
        first = start[1][0] if start and start[0] == service_order else 0
        rest = assignments[bisect_left(assignments, first, key=lambda each: each.index) :]
        for instance in iter_instances(listing_index, key, summary, rest, first):
            assignment = instance.assignment
            if not selection.has_state(instance.state) or (selection.host and not assignment):
                continue
            owner = snapshot.hosts[assignment.host] if assignment else snapshot.services[key]
            sort_key = service_order, instance.order
            if selection.pool in (None, owner.pool) and (not start or sort_key > start):
                yield sort_key, instance


def _select_services(
    listing_index: ListingIndex, selection: Selection, start: _SortKey | None
) -> Iterator[tuple[tuple[bool, str, str], str, SlotSummary]]:
    """Yields the selected services in order, each with its sort key and its slots' summary.

    Services with no definition come last. A restore has lost their record, or it is unreadable.
    """
    defined, keys = listing_index.snapshot.services, selection.service_keys(listing_index.snapshot)
    if not selection.names:
        undefined = listing_index.by_service.services.keys() - defined.keys()
        keys.update(key for key in undefined if selection.has_app(split_key(key)[0]))
    if selection.host is not None:
        document = listing_index.snapshot.host_assignments.get(selection.host)
        keys &= {each.service for each in document.assignments} if document else set()
    ordered = sorted(((key not in defined, *split_key(key)), key) for key in keys)
    ordered = ordered[bisect_left(ordered, start[0], key=itemgetter(0)) if start else 0 :]
    summaries: Iterator[SlotSummary] = iter(())
    # Summaries are needed only if pending slots can change the page. A pending slot is on no host,
    # and it hides an assignment only if that is on a lost host.
    if (selection.host is None or selection.host in listing_index.lost) and (
        selection.has_state("pending") or selection.has_state("unreachable")
    ):
        services = (defined[key] for _, key in ordered if key in defined)
        summaries = (summary for _, summary in listing_index.summarise_slots(services))
    for service_order, key in ordered:
        yield service_order, key, next(summaries, SlotSummary())


def _pending_vacancies(service: Service, summary: SlotSummary) -> Iterator[Vacancy]:
    """Yields the vacancies that are listed as pending.

    A slot that can only wait for its lost host is listed on that host instead.
    """
    vacancies = summary.vacancies
    return (v for v in vacancies if not (v.lost and (v.host or service.host or v.blocked_by)))


@cache
def _instance_state(goal: Goal, phase: Phase, reachable: bool) -> api.InstanceState:
    if not reachable:
        return "unreachable"
    if goal == "stop" and phase != "unknown":
        return "stopping"
    if goal == "standby" and phase in ("assigned", "prepared"):
        return "standby"
    if goal in ("hold", "follow") and phase == "assigned":
        return "pulling"
    if phase == "assigned":
        return "starting"
    return "stopping" if phase == "stopped" else phase


def _instance_row(listing_index: ListingIndex, instance: Instance) -> api.InstanceRow:
    snapshot, assignment, report = listing_index.snapshot, instance.assignment, instance.report
    app, service = split_key(instance.service)
    address = snapshot.hosts[assignment.host].address if assignment else ""
    claims = assignment.claims if assignment else None
    return {
        "app": app,
        "service": service,
        "index": instance.slot,
        "id": assignment.id if assignment else None,
        "revision": assignment.revision if assignment else None,
        "devices": list(claimed_devices(claims)) if claims else [],
        "datastores": datastores_of(assignment) if assignment and assignment.claims else {},
        "why": (assignment.why or None) if assignment else None,
        "outdated": instance.outdated,
        "ready": instance.ready,
        "health": None if report.health == "none" else report.health,
        "container": report.container or None,
        "address": listing_index.address_of(assignment) if assignment else None,
        "ports": [_port_row(port, address) for port in report.endpoints],
        "started_at": report.started_at,
        "restarts": report.restarts,
        "exit_code": report.exit_code,
        "oom_killed": report.oom_killed,
        "next_try": report.next_try,
        "host": assignment.host if assignment else None,
        "state": instance.state,
        "reason": instance.reason,
    }


def _port_row(port: Endpoint, host_address: str) -> api.PortRow:
    row: api.PortRow = {
        "address": host_address if port.host_ip in ("", "0.0.0.0", "::") else port.host_ip,
        "published": port.published,
        "target": port.target,
        "protocol": port.protocol,
    }
    if port.ingress:
        row["ingress"] = True
    return row
