"""The cluster network: which networks a task is on, and which addresses a host has been given."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network
from typing import Final, Literal

from msgspec.structs import replace

from serviced_sched.model.value import Value

TunnelKind = Literal["wireguard", "vxlan"]
NetworkKind = Literal["wireguard", "vxlan", "local"]

DEFAULT_NETWORK: Final = "default"
DEFAULT_RANGE: Final = "10.192.0.0/11"
NETWORK_FAULT: Final = "network"  # its key in a host's faults
NETWORK_FORMAT = 2  # the first store format in which it is used

# Every subnet has the same size. Docker keeps its first two addresses and its last.
SUBNET_PREFIX = 29
SUBNET_SLOTS = 5
# The range is used one page at a time, so a small cluster hides few addresses of other networks.
PAGE_PREFIX = 16


class NetworkUse(Value, frozen=True):
    """One network that a task is on."""

    name: str
    aliases: tuple[str, ...] = ()  # further names on this network alone
    internal: bool = False  # it gives no way out of the cluster
    shared: bool = False  # every app that gives this name is on the same network
    owner: str = ""  # set by the cluster, where the name stands for another app's own network
    external: bool = False  # its file leaves the network's settings to whoever declares it

    @property
    def shared_name(self) -> str:
        """What a file or a grant calls it. Empty for a network of the task's own app."""
        return f"{self.owner}_{self.name}" if self.owner else self.name if self.shared else ""

    def docker_name(self, app: str) -> str:
        """What Docker would call it. Unlike `id`, two networks may have the same."""
        return self.shared_name or f"{app}_{self.name}"

    def id(self, app: str) -> str:
        """Unique in the cluster, and a valid key of the store."""
        return f"@{self.name}" if self.shared else f"{self.owner or app}.{self.name}"


ONLY_DEFAULT = (NetworkUse(DEFAULT_NETWORK),)


def distinct_uses(uses: Iterable[NetworkUse]) -> tuple[NetworkUse, ...]:
    """One for each network, in a fixed order, so that reordering a file changes no revision."""
    by_id: dict[str, NetworkUse] = {}
    for use in uses:
        first = by_id.get(use.id(""), use)
        by_id[use.id("")] = replace(
            first,
            aliases=tuple(dict.fromkeys(first.aliases + use.aliases)),
            internal=first.internal or use.internal,
            external=first.external and use.external,
        )
    return tuple(by_id[key] for key in sorted(by_id))


class Group(Value, frozen=True):
    """Containers that may reach exactly the same things, and so may share a bridge.

    Isolation is enforced between bridges, so a container gains nothing by forging the address of
    another in its group.
    """

    app: str
    networks: tuple[str, ...]  # their ids, sorted
    internal: bool = False  # all of them are
    # Docker answers for a container's host name on its bridge, which would hide the service's
    # stable address. So a service that sets a host name has bridges of its own.
    service: str = ""


class Subnet(Value, frozen=True):
    """One bridge on one host. A copy keeps its address for as long as it exists."""

    cidr: str
    group: Group
    serials: tuple[int, ...] = ()  # of the copy at each address, in order; 0 where there is none
    freed: tuple[int, ...] = ()  # the places in `serials` that have come free, oldest first
    joining: tuple[str, ...] = ()  # further networks, while its services move to them

    @property
    def networks(self) -> tuple[str, ...]:
        """The ids of all that it is on, sorted."""
        own = self.group.networks
        return tuple(sorted(own + self.joining)) if self.joining else own

    def addresses(self) -> Iterator[tuple[int, str]]:
        """Each copy's serial and address."""
        stem, _, last = self.cidr.partition("/")[0].rpartition(".")
        first = int(last) + 2
        return ((serial, f"{stem}.{first + n}") for n, serial in enumerate(self.serials) if serial)


class Attachment(Value, frozen=True):
    """What a runtime needs to put one container on the cluster network."""

    address: str
    mtu: int
    internal: bool = False


class HostNetwork(Value, frozen=True):
    """How a host takes part. Two hosts use VXLAN only if both have chosen it."""

    kind: TunnelKind
    public_key: str
    port: int  # WireGuard's; VXLAN has the next one


def subnet_of(address: str) -> str:
    return str(IPv4Network((address, SUBNET_PREFIX), strict=False))


def gateway_of(cidr: str) -> str:
    return str(IPv4Address(cidr.partition("/")[0]) + 1)


def bridge_of(cidr: str) -> str:
    """The device's name, which may have 15 characters."""
    return f"sched-{int(IPv4Address(cidr.partition('/')[0])):08x}"
