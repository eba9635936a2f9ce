"""Hosts and instances as a strategy sees them. Both are immutable."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from serviced_sched.model.devices import DeviceRequest
from serviced_sched.model.units import MILLICORES

_MILLICORES_PER_PERCENT = MILLICORES // 100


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
