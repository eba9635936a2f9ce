"""Numbers the versions of a service, and finds and restores an earlier one for a rollback.

A change of the instance count or of the run state does not make a new version.
"""

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, NotFound
from serviced_sched.model.run import RunCursor
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot

_STATE_FIELDS = (
    "state",
    "state_since",
    "held",
    "restarts",
    "order",
    "renamed_from",
    "project",
    "cursor",
)
_VERSION_FIELDS = ("version", "applied", "restores", "cause")
BOOKKEEPING_FIELDS = (
    "state_since",
    "order",
    "renamed_from",
    "project",
    "reported_build",
    "cursor",
    *_VERSION_FIELDS,
)


def apply_definition(old: Service, new: Service, now: float) -> Service:
    """Returns `new` with the fields that the cluster keeps from `old`.

    If the definition has changed, the result has the next version number.
    """
    new = _with_fields_from(new, old, *_STATE_FIELDS, *_VERSION_FIELDS)
    return new if is_same_definition(old, new) else as_next_version(old, new, now)


def as_next_version(old: Service, new: Service, now: float) -> Service:
    if old.batch or new.batch:
        new = _with_batch_state(old, new, now)
    return replace(new, version=old.version + 1, applied=now, restores=0, cause="")


def _with_batch_state(old: Service, new: Service, now: float) -> Service:
    """Returns `new` with the cursor and the state that follow from a change of its runs."""
    cursor = old.cursor
    work = [(s.work, bool(s.batch), bool(s.schedule)) for s in (old, new)]
    if work[0] != work[1]:
        cursor = RunCursor(cursor.handled)
    times = [s.schedule and (s.schedule.cron, s.schedule.timezone) for s in (old, new)]
    if times[0] != times[1]:  # A new schedule has missed nothing.
        cursor = replace(cursor, handled=now)
    new = replace(new, cursor=cursor)
    # A manual service is stopped only because nobody has named it, and a schedule names it.
    if new.schedule and old.launch == "manual" and old.state == "stopped":
        return replace(new, state="running", state_since=now)
    if old.schedule and new.launch == "manual" and old.state != "stopped":
        return replace(new, state="stopped", state_since=now)
    return new


def is_same_definition(one: Service, other: Service) -> bool:
    is_same_mode = isinstance(one.instances, int) == isinstance(other.instances, int)
    ignored = ("instances", "reported_build", *_STATE_FIELDS, *_VERSION_FIELDS)
    return is_same_mode and one == _with_fields_from(other, one, *ignored)


def restore_version(service: Service, earlier: Service, now: float, cause: str = "") -> Service:
    """Returns the earlier definition as a new version, with the current instance count."""
    new = _with_fields_from(earlier, service, *_STATE_FIELDS)
    # Its containers are not replaced, so they keep their build.
    if new.revision == service.revision:
        new = _with_fields_from(new, service, "reported_build")
    has_counts = isinstance(earlier.instances, int) and isinstance(service.instances, int)
    if has_counts and not (earlier.batch or service.batch):
        new = replace(new, instances=service.instances)
    return replace(as_next_version(service, new, now), restores=earlier.version, cause=cause)


def rollback_target(snapshot: Snapshot, service: Service, version: int | None) -> Service:
    """Returns the version to roll back to.

    By default, that is the latest different version that was not itself rolled back.
    """
    kept = snapshot.versions(service)
    if version is not None:
        for each in kept:
            if each.version == version:
                return each
        numbers = ", ".join(str(each.version) for each in kept)
        raise NotFound(f"{service.key} has no version {version}; it has {numbers}")
    latest = service.version
    for each in reversed(kept):
        if each.version <= latest:
            if not is_same_definition(each, service):
                return each
            latest = each.restores or latest
    raise BadInput(
        f"{service.key} has no earlier version to return to; `history {service.key}` lists them"
    )


def describe_rollback(service: Service) -> str:
    if not service.restores:
        return ""
    text = f"rolled back to version {service.restores}"
    return f"{text}: {service.cause}" if service.cause else text


def _with_fields_from(service: Service, source: Service, *names: str) -> Service:
    return replace(service, **{name: getattr(source, name) for name in names})
