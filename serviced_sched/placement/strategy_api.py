"""The types and helper functions for strategies, including serviced's score.

The types are immutable. The scoring functions work both on all hosts at once (NumPy arrays) and on
a single host (integers).
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from serviced_sched.model.devices import DeviceRequest
from serviced_sched.model.units import MILLICORES

_MILLICORES_PER_PERCENT = MILLICORES // 100
# A host that is short of CPU is slow, but one that is short of memory kills. So this is added to
# the score where estimates exceed the memory.
_SHORT_OF_MEMORY = 1000


Figure: TypeAlias = Any  # a number for one host, or an array with a number for each host
Rank: TypeAlias = tuple[Figure, ...]  # compared left to right; the lowest wins


@dataclass(frozen=True, slots=True)
class ServiceConfig:
    """One instance: the one to place, or one that a host already has."""

    service_id: str  # "app.service"
    requested_core_percent: float  # 100 is one core
    requested_memory_bytes: int
    host_policy: str  # the name of its strategy
    options: Mapping[str, str] = field(default_factory=dict, hash=False)  # `strategy_options`
    devices: tuple[DeviceRequest, ...] = ()
    # Whether its size, and what the hosts have in use, include estimates.
    counts_estimates: bool = False
    reserves_nothing: bool = False

    @property
    def requested_millicores(self) -> int:
        return round(self.requested_core_percent * _MILLICORES_PER_PERCENT)


@dataclass(frozen=True, slots=True)
class StrategyHost:
    """One host. Its totals include the pool's overcommit, and exclude the host's reserve."""

    host_id: str
    total_cores: float
    total_memory: int
    running_services: tuple[ServiceConfig, ...]  # one for each instance assigned to it
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    is_busy: bool = False  # Its measured load leaves no room for the estimate of the one to place.


def to_percent(millicores: int) -> float:
    """Converts millicores to percent of one core. The result is an integer where that is exact."""
    whole, rest = divmod(millicores, _MILLICORES_PER_PERCENT)
    return millicores / _MILLICORES_PER_PERCENT if rest else whole


class HostLoad(NamedTuple):
    """The capacity and usage of one host, or of all hosts as arrays.

    CPU is in millicores and memory in bytes. Siblings are instances of the same service.
    """

    total_cpu: Figure
    total_memory: Figure
    used_cpu: Figure
    used_memory: Figure
    instances: Figure
    siblings: Figure

    @classmethod
    def of(cls, host: StrategyHost, service: ServiceConfig) -> "HostLoad":
        running, total_cpu = host.running_services, round(host.total_cores * MILLICORES)
        return cls(
            total_cpu,
            host.total_memory,
            sum(other.requested_millicores for other in running) + host.is_busy * total_cpu,
            sum(other.requested_memory_bytes for other in running),
            len(running),
            sum(other.service_id == service.service_id for other in running),
        )


class Shape(NamedTuple):
    """The size of one instance."""

    cpu: int  # millicores
    memory: int
    devices: tuple[DeviceRequest, ...]


class Score(NamedTuple):
    fits: Figure  # 1 or 0
    # Percent of CPU plus percent of memory. If an instance that oversubscribes does not fit, it is
    # memory alone.
    value: Figure


def score(service: ServiceConfig, load: HostLoad) -> Score:
    """Returns how full a host would be with one more instance, rounded as serviced rounds it."""
    wanted_cpu, wanted_memory = service.requested_millicores, service.requested_memory_bytes
    # A resource that the instance does not want is left out, as None.
    all_cpu = load.used_cpu + wanted_cpu if wanted_cpu else None
    all_memory = load.used_memory + wanted_memory if wanted_memory else None
    cpu, memory = _percent(all_cpu, load.total_cpu), _percent(all_memory, load.total_memory)
    if service.counts_estimates:
        # The rounded figures would let several small instances onto a large host that is full.
        lacks_cpu = all_cpu is not None and all_cpu > load.total_cpu
        lacks_memory = all_memory is not None and all_memory > load.total_memory
        return Score(1 - (lacks_cpu | lacks_memory), cpu + memory + _SHORT_OF_MEMORY * lacks_memory)
    fits = 1 * ((cpu <= 100) & (memory <= 100))
    return Score(fits, memory + fits * cpu)


def spread_if_free(service: ServiceConfig, load: HostLoad) -> Figure:
    """Returns a tie-break that spreads services that reserve nothing.

    Such a service adds little or nothing to the score. Use this as the last part of a rank.
    """
    has_size = service.requested_core_percent or service.requested_memory_bytes
    return 0 if has_size and not service.reserves_nothing else load.instances


def room_that_fits(service: ServiceConfig, load: HostLoad, room: Figure) -> Figure:
    """Limits `room` to what fits in each host's CPU and memory. It takes arrays for all hosts.

    The rules leave that to the strategy for estimates, and for a service that oversubscribes. If
    the instance fits nowhere, only the least overfull hosts get room, for one instance each.
    """
    fitting_room, fullness = room, np.zeros(len(room))
    for request, used, total in (
        (service.requested_millicores, load.used_cpu, load.total_cpu),
        (service.requested_memory_bytes, load.used_memory, load.total_memory),
    ):
        if request:
            fitting_room = np.minimum(fitting_room, np.maximum(total - used, 0) // request)
            fullness = np.maximum(fullness, (used + request) / np.maximum(total, 1))
    if fitting_room.any():
        return fitting_room
    if service.counts_estimates:
        scores = np.where(room > 0, score(service, load).value, np.inf)
        return np.minimum(room, scores == scores.min())
    return 1 * (np.arange(len(room)) == np.where(room > 0, fullness, np.inf).argmin())


def best_host(
    service: ServiceConfig,
    hosts: Iterable[StrategyHost],
    rank: Callable[[ServiceConfig, HostLoad], Rank],
) -> StrategyHost | None:
    """Implements `select_host` with a `rank` function. Ties go to the lowest host name."""
    return min(
        hosts,
        key=lambda host: (rank(service, HostLoad.of(host, service)), host.host_id),
        default=None,
    )


def _percent(used: Figure | None, total: Figure) -> Figure:
    """Returns the percentage in use, rounded down.

    A host that has none of the resource counts as full.
    """
    if used is None:
        return 100 * (total == 0)
    asked = used * 100
    if not isinstance(total, np.ndarray):
        return asked // total if total else 100
    # Float division is several times faster, and is just as exact for hosts of up to 80 TB.
    if np.count_nonzero(total) == len(total):
        return (asked / total).astype(np.int64)
    return np.where(total, asked / np.maximum(total, 1), 100).astype(np.int64)
