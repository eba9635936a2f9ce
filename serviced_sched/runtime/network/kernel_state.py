"""Reads the host's network devices, addresses and routes, and watches the kernel for changes."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Network, collapse_addresses
from typing import Any, NamedTuple

from serviced_sched.model.network import OWN_DEVICES, subnet_of
from serviced_sched.model.network_view import TUNNEL_OVERHEAD, NetworkSettings
from serviced_sched.model.task import Protocol
from serviced_sched.runtime.network.tools import run_json

TUNNEL_DEVICES = "sched-tun-"

_DOCKER_BRIDGE = re.compile(r"docker0|br-[0-9a-f]{12}")
_WIDEST_ROUTE = 8  # a wider route stands for the default route, as a VPN's two halves do
_USUAL_MTU = 1500  # a path seldom carries more, whatever the interface says
_NETLINK_NETFILTER = 12
_NFTABLES_GROUP = 1 << 6
_LINK_GROUP, _IPV4_ADDRESS_GROUP, _IPV4_ROUTE_GROUP = 0x1, 0x10, 0x40


class KernelState(NamedTuple):
    devices: dict[str, Any]  # by name, as `ip -j address` lists them
    route_entries: list[Any]  # as `ip -j route` lists them

    @property
    def routes(self) -> tuple[IPv4Network, ...]:
        """The address ranges that this host reaches without the cluster network."""
        found = (
            IPv4Network(route["dst"], strict=False)
            for route in self.route_entries
            if route["dst"] != "default"
            and route.get("type", "unicast") in ("unicast", "local")
            and not route.get("dev", "").startswith(OWN_DEVICES)
        )
        narrow = (each for each in found if each.prefixlen >= _WIDEST_ROUTE)
        return tuple(collapse_addresses(each for each in narrow if not each.is_loopback))

    @property
    def addresses(self) -> set[str]:
        return {address for name in self.devices for address in self.addresses_of(name)}

    @property
    def docker_bridges(self) -> tuple[str, ...]:
        """Docker's bridges that are not part of the cluster network."""
        return tuple(sorted(filter(_DOCKER_BRIDGE.fullmatch, self.devices)))

    @property
    def occupied_subnets(self) -> set[str]:
        """The subnets of the cluster network's bridges on which containers run."""
        masters = {device.get("master", "") for device in self.devices.values()}
        bridges = (name for name in masters if name.startswith(OWN_DEVICES))
        return {subnet_of(address) for name in bridges for address in self.addresses_of(name)}

    def addresses_of(self, device: str) -> list[str]:
        entries = self.devices.get(device, {}).get("addr_info", ())
        return [entry["local"] for entry in entries if entry["family"] == "inet"]

    def mtu(self, settings: NetworkSettings) -> int:
        """Returns the MTU of containers and tunnels: the outgoing device's, less the overhead."""
        if settings.mtu:
            return settings.mtu
        holders = [name for name in self.devices if settings.address in self.addresses_of(name)]
        outward = [r["dev"] for r in self.route_entries if r["dst"] == "default" and "dev" in r]
        sizes = (self.devices[name]["mtu"] for name in holders or outward if name in self.devices)
        return int(min([_USUAL_MTU, *sizes])) - TUNNEL_OVERHEAD


def read_kernel_state() -> KernelState:
    devices = {device["ifname"]: device for device in run_json("ip", "-d", "address", "show")}
    return KernelState(devices, run_json("ip", "-4", "route", "show", "table", "all"))


def is_port_free(address: str, port: int, protocol: Protocol) -> bool:
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    with suppress(OSError), socket.socket(socket.AF_INET, kind) as probe:
        if protocol == "tcp":  # ignore connections that have just closed
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address, port))
        return True
    return False


def firewall_events() -> socket.socket:
    """Returns a socket that becomes readable when the host's firewall changes."""
    return _subscribe(_NETLINK_NETFILTER, _NFTABLES_GROUP)


def device_events() -> socket.socket:
    """Returns a socket that becomes readable when devices, addresses or routes change."""
    return _subscribe(socket.NETLINK_ROUTE, _LINK_GROUP | _IPV4_ADDRESS_GROUP | _IPV4_ROUTE_GROUP)


def drain_events(events: socket.socket) -> bool:
    """Discards the socket's events, and returns whether there were any."""
    has_any = False
    while True:
        try:
            events.recv(1)
        except BlockingIOError:
            return has_any
        except OSError:  # there were more than its buffer holds
            pass
        has_any = True


def _subscribe(protocol: int, groups: int) -> socket.socket:
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    events.bind((0, groups))
    return events
