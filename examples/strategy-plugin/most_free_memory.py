"""A strategy that picks the host with the most unreserved memory, in bytes."""

from serviced_sched.placement import ServiceConfig, StrategyHost


def select_host(service: ServiceConfig, hosts: list[StrategyHost]) -> StrategyHost:
    """Every one of `hosts` has room. They come in name order, so the lowest name wins a tie."""
    return max(hosts, key=_free_memory)


def _free_memory(host: StrategyHost) -> int:
    return host.total_memory - sum(s.requested_memory_bytes for s in host.running_services)
