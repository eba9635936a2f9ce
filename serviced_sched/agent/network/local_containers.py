"""Describes a host's containers for the network daemon. It does no I/O."""

from collections.abc import Iterable, Mapping
from ipaddress import ip_address
from itertools import count

from msgspec.structs import replace

from serviced_sched.agent.network.import_routes import importer_of
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.network import Subnet, gateway_of, subnet_of
from serviced_sched.model.network_view import LocalContainer
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import Protocol, Task
from serviced_sched.runtime.interface import Observed


def local_containers(
    document: HostAssignments,
    tasks: Mapping[str, Task],
    seen: Mapping[int, Observed],
    earlier: Iterable[LocalContainer] = (),
) -> tuple[LocalContainer, ...]:
    """Returns the containers that have an address. `seen` is by serial.

    A container that is no longer assigned keeps its address for as long as it exists. It may be
    finishing its requests, or the store may have gone back in time.
    """
    assignments = {assignment.serial: assignment for assignment in document.assignments}
    listed = {
        serial: _container(assignments[serial], address, subnet, tasks, seen.get(serial))
        for subnet in document.subnets or ()
        for serial, address in subnet.addresses()
        if serial in assignments
    }
    _predict_addresses(listed, seen)
    taken = {address for c in listed.values() for address in (c.address, c.real_address)}
    unlisted = {
        each.serial: each
        for each in earlier
        if each.serial in seen and taken.isdisjoint((each.address, each.real_address))
    }
    return tuple(container for _, container in sorted((unlisted | listed).items()))


def docker_ports(
    document: HostAssignments, tasks: Mapping[str, Task], seen: Mapping[int, Observed]
) -> tuple[tuple[str, int, Protocol], ...]:
    """Returns the fixed ports that Docker may publish on this host, each with its service."""
    ports = set()
    for assignment in document.assignments:
        link = seen[assignment.serial].link if assignment.serial in seen else None
        for port in tasks.get(assignment.revision, NO_TASK).ports:
            if port.published and (not port.ingress or (link and link.is_local)):
                ports.add((assignment.service, port.published, port.protocol))
    return tuple(sorted(ports))


def _container(
    assignment: Assignment,
    address: str,
    subnet: Subnet,
    tasks: Mapping[str, Task],
    seen: Observed | None,
) -> LocalContainer:
    task, link = tasks.get(assignment.revision, NO_TASK), seen and seen.link
    own_dns = task.container.dns
    uses_agent_dns = seen and seen.name_server and seen.name_server not in own_dns
    return LocalContainer(
        assignment.serial,
        assignment.service,
        assignment.index,
        address,
        replace(subnet.group, networks=subnet.networks),
        seen.name_server if seen and uses_agent_dns else gateway_of(subnet.cidr),
        bool(own_dns),
        link.address if link and link.address != address else "",
        link.pid if link else 0,
        importer_of(assignment.service, assignment.index, task),
    )


def _predict_addresses(containers: dict[int, LocalContainer], seen: Mapping[int, Observed]) -> None:
    """Gives each stopped container on a local bridge an address that one of them will get.

    Docker hands out a bridge's lowest free address at each start, and a program may connect before
    the worker has seen which. Until then, it is treated as one of its app's stopped containers.
    """
    used = {each.link.address for each in seen.values() if each.link}
    for serial, each in sorted(containers.items()):
        is_on_own_subnet = each.name_server == gateway_of(subnet_of(each.address))
        if not (is_on_own_subnet or each.pid):
            later = (str(ip_address(each.name_server) + step) for step in count(1))
            used.add(address := next(address for address in later if address not in used))
            containers[serial] = replace(each, own_address=address)
