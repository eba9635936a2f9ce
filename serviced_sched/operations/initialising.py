"""A new cluster's first settings."""

from collections.abc import Mapping

from serviced_sched.model.errors import Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.commit import Change
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.services import Operations
from serviced_sched.operations.settings import configured, values, written
from serviced_sched.planning.network.address_checks import check_range
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache


def initialise(operations: Operations, cache: StoreCache, texts: Mapping[str, object]) -> Json:
    """`mirror` is the one that the operations decide on. Even the defaults are stored."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        settings = configured(snapshot.settings, texts)
        before, after = values(snapshot.settings), values(settings)
        if layout.SETTINGS not in cache.versions:
            if settings.network_range != snapshot.settings.network_range:
                check_range(snapshot, settings.network_range)
            news = ", ".join(f"{name} is {written(value)}" for name, value in after.items())
            return Change(after, [settings], [Event(now, "init", news)])
        if others := [name for name in after if after[name] != before[name]]:
            stored = ", ".join(f"{name} is {written(before[name])}" for name in others)
            fixes = " and ".join(f"`config set {name} {written(after[name])}`" for name in others)
            raise Blocked(
                f"this cluster has its settings already ({stored}), so nothing was changed; "
                f"use {fixes}"
            )
        return Change(after)

    return operations.commit(decide)
