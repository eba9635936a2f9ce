"""Picks the host that would be least full, then the one with the fewest instances.

Replicas that reserve nothing are first spread over the hosts that have room to spare.
"""

from collections.abc import Sequence

from serviced_sched.placement import HostLoad, Rank, ServiceConfig, StrategyHost, best_host, score

objective = "spread"
accepts_any_host = True
uses_estimates = True

_ROOMY = 0.75  # A host has room to spare while it uses at most this share of each resource.


def rank(service: ServiceConfig, load: HostLoad) -> Rank:
    fits, fullness = score(service, load)
    if service.counts_estimates and service.reserves_nothing:
        # They count for so little that they would otherwise all go to the emptiest host.
        is_roomy = (
            fits
            * (load.used_cpu + service.requested_millicores <= _ROOMY * load.total_cpu)
            * (load.used_memory + service.requested_memory_bytes <= _ROOMY * load.total_memory)
        )
        siblings_for_size = load.siblings * 10**9 // (load.total_cpu + 1)
        return -fits, -is_roomy, is_roomy * siblings_for_size, fullness, load.instances
    # serviced has no tie-break among hosts that are overfull.
    return -fits, fullness, load.instances if service.counts_estimates else fits * load.instances


def select_host(service: ServiceConfig, hosts: Sequence[StrategyHost]) -> StrategyHost | None:
    return best_host(service, hosts, rank)
