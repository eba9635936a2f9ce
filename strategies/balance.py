"""Picks the host that would be least full, then the one with the fewest instances."""

from collections.abc import Sequence

from serviced_sched.placement import HostLoad, Rank, ServiceConfig, StrategyHost, best_host, score

objective = "spread"
accepts_any_host = True
uses_estimates = True


def rank(service: ServiceConfig, load: HostLoad) -> Rank:
    fits, fullness = score(service, load)
    # serviced has no tie-break among hosts that are overfull.
    return -fits, fullness, load.instances if service.counts_estimates else fits * load.instances


def select_host(service: ServiceConfig, hosts: Sequence[StrategyHost]) -> StrategyHost | None:
    return best_host(service, hosts, rank)
