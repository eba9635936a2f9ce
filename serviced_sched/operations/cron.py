"""Works out when schedules are due. All times are seconds since the epoch."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from math import inf
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from msgspec.structs import replace

from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import Service
from serviced_sched.model.units import parse_duration
from serviced_sched.operations.edits import Edit

_LAST_YEAR = 2999
_STATE_COMMANDS = ("start", "stop", "pause", "restart")


def next_occurrence(schedule: Schedule, after: float) -> float:
    """Returns the first occurrence after a time, or infinity if there is none.

    A schedule whose expression or time zone is not valid on this host has no occurrence.
    """
    if schedule.at is not None:
        return schedule.at if schedule.at > after else inf
    try:
        start = datetime.fromtimestamp(after, ZoneInfo(schedule.timezone))
        times = (moment.timestamp() for moment in CronSim(schedule.cron, start))
        # When clocks go back and an hour repeats, cronsim can return times from its first pass.
        return next((time for time in times if time > after), inf)
    except (CronSimError, ZoneInfoNotFoundError, ValueError, OverflowError, OSError):
        return inf


def upcoming_occurrences(schedule: Schedule, now: float) -> Iterator[float]:
    """Yields the future occurrences, after the overdue one if there is one."""
    time = due_occurrence(schedule, now) or next_occurrence(schedule, schedule.handled)
    while time < inf:
        yield time
        time = next_occurrence(schedule, time)


def due_occurrence(schedule: Schedule, now: float) -> float | None:
    """Returns the latest occurrence whose time has come, unless it was already handled."""
    first = next_occurrence(schedule, schedule.handled)
    if first > now:
        return None
    if next_occurrence(schedule, first) > now:
        return first
    # This is a binary search, because a long outage may have missed very many occurrences.
    seconds = range(int(first), int(now) + 1)
    return float(seconds[bisect_right(seconds, now, key=partial(next_occurrence, schedule))])


def override_overdue(
    schedules: Iterable[Schedule], verb: str, edits: Sequence[Edit], now: float
) -> list[Schedule]:
    """Returns the overdue schedules that a manual command overrides, with it recorded on each.

    A manual command outranks an earlier scheduled one that the leader has not carried out yet. It
    is recorded on the schedule because it may leave no trace on the service: `start` changes
    nothing while the scheduled stop is still overdue.
    """
    changed = []
    apps = {edit.after.app for edit in edits if isinstance(edit.after, Service)}
    for schedule in schedules:
        if schedule.app not in apps or next_occurrence(schedule, schedule.handled) > now:
            continue
        times = {
            edit.after.name: now
            for edit in edits
            if isinstance(edit.after, Service) and _applies_to(schedule, edit.after)
            if _conflicts(schedule, verb, edit)
        }
        if times:
            overridden = dict(schedule.overridden) | times
            changed.append(replace(schedule, overridden=tuple(sorted(overridden.items()))))
    return changed


def format_local_time(time: float, zone: str) -> str:
    return datetime.fromtimestamp(time, ZoneInfo(zone)).isoformat(" ", "seconds")


def parse_time(text: str, zone: str, now: float) -> float:
    """Parses an ISO time, or a delay like `+10m`. A time without an offset is in `zone`."""
    text = text.strip()
    time = now + parse_duration(text[1:]) if text.startswith("+") else _parse_iso_time(text, zone)
    if time <= now:
        raise ValueError(
            f"{text!r} has passed, as it is {format_local_time(now, zone)}; give a later time"
        )
    return time


def _parse_iso_time(text: str, zone: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a time; write it like 2030-01-31T22:00 or +10m"
        ) from None
    if moment.year > _LAST_YEAR:
        raise ValueError(f"{text!r} is too far off; give a year up to {_LAST_YEAR}")
    moment = moment.replace(tzinfo=moment.tzinfo or ZoneInfo(zone))
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise ValueError(
            f"{text!r} is skipped or repeated in {zone}, as the clocks change; "
            f"give its offset, like {moment.isoformat()}"
        )
    return moment.timestamp()


def _applies_to(schedule: Schedule, service: Service) -> bool:
    is_named = not schedule.services or service.name in schedule.services
    return service.app == schedule.app and is_named


def _conflicts(schedule: Schedule, verb: str, edit: Edit) -> bool:
    """Returns whether a manual command overrides the schedule.

    The instance count and the run state are independent. So a command that changes one of them does
    not override a schedule that changes the other.
    """
    if edit.outcome == "created":
        return True
    if schedule.action == "scale":
        return verb == "scale" or "instances" in edit.changed_fields
    return verb in _STATE_COMMANDS
