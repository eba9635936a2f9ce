"""Picks the least full host that has no instance of this service, and never any other."""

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
separation = "require"
accepts_any_host = True
uses_estimates = True


def accepts(service: ServiceConfig, load: HostLoad) -> object:
    return load.siblings == 0


def rank(service: ServiceConfig, load: HostLoad) -> Rank:
    fits, fullness = score(service, load)
    return -fits, fullness, spread_if_free(service, load)


def select_host(service: ServiceConfig, hosts: Sequence[StrategyHost]) -> StrategyHost | None:
    without_siblings = [host for host in hosts if accepts(service, HostLoad.of(host, service))]
    return best_host(service, without_siblings, rank)
