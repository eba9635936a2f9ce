"""The cluster network: which networks a task is on, and which addresses a host has been given."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network
from typing import Final, Literal

from msgspec.structs import replace

from serviced_sched.model.value import Value

TunnelKind = Literal["wireguard", "vxlan"]
NetworkKind = Literal["wireguard", "vxlan", "local"]

DEFAULT_NETWORK: Final = "default"
OWN_DEVICES = "sched-"  # how the names of our bridges and tunnels start
DEFAULT_RANGE: Final = "10.192.0.0/11"
NETWORK_FAULT: Final = "network"  # the network's key in a host's faults
NETWORK_FORMAT = 2  # the first store format that has the cluster network

# Every subnet has the same size. Docker keeps its first two addresses and its last.
SUBNET_PREFIX = 29
SUBNET_SLOTS = 5
# The range is used one page at a time, so a small cluster hides few addresses of other networks.
PAGE_PREFIX = 16


class NetworkUse(Value, frozen=True):
    """One network that a task is on."""

    name: str
    aliases: tuple[str, ...] = ()  # more names, on this network only
    internal: bool = False  # the network has no route out of the cluster
    shared: bool = False  # every app that gives this name is on the same network
    owner: str = ""  # set by the cluster if the name refers to another app's network
    external: bool = False  # the network's settings come from another file that declares it

    @property
    def shared_name(self) -> str:
        """The name that a file or a grant uses. It is empty for the app's own networks."""
        return f"{self.owner}_{self.name}" if self.owner else self.name if self.shared else ""

    def docker_name(self, app: str) -> str:
        """Returns the name that Docker would use. Unlike `id`, it may not be unique."""
        return self.shared_name or f"{app}_{self.name}"

    def id(self, app: str) -> str:
        """Returns an id that is unique in the cluster, and is a valid store key."""
        return f"@{self.name}" if self.shared else f"{self.owner or app}.{self.name}"


ONLY_DEFAULT = (NetworkUse(DEFAULT_NETWORK),)


def distinct_uses(uses: Iterable[NetworkUse]) -> tuple[NetworkUse, ...]:
    """Merges the uses of each network into one.

    The result is sorted, so that reordering a file does not change the revision.
    """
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
    internal: bool = False  # all of the networks are internal
    # Docker answers for a container's host name on its bridge, which would hide the service's
    # stable address. So a service that sets a host name has bridges of its own.
    service: str = ""


class Subnet(Value, frozen=True):
    """One bridge on one host. An assignment keeps its address for as long as it exists."""

    cidr: str
    group: Group
    # The serial of the assignment at each address, or 0 if it is free.
    serials: tuple[int, ...] = ()
    freed: tuple[int, ...] = ()  # the positions in `serials` that were freed, oldest first
    joining: tuple[str, ...] = ()  # more networks that it is on while its services move to them

    @property
    def networks(self) -> tuple[str, ...]:
        """The sorted ids of all the networks that the subnet is on."""
        own = self.group.networks
        return tuple(sorted(own + self.joining)) if self.joining else own

    def addresses(self) -> Iterator[tuple[int, str]]:
        """Yields each assignment's serial and address."""
        stem, _, last = self.cidr.partition("/")[0].rpartition(".")
        first = int(last) + 2
        return ((serial, f"{stem}.{first + n}") for n, serial in enumerate(self.serials) if serial)


class Attachment(Value, frozen=True):
    """What a runtime needs to put one container on the cluster network."""

    address: str
    mtu: int
    internal: bool = False


class HostNetwork(Value, frozen=True):
    """A host's tunnel settings. Two hosts use VXLAN only if both have chosen it."""

    kind: TunnelKind
    public_key: str
    port: int  # WireGuard's port; VXLAN uses the next one


def subnet_of(address: str) -> str:
    return str(IPv4Network((address, SUBNET_PREFIX), strict=False))


def gateway_of(cidr: str) -> str:
    return str(IPv4Address(cidr.partition("/")[0]) + 1)


def bridge_of(cidr: str) -> str:
    """Returns the name of the subnet's bridge. Linux allows at most 15 characters."""
    return f"sched-{int(IPv4Address(cidr.partition('/')[0])):08x}"
