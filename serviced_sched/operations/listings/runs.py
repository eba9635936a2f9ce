"""The listing of runs, and the tasks of one run."""

from collections.abc import Iterator
from typing import get_args

from serviced_sched.model import api
from serviced_sched.model.names import parent_key, run_number, split_key
from serviced_sched.model.run import Attempt, RunStatus
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import first_status
from serviced_sched.operations.listings.index import ListingIndex
from serviced_sched.operations.listings.instances import Instance, iter_instances
from serviced_sched.operations.listings.query import Page, Paging, Selection

RUN_STATES: tuple[api.RunProgress, ...] = get_args(api.RunProgress)
_MAX_PENDING_SHOWN = 100


def list_runs(index: ListingIndex, selection: Selection, paging: Paging) -> Page[api.RunRow]:
    """Lists the newest runs first."""
    snapshot, start = index.snapshot, paging.start(tuple[float, str, int])
    selection.check_states(RUN_STATES)
    keys = (key for each in selection.service_keys(snapshot) for key in index.runs.get(each, ()))
    statuses = {key: index.run_status(key) for key in keys}
    ordered = sorted(
        ((-status.run.created, parent_key(key), -status.run.number), key)
        for key, status in statuses.items()
        if selection.has_state(_state_of(status))
    )
    page, cursor = paging.take(pair for pair in ordered if not start or pair[0] > start)
    return Page((run_row(index, key) for key in page), cursor)


def run_row(index: ListingIndex, key: str) -> api.RunRow:
    return _row(key, index.run_status(key), _open_tasks(index, key))


def new_run_row(service: Service) -> api.RunRow:
    return _row(service.key, first_status(service), [])


def run_detail(index: ListingIndex, key: str) -> api.RunDetail:
    status, tasks = index.run_status(key), _open_tasks(index, key)
    placed = [each for each in tasks if each.assignment]
    pending = [each for each in tasks if not each.assignment][:_MAX_PENDING_SHOWN]
    rows = [*map(_attempt_row, status.attempts), *map(_open_task_row, (*placed, *pending))]
    return {
        **_row(key, status, tasks),
        "failed_indexes": sorted(status.failed),
        "attempts": sorted(rows, key=lambda row: row["index"]),
    }


def _open_tasks(index: ListingIndex, key: str) -> list[Instance]:
    """Returns the tasks that are under way or wait for a host. Their results are not recorded."""
    if not (service := index.snapshot.services.get(key)):
        return []
    status = index.snapshot.run_status(service)
    [(_, summary)] = index.summarise_slots([service])
    instances = iter_instances(index, key, summary, index.by_service.of(key).assignments)
    recorded = {retry.last for retry in status.retrying.values()}
    return [
        each
        for each in instances
        if not status.is_finished(each.slot)
        if not (each.assignment and each.assignment.id in recorded)
    ]


def _state_of(status: RunStatus) -> api.RunProgress:
    return status.result or ("pending" if status.started is None else "running")


def _row(key: str, status: RunStatus, tasks: list[Instance]) -> api.RunRow:
    (app, service), run = split_key(parent_key(key)), status.run
    return {
        "id": key,
        "app": app,
        "service": service,
        "number": run_number(key),
        "trigger": run.trigger,
        "state": _state_of(status),
        "reason": status.message or next(_reasons(status, tasks), ""),
        "version": run.version,
        "by": run.by or None,
        "created": run.created,
        "scheduled_for": run.occurrence,
        "started": status.started,
        "ended": status.ended,
        "tasks": status.tasks,
        "active": sum(each.assignment is not None for each in tasks),
        "succeeded": status.succeeded_count,
        "failed": len(status.failed),
        "retries": status.retries,
        "exit_code": _exit_code(status),
    }


def _reasons(status: RunStatus, tasks: list[Instance]) -> Iterator[str]:
    for each in tasks:
        if each.reason and status.is_open:
            yield each.reason if status.tasks == 1 else f"task {each.slot}: {each.reason}"


def _exit_code(status: RunStatus) -> int | None:
    """Returns 0 for a run that succeeded, and else the code of the last task that failed."""
    if status.result == "succeeded":
        return 0
    failed = set(status.failed)
    return next((a.exit_code for a in reversed(status.attempts) if a.index in failed), None)


def _attempt_row(attempt: Attempt) -> api.AttemptRow:
    return {
        "index": attempt.index,
        "id": attempt.id if attempt.serial else None,
        "host": attempt.host,
        "state": attempt.result,
        "exit_code": attempt.exit_code,
        "started": attempt.started,
        "ended": attempt.ended,
        "reason": attempt.message,
    }


def _open_task_row(instance: Instance) -> api.AttemptRow:
    assignment = instance.assignment
    return {
        "index": instance.slot,
        "id": assignment.id if assignment else None,
        "host": assignment.host if assignment else None,
        # Its worker tries again, and the attempt has not failed until the leader records that.
        "state": "starting" if instance.state == "failed" else instance.state,
        "exit_code": instance.report.exit_code,
        "started": instance.report.started_at,
        "ended": None,
        "reason": instance.reason,
    }
