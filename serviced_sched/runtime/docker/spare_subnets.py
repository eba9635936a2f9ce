"""Finds small subnets for local bridges, since Docker's default pools hold only about 30."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, ip_network
from pathlib import Path
from sys import byteorder
from zlib import crc32

SPARE_RANGE = IPv4Network("10.188.0.0/14")  # just below the default range of the cluster network
_PREFIX = 24
_ROUTES = Path("/proc/net/route")
_WIDEST_ROUTE = 8  # a wider route is a default route, or one of the two halves that a VPN adds


def spare_subnets(name: str, taken: Iterable[str]) -> Iterator[IPv4Network]:
    """Yields the free subnets, in an order that follows from the network's name.

    So a network that is created again usually gets the same subnet.
    """
    used = [ip_network(each, strict=False) for each in taken]
    used = [each for each in used if each.overlaps(SPARE_RANGE)]
    subnets = list(SPARE_RANGE.subnets(new_prefix=_PREFIX))
    start = crc32(name.encode()) % len(subnets)
    return (s for s in subnets[start:] + subnets[:start] if not any(map(s.overlaps, used)))


def host_routes() -> list[str]:
    """Returns the host's routes. Docker avoids them only when it chooses a subnet itself."""
    try:
        rows = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    except OSError:  # this is not Linux, and Docker runs in a virtual machine
        return []
    routes = ((int(row[1], 16).to_bytes(4, byteorder), int(row[7], 16).bit_count()) for row in rows)
    return [str(IPv4Network(route, strict=False)) for route in routes if route[1] >= _WIDEST_ROUTE]
