"""Tests of the network path between two hosts' tunnel ports, and how to read their results.

A probe is a UDP datagram to the tunnel's real port, so it passes the same filters as the tunnel's
packets. The hosts need not be peers, because the target's kernel only records that it arrived.
"""

from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Literal, NamedTuple

from serviced_sched.model.network import HostNetwork, TunnelKind
from serviced_sched.model.value import Value

PROBE_MAGIC = 0x70726F62  # neither a WireGuard message nor a VXLAN header can start like this
MIN_MTU = 576
MAX_PATHS = 30  # in one test, however large the cluster is
PROBES_PER_PATH = 256  # the most for one path, whose probes have consecutive ids

# The bytes that a tunnel adds to a container's packet, inside the UDP datagram.
_HEADERS: dict[TunnelKind, int] = {"wireguard": 32, "vxlan": 22}
_FINE_STEP, _COARSE_STEP, _COARSE_ABOVE = 10, 500, 1500

PathStatus = Literal[
    "open",
    "fragmented",  # full-sized packets arrive only in pieces
    "too-small",  # full-sized packets do not arrive
    "filtered",  # probes reach the target, whose own firewall drops them
    "blocked",  # probes do not reach the target
    "unsent",  # the source could not send the probes
]


class Probe(NamedTuple):
    mtu: int  # the probe is as large as a tunnelled packet of this size
    may_fragment: bool = False

    def length(self, kind: TunnelKind) -> int:
        return self.mtu + _HEADERS[kind]


_SMALL = Probe(64)


class Arrivals(Value, frozen=True):
    """The ids of the probes that a host has seen lately."""

    key: int = 0  # the host records only probes that carry this key
    reached: tuple[int, ...] = ()  # seen before the host's firewall
    admitted: tuple[int, ...] = ()  # seen after the host's firewall


class ProbeBatch(Value, frozen=True):
    """A request for a host to send the probes for one path."""

    address: str
    port: int
    kind: TunnelKind
    key: int
    first_id: int


class SendResult(Value, frozen=True):
    """A host's answer after it has sent probes."""

    mtu: int  # of the sender's containers
    problems: tuple[str, ...]  # for each batch, why it was not sent; empty if it was


class PathResult(Value, frozen=True):
    source: str
    target: str
    address: str  # the target's
    port: int
    kind: TunnelKind
    verdict: PathStatus
    mtu: int  # of the source's containers
    working_mtu: int  # the largest size that arrived whole; 0 if none did
    problem: str  # why nothing was sent


class PathReport(Value, frozen=True):
    hosts: int  # how many could have been tested
    paths: tuple[PathResult, ...]
    untested: dict[str, str]  # why each of these hosts could not be tested


def tunnel_between(source: HostNetwork, target: HostNetwork) -> tuple[TunnelKind, int]:
    """Returns the kind of tunnel between two hosts, and the target's UDP port."""
    if source.kind == target.kind == "vxlan":
        return "vxlan", target.port + 1
    return "wireguard", target.port


def choose_paths(hosts: Collection[str], origin: str) -> list[tuple[str, str]]:
    """Returns the paths to test, as pairs of source and target.

    A small cluster has every path tested. A large one has only the paths between one host and a
    sample of the others.
    """
    names = sorted(hosts)
    if len(names) * (len(names) - 1) <= MAX_PATHS:
        return list(permutations(names, 2))
    at = names.index(origin) if origin in names else 0
    own, *others = names[at:] + names[:at]
    count = min(len(others), MAX_PATHS // 2)
    sample = (others[number * len(others) // count] for number in range(count))
    return [path for other in sample for path in ((own, other), (other, own))]


def probes_for(mtu: int) -> list[Probe]:
    coarse = range(_COARSE_ABOVE, mtu, _COARSE_STEP)
    fine = range(MIN_MTU + -MIN_MTU % _FINE_STEP, min(mtu, _COARSE_ABOVE), _FINE_STEP)
    sizes = sorted({MIN_MTU, mtu, *coarse, *fine}, reverse=True)
    return [_SMALL, Probe(mtu, may_fragment=True), *map(Probe, sizes)]


def classify_path(mtu: int, first_id: int, arrivals: Arrivals) -> tuple[PathStatus, int]:
    """Returns the status of a path whose probes were sent, and the largest MTU that it carries."""

    def probes_with(ids: Sequence[int]) -> set[Probe]:
        seen = set(ids)
        return {probe for id, probe in enumerate(probes_for(mtu), first_id) if id in seen}

    if not (admitted := probes_with(arrivals.admitted)):
        return "filtered" if probes_with(arrivals.reached) else "blocked", 0
    if Probe(mtu) in admitted:
        return "open", mtu
    whole = max((p.mtu for p in admitted - {_SMALL} if not p.may_fragment), default=0)
    return "fragmented" if Probe(mtu, may_fragment=True) in admitted else "too-small", whole
