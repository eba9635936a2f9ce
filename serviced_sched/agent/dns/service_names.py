"""The forms of a service's DNS name, which the agent and the network daemon both answer."""

import re
from typing import NamedTuple

import dns.name

from serviced_sched.model.endpoints import ZONE

TTL = 2
ZONE_NAME = dns.name.from_text(ZONE)

_PREFIXED = re.compile(
    r"(?:_(?P<port>\d{1,5})\._(?P<protocol>tcp|udp)|(?P<index>\d{1,9})|tasks)\.(?P<name>.+)",
    re.ASCII,
)


class ServiceName(NamedTuple):
    name: str
    slot: int | None = None  # the index of one instance
    port: int | None = None
    protocol: str | None = None  # of that port


def parse_prefixed(text: str) -> ServiceName | None:
    """Parses `0.db`, `tasks.db` or `_5432._tcp.db`. Returns None if there is no such prefix."""
    if not (parts := _PREFIXED.fullmatch(text)):
        return None
    slot, port = (int(parts[key]) if parts[key] else None for key in ("index", "port"))
    return ServiceName(parts["name"], slot, port, parts["protocol"])
