"""Where an instance goes. The names exported here are all that a strategy needs."""

from serviced_sched.placement.adapters import ServiceConfig, StrategyHost
from serviced_sched.placement.scoring import HostLoad, Rank, Score, best_host, score, spread_if_free

__all__ = [
    "HostLoad",
    "Rank",
    "Score",
    "ServiceConfig",
    "StrategyHost",
    "best_host",
    "score",
    "spread_if_free",
]
