"""Services' stable addresses and hosts' tunnel addresses. The leader's records hold them."""

from collections.abc import Iterable

from serviced_sched.model.address_range import AddressPool
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.subnets import SubnetBook


def service_owner(key: str) -> str:
    return f"service {key}"


def host_owner(name: str) -> str:
    return f"host {name}"


class SingleAddresses:
    def __init__(self, snapshot: Snapshot) -> None:
        held = [(host_owner(name), peer.tunnel_address) for name, peer in snapshot.peers.items()]
        by_age = sorted(snapshot.endpoints.items(), key=lambda item: (item[1].order, item[0]))
        held += ((service_owner(key), record.address) for key, record in by_age if record.address)
        # A backup reads these records one by one, so two of them may have one address.
        owners: dict[str, str] = {}
        for owner, address in held:
            owners.setdefault(address, owner)
        self._addresses = {owner: address for address, owner in owners.items()}
        self._pool: tuple[str, AddressPool] | None = None  # with the range that it is for

    def of(self, owner: str) -> str:
        return self._addresses.get(owner, "")

    def give(self, owner: str, snapshot: Snapshot, subnets: SubnetBook) -> str:
        """The address that it has, or a new one. Empty if none is left."""
        if owner in self._addresses:
            return self._addresses[owner]
        network_range = snapshot.settings.network_range
        if not self._pool or self._pool[0] != network_range:
            self._pool = network_range, AddressPool(network_range, "singles")
            self._pool[1].mark_taken(self._addresses.values())
            self._pool[1].mark_taken(subnets.cidrs())
        if address := self._pool[1].take(owner):
            self._addresses[owner] = address
        return address or ""

    def release(self, owners: Iterable[str]) -> bool:
        """Returns whether any of them had an address."""
        addresses = [self._addresses.pop(owner) for owner in owners if owner in self._addresses]
        for address in addresses:
            if self._pool:
                self._pool[1].release(address)
        return bool(addresses)
