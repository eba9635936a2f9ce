"""Chooses which workers to ask about the images in some definitions, and asks them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from time import monotonic

from serviced_sched.model.access import Token, covers
from serviced_sched.model.cluster import Member
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import permissions
from serviced_sched.operations.builds.lookup import ImageQuery, look_up_builds, look_up_holders
from serviced_sched.operations.builds.record import (
    NO_BUILDS_FOUND,
    FoundBuilds,
    last_build,
    services_to_look_up,
)
from serviced_sched.runtime.interface import ImageSource
from serviced_sched.store.cache import StoreCache

MAX_HOSTS_ASKED = 16  # for one service; the others are checked when an instance starts there
_NO_WORKERS_RECHECK_SECONDS = 1.0

# Connects to the workers, and provides an image source for each until the context ends.
Connect = Callable[[Mapping[str, Member]], AbstractContextManager[Mapping[str, ImageSource]]]


class BuildFinder:
    def __init__(self, cache: StoreCache, connect: Connect) -> None:
        self._cache, self._connect = cache, connect
        # When no worker runs Docker, this saves a burst of applies from scanning all hosts each.
        self._no_workers_until = 0.0

    def find(self, token: Token, definitions: Definitions) -> FoundBuilds:
        tagged = services_to_look_up(definitions)
        if not tagged or monotonic() < self._no_workers_until:
            return NO_BUILDS_FOUND
        with self._cache.current() as cache:
            snapshot = cache.snapshot
            workers = {
                name: member
                for name, member in cache.agents.items()
                if member.url and (host := snapshot.hosts.get(name))
                if "docker" in host.runtimes and "docker" not in host.faults
            }
            if not workers:
                self._no_workers_until = monotonic() + _NO_WORKERS_RECHECK_SECONDS
                return NO_BUILDS_FOUND
            permissions.check_definitions(token, snapshot, definitions, prune=False)
            allowed = [service for service in tagged if _may_ask(token, snapshot, service)]
            queries = _make_queries(snapshot, allowed, workers)
        asked = {host: workers[host] for query in queries for host in query.hosts}
        with self._connect(asked) as sources:
            return look_up_builds(queries, sources)

    def find_hosts_with_image(self, image: str, hosts: Sequence[str]) -> list[str]:
        with self._cache.current(fresh=False) as cache:
            asked = {host: each for host in hosts if (each := cache.agents.get(host)) and each.url}
        with self._connect(asked) as sources:
            return look_up_holders(image, asked, sources)


def _may_ask(token: Token, snapshot: Snapshot, service: Service) -> bool:
    """Returns whether the token may look up this service's image.

    A viewer cannot deploy anything, so it may only look up the image of a stored service.
    """
    if token.role != "viewer":
        return True
    stored = snapshot.services.get(service.key)
    return stored is not None and _lookup_fields(stored) == _lookup_fields(service)


def _lookup_fields(service: Service) -> tuple[str, ...]:
    return service.task.image, service.task.pull_policy, service.pool, service.host


def _make_queries(
    snapshot: Snapshot, services: Sequence[Service], workers: Mapping[str, Member]
) -> list[ImageQuery]:
    """Returns a query for each service. Only hosts that the service may use are asked."""
    scopes: dict[tuple[str, str, str], list[Service]] = defaultdict(list)
    for service in services:
        scopes[service.app, service.pool, service.host].append(service)
    queries = []
    for (app, pool, pinned_host), scope_services in scopes.items():
        grant = snapshot.grant(app)
        hosts = sorted(
            name
            for name, host in snapshot.hosts.items()
            if host.pool == pool and pinned_host in ("", name)
            if "docker" in host.runtimes and not host.is_dead
            if not grant or (covers(grant.pools, pool) and covers(grant.hosts, name))
        )
        live_hosts = [host for host in hosts if host in workers]
        in_use = (
            _hosts_in_use(snapshot, scope_services, live_hosts)
            if len(live_hosts) > MAX_HOSTS_ASKED
            else {}
        )
        for service in scope_services:
            candidates = dict.fromkeys(
                [*in_use.get(service.key, ()), *live_hosts[:MAX_HOSTS_ASKED]]
            )
            asked, recorded = list(candidates)[:MAX_HOSTS_ASKED], last_build(snapshot, service)
            queries.append(ImageQuery(service, recorded, asked, len(live_hosts) == len(hosts)))
    return queries


def _hosts_in_use(
    snapshot: Snapshot, services: Sequence[Service], hosts: Sequence[str]
) -> dict[str, list[str]]:
    """Maps each of the services that is already stored to those of the hosts that run it."""
    hosts_by_service: dict[str, list[str]] = {
        s.key: [] for s in services if s.key in snapshot.services
    }
    if not hosts_by_service:
        return {}
    for document in filter(None, map(snapshot.host_assignments.get, hosts)):
        for assignment in document.assignments:
            if assignment.service in hosts_by_service:
                hosts_by_service[assignment.service].append(assignment.host)
    return hosts_by_service
