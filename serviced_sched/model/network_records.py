"""The records that the leader publishes about the cluster network.

A worker watches only the records that it needs.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from serviced_sched.model.network import HostNetwork
from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

# New connections go to the `serving` members. The leader picks the healthy instances or, if there
# are none, the running ones.
MemberState = Literal["serving", "idle"]


class NetworkMember(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An instance with a cluster address. Stored as an array, so new fields go last."""

    index: int
    host: str
    address: str
    state: MemberState = "idle"
    # The ingress ports of the version that it runs: the published port, its protocol, the target.
    ingress: tuple[tuple[int, Protocol, int], ...] = ()
    names: tuple[str, ...] = ()  # its host name, and its container's short id


class ServiceEndpoints(Value, frozen=True):
    """Where one service's instances are. It is stored at `endpoints/APP.NAME`."""

    address: str = ""  # the service's stable address; empty with `endpoint_mode: dnsrr`
    # Sorted by index. A successor comes after the assignment that it replaces.
    members: tuple[NetworkMember, ...] = ()
    # The addresses or names of its hosts, which DNS gives while it has instances but no members.
    # Such instances are processes, or are on a host's own network or on a `--network local` host.
    hosts: tuple[str, ...] = ()
    ports: tuple[tuple[int, Protocol], ...] = ()  # the targets of its published ports, for SRV
    renumbered: bool = False  # it publishes a port under another number
    order: int = 0  # if services of several apps share a name, the lowest order gets it


class NetworkRecord(Value, frozen=True):
    """The subnets and the services of one network. It is stored at `networks/ID`."""

    subnets: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)  # by host
    # The aliases of each service on this network, by service key.
    services: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


class Peer(Value, frozen=True):
    """How other hosts reach one host's tunnel. It is stored at `peers/HOST`."""

    address: str  # the host's own IP address or name
    tunnel_address: str  # the source of the connections that it forwards from an ingress port
    network: HostNetwork


class IngressPort(Value, frozen=True):
    published: int
    protocol: Protocol
    service: str  # the service's key
    # Names or globs of the pools and hosts where it opens, from the app's grant. None means all.
    pools: tuple[str, ...] | None = None
    hosts: tuple[str, ...] | None = None


class Ingress(Value, frozen=True):
    """The ingress ports, or the hosts that may forward them, which are stored as two records.

    `ingress/ports` holds the ports, and every host watches it. `ingress/hosts` holds the hosts, and
    only hosts that run a target watch it.
    """

    ports: tuple[IngressPort, ...] = ()
    hosts: tuple[str, ...] = ()
