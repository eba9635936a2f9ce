"""Picks the host with the fewest instances of this service, then the least full."""

from collections.abc import Sequence

from serviced_sched.placement import (
    HostLoad,
    Rank,
    ServiceConfig,
    StrategyHost,
    best_host,
    score,
    spread_if_free,
)

objective = "spread"
separation = "prefer"
accepts_any_host = True
uses_estimates = True


def rank(service: ServiceConfig, load: HostLoad) -> Rank:
    fits, fullness = score(service, load)
    order = -fits, fits * load.siblings, fullness, spread_if_free(service, load)
    # A host with no instance of the service wins even if estimates fill it, as they may be wrong.
    return (1 * (load.siblings > 0), *order) if service.counts_estimates else order


def select_host(service: ServiceConfig, hosts: Sequence[StrategyHost]) -> StrategyHost | None:
    return best_host(service, hosts, rank)
