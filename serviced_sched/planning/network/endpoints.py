"""Builds what the leader's records of the cluster network say about one service."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import UNPROVEN_REVISION, Assignment
from serviced_sched.model.host import Host
from serviced_sched.model.names import is_dns_name, is_host_address, split_key
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.network_records import (
    IngressPort,
    MemberState,
    NetworkMember,
    ServiceEndpoints,
)
from serviced_sched.model.placeholders import assignment_facts, fill
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Protocol, Task
from serviced_sched.planning.network.backends import published_backends

# This limit is for one service. Every host on its networks has a rule that lists the members.
MAX_MEMBERS = 10_000
MAX_FALLBACK_HOSTS = 500  # A DNS answer holds far fewer.

_SHORT_ID = re.compile(r"[0-9a-f]{12}")
# Instances are sorted into these tiers. Only the first tier that is not empty gets traffic.
_READY, _WAS_READY, _RUNNING, _WAS_RUNNING, _NEVER = range(5)

Addresses = Mapping[str, Mapping[int, str]]  # The keys are a host, then a serial.
_ForwardedPorts = tuple[tuple[int, Protocol, int], ...]


class IngressClaim(NamedTuple):
    """A service's claim on an ingress port. Of several claims on one port, the lowest wins."""

    is_outdated: bool  # Only old instances have the port, or the service is being removed.
    is_idle: bool
    order: int
    service: str
    published: int
    protocol: Protocol


def tasks_of(snapshot: Snapshot, key: str, assignments: Iterable[Assignment]) -> dict[str, Task]:
    """Returns tasks by revision: the current one first, then the known ones of the assignments."""
    service = snapshot.services.get(key)
    tasks = {service.revision: service.task} if service else {}
    for assignment in assignments:
        if assignment.revision not in tasks and (task := snapshot.task_of(assignment)):
            tasks[assignment.revision] = task
    return tasks


def needs_stable_address(service: Service) -> bool:
    return service.endpoint_mode == "vip" and bool(service.task.network_uses)


def networks_of(key: str, tasks: Iterable[Task]) -> dict[str, tuple[str, ...]]:
    """Returns the id of each network that the service is on, with its aliases there."""
    app, aliases = split_key(key)[0], dict[str, set[str]]()
    for task in tasks:
        for use in task.network_uses:
            aliases.setdefault(use.id(app), set()).update(task.aliases, use.aliases)
    return {name: tuple(sorted(filter(is_dns_name, names))) for name, names in aliases.items()}


def endpoints_of(
    snapshot: Snapshot,
    key: str,
    assignments: Collection[Assignment],
    tasks: Mapping[str, Task],
    addresses: Addresses,
) -> ServiceEndpoints:
    """Returns the service's record, without giving it a stable address.

    If a task or the service cannot be read, its details are taken from the previous record.
    """
    last = snapshot.endpoints.get(key) or ServiceEndpoints()
    forwarded = {revision: _ingress_in_task(task) for revision, task in tasks.items()}
    placed = [
        (assignment, address, snapshot.report(assignment))
        for assignment in assignments
        if not assignment.is_dormant
        and (address := addresses.get(assignment.host, {}).get(assignment.serial))
    ]
    placed.sort(key=lambda each: (each[0].index, each[0].is_successor, each[0].goal != "stop"))
    tiers = [_tier(snapshot, assignment, report) for assignment, _, report in placed]
    best = min([_WAS_RUNNING, *tiers])
    known = {member.address: member for member in last.members}
    members = []
    for (assignment, address, report), tier in zip(placed, tiers, strict=True):
        state: MemberState = "serving" if tier == best else "idle"
        if task := tasks.get(assignment.revision):
            ingress, names = forwarded[assignment.revision], _dns_names(assignment, task, report)
        elif address in known:
            ingress, names = (
                _ingress_in_report(report) or known[address].ingress,
                known[address].names,
            )
        else:
            ingress, names = _ingress_in_report(report), _dns_names(assignment, None, report)
        members.append(
            NetworkMember(assignment.index, assignment.host, address, state, ingress, names)
        )
    is_on_network = any(report.on_network for _, _, report in placed)
    record = replace(
        last,
        members=limit_members(members, MAX_MEMBERS),
        hosts=()
        if is_on_network or not assignments
        else _published_addresses(snapshot, assignments),
    )
    if not (service := snapshot.services.get(key)):
        return record
    ports = service.task.ports
    return replace(
        record,
        ports=tuple(sorted({(port.target, port.protocol) for port in ports})),
        renumbered=any(port.published != port.target for port in ports),
        order=service.order,
    )


def limit_members(members: Sequence[NetworkMember], limit: int) -> tuple[NetworkMember, ...]:
    """Returns at most `limit` members, in order. Serving members are the last to be left out."""
    if len(members) <= limit:
        return tuple(members)
    positions = sorted(
        range(len(members)), key=lambda position: members[position].state != "serving"
    )
    return tuple(members[position] for position in sorted(positions[:limit]))


def is_coming_up(
    snapshot: Snapshot, assignments: Iterable[Assignment], addresses: Addresses
) -> bool:
    """Whether a worker's next report may make one of these assignments ready for traffic."""
    for assignment in assignments:
        if assignment.goal in ("run", "overlap") and assignment.serial in addresses.get(
            assignment.host, ()
        ):
            report = snapshot.report(assignment)
            is_up = report.has_ended or (report.ready and report.on_network)
            if not is_up and _is_connected(snapshot.hosts[assignment.host]):
                return True
    return False


def reported_claims(snapshot: Snapshot, assignments: Iterable[Assignment]) -> set[IngressClaim]:
    """Returns the claims of assignments whose task is unknown, taken from their reports.

    These claims lose to any service that defines the port.
    """
    return {
        IngressClaim(True, False, 0, assignment.service, published, protocol)
        for assignment in assignments
        if assignment.revision != UNPROVEN_REVISION
        for published, protocol, _ in _ingress_in_report(snapshot.report(assignment))
    }


def ingress_claims(snapshot: Snapshot, key: str, tasks: Mapping[str, Task]) -> list[IngressClaim]:
    service = snapshot.services.get(key)
    current = service.revision if service and service.state != "removed" else None
    is_idle, order = (service.state != "running", service.order) if service else (False, 0)
    return [
        IngressClaim(revision != current, is_idle, order, key, published, protocol)
        for revision, task in tasks.items()
        for published, protocol, _ in _ingress_in_task(task)
    ]


def ingress_ports(snapshot: Snapshot, claims: Iterable[IngressClaim]) -> tuple[IngressPort, ...]:
    owners: dict[tuple[int, Protocol], str] = {}
    for claim in sorted(claims):
        owners.setdefault((claim.published, claim.protocol), claim.service)
    ports = []
    for (published, protocol), key in sorted(owners.items()):
        grant = snapshot.grant(split_key(key)[0])
        pools, hosts = (grant.pools, grant.hosts) if grant else (None, None)
        ports.append(IngressPort(published, protocol, key, pools, hosts))
    return tuple(ports)


def _ingress_in_task(task: Task) -> _ForwardedPorts:
    ports = task.ports if task.needs_address else ()
    forwarded = {(p.published, p.protocol, p.target) for p in ports if p.ingress and p.published}
    return tuple(sorted(forwarded))


def _ingress_in_report(report: AssignmentReport) -> _ForwardedPorts:
    forwarded = {(p.published, p.protocol, p.target) for p in report.endpoints if p.ingress}
    return tuple(sorted(forwarded))


def _is_connected(host: Host) -> bool:
    return host.reachable and NETWORK_FAULT not in host.faults


def _tier(snapshot: Snapshot, assignment: Assignment, report: AssignmentReport) -> int:
    """Returns how strongly the instance is preferred for traffic. A lower tier is better.

    An instance that is out of contact is not ruled out. It may be dead, but it is also possible
    that only the control plane has a problem.
    """
    host = snapshot.hosts[assignment.host]
    may_run = report.on_network and report.phase in ("running", "unknown") and not host.is_dead
    if not may_run or assignment.completed or assignment.goal not in ("run", "overlap"):
        return _NEVER
    if report.phase == "running" and _is_connected(host):
        return _READY if report.ready else _RUNNING
    was_ready = report.ready or (report.phase == "unknown" and report.ready_at is not None)
    return _WAS_READY if was_ready and not snapshot.is_lost(host.name) else _WAS_RUNNING


def _dns_names(
    assignment: Assignment, task: Task | None, report: AssignmentReport
) -> tuple[str, ...]:
    """Returns the instance's own DNS names: its host name and its short container id."""
    hostname = task.container.hostname if task else ""
    if task and hostname and task.templated:
        hostname = fill(
            hostname,
            assignment.index,
            assignment_facts(assignment.service, assignment.host, assignment.serial),
        )
    # The id comes from the worker, which must not be able to take a name such as `github.com`.
    short_id = _SHORT_ID.match(report.container)
    return tuple(filter(is_dns_name, (hostname, short_id[0] if short_id else "")))


def _published_addresses(snapshot: Snapshot, assignments: Iterable[Assignment]) -> tuple[str, ...]:
    addresses = dict.fromkeys(
        backend.address for backend in published_backends(snapshot, assignments)
    )
    return tuple(filter(is_host_address, addresses))[:MAX_FALLBACK_HOSTS]
