"""Finds the address at which other hosts reach this one."""

import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import psutil

from serviced_sched.model.errors import BadInput
from serviced_sched.model.network import OWN_DEVICES
from serviced_sched.model.units import format_list

# Bridges and tunnels of Docker, libvirt and the cluster network, which no other host can reach.
_OWN_DEVICES = ("docker", "br-", "veth", "virbr", OWN_DEVICES)


def address_towards(urls: Iterable[str]) -> str:
    """Returns the address from which this host would reach the first URL that it has a route to."""
    for url in map(urlsplit, urls):
        with suppress(OSError):
            family, kind, *_, peer = socket.getaddrinfo(url.hostname, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(peer)  # This only looks up the route, and sends nothing.
                return str(probe.getsockname()[0])
    raise BadInput(
        "this host has no route to any scheduler, or cannot look up their names; check its network"
    )


def can_listen_on(host: str) -> bool:
    with (
        suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe,
    ):
        probe.bind((host, 0))
        return True
    return False


def own_address() -> str:
    devices = psutil.net_if_stats()
    return choose_address(
        {
            name: [each.address for each in addresses if each.family == socket.AF_INET]
            for name, addresses in psutil.net_if_addrs().items()
            if name in devices and devices[name].isup
        }
    )


def choose_address(by_device: Mapping[str, Iterable[str]]) -> str:
    """Returns the host's only address. It does not guess among several, as one may be public."""
    found = {
        address: device
        for device, addresses in by_device.items()
        if not device.startswith(_OWN_DEVICES)
        for address in addresses
        if not (ip_address(address).is_loopback or ip_address(address).is_link_local)
    }
    if len(found) == 1:
        return next(iter(found))
    choices = format_list([f"{address} ({device})" for address, device in found.items()], 5)
    raise BadInput(
        "say where other hosts reach this one, with --advertise ADDR"
        + (f"; it has {choices}" if found else "")
    )
