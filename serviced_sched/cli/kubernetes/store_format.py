"""Raises the format of a store that an earlier chart has left.

A leader would first wait for every worker to be upgraded. Here that would never end: a worker comes
back only by joining, and identities need the new format. An old worker's containers keep running.
"""

import time
from contextlib import closing

from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import Unreachable
from serviced_sched.store import upgrade
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Store


def raise_format(store: Store) -> None:
    """Raises Unreachable if it is to be tried again."""
    with closing(StoreCache(store, time.time, lambda: None)) as cache, cache.current():
        if cache.cluster and cache.cluster.id == RESTORING:
            raise Unreachable("the store is being restored")
        for name, agent in cache.agents.items():
            if "scheduler" in agent.roles and agent.format < FORMAT_VERSION:
                raise Unreachable(f"the scheduler {name} runs {agent.version}; stop or upgrade it")
        commits = upgrade.commits(cache, time.time())
    try:
        for commit in commits:
            store.commit(commit)
    except Conflict:
        raise Unreachable("another scheduler has changed the store") from None
