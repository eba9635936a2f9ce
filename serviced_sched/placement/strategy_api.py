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
        running = host.running_services
        return cls(
            round(host.total_cores * MILLICORES),
            host.total_memory,
            sum(other.requested_millicores for other in running),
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
    # Percent of CPU plus percent of memory. If the instance does not fit, it is memory alone.
    value: Figure


def score(service: ServiceConfig, load: HostLoad) -> Score:
    """Returns how full a host would be with one more instance, rounded as serviced rounds it."""
    cpu = _percent(load.used_cpu, service.requested_millicores, load.total_cpu)
    memory = _percent(load.used_memory, service.requested_memory_bytes, load.total_memory)
    fits = 1 * ((cpu <= 100) & (memory <= 100))
    return Score(fits, memory + fits * cpu)


def spread_if_free(service: ServiceConfig, load: HostLoad) -> Figure:
    """Returns a tie-break that spreads services that reserve nothing.

    Such a service has the same score on every host. Use this as the last part of a rank.
    """
    reserves = service.requested_core_percent or service.requested_memory_bytes
    return 0 if reserves else load.instances


def room_that_fits(service: ServiceConfig, load: HostLoad, room: Figure) -> Figure:
    """Limits `room` to what fits in each host's CPU and memory. It takes arrays for all hosts.

    When a service oversubscribes, the rules leave CPU and memory to its strategy. If the instance
    fits nowhere, only the least overfull host gets room, for one instance.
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


def _percent(used: Figure, request: int, total: Figure) -> Figure:
    """Returns the percentage in use after the request, rounded down.

    A host that has none of the resource counts as full.
    """
    if not request:
        return 100 * (total == 0)
    asked = (used + request) * 100
    if not isinstance(total, np.ndarray):
        return asked // total if total else 100
    # Float division is several times faster, and is just as exact for hosts of up to 80 TB.
    if np.count_nonzero(total) == len(total):
        return (asked / total).astype(np.int64)
    return np.where(total, asked / np.maximum(total, 1), 100).astype(np.int64)
