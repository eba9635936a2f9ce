"""The operations on the job queue's filters, which accept, pause, reject or rate-limit jobs."""

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, NotFound, Problem, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.job import Filter, FilterAction
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.planning.queue import filters
from serviced_sched.planning.queue.submit import last_job_numbers
from serviced_sched.store import layout
from serviced_sched.store.records import CAUTIOUS_SETTINGS

_MAX_FILTERS = 100


class AddFilterRequest(CommandRequest, frozen=True):
    action: FilterAction
    when: str = ""
    limit: int = 0
    priority: int = 0
    reason: str = ""


class RemoveFilterRequest(CommandRequest, frozen=True):
    filter_id: str


@query("viewer")
def list_filters(cluster: ClusterView, _request: None) -> list[api.FilterRow]:
    return [_filter_row(rule) for rule in filters.sort_filters(cluster.snapshot.filters.values())]


@command("admin")
def add_filter(cluster: ClusterView, request: AddFilterRequest) -> Change[api.FilterRow]:
    snapshot = cluster.snapshot
    parsed_field("when", filters.check_condition, request.when)
    if (request.action == "rate-limit") != (request.limit > 0):
        raise BadInput(Problem("is needed for rate-limit, and only for that", "limit"))
    if len(snapshot.filters) >= _MAX_FILTERS:
        raise BadInput(f"there are {_MAX_FILTERS} filters already; remove some")
    rule = Filter(
        str(1 + max([snapshot.settings.last_filter, *map(int, snapshot.filters)])),
        request.action,
        when=request.when,
        limit=request.limit,
        priority=request.priority,
        reason=request.reason,
        watermark=last_job_numbers(snapshot),
    )
    message = f"{filters.describe(rule)} added: {rule.action} {rule.when or 'every job'}"
    return Change(_filter_row(rule), [rule], [Event(cluster.now, "filter", message)])


@command("admin")
def remove_filter(cluster: ClusterView, request: RemoveFilterRequest) -> Change[api.FilterRow]:
    name, settings = request.filter_id, cluster.snapshot.settings
    if not (rule := cluster.snapshot.filters.get(name)):
        raise NotFound(f"no filter {name!r}; `jobs filters` lists them")
    event = Event(cluster.now, "filter", f"{filters.describe(rule)} removed")
    # The settings record the filter's id, so that it is not used again. If they are unreadable,
    # this command leaves them for the operator to replace.
    is_recorded = settings is CAUTIOUS_SETTINGS or settings.last_filter >= int(name)
    records = [] if is_recorded else [replace(settings, last_filter=int(name))]
    return Change(_filter_row(rule), records, [event], [layout.key(layout.FILTERS, name)])


def _filter_row(rule: Filter) -> api.FilterRow:
    return {
        "id": rule.id,
        "action": rule.action,
        "when": rule.when,
        "limit": rule.limit or None,
        "priority": rule.priority,
        "reason": rule.reason,
    }
