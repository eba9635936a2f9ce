"""Tests of the path between two hosts' tunnel ports: what is sent, and what its arrival proves.

A probe is a UDP datagram to the tunnel's real port, so it meets the same filters as the tunnel's
own. The hosts need not be peers: the target's kernel only notes that it came.
"""

from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Literal, NamedTuple

from serviced_sched.model.network import HostNetwork, TunnelKind
from serviced_sched.model.value import Value

PROBE_MAGIC = 0x70726F62  # neither a WireGuard message nor a VXLAN header can start like this
LEAST_MTU = 576
MOST_PATHS = 30  # in one test, however large the cluster is
PROBES_PER_PATH = 256  # at most; a path's probes have consecutive ids

# What a tunnel adds to a container's packet, inside the UDP datagram.
_HEADERS: dict[TunnelKind, int] = {"wireguard": 32, "vxlan": 22}
_FINE_STEP, _COARSE_STEP, _COARSE_ABOVE = 10, 500, 1500

Verdict = Literal[
    "open",
    "fragmented",  # full-sized packets arrive only in pieces
    "too-small",  # they do not arrive
    "filtered",  # probes reach the target, whose own firewall drops them
    "blocked",  # they do not reach it
    "unsent",  # the source could not send them
]


class Probe(NamedTuple):
    mtu: int  # it is as large as a tunnelled packet of this size
    may_fragment: bool = False

    def length(self, kind: TunnelKind) -> int:
        return self.mtu + _HEADERS[kind]


_SMALL = Probe(64)


class Arrivals(Value, frozen=True):
    """The ids of the probes that a host has seen lately."""

    key: int = 0  # it notes only probes that bear this
    reached: tuple[int, ...] = ()  # before its firewall
    admitted: tuple[int, ...] = ()  # after its firewall


class Volley(Value, frozen=True):
    """Tells a host to send one path's probes."""

    address: str
    port: int
    kind: TunnelKind
    key: int
    first_id: int


class Sent(Value, frozen=True):
    mtu: int  # of the sender's containers
    problems: tuple[str, ...]  # for each volley, why it was not sent; empty if it was


class PathResult(Value, frozen=True):
    source: str
    target: str
    address: str  # the target's
    port: int
    kind: TunnelKind
    verdict: Verdict
    mtu: int  # of the source's containers
    working_mtu: int  # the largest that arrived whole; 0 if none did
    problem: str  # why nothing was sent


class PathReport(Value, frozen=True):
    hosts: int  # how many could have been tested
    paths: tuple[PathResult, ...]
    untested: dict[str, str]  # by host, the reason


def tunnel_between(source: HostNetwork, target: HostNetwork) -> tuple[TunnelKind, int]:
    """Its kind, and the target's UDP port."""
    if source.kind == target.kind == "vxlan":
        return "vxlan", target.port + 1
    return "wireguard", target.port


def choose_paths(hosts: Collection[str], origin: str) -> list[tuple[str, str]]:
    """Every path of a small cluster; otherwise those between one host and a spread of others."""
    names = sorted(hosts)
    if len(names) * (len(names) - 1) <= MOST_PATHS:
        return list(permutations(names, 2))
    at = names.index(origin) if origin in names else 0
    own, *others = names[at:] + names[:at]
    count = min(len(others), MOST_PATHS // 2)
    sample = (others[number * len(others) // count] for number in range(count))
    return [path for other in sample for path in ((own, other), (other, own))]


def probes_for(mtu: int) -> list[Probe]:
    coarse = range(_COARSE_ABOVE, mtu, _COARSE_STEP)
    fine = range(LEAST_MTU + -LEAST_MTU % _FINE_STEP, min(mtu, _COARSE_ABOVE), _FINE_STEP)
    sizes = sorted({LEAST_MTU, mtu, *coarse, *fine}, reverse=True)
    return [_SMALL, Probe(mtu, may_fragment=True), *map(Probe, sizes)]


def judge(mtu: int, first_id: int, arrivals: Arrivals) -> tuple[Verdict, int]:
    """The verdict on a path whose probes were sent, and the largest MTU that it carries whole."""

    def among(ids: Sequence[int]) -> set[Probe]:
        seen = set(ids)
        return {probe for id, probe in enumerate(probes_for(mtu), first_id) if id in seen}

    if not (admitted := among(arrivals.admitted)):
        return "filtered" if among(arrivals.reached) else "blocked", 0
    if Probe(mtu) in admitted:
        return "open", mtu
    whole = max((p.mtu for p in admitted - {_SMALL} if not p.may_fragment), default=0)
    return "fragmented" if Probe(mtu, may_fragment=True) in admitted else "too-small", whole
