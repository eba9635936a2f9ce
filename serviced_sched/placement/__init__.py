"""Decides which host an instance goes to. A strategy needs only the names exported here."""

from serviced_sched.model.devices import WHOLE, DeviceRequest
from serviced_sched.model.expressions import parse_ranking
from serviced_sched.placement.host_view import HostView
from serviced_sched.placement.strategy_api import (
    HostLoad,
    Rank,
    Score,
    ServiceConfig,
    Shape,
    StrategyHost,
    best_host,
    room_that_fits,
    score,
    spread_if_free,
)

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
