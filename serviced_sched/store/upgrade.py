"""Raises the store's format. No other record changes, because format 2 only adds to format 1."""

from msgspec.structs import replace

from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.events import Event
from serviced_sched.store import layout, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Operation, Put


def commits(cache: StoreCache, now: float) -> list[list[Operation]]:
    """Returns the commits that raise the format, with an event, or none if it is current."""
    cluster = cache.cluster
    if not cluster or cluster.format >= FORMAT_VERSION:
        return []
    message = f"the store's format was raised from {cluster.format} to {FORMAT_VERSION}"
    *steps, last = transactions.commits(cache, [], [Event(now, "upgrade", message)])
    data = layout.encode(replace(cluster, format=FORMAT_VERSION))
    return [*steps, [*last, Put(layout.CLUSTER, data, cache.versions[layout.CLUSTER])]]
