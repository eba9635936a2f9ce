"""Checks the cluster addresses of a snapshot's placements, and derives their subnets."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Address

from serviced_sched.formats.native.source import quote
from serviced_sched.model.address_range import SUBNET_SIZE, number_of
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.network import SUBNET_PREFIX, SUBNET_SLOTS, Subnet, subnet_of
from serviced_sched.model.snapshot import Snapshot

_FIRST_CONTAINER_OFFSET = 2  # after the subnet's own address and its gateway


def parse_address(text: str) -> str:
    try:
        IPv4Address(text)
    except ValueError:
        raise ValueError(f"{quote(text)} is not an IPv4 address, like 10.192.32.2") from None
    if not 0 <= _position_in_subnet(text) < SUBNET_SLOTS:
        raise ValueError(
            f"{text} cannot be a container's address, as its /{SUBNET_PREFIX} subnet reserves it; "
            "leave the key out to have one chosen"
        )
    return text


def find_address_conflicts(placed: Iterable[tuple[str, str]]) -> Iterator[tuple[int, int, str]]:
    """Finds conflicts between the (host, address) pairs of the placements.

    Yields the position of each conflicting placement, the position of the earlier one, and a
    message with `{}` for the location of the earlier one.
    """
    addresses: dict[str, int] = {}
    subnets: dict[int, tuple[int, str]] = {}
    for n, (host, address) in enumerate(placed):
        if not address:
            continue
        first, owner = subnets.setdefault(number_of(address) // SUBNET_SIZE, (n, host))
        if (same := addresses.setdefault(address, n)) != n:
            yield n, same, "its address is at {} too; change or remove one"
        elif owner != host:
            yield n, first, "its address is in a subnet of another host, at {}; remove one of them"


def build_subnets(
    snapshot: Snapshot, placed: Sequence[tuple[Assignment, str]]
) -> tuple[Subnet, ...] | None:
    """Returns one host's subnets, given its assignments that have addresses."""
    members: dict[int, list[tuple[Assignment, str]]] = {}
    for assignment, address in placed:
        members.setdefault(number_of(address) // SUBNET_SIZE, []).append((assignment, address))
    subnets = []
    for in_subnet in members.values():
        serials = {
            _position_in_subnet(address): assignment.serial for assignment, address in in_subnet
        }
        first, address = in_subnet[0]
        task = snapshot.task_of(first) or snapshot.services[first.service].task
        slots = tuple(serials.get(slot, 0) for slot in range(max(serials) + 1))
        subnets.append(Subnet(subnet_of(address), task.group(*split_key(first.service)), slots))
    return tuple(subnets) or None


def _position_in_subnet(address: str) -> int:
    return number_of(address) % SUBNET_SIZE - _FIRST_CONTAINER_OFFSET
