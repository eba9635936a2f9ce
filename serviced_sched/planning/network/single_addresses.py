"""Allocates services' stable addresses and hosts' tunnel addresses.

The addresses are stored in the leader's network records.
"""

from collections.abc import Iterable
from ipaddress import IPv4Address

from serviced_sched.model.address_range import AddressPool
from serviced_sched.model.cluster import Settings
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.usage.subnets import SubnetUsage
from serviced_sched.planning.network.address_checks import host_routes


def service_owner(key: str) -> str:
    return f"service {key}"


def host_owner(name: str) -> str:
    return f"host {name}"


class SingleAddresses:
    """Tracks who owns each single address. An instance is valid for one `network_range`."""

    def __init__(self, snapshot: Snapshot) -> None:
        held = [(host_owner(name), peer.tunnel_address) for name, peer in snapshot.peers.items()]
        by_age = sorted(snapshot.endpoints.items(), key=lambda item: (item[1].order, item[0]))
        held += ((service_owner(key), record.address) for key, record in by_age if record.address)
        # A backup reads these records one by one, so two of them may have one address.
        owners: dict[str, str] = {}
        for owner, address in held:
            owners.setdefault(address, owner)
        self._pool = AddressPool(snapshot.settings.network_range, "singles")
        for address in _find_in_host_routes(
            snapshot, [each for each in owners if each not in self._pool]
        ):
            del owners[address]
        self._pool.mark_taken(owners)
        self._addresses = {owner: address for address, owner in owners.items()}
        self._knows_subnets = False

    def address_of(self, owner: str) -> str:
        return self._addresses.get(owner, "")

    def allocate(self, owner: str, subnets: SubnetUsage) -> str:
        """Returns the owner's address, which is allocated if need be, or "" if none is left."""
        if owner in self._addresses:
            return self._addresses[owner]
        # Subnets of an earlier range may lie among the single addresses.
        if not self._knows_subnets:
            self._pool.mark_taken(subnets.cidrs())
            self._knows_subnets = True
        if address := self._pool.take(owner):
            self._addresses[owner] = address
        return address or ""

    def release(self, owners: Iterable[str]) -> bool:
        """Frees these owners' addresses, and returns whether any of them had one."""
        addresses = [self._addresses.pop(owner) for owner in owners if owner in self._addresses]
        for address in addresses:
            self._pool.release(address)
        return bool(addresses)


def address_change_warnings(snapshot: Snapshot, settings: Settings) -> list[str]:
    """Returns a warning if these settings would give services another stable address."""
    after = snapshot.fork_intents()
    after.settings = settings
    kept = SingleAddresses(after)
    keys = sorted(
        key
        for key, record in snapshot.endpoints.items()
        if record.address and kept.address_of(service_owner(key)) != record.address
    )
    if not keys:
        return []
    return [
        "these services get a new stable address, because the old one lies in a host's route: "
        f"{', '.join(keys)}; restart their clients, which may still use the old address"
    ]


def _find_in_host_routes(snapshot: Snapshot, addresses: list[str]) -> list[str]:
    """Returns those addresses of an earlier range that lie in a host's route.

    If the range was replaced because it hid a host's route, these addresses must be replaced too.
    """
    routes = {route for _, route in host_routes(snapshot)} if addresses else set()
    return [each for each in addresses if any(IPv4Address(each) in route for route in routes)]
