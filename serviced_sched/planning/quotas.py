"""Compares each app's total reservations with its quota, for commands and reports.

Placement keeps its own running totals, in `placement/usage/quotas.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from serviced_sched.model.access import NO_QUOTA
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.usage.quotas import (
    cost_of,
    format_amount,
    limits_of,
    with_default_size,
)


def usage_by_app(snapshot: Snapshot, *, staying: bool = False) -> dict[str, Counter[str]]:
    """Returns what each app's placed slots reserve.

    With `staying`, the slots that are about to be stopped are left out.
    """
    ignored = ("standby", "stop") if staying else ("standby",)
    slots = {
        (each.service, each.index)
        for each in snapshot.assignments()
        if each.goal not in ignored and not each.is_freed
    }
    usage: dict[str, Counter[str]] = defaultdict(Counter)
    for key, count in Counter(key for key, _ in slots).items():
        service = snapshot.services.get(key) or Service("unknown", instances=count)
        if staying and service.state in ("stopped", "removed"):
            continue
        if staying and isinstance(service.instances, int):
            count = min(count, service.instances)
        usage[split_key(key)[0]].update(cost_of(with_default_size(snapshot, service), count))
    return usage


def demand_of(ledger: Ledger, app: str) -> Counter[str]:
    """Returns what the app would reserve if every instance were placed."""
    demand: Counter[str] = Counter()
    for key, service in ledger.snapshot.services.items():
        if service.app == app and service.state in ("running", "paused"):
            count = service.instances
            if not isinstance(count, int):
                count = int((ledger.scope(service) & ledger.table.in_service).sum())
            demand.update(cost_of(ledger.service(key), count))
    return demand


def growth_over_quota(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, str]]:
    """Yields each app whose placed instances would grow past its quota, with the amounts."""
    if all(grant.quota == NO_QUOTA for grant in after.grants.values()):
        return
    earlier = usage_by_app(before, staying=True)
    for app, usage in sorted(usage_by_app(after, staying=True).items()):
        for resource, excess in find_excesses(after, app, usage):
            if usage[resource] > earlier[app][resource]:
                yield app, excess


def find_excesses(snapshot: Snapshot, app: str, totals: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yields each resource that is over the app's quota, with the amounts as text."""
    for resource, limit in limits_of(snapshot, app).items():
        if totals[resource] > limit:
            used, allowed = (
                format_amount(resource, totals[resource]),
                format_amount(resource, limit),
            )
            yield resource, f"{used}, over its quota of {allowed}"
