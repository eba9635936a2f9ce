"""The listing of instances: each copy, and each slot that is pending."""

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
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import claimed_disks
from serviced_sched.operations.listings.index import ListingIndex, Standing, assignment_order
from serviced_sched.operations.listings.query import Page, Paging, Selection
from serviced_sched.planning.slots import Vacancy, is_current

RESTORED = "the store has gone back in time, so nothing is started, stopped or moved"
_BRAKED = f"waiting for `brake release`: {RESTORED}"
_UNPLACED = "not placed yet"
_UNDEFINED = "its service has no definition, so it is left alone; apply one"
INSTANCE_STATES: tuple[api.InstanceState, ...] = get_args(api.InstanceState)
_NO_REPORT = HostReport()

# Whether its service is undefined, then its app and name; its index, whether it is pending, and
# the copy's `since`, host and serial.
_Place = tuple[tuple[bool, str, str], tuple[int, bool, int, str, int]]


class Instance(NamedTuple):
    """Enough to filter and to count by. Only those that are shown become rows."""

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
    pending: set[str]  # the services that have such instances
    services: Counter[api.CountedServiceState]


def list_instances(
    survey: ListingIndex, wanted: Selection, paging: Paging
) -> Page[api.InstanceRow]:
    wanted.check(survey.snapshot, INSTANCE_STATES)
    taken, cursor = paging.take(_matching(survey, wanted, paging.start(_Place)))
    return Page((_row(survey, instance) for instance in taken), cursor)


def instances_of(
    survey: ListingIndex,
    key: str,
    standing: Standing,
    assignments: Iterable[Assignment],
    first: int = 0,
) -> Iterator[Instance]:
    """These copies, and its pending slots from the index `first` on, in order."""
    snapshot = survey.snapshot
    service, reasons = snapshot.services.get(key), waiting_reasons(snapshot, key)
    vacancies = list(_shown(service, standing)) if service else []
    superseded = {vacancy.lost for vacancy in vacancies if vacancy.lost}

    def placed(assignment: Assignment) -> Instance:
        report, reachable = snapshot.report(assignment), snapshot.hosts[assignment.host].reachable
        waits = reasons.get(assignment.index, "") if service else _UNDEFINED
        reason = (report.message if reachable else "") or waits
        if assignment.build and not reason:
            reason = _other_build(snapshot, assignment)
        outdated = service is not None and not is_current(assignment, service)
        state = _state(assignment.goal, report.phase, reachable)
        return Instance(key, assignment.index, state, reason, assignment, report, outdated)

    def pending(index: int) -> Instance:
        reason = _BRAKED if snapshot.restored else reasons.get(index, _UNPLACED)
        return Instance(key, index, "pending", reason)

    if not vacancies:
        return map(placed, assignments)
    indexes = sorted(vacancy.slot for vacancy in vacancies if vacancy.slot >= first)
    shown = (placed(assignment) for assignment in assignments if assignment not in superseded)
    return merge(shown, map(pending, indexes), key=itemgetter(1))


def tally_instances(survey: ListingIndex, services: list[Service]) -> InstanceCounts:
    """As the listing would count, in one pass that makes nothing for each copy."""
    snapshot, keys = survey.snapshot, {service.key for service in services}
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
                    fails := report.health == "unhealthy",
                    assignment.service if fails or report.phase != "running" else "",
                )
                for assignment in document.assignments
                if assignment.service in keys
                and (report := report_of(assignment.serial, NOT_REPORTED))
            )
    states, pending = Counter[api.CountedInstanceState](), set()
    by_service = Counter[tuple[str, str]]()
    for (goal, phase, reachable, fails, key), number in kinds.items():
        state = _state(goal, phase, reachable)
        shown: api.CountedInstanceState = "unhealthy" if fails and state == "running" else state
        states[shown] += number
        by_service[key, shown] += number
    service_states = Counter[api.CountedServiceState]()
    for service, standing in survey.standings(services):
        if service.state != "running":
            service_states[service.state] += 1
        elif by_service[service.key, "unhealthy"]:
            service_states["unhealthy"] += 1
        else:
            is_done = by_service[service.key, "completed"] >= max(standing.wanted, 1)
            service_states["completed" if is_done else "running"] += 1
        if vacancies := list(_shown(service, standing)):
            pending.add(service.key)
            states["pending"] += len(vacancies)
            states["unreachable"] -= sum(vacancy.lost is not None for vacancy in vacancies)
    return InstanceCounts(+states, pending, service_states)


def waiting_reasons(snapshot: Snapshot, key: str) -> dict[int, str]:
    waiting = snapshot.waiting.get(key, ())
    return {index: entry.reason for entry in waiting for index in entry.indexes()}


def datastores_of(assignment: Assignment) -> dict[str, str]:
    return {volume: claim.datastore for volume, claim in claimed_disks(assignment.claims).items()}


def _other_build(snapshot: Snapshot, assignment: Assignment) -> str:
    """The previous release may have started it from another image with the same tag."""
    if not (
        build := snapshot.reports.get(assignment.host, _NO_REPORT).builds.get(assignment.serial)
    ):
        return ""
    own, recorded = short_digest(build), short_digest(assignment.build)
    if own == recorded:  # its worker has yet to read the assignment
        return ""
    return f"it runs build {own}, and its version has {recorded}; `restart` the service"


def _matching(
    survey: ListingIndex, wanted: Selection, start: _Place | None
) -> Iterator[tuple[_Place, Instance]]:
    snapshot, only_pending = survey.snapshot, set(wanted.states) == {"pending"}
    for rank, key, standing in _services(survey, wanted, start):
        own = survey.roster.of(key)
        if only_pending:
            assignments = []
        elif wanted.host is None:
            assignments = own.assignments
        else:
            assignments = sorted(own.by_host[wanted.host], key=assignment_order)
        first = start[1][0] if start and start[0] == rank else 0
        rest = assignments[
            bisect_left(assignments, first, key=lambda assignment: assignment.index) :
        ]
        for instance in instances_of(survey, key, standing, rest, first):
            assignment = instance.assignment
            if not wanted.has_state(instance.state) or (wanted.host and not assignment):
                continue
            owner = snapshot.hosts[assignment.host] if assignment else snapshot.services[key]
            place = rank, instance.order
            if wanted.pool in (None, owner.pool) and (not start or place > start):
                yield place, instance


def _services(
    survey: ListingIndex, wanted: Selection, start: _Place | None
) -> Iterator[tuple[tuple[bool, str, str], str, Standing]]:
    """Last come those that a restore has forgotten, or whose record is unreadable."""
    defined, keys = survey.snapshot.services, wanted.service_keys(survey.snapshot)
    if not wanted.names:
        undefined = survey.roster.services.keys() - defined.keys()
        keys.update(key for key in undefined if wanted.has_app(split_key(key)[0]))
    if wanted.host is not None:
        document = survey.snapshot.host_assignments.get(wanted.host)
        keys.intersection_update(
            assignment.service for assignment in (document.assignments if document else ())
        )
    ranked = sorted(((key not in defined, *split_key(key)), key) for key in keys)
    ranked = ranked[bisect_left(ranked, start[0], key=itemgetter(0)) if start else 0 :]
    standings: Iterator[Standing] = iter(())
    # What is pending is on no host, and takes the place only of a copy on a lost one.
    if (wanted.host is None or wanted.host in survey.lost) and (
        wanted.has_state("pending") or wanted.has_state("unreachable")
    ):
        services = (defined[key] for _, key in ranked if key in defined)
        standings = (standing for _, standing in survey.standings(services))
    for rank, key in ranked:
        yield rank, key, next(standings, Standing())


def _shown(service: Service, standing: Standing) -> Iterator[Vacancy]:
    """One that can only wait for its lost host is shown there instead."""
    vacancies = standing.vacancies
    return (v for v in vacancies if not (v.lost and (v.host or service.host or v.behind)))


@cache
def _state(goal: Goal, phase: Phase, reachable: bool) -> api.InstanceState:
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


def _row(survey: ListingIndex, instance: Instance) -> api.InstanceRow:
    snapshot, assignment, report = survey.snapshot, instance.assignment, instance.report
    app, service = split_key(instance.service)
    address = snapshot.hosts[assignment.host].address if assignment else ""
    return {
        "app": app,
        "service": service,
        "index": instance.slot,
        "id": assignment.id if assignment else None,
        "revision": assignment.revision if assignment else None,
        "devices": list(claimed_devices(assignment.claims))
        if assignment and assignment.claims
        else [],
        "datastores": datastores_of(assignment) if assignment and assignment.claims else {},
        "why": (assignment.why or None) if assignment else None,
        "outdated": instance.outdated,
        "ready": instance.ready,
        "health": None if report.health == "none" else report.health,
        "container": report.container or None,
        "address": survey.address_of(assignment) if assignment else None,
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
