"""`depends_on` with `restart: true`: a service restarts after its dependency has been replaced."""

from collections import defaultdict
from collections.abc import Iterable

from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service


def restarted_with(replaced: Iterable[str], services: Iterable[Service]) -> list[Service]:
    """The running services that follow those with these keys, directly or through others."""
    followers = defaultdict(list)
    for service in services:
        for name in service.restarts_with if service.state == "running" else ():
            followers[service_key(service.app, name)].append(service)
    keys = list(replaced)
    known, found = set(keys), []
    for key in keys:
        for service in followers[key]:
            if service.key not in known:
                known.add(service.key)
                keys.append(service.key)
                found.append(service)
    return found
