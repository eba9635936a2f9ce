"""Small subnets for local bridges, since Docker's default address pools hold only about 30."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, ip_network
from pathlib import Path
from sys import byteorder
from zlib import crc32

SPARE_RANGE = IPv4Network("10.188.0.0/14")  # just below the default range of the cluster network
_PREFIX = 24
_ROUTES = Path("/proc/net/route")
_WIDEST_ROUTE = 8  # a wider one is a default route, or a VPN's half of one


def spare_subnets(name: str, taken: Iterable[str]) -> Iterator[IPv4Network]:
    """The free ones. The search starts from the name, so a network tends to get its subnet back."""
    used = [ip_network(each, strict=False) for each in taken]
    used = [each for each in used if each.overlaps(SPARE_RANGE)]
    subnets = list(SPARE_RANGE.subnets(new_prefix=_PREFIX))
    start = crc32(name.encode()) % len(subnets)
    return (s for s in subnets[start:] + subnets[:start] if not any(map(s.overlaps, used)))


def host_routes() -> list[str]:
    """Docker avoids these when it chooses a subnet, but not when it is given one."""
    try:
        rows = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    except OSError:  # this is not Linux, and Docker runs in a virtual machine
        return []
    routes = ((int(row[1], 16).to_bytes(4, byteorder), int(row[7], 16).bit_count()) for row in rows)
    return [str(IPv4Network(route, strict=False)) for route in routes if route[1] >= _WIDEST_ROUTE]
