"""Picks the host that would be fullest, then the one with the most instances."""

from collections.abc import Sequence

from serviced_sched.placement import HostLoad, Rank, ServiceConfig, StrategyHost, best_host, score

objective = "pack"
accepts_any_host = True
uses_estimates = True


def rank(service: ServiceConfig, load: HostLoad) -> Rank:
    fits, fullness = score(service, load)
    # Where nothing fits, the least overfull host is still the best.
    direction = 1 - 2 * fits
    return -fits, direction * fullness, -fits * load.instances


def select_host(service: ServiceConfig, hosts: Sequence[StrategyHost]) -> StrategyHost | None:
    return best_host(service, hosts, rank)
