"""What the leader publishes about the cluster network. A worker follows only what it needs."""

from typing import Literal

import msgspec
from msgspec import Struct

from serviced_sched.model.network import HostNetwork
from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

# `serving`: new connections go to it. The leader picks the healthy ones, or else the running ones.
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
    """`endpoints/APP.NAME`."""

    address: str = ""  # the stable one; empty with `endpoint_mode: dnsrr`
    members: tuple[
        NetworkMember, ...
    ] = ()  # by index; a successor comes after the copy that it replaces
    # Where it is found while it has instances but no members: its hosts' addresses or names.
    # Such instances are processes, or are on a host's own network or on a `--network local` host.
    hosts: tuple[str, ...] = ()
    ports: tuple[tuple[int, Protocol], ...] = ()  # the targets of its published ports, for SRV
    renumbered: bool = False  # it publishes a port under another number
    order: int = 0  # where services of several apps have one name, the lowest has it


class NetworkRecord(Value, frozen=True):
    """`networks/ID`."""

    subnets: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)  # by host
    # By key: each service that is on it, with its aliases there.
    services: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


class Peer(Value, frozen=True):
    """`peers/HOST`."""

    address: str  # the host's own: an IP address or a name
    tunnel_address: str  # the source of the connections that it forwards from an ingress port
    network: HostNetwork


class IngressPort(Value, frozen=True):
    published: int
    protocol: Protocol
    service: str  # its key
    # From the app's grant: names or globs of the pools and hosts on which it opens. None is all.
    pools: tuple[str, ...] | None = None
    hosts: tuple[str, ...] | None = None


class Ingress(Value, frozen=True):
    """`ingress/ports` holds the ports, and every host follows it.

    `ingress/hosts` holds the hosts that may forward, and only hosts that run a target follow it.
    """

    ports: tuple[IngressPort, ...] = ()
    hosts: tuple[str, ...] = ()
