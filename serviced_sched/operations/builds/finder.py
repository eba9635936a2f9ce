"""Chooses which workers to ask about the images of some definitions, and asks them."""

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
from serviced_sched.operations.builds.lookup import ImageQuery, look_up_builds
from serviced_sched.operations.builds.record import (
    NO_BUILDS_FOUND,
    FoundBuilds,
    has_tag,
    last_build,
)
from serviced_sched.runtime.interface import ImageSource
from serviced_sched.store.cache import StoreCache

MAX_HOSTS_ASKED = 16  # for one service; the others are checked when an instance starts there
_NO_WORKERS_REST = 1.0

# Given some workers by name, it gives each one's images for as long as the context lasts.
Connect = Callable[[Mapping[str, Member]], AbstractContextManager[Mapping[str, ImageSource]]]


class BuildFinder:
    def __init__(self, cache: StoreCache, connect: Connect) -> None:
        self._cache, self._connect = cache, connect
        # So that a rush of applies does not search all hosts each time, to find nobody to ask.
        self._no_workers_until = 0.0

    def find(self, token: Token, definitions: Definitions) -> FoundBuilds:
        tagged = [service for service in definitions.services if has_tag(service)]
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
                self._no_workers_until = monotonic() + _NO_WORKERS_REST
                return NO_BUILDS_FOUND
            permissions.check_reach(token, snapshot, definitions, prune=False)
            allowed = [service for service in tagged if _may_ask(token, snapshot, service)]
            questions = _questions(snapshot, allowed, workers)
        asked = {host: workers[host] for question in questions for host in question.hosts}
        with self._connect(asked) as sources:
            return look_up_builds(questions, sources)


def _may_ask(token: Token, snapshot: Snapshot, service: Service) -> bool:
    """A viewer can deploy nothing, so it learns only about what a stored service would run."""
    if token.role != "viewer":
        return True
    stored = snapshot.services.get(service.key)
    return stored is not None and _subject(stored) == _subject(service)


def _subject(service: Service) -> tuple[str, ...]:
    return service.task.image, service.task.pull_policy, service.pool, service.host


def _questions(
    snapshot: Snapshot, services: Sequence[Service], workers: Mapping[str, Member]
) -> list[ImageQuery]:
    """Only the hosts that a service may use are asked about its image."""
    scopes: dict[tuple[str, str, str], list[Service]] = defaultdict(list)
    for service in services:
        scopes[service.app, service.pool, service.host].append(service)
    questions = []
    for (app, pool, pin), own in scopes.items():
        grant = snapshot.grant(app)
        hosts = sorted(
            name
            for name, host in snapshot.hosts.items()
            if host.pool == pool and pin in ("", name)
            if "docker" in host.runtimes and not host.is_dead
            if not grant or (covers(grant.pools, pool) and covers(grant.hosts, name))
        )
        present = [host for host in hosts if host in workers]
        in_use = _hosts_in_use(snapshot, own, present) if len(present) > MAX_HOSTS_ASKED else {}
        for service in own:
            first = dict.fromkeys([*in_use.get(service.key, ()), *present[:MAX_HOSTS_ASKED]])
            asked, recorded = list(first)[:MAX_HOSTS_ASKED], last_build(snapshot, service)
            questions.append(ImageQuery(service, recorded, asked, len(present) == len(hosts)))
    return questions


def _hosts_in_use(
    snapshot: Snapshot, services: Sequence[Service], hosts: Sequence[str]
) -> dict[str, list[str]]:
    stored: dict[str, list[str]] = {s.key: [] for s in services if s.key in snapshot.services}
    for document in filter(None, map(snapshot.host_assignments.get, hosts if stored else ())):
        for assignment in document.assignments:
            if assignment.service in stored:
                stored[assignment.service].append(assignment.host)
    return stored
