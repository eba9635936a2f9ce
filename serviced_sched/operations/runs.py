"""The operations that list, start and cancel runs. `run_timetable.py` starts scheduled ones."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Problem
from serviced_sched.model.events import Event
from serviced_sched.model.names import is_run_key, split_key
from serviced_sched.model.run import LEASE, MAX_OPEN_RUNS, Run
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings import runs as listing
from serviced_sched.operations.listings.query import ListRequest, Page
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.permissions import check_app
from serviced_sched.operations.service_lookup import find_definition
from serviced_sched.operations.visibility import resolve_name, restrict_selection
from serviced_sched.planning.runs.applied import (
    cancelled,
    open_hosts,
    open_runs,
    with_covered_hosts,
)
from serviced_sched.planning.runs.derive import (
    Overrides,
    batch_run,
    last_run_numbers,
    one_off_run,
)


class RunRequest(Struct, frozen=True):
    run_id: str  # APP.NAME.run-N


class StartRunRequest(CommandRequest, frozen=True):
    service: str


class OneOffRequest(CommandRequest, frozen=True):
    service: str
    overrides: Overrides = Overrides()
    # A detached run needs no renewal, and its container is removed as soon as it exits.
    detach: bool = False


class ChangeRunRequest(CommandRequest, frozen=True):
    run_id: str


@query("viewer", per_app=True)
def list_runs(cluster: ClusterView, request: ListRequest) -> Page[api.RunRow]:
    selection = restrict_selection(cluster, request.selection)
    return listing.list_runs(cluster.views.index, selection, request.paging)


@query("viewer", per_app=True)
def show_run(cluster: ClusterView, request: RunRequest) -> api.RunDetail:
    return listing.run_detail(cluster.views.index, _find_run(cluster, request.run_id))


@command("operator", per_app=True)
def start_run(cluster: ClusterView, request: StartRunRequest) -> Change[api.RunRow]:
    """Starts a run of a batch service now, whatever its schedule says."""
    snapshot = cluster.snapshot
    service = find_definition(snapshot, resolve_name(cluster, request.service))
    if not service.batch:
        raise BadInput(
            f"{service.key} has neither `batch` nor `schedule`; "
            f"for a one-off container, use `run {service.key}`"
        )
    overlap = service.schedule.overlap if service.schedule else "skip"
    if overlap != "allow" and (earlier := open_runs(snapshot, _live_runs(snapshot, service))):
        key = earlier[0].key
        raise Blocked(f"{key} has not ended; wait for it, or end it with `runs cancel {key}`")
    if not (service.schedule or service.has_applied_run or service.state != "running"):
        raise Blocked(f"{service.key} is about to start its own run; see `runs {service.key}`")
    is_per_host = service.batch.completions == PER_HOST
    run = replace(
        _next_run(cluster, service),
        hosts=open_hosts(cluster.views.state.ledger, service) if is_per_host else (),
        is_exclusive=overlap != "allow",
        follows_service=service.state == "running",
    )
    has_new_hosts = service.has_applied_run and not set(run.hosts) <= set(service.cursor.hosts)
    covered = [with_covered_hosts(snapshot, service, run.hosts)] if has_new_hosts else []
    return _store_run(cluster, batch_run(service, run), "was requested", covered)


@command("operator", per_app=True)
def start_one_off(cluster: ClusterView, request: OneOffRequest) -> Change[api.RunRow]:
    """Starts one container with a service's settings. It is never retried or restarted."""
    service = find_definition(cluster.snapshot, resolve_name(cluster, request.service))
    derived = new_one_off(cluster, service, request.overrides, detach=request.detach)
    return _store_run(cluster, derived, "was requested as a one-off")


def new_one_off(
    cluster: ClusterView, service: Service, overrides: Overrides, *, detach: bool
) -> Service:
    """Returns the record that starts a one-off run when a command stores it."""
    _check_overrides(overrides)
    expires = None if detach else cluster.now + LEASE
    run = replace(_next_run(cluster, service), trigger="one-off", expires=expires)
    derived = one_off_run(service, run, overrides)
    if not derived.task.runtime:
        raise BadInput(f"{service.key} has no image, so its one-off run needs a command")
    return replace(derived, host=_host_with_storage(cluster.snapshot, service) or derived.host)


@command("operator", per_app=True)
def renew_run(cluster: ClusterView, request: ChangeRunRequest) -> Change[api.RunRow]:
    """Says that the client of a one-off run is still there."""
    key = _find_run(cluster, request.run_id)
    service, records = cluster.snapshot.services.get(key), []
    if service and service.run and service.run.expires is not None and not service.run.ending:
        records = [replace(service, run=replace(service.run, expires=cluster.now + LEASE))]
    return Change(listing.run_row(cluster.views.index, key), records, is_logged=False)


@command("operator", per_app=True)
def cancel_run(cluster: ClusterView, request: ChangeRunRequest) -> Change[api.RunRow]:
    """Ends a run and removes its containers. A run that has ended keeps its result."""
    snapshot, key = cluster.snapshot, _find_run(cluster, request.run_id)
    row, service = listing.run_row(cluster.views.index, key), snapshot.services.get(key)
    if not (service and service.run) or service.run.ending:
        return Change(row)
    record = cancelled(service, f"by {cluster.token.name}")
    if not snapshot.run_status(service).is_open:  # Its client has finished with its container.
        return Change(row, [record], is_logged=False)
    return Change(row, [record], [run_event(service, "is to be cancelled", cluster.now)])


def run_event(service: Service, text: str, now: float) -> Event:
    assert service.run
    return Event(now, "run", f"run {service.run.number} {text}", service.parent)


def _find_run(cluster: ClusterView, key: str) -> str:
    check_app(cluster.token, split_key(key)[0])
    snapshot = cluster.snapshot
    if not (is_run_key(key) and (key in snapshot.runs or key in snapshot.services)):
        raise NotFound(f"no run has the id {key!r}; `runs` lists those that are kept")
    return key


def _live_runs(snapshot: Snapshot, service: Service) -> list[Service]:
    return [each for each in snapshot.services.values() if each.run and each.parent == service.key]


def _next_run(cluster: ClusterView, service: Service) -> Run:
    if len(_live_runs(cluster.snapshot, service)) >= MAX_OPEN_RUNS:
        raise Blocked(f"{service.key} has {MAX_OPEN_RUNS} runs under way; wait, or cancel some")
    number = last_run_numbers(cluster.snapshot)[service.key] + 1
    return Run(number, "manual", cluster.now, by=cluster.token.name)


def _store_run(
    cluster: ClusterView, run: Service, text: str, others: Sequence[Service] = ()
) -> Change[api.RunRow]:
    return Change(listing.new_run_row(run), [*others, run], [run_event(run, text, cluster.now)])


def _check_overrides(overrides: Overrides) -> None:
    texts: dict[str, Sequence[str]] = {
        "command": overrides.command or (),
        "entrypoint": overrides.entrypoint or (),
        "environment": [*overrides.environment, *overrides.environment.values()],
        "user": [overrides.user],
        "working_dir": [overrides.working_dir],
    }
    for field, values in texts.items():
        if any("\0" in value for value in values):
            raise BadInput(Problem("must not hold a NUL character", field))
    if any(not name or "=" in name for name in overrides.environment):
        raise BadInput(Problem("a variable's name must not be empty or hold =", "environment"))


def _host_with_storage(snapshot: Snapshot, service: Service) -> str:
    """Returns the host of instance 0, if that has storage that only one host may write at once.

    The rule for volumes already sends a run to its service's local data.
    """
    if not service.has_single_writer_storage:
        return ""
    own = (each for each in snapshot.assignments() if each.service == service.key)
    return next((each.host for each in own if each.index == 0 and each.is_active), "")
