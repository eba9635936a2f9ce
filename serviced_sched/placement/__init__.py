"""Where an instance goes. The names exported here are all that a strategy needs."""

from serviced_sched.model.devices import WHOLE, DeviceRequest
from serviced_sched.model.expressions import parse_ranking
from serviced_sched.placement.adapters import ServiceConfig, StrategyHost
from serviced_sched.placement.mix import Shape
from serviced_sched.placement.scoring import (
    HostLoad,
    Rank,
    Score,
    best_host,
    room_that_fits,
    score,
    spread_if_free,
)
from serviced_sched.placement.view import HostView

__all__ = [
    "WHOLE",
    "DeviceRequest",
    "HostLoad",
    "HostView",
    "Rank",
    "Score",
    "ServiceConfig",
    "Shape",
    "StrategyHost",
    "best_host",
    "parse_ranking",
    "room_that_fits",
    "score",
    "spread_if_free",
]
