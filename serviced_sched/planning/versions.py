"""A service's numbered versions. A new count or run state makes none."""

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, NotFound
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot

_LIVE = ("state", "state_since", "held", "restarts", "order", "renamed_from", "project")
_OF_VERSION = ("version", "applied", "restores", "cause")
BOOKKEEPING = ("state_since", "order", "renamed_from", "project", "reported_build", *_OF_VERSION)


def succeeding(old: Service, new: Service, now: float) -> Service:
    """`new`, with what the cluster keeps of `old`, and the next number if it differs."""
    new = _with(new, old, *_LIVE, *_OF_VERSION)
    return new if is_same(old, new) else numbered(old, new, now)


def numbered(old: Service, new: Service, now: float) -> Service:
    return replace(new, version=old.version + 1, applied=now, restores=0, cause="")


def is_same(one: Service, other: Service) -> bool:
    counted_alike = isinstance(one.instances, int) == isinstance(other.instances, int)
    ignored = ("instances", "reported_build", *_LIVE, *_OF_VERSION)
    return counted_alike and one == _with(other, one, *ignored)


def restored(service: Service, earlier: Service, now: float, cause: str = "") -> Service:
    """The earlier definition as a new version, at the present count."""
    new = _with(earlier, service, *_LIVE)
    if new.revision == service.revision:  # its containers stay
        new = _with(new, service, "reported_build")
    if isinstance(earlier.instances, int) and isinstance(service.instances, int):
        new = replace(new, instances=service.instances)
    return replace(numbered(service, new, now), restores=earlier.version, cause=cause)


def rollback_target(snapshot: Snapshot, service: Service, version: int | None) -> Service:
    """By default the latest other version that was not itself rolled back."""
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
            if not is_same(each, service):
                return each
            latest = each.restores or latest
    raise BadInput(
        f"{service.key} has no earlier version to return to; `history {service.key}` lists them"
    )


def describe(service: Service) -> str:
    if not service.restores:
        return ""
    return f"rolled back to version {service.restores}" + f": {service.cause}" * bool(service.cause)


def _with(service: Service, source: Service, *names: str) -> Service:
    return replace(service, **{name: getattr(source, name) for name in names})
