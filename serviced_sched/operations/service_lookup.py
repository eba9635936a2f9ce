"""Finds services by the names that users give."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


def find_service(snapshot: Snapshot, name: str, app: str | None = None) -> Service:
    """Returns the service called `NAME` or `APP.NAME`. It may be a run, like `NAME.run-1`."""
    live = [s for s in snapshot.services.values() if s.state != "removed" and app in (None, s.app)]
    found = [service for service in live if name in (service.key, service.name)]
    if len(found) > 1:
        raise BadInput(f"{name} is ambiguous; say {' or '.join(sorted(s.key for s in found))}")
    if not found:
        known = (
            service.key if "." in name else service.name for service in live if not service.run
        )
        raise NotFound(f"no service named {name!r}{did_you_mean(name, known)}")
    return found[0]


def find_definition(snapshot: Snapshot, name: str, app: str | None = None) -> Service:
    """Like `find_service`, but it refuses a run."""
    return check_not_run(find_service(snapshot, name, app))


def check_not_run(service: Service) -> Service:
    if service.run:
        raise BadInput(
            f"{service.key} is a run; name its service {service.parent}, "
            f"or end it with `runs cancel {service.key}`"
        )
    return service


def find_services(snapshot: Snapshot, names: Sequence[str], app: str | None) -> Iterator[Service]:
    """Yields the service for each name, after one pass over all services."""
    by_name: dict[str, list[Service]] = defaultdict(list)
    for service in snapshot.services.values():
        if service.state != "removed" and app in (None, service.app):
            by_name[service.key].append(service)
            by_name[service.name].append(service)
    for name in names:
        yield by_name[name][0] if len(by_name[name]) == 1 else find_service(snapshot, name, app)


def find_app(snapshot: Snapshot, app: str) -> list[Service]:
    """Returns the app's services, without their runs."""
    live = [s for s in snapshot.services.values() if s.state != "removed" and not s.run]
    found = sorted((service for service in live if service.app == app), key=lambda s: s.order)
    if not found:
        raise NotFound(f"no app named {app!r}{did_you_mean(app, {s.app for s in live})}")
    return found
