"""One host's view of the cluster network. Its firewall rules, peers and DNS names come from it."""

import msgspec

from serviced_sched.model.imports import Importer
from serviced_sched.model.network import DEFAULT_RANGE, Group, TunnelKind
from serviced_sched.model.network_records import (
    IngressPort,
    NetworkRecord,
    Peer,
    ServiceEndpoints,
)
from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

DEFAULT_PORT = 4981
TUNNEL_OVERHEAD = 80  # bytes that WireGuard over IPv6 adds; no tunnel adds more


class NetworkSettings(Value, frozen=True):
    """The network settings from the agent's flags."""

    kind: TunnelKind = "wireguard"
    port: int = DEFAULT_PORT
    mtu: int = 0  # of containers and tunnels; 0 derives it from the host's interface
    address: str = ""  # the host's own address
    publish_address: str = ""  # where ingress ports answer; empty for all addresses
    dns_upstream: tuple[tuple[str, int], ...] = ()
    sidecar: bool = False  # `network serve` runs the daemon, so the agent does not
    control_ports: tuple[int, ...] = ()  # the ports of the agent and ZooKeeper on this host

    @property
    def reserved_ports(self) -> set[tuple[int, Protocol]]:
        """The ports that are never forwarded to a container.

        Otherwise a container could receive clients' tokens while the agent restarts.
        """
        ports: set[tuple[int, Protocol]] = {
            (p, "tcp") for p in (*self.control_ports, self.dns_port)
        }
        return ports | {(port, "udp") for port in (self.port, self.vxlan_port, self.dns_port)}

    @property
    def vxlan_port(self) -> int:
        return self.port + 1

    @property
    def dns_port(self) -> int:
        return self.port + 2


class LocalContainer(Value, frozen=True):
    """A container of this host. It may not have been created yet."""

    serial: int
    service: str
    index: int
    address: str  # its address on the cluster network
    group: Group
    name_server: str  # the address to which it sends its DNS queries
    has_own_dns: bool = False  # its own DNS servers resolve the names that are not services
    # A container that ran before it was given its address keeps its own, which the host translates.
    own_address: str = ""
    pid: int = 0  # 0 unless it is running
    importer: Importer | None = None

    @property
    def real_address(self) -> str:
        return self.own_address or self.address


class HostView(Value, frozen=True):
    cluster: str = ""
    host: str = ""
    range: str = DEFAULT_RANGE
    containers: tuple[LocalContainer, ...] = ()
    networks: dict[str, NetworkRecord] = msgspec.field(default_factory=dict)  # by id
    endpoints: dict[str, ServiceEndpoints] = msgspec.field(default_factory=dict)  # by service
    peers: dict[str, Peer] = msgspec.field(default_factory=dict)  # by host, including this one
    # The IP address of each peer that advertises a name. It is empty if the name does not resolve.
    addresses: dict[str, str] = msgspec.field(default_factory=dict)
    ingress: tuple[IngressPort, ...] = ()  # the ports to open on this host
    forwarders: tuple[str, ...] = ()  # hosts that may send ingress traffic to this one
    # The ports that Docker publishes here, each with its service. Such a port does not count as
    # taken when that service makes it an ingress port.
    docker_ports: tuple[tuple[str, int, Protocol], ...] = ()
    # The loopback port on which the agent answers queries for published ports.
    agent_dns_port: int = 0

    def address_of(self, peer: Peer) -> str:
        return self.addresses.get(peer.address, peer.address)

    @property
    def tunnel_address(self) -> str:
        own = self.peers.get(self.host)
        return own.tunnel_address if own else ""
