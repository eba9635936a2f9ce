"""Hosts and instances as a strategy sees them, and serviced's score.

The types are immutable. The scoring functions serve both for all hosts at once (NumPy arrays) and
for a single host (integers).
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
    """The totals are capacities: after the pool's overcommit and the host's reserve."""

    host_id: str
    total_cores: float
    total_memory: int
    running_services: tuple[ServiceConfig, ...]  # one for each instance assigned to it
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)


def to_percent(millicores: int) -> float:
    whole, rest = divmod(millicores, _MILLICORES_PER_PERCENT)
    return millicores / _MILLICORES_PER_PERCENT if rest else whole


class HostLoad(NamedTuple):
    """CPU is in millicores and memory in bytes. Siblings are instances of the same service."""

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


class Score(NamedTuple):
    fits: Figure  # 1 or 0
    value: Figure  # percent of CPU plus percent of memory; memory alone where it does not fit


def score(service: ServiceConfig, load: HostLoad) -> Score:
    """How full a host would be with one more instance, rounded as serviced rounds it."""
    cpu = _percent(load.used_cpu, service.requested_millicores, load.total_cpu)
    memory = _percent(load.used_memory, service.requested_memory_bytes, load.total_memory)
    fits = 1 * ((cpu <= 100) & (memory <= 100))
    return Score(fits, memory + fits * cpu)


def spread_if_free(service: ServiceConfig, load: HostLoad) -> Figure:
    """A last rank for services that reserve nothing, whose scores tie on every host."""
    reserves = service.requested_core_percent or service.requested_memory_bytes
    return 0 if reserves else load.instances


def room_that_fits(service: ServiceConfig, load: HostLoad, room: Figure) -> Figure:
    """For all hosts at once. The rules leave CPU and memory to the strategy when a service
    oversubscribes; this keeps to the hosts that fit or, failing that, to the least overfull."""
    fitting, fullness = room, np.zeros(len(room))
    for request, used, total in (
        (service.requested_millicores, load.used_cpu, load.total_cpu),
        (service.requested_memory_bytes, load.used_memory, load.total_memory),
    ):
        if request:
            fitting = np.minimum(fitting, np.maximum(total - used, 0) // request)
            fullness = np.maximum(fullness, (used + request) / np.maximum(total, 1))
    if fitting.any():
        return fitting
    return 1 * (np.arange(len(room)) == np.where(room > 0, fullness, np.inf).argmin())


def best_host(
    service: ServiceConfig,
    hosts: Iterable[StrategyHost],
    rank: Callable[[ServiceConfig, HostLoad], Rank],
) -> StrategyHost | None:
    """The adapter form of a ranking. Ties go to the lowest host name."""
    return min(
        hosts,
        key=lambda host: (rank(service, HostLoad.of(host, service)), host.host_id),
        default=None,
    )


class Shape(NamedTuple):
    cpu: int  # millicores
    memory: int
    devices: tuple[DeviceRequest, ...]


def _percent(used: Figure, request: int, total: Figure) -> Figure:
    """Rounded down. A host that has none of the resource counts as full."""
    if not request:
        return 100 * (total == 0)
    asked = (used + request) * 100
    if not isinstance(total, np.ndarray):
        return asked // total if total else 100
    # Floats divide several times faster, and as exactly for hosts of up to 80 TB.
    if np.count_nonzero(total) == len(total):
        return (asked / total).astype(np.int64)
    return np.where(total, asked / np.maximum(total, 1), 100).astype(np.int64)
