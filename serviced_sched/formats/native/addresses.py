"""The cluster addresses of a file's placements, and the subnets that they stand for."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Address

from serviced_sched.formats.native.source import quoted
from serviced_sched.model.address_range import SUBNET_SIZE, number_of
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.network import SUBNET_PREFIX, SUBNET_SLOTS, Subnet, subnet_of
from serviced_sched.model.snapshot import Snapshot

_FIRST_SLOT = 2  # after the subnet's own address and its gateway


def parse_address(text: str) -> str:
    try:
        IPv4Address(text)
    except ValueError:
        raise ValueError(f"{quoted(text)} is not an IPv4 address, like 10.192.32.2") from None
    if not 0 <= _slot(text) < SUBNET_SLOTS:
        raise ValueError(
            f"{text} is no container's address, since its /{SUBNET_PREFIX} subnet needs it itself; "
            "leave the key out to have one chosen"
        )
    return text


def address_clashes(placed: Iterable[tuple[str, str]]) -> Iterator[tuple[int, int, str]]:
    """Takes each placement's host and address. Gives what `cluster._clashes` does."""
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


def subnets_of(
    snapshot: Snapshot, placed: Sequence[tuple[Assignment, str]]
) -> tuple[Subnet, ...] | None:
    """Takes one host's copies that have addresses."""
    members: dict[int, list[tuple[Assignment, str]]] = {}
    for assignment, address in placed:
        members.setdefault(number_of(address) // SUBNET_SIZE, []).append((assignment, address))
    subnets = []
    for own in members.values():
        serials = {_slot(address): assignment.serial for assignment, address in own}
        first, address = own[0]
        task = snapshot.task_of(first) or snapshot.services[first.service].task
        slots = tuple(serials.get(slot, 0) for slot in range(max(serials) + 1))
        subnets.append(Subnet(subnet_of(address), task.group(*split_key(first.service)), slots))
    return tuple(subnets) or None


def _slot(address: str) -> int:
    return number_of(address) % SUBNET_SIZE - _FIRST_SLOT
