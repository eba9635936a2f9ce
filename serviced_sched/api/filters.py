"""The queue's filter rules, as JSON and as requests."""

from msgspec.structs import replace

from serviced_sched.api.committing import Change
from serviced_sched.api.operations import Operations
from serviced_sched.api.views import Json
from serviced_sched.model.errors import BadInput, NotFound, Problem, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.job import Filter
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.queue import filtering
from serviced_sched.planning.queue.submitting import watermark
from serviced_sched.store import layout
from serviced_sched.store.quarantine import CAUTIOUS_SETTINGS

_MAX_FILTERS = 100


def filters_report(snapshot: Snapshot) -> list[Json]:
    return [_row(rule) for rule in filtering.in_order(snapshot.filters.values())]


def add(operations: Operations, wanted: Filter) -> Json:
    parsed_field("when", filtering.check_condition, wanted.when)
    if (wanted.action == "rate-limit") != (wanted.limit > 0):
        raise BadInput(Problem("is needed for rate-limit, and only for that", "limit"))

    def decide(snapshot: Snapshot, now: float) -> Change:
        if len(snapshot.filters) >= _MAX_FILTERS:
            raise BadInput(f"there are {_MAX_FILTERS} filters already; remove some")
        number = 1 + max([snapshot.settings.last_filter, *map(int, snapshot.filters)])
        rule = replace(wanted, id=str(number), watermark=watermark(snapshot))
        news = f"{filtering.describe(rule)} added: {rule.action} {rule.when or 'every job'}"
        return Change(_row(rule), [rule], [Event(now, "filter", news)])

    return operations.commit(decide)


def remove(operations: Operations, name: str) -> Json:
    def decide(snapshot: Snapshot, now: float) -> Change:
        if not (rule := snapshot.filters.get(name)):
            raise NotFound(f"no filter {name!r}; `jobs filters` lists them")
        news = Event(now, "filter", f"{filtering.describe(rule)} removed")
        settings = snapshot.settings
        # Unreadable settings are for the operator to replace, not for this command.
        is_noted = settings is CAUTIOUS_SETTINGS or settings.last_filter >= int(name)
        records = [] if is_noted else [replace(settings, last_filter=int(name))]
        return Change(_row(rule), records, [news], [layout.key(layout.FILTERS, name)])

    return operations.commit(decide)


def _row(rule: Filter) -> Json:
    return {
        "id": rule.id,
        "action": rule.action,
        "when": rule.when,
        "limit": rule.limit or None,
        "priority": rule.priority,
        "reason": rule.reason,
    }
