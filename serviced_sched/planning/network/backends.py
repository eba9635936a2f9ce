"""Chooses the instances that are to be sent traffic."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from serviced_sched.model.assignment import UNPROVEN_REVISION, Assignment
from serviced_sched.model.endpoints import Backend, is_loopback
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Protocol


def published_backends(snapshot: Snapshot, assignments: Iterable[Assignment]) -> list[Backend]:
    """Returns the published ports of one service's healthy instances."""

    def published(assignment: Assignment) -> Iterator[Backend]:
        host = snapshot.hosts[assignment.host]
        for port in snapshot.report(assignment).endpoints:
            address = host.address if port.host_ip in ("", "::") else port.host_ip
            if address and (not is_loopback(address) or is_loopback(host.address)):
                yield Backend(
                    assignment.index, host.name, address, port.published, port.target, port.protocol
                )

    return _healthy_backends(snapshot, assignments, published)


def network_backends(
    snapshot: Snapshot,
    assignments: Iterable[Assignment],
    network: str,
    ports: Sequence[tuple[int, Protocol]],
) -> list[Backend]:
    """Returns these ports at the cluster address of each healthy instance on the network.

    `network` is the network's id.
    """

    def on_network(assignment: Assignment) -> Iterator[Backend]:
        if not snapshot.report(assignment).on_network:
            return
        for subnet in snapshot.host_assignments[assignment.host].subnets or ():
            if assignment.serial in subnet.serials and network in subnet.group.networks:
                address = dict(subnet.addresses())[assignment.serial]
                for port, protocol in ports:
                    yield Backend(assignment.index, assignment.host, address, port, port, protocol)

    return _healthy_backends(snapshot, assignments, on_network, NETWORK_FAULT)


def _healthy_backends(
    snapshot: Snapshot,
    assignments: Iterable[Assignment],
    backends_of: Callable[[Assignment], Iterable[Backend]],
    fault: str = "",
) -> list[Backend]:
    """Returns the backends of the assignments that are healthy.

    An instance that is out of contact, or whose host has `fault`, counts only if there are no
    others. It may be dead, but it is also possible that only the control plane has a problem.
    """
    present, absent = list[Backend](), list[Backend]()
    for assignment in assignments:
        report, host = snapshot.report(assignment), snapshot.hosts.get(assignment.host)
        was_ready = report.ready or (report.phase == "unknown" and report.ready_at is not None)
        if not (was_ready and host and assignment.goal in ("run", "overlap")):
            continue
        if assignment.revision == UNPROVEN_REVISION:
            continue
        if not (host.is_dead or snapshot.is_lost(host.name)):
            is_present = host.reachable and report.ready and fault not in host.faults
            (present if is_present else absent).extend(backends_of(assignment))
    return sorted(present or absent, key=lambda each: (each.index, each.host))
