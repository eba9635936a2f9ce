"""Records each apply of an app, and works out the edits that undo some. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import msgspec
from msgspec.structs import replace

from serviced_sched.model.app_history import KEPT_APPLIES, AppHistory, AppliedChange, Apply
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked, NotFound
from serviced_sched.model.names import service_key
from serviced_sched.model.run import NO_RUNS
from serviced_sched.model.service import NO_TASK, Count, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.checks.network_names import resolve_networks
from serviced_sched.operations.edits import (
    Edit,
    clamped_instances,
    edit_for_command,
    keeps_live_count,
    with_dependent_restarts,
)
from serviced_sched.planning.version_history import is_same_definition, restore_version

_MAX_HISTORY_BYTES = 800_000


def record_applies(
    snapshot: Snapshot, edits: Iterable[Edit], now: float, by: str
) -> list[AppHistory]:
    """Returns the new history of each app that the edits change."""
    if snapshot.format < FORMAT_VERSION:  # An old agent's applies would be missing from it.
        return []
    by_app = defaultdict[str, list[AppliedChange]](list)
    for edit in edits:
        if isinstance(edit.after, Service) and (change := _applied_change(edit)):
            by_app[edit.after.app].append(change)
    return [
        _extended(snapshot.applies.get(app, AppHistory(app)), Apply(0, now, by, tuple(changes)))
        for app, changes in by_app.items()
    ]


def record_rollback(
    history: AppHistory, edits: Iterable[Edit], restores: int, now: float, by: str
) -> AppHistory:
    changes = tuple(filter(None, map(_applied_change, edits)))
    return _extended(history, Apply(0, now, by, changes, restores))


def _applied_change(edit: Edit) -> AppliedChange | None:
    """Returns None if the service is at most restarted, which there is no undoing."""
    before, after = edit.before, edit.after
    assert isinstance(after, Service)
    if edit.outcome == "created":
        return AppliedChange(after.name, None, after.instances, renamed_from=after.renamed_from)
    if edit.outcome == "unchanged":
        return None
    assert isinstance(before, Service)
    kept = replace(before, task=NO_TASK)
    if edit.outcome == "removed":
        return AppliedChange(after.name, kept)
    is_rescale = is_same_definition(before, after)
    if is_rescale and before.instances == after.instances:
        return None
    return AppliedChange(after.name, kept, after.instances, is_rescale)


def _extended(history: AppHistory, new: Apply) -> AppHistory:
    """A large apply pushes out earlier ones. No apply is refused for the sake of its history."""
    new = replace(new, number=history.applies[-1].number + 1 if history.applies else 1)
    applies = [*history.applies, new][-KEPT_APPLIES:]
    while applies and len(msgspec.json.encode(applies)) > _MAX_HISTORY_BYTES:
        del applies[0]
    return AppHistory(history.app, tuple(applies) or (replace(new, changes=(), is_too_large=True),))


def position_of(history: AppHistory, number: int) -> int:
    """Returns the apply whose state the app had after this one. A rollback has another's."""
    rollbacks = {each.number: each.restores for each in history.applies}
    while (earlier := rollbacks.get(number)) is not None:
        number = earlier
    return number


def applies_to_undo(history: AppHistory, to: int | None) -> tuple[int, list[Apply]]:
    """Returns the apply to return to, and all that came after it.

    By default that undoes the last apply that is still in effect, so a repeat goes further back.
    """
    app, first, last = history.app, history.applies[0].number, history.applies[-1].number
    target = position_of(history, last) - 1 if to is None else to
    if to is None and target < first - 1:
        why = "has no earlier apply" if first == 1 else "is as far back as its applies are kept"
        raise BadInput(f"app {app} {why}; `history --app {app}` lists them")
    if not first - 1 <= target <= last:
        raise NotFound(f"app {app} can return to apply {first - 1} to {last}, and not to {target}")
    undone = [each for each in history.applies if each.number > target]
    if large := [each.number for each in undone if each.is_too_large]:
        raise Blocked(
            f"apply {large[0]} changed too many services to be undone; apply the earlier files"
        )
    return target, undone


@dataclass
class _Goal:
    """What one service is to be, as the applies are undone from the last to the first."""

    present: Service | None
    definition: Service | None  # None means that it is to be removed
    instances: Count | None
    is_redefined: bool = False
    was_rescaled: bool = False  # by a later `scale`, which is not undone
    stays_removed: bool = False  # by a later `remove`, which is not undone either
    data_holder: str = ""  # the service that has its data after a rename


def edits_to_undo(
    snapshot: Snapshot, app: str, applies: Sequence[Apply], now: float
) -> tuple[list[Edit], list[str]]:
    """Returns the edits that undo these applies, and warnings about what stays as it is."""
    goals, warnings = _find_goals(snapshot, app, applies), []
    edits, orders = [], count(snapshot.next_order())
    for name, goal in sorted(goals.items(), key=lambda item: _order_of(item[1])):
        key = service_key(app, name)
        if not goal.definition:
            edits += [edit_for_command("remove", goal.present, now)] if goal.present else []
        elif goal.stays_removed and not goal.present:
            warnings.append(
                f"{key} stays removed, as that was done by `remove` and not by an apply"
            )
        elif goal.present:
            edits.append(_edit_to_restore(snapshot, goal.present, goal, now))
            if goal.was_rescaled:
                warnings.append(f"{key} keeps its count, which was set after the apply")
        else:
            edits.append(_edit_to_recreate(snapshot, goal, next(orders), now))
    return with_dependent_restarts(snapshot, edits), warnings


def _order_of(goal: _Goal) -> int:
    service = goal.definition or goal.present
    return service.order if service else 0


def _find_goals(snapshot: Snapshot, app: str, applies: Sequence[Apply]) -> dict[str, _Goal]:
    goals: dict[str, _Goal] = {}
    for apply in reversed(applies):
        for change in apply.changes:
            if change.name not in goals:
                present = snapshot.services.get(service_key(app, change.name))
                present = present if present and present.state != "removed" else None
                goals[change.name] = _Goal(present, present, present.instances if present else None)
            _undo(goals[change.name], change)
        for change in apply.changes:
            if change.renamed_from in goals:
                holder = goals[change.name].data_holder or change.name
                goals[change.renamed_from].data_holder = holder
    return goals


def _undo(goal: _Goal, change: AppliedChange) -> None:
    before = change.before
    if not before:
        goal.definition, goal.stays_removed = None, False
    elif change.instances is None or not goal.definition:
        goal.definition, goal.instances, goal.is_redefined = before, before.instances, True
        goal.stays_removed, goal.was_rescaled = change.instances is not None, False
    else:
        if not change.is_rescale:
            goal.definition, goal.is_redefined = before, True
        if before.instances != change.instances:
            goal.was_rescaled |= goal.instances != change.instances
            goal.instances = goal.instances if goal.was_rescaled else before.instances


def _with_task(snapshot: Snapshot, stored: Service) -> Service:
    if not (task := snapshot.tasks.get(stored.revision)):
        raise Blocked(
            f"what version {stored.version} of {stored.key} ran is no longer readable; apply the "
            "earlier files again"
        )
    [service] = resolve_networks(snapshot, [replace(stored, task=task)])
    return service


def _edit_to_restore(snapshot: Snapshot, present: Service, goal: _Goal, now: float) -> Edit:
    """A service that has already rolled back by itself gets no new version."""
    assert goal.definition
    after = present
    if goal.is_redefined:
        earlier = _with_task(snapshot, goal.definition)
        if not is_same_definition(earlier, present):
            after = restore_version(present, earlier, now)
    return Edit(present, _with_count(after, goal))


def _edit_to_recreate(snapshot: Snapshot, goal: _Goal, order: int, now: float) -> Edit:
    """It starts afresh, as if it were applied, but is stopped or held if it was before."""
    assert goal.definition
    earlier = _with_task(snapshot, goal.definition)
    removed = snapshot.services.get(earlier.key)
    holder = "" if goal.data_holder == earlier.name else goal.data_holder
    after = replace(
        earlier,
        version=1,
        applied=now,
        state_since=now,
        restores=0,
        cause="",
        cursor=NO_RUNS,
        order=order,
        renamed_from=holder or (removed.renamed_from if removed else ""),
    )
    return Edit(removed, _with_count(after, goal))


def _with_count(service: Service, goal: _Goal) -> Service:
    if service.batch or not isinstance(service.instances, int):
        return service
    if isinstance(goal.instances, int) and not keeps_live_count(service, goal.instances):
        service = replace(service, instances=goal.instances)
    return replace(service, instances=clamped_instances(service))
