"""When many hosts vanish at once, the fault is more likely the network's than theirs."""

from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from serviced_sched.model.host import Ruling
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.value import Value


class HostRuling(Value, frozen=True):
    ruling: Ruling
    pulse: int  # of the host's last report; a later one ends the absence that this is about


class HostRulings(Value, frozen=True):
    """Operators' word on absent hosts."""

    hosts: dict[str, HostRuling] = msgspec.field(default_factory=dict)


class Brake(NamedTuple):
    pool: str
    hosts: list[str]  # those that are not given up, even past their grace
    of: int  # how many it had

    @property
    def reason(self) -> str:
        return (
            f"{len(self.hosts)} of {self.of} hosts of pool {self.pool} vanished at once, "
            "so their instances are not replaced"
        )


def brakes(snapshot: Snapshot) -> dict[str, Brake]:
    """By pool. Hosts that were lost earlier, or that an operator has ruled on, do not count."""
    settings = snapshot.settings
    if not settings.brake_hosts:
        return {}
    sizes, expected, vanished = Counter[str](), Counter[str](), defaultdict(list)
    for host in snapshot.hosts.values():
        if host.reachable or not (host.ruling or host.is_removed or snapshot.is_lost(host.name)):
            sizes[host.pool] += 1
            if not host.reachable:
                vanished[host.pool].append(host.name)
                expected[host.pool] += host.cordon is not None  # as in maintenance
    return {
        pool: Brake(pool, sorted(names), sizes[pool])
        for pool, names in sorted(vanished.items())
        if (count := len(names) - expected[pool]) >= settings.brake_hosts
        and count / sizes[pool] >= settings.brake_share
    }
