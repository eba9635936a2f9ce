"""Apps' totals against their quotas, for commands and reports. Placing has a book of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from serviced_sched.model.access import NO_QUOTA
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.usage.quotas import amount, cost_of, limits_of, sized


def use_by_app(snapshot: Snapshot, *, staying: bool = False) -> dict[str, Counter[str]]:
    """What the placed slots reserve. With `staying`, less those that are about to be stopped."""
    ignored = ("standby", "stop") if staying else ("standby",)
    slots = {
        (assignment.service, assignment.index)
        for assignment in snapshot.assignments()
        if assignment.goal not in ignored
    }
    use: dict[str, Counter[str]] = defaultdict(Counter)
    for key, count in Counter(key for key, _ in slots).items():
        service = snapshot.services.get(key) or Service("unknown", instances=count)
        if staying and service.state in ("stopped", "removed"):
            continue
        if staying and isinstance(service.instances, int):
            count = min(count, service.instances)
        use[split_key(key)[0]].update(cost_of(sized(snapshot, service), count))
    return use


def demand_of(ledger: Ledger, app: str) -> Counter[str]:
    """What it would reserve with every instance placed."""
    demand: Counter[str] = Counter()
    for key, service in ledger.snapshot.services.items():
        if service.app == app and service.state in ("running", "paused"):
            count = service.instances
            if not isinstance(count, int):
                count = int((ledger.scope(service) & ledger.table.is_open).sum())
            demand.update(cost_of(ledger.service(key), count))
    return demand


def growth_over_quota(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, str]]:
    """Each app whose placed instances would grow past its quota, with the amounts in words."""
    if all(grant.quota == NO_QUOTA for grant in after.grants.values()):
        return
    earlier = use_by_app(before, staying=True)
    for app, use in sorted(use_by_app(after, staying=True).items()):
        for resource, excess in excesses(after, app, use):
            if use[resource] > earlier[app][resource]:
                yield app, excess


def excesses(snapshot: Snapshot, app: str, totals: Counter[str]) -> Iterator[tuple[str, str]]:
    """Each resource that is over the quota, with the amounts in words."""
    for resource, limit in limits_of(snapshot, app).items():
        if totals[resource] > limit:
            has, may = amount(resource, totals[resource]), amount(resource, limit)
            yield resource, f"{has}, over its quota of {may}"
