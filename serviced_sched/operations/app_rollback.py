"""The operations that list an app's applies, and return the whole app to an earlier one."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from serviced_sched.model import api
from serviced_sched.model.app_history import AppHistory, Apply
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.secret import find_missing_secrets, users_of_secrets
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import permissions
from serviced_sched.operations.app_history import (
    applies_to_undo,
    edits_to_undo,
    position_of,
    record_rollback,
)
from serviced_sched.operations.builds.availability import check_restorable
from serviced_sched.operations.builds.record import unknown_build_warnings
from serviced_sched.operations.edits import Edit, snapshot_after
from serviced_sched.operations.operation import Change, ClusterView, QueuedRequest, command, query
from serviced_sched.operations.plan import check_as_planned, edits_report
from serviced_sched.operations.service_lookup import find_app
from serviced_sched.operations.services import store_service_edits
from serviced_sched.operations.visibility import resolve_names
from serviced_sched.operations.warnings import find_warnings


class AppHistoryRequest(Struct, frozen=True):
    app: str


class AppRollbackRequest(QueuedRequest, frozen=True):
    app: str
    to: int | None = None  # by default, the apply before the last one that is still in effect
    expect: Mapping[str, str] | None = None  # taken from a dry run


@query("viewer", per_app=True)
def app_history(cluster: ClusterView, request: AppHistoryRequest) -> list[api.ApplyRow]:
    history = _find_history(cluster, request.app)
    current = position_of(history, history.applies[-1].number) if history.applies else None
    return [
        {
            "number": each.number,
            "current": each.number == current,
            "applied": each.time,
            "by": each.by,
            "added": [c.name for c in each.changes if not c.before],
            "changed": [c.name for c in each.changes if c.before and c.instances is not None],
            "removed": [c.name for c in each.changes if c.instances is None],
            "restores": each.restores,
        }
        for each in history.applies
    ]


@command("operator", per_app=True, viewer_dry_run=True, slow=True)
def rollback_app(
    cluster: ClusterView, request: AppRollbackRequest
) -> Change[api.AppRollbackResult | api.AppRollbackPlan]:
    """Undoes an app's last apply, or all those after `to`, in one change."""
    _, target, undone = _find_applies_to_undo(cluster, request)
    edits, _ = edits_to_undo(cluster.snapshot, request.app, undone, cluster.now)
    warnings = check_restorable(cluster, edits)
    if request.dry_run:
        return _roll_back(cluster, request, warnings)
    unchanged: api.AppRollbackResult = {
        "changes": [],
        "jobs": [],
        "warnings": [],
        "restores": target,
    }
    return Change(unchanged, next_step=lambda latest: _roll_back(latest, request, warnings))


def _find_applies_to_undo(
    cluster: ClusterView, request: AppRollbackRequest
) -> tuple[AppHistory, int, Sequence[Apply]]:
    """Returns the app's history, the number of the apply to return to, and the later applies."""
    history = _find_history(cluster, request.app)
    if not history.applies:
        raise BadInput(
            f"no apply of app {request.app} is recorded; `rollback SERVICE` restores one service"
        )
    return history, *applies_to_undo(history, request.to)


def _roll_back(
    cluster: ClusterView, request: AppRollbackRequest, image_warnings: Sequence[str]
) -> Change[api.AppRollbackResult | api.AppRollbackPlan]:
    app, snapshot, now = request.app, cluster.snapshot, cluster.now
    history, target, undone = _find_applies_to_undo(cluster, request)
    edits, warnings = edits_to_undo(snapshot, app, undone, now)
    warnings += image_warnings
    if request.to is None:
        _check_something_remains(snapshot, app, edits, undone[0])
    check_as_planned(edits, request.expect)
    restored = _restored_services(edits)
    warnings += _check_secrets(cluster, restored, undone)
    warnings += (warning for each in restored for warning in unknown_build_warnings(each))
    if request.dry_run:
        plan = edits_report(snapshot, edits, now)
        refusals = permissions.predict_refusals(cluster.token, snapshot, edits)
        plan["warnings"] = refusals + warnings + plan["warnings"]
        preview: api.AppRollbackPlan = {**plan, "restores": target}
        return Change(preview)
    warnings += find_warnings(snapshot_after(snapshot, edits), edits)
    change = store_service_edits(cluster, "rollback", edits, request.job, warnings)
    answer: api.AppRollbackResult = {**change.answer, "restores": target}
    # Repeating a command with `to`, as after a lost answer, must not push applies out.
    is_there = position_of(history, history.applies[-1].number) == position_of(history, target)
    if is_there and not change.records:
        return Change(answer)
    record = record_rollback(history, edits, target, now, cluster.token.name)
    event = Event(now, "rollback", f"app {app} returned to apply {target}", app)
    return Change(answer, [*change.records, record], [event, *change.events])


def _find_history(cluster: ClusterView, app: str) -> AppHistory:
    permissions.check_app(cluster.token, app)
    if not (history := cluster.snapshot.applies.get(app)):
        resolve_names(cluster, (), app)  # This keeps other apps' names out of the error.
        find_app(cluster.snapshot, app)
    return history or AppHistory(app)


def _restored_services(edits: Sequence[Edit]) -> list[Service]:
    changed = (edit.after for edit in edits if edit.outcome in ("created", "changed"))
    return [each for each in changed if isinstance(each, Service)]


def _check_something_remains(
    snapshot: Snapshot, app: str, edits: Sequence[Edit], first: Apply
) -> None:
    """A script that rolls back after any failure must not remove an app that it has just made."""
    live = {s.key for s in snapshot.services.values() if s.app == app and s.state != "removed"}
    live -= {key for key in live if snapshot.services[key].run}
    removed = {edit.subject for edit in edits if edit.outcome == "removed"}
    if removed and live == removed and not _restored_services(edits):
        raise Blocked(
            f"apply {first.number} created app {app}, so there is nothing earlier to return to; "
            f"`remove --app {app}` removes it"
        )


def _check_secrets(
    cluster: ClusterView, restored: Sequence[Service], undone: Sequence[Apply]
) -> list[str]:
    """Secrets have no versions. Returns a warning for each that has a newer value."""
    secrets = cluster.cache.secrets
    # Working containers would be stopped for ones that cannot start.
    if missing := find_missing_secrets((s for s in restored if s.state != "stopped"), secrets):
        raise Blocked("\n".join([*(each.warning for each in missing), "Nothing was changed."]))
    return [
        f"secret {key} has been set since that apply, and {', '.join(users)} will get its new value"
        for key, users in users_of_secrets(restored).items()
        if key in secrets and secrets[key].updated > undone[0].time
    ]
