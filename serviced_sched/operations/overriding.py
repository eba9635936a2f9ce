"""A manual command outranks an earlier scheduled one that the leader has yet to carry out.

The command is noted on the schedule, because it may leave no trace on the service: `start` changes
nothing while the scheduled stop is still overdue.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import Service
from serviced_sched.operations.cron import following
from serviced_sched.operations.edits import Edit

_STATE_COMMANDS = ("start", "stop", "pause", "restart")


def overridden(
    schedules: Iterable[Schedule], verb: str, edits: Sequence[Edit], now: float
) -> list[Schedule]:
    """The overdue schedules that this command overrides, with the command noted on each."""
    changed = []
    apps = {edit.after.app for edit in edits if isinstance(edit.after, Service)}
    for schedule in schedules:
        if schedule.app not in apps or following(schedule, schedule.handled) > now:
            continue
        times = {
            edit.after.name: now
            for edit in edits
            if isinstance(edit.after, Service) and _covers(schedule, edit.after)
            if _conflicts(schedule, verb, edit)
        }
        if times:
            notes = dict(schedule.overridden) | times
            changed.append(replace(schedule, overridden=tuple(sorted(notes.items()))))
    return changed


def _covers(schedule: Schedule, service: Service) -> bool:
    is_named = not schedule.services or service.name in schedule.services
    return service.app == schedule.app and is_named


def _conflicts(schedule: Schedule, verb: str, edit: Edit) -> bool:
    """A count and a run state are independent, so a command on one leaves the other to fire."""
    if edit.outcome == "created":
        return True
    if schedule.action == "scale":
        return verb == "scale" or "instances" in edit.changed_fields
    return verb in _STATE_COMMANDS
