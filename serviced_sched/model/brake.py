"""The brake, which stops rescheduling when many hosts of a pool become unreachable at once.

In that case the network is more likely to have failed than the hosts.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from serviced_sched.model.host import Ruling
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.value import Value


class HostRuling(Value, frozen=True):
    """An operator's decision about one unreachable host."""

    ruling: Ruling
    pulse: int  # the pulse of the host's last report; a later report ends this ruling


class HostRulings(Value, frozen=True):
    """The stored record of operators' decisions about unreachable hosts, by host name."""

    hosts: dict[str, HostRuling] = msgspec.field(default_factory=dict)


class Brake(NamedTuple):
    """The brake of one pool, while it is on."""

    pool: str
    hosts: list[str]  # these are not marked as lost, even after their grace period
    of: int  # how many hosts the pool had

    @property
    def reason(self) -> str:
        return (
            f"{len(self.hosts)} of {self.of} hosts of pool {self.pool} vanished at once, "
            "so their instances are not replaced"
        )


def brakes(snapshot: Snapshot) -> dict[str, Brake]:
    """Returns the brakes that are on, by pool.

    Hosts that were marked as lost earlier, or that have an operator's ruling, do not count.
    """
    settings = snapshot.settings
    if not settings.brake_hosts:
        return {}
    sizes, expected, vanished = Counter[str](), Counter[str](), defaultdict(list)
    for host in snapshot.hosts.values():
        if host.reachable or not (host.ruling or host.is_removed or snapshot.is_lost(host.name)):
            sizes[host.pool] += 1
            if not host.reachable:
                vanished[host.pool].append(host.name)
                expected[host.pool] += host.cordon is not None  # it is probably in maintenance
    return {
        pool: Brake(pool, sorted(names), sizes[pool])
        for pool, names in sorted(vanished.items())
        if (count := len(names) - expected[pool]) >= settings.brake_hosts
        and count / sizes[pool] >= settings.brake_share
    }
