"""Works out how a command changes services, pools and datastores. These functions are pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain, count, islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from serviced_sched.model.builds import Names, is_build_of
from serviced_sched.model.definitions import Definition, Definitions, kind_of
from serviced_sched.model.errors import BadInput, Stale
from serviced_sched.model.limits import check_totals
from serviced_sched.model.names import service_key
from serviced_sched.model.service import MAX_INSTANCES, PER_HOST, Count, RunState, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task
from serviced_sched.model.value import differing_fields
from serviced_sched.operations.builds.record import has_tag, with_build
from serviced_sched.operations.checks.data_changes import ServiceChange, check_storage_changes
from serviced_sched.operations.checks.domains import find_domain_conflicts
from serviced_sched.operations.checks.ingress import find_port_conflicts
from serviced_sched.operations.checks.network_names import resolve_networks
from serviced_sched.operations.checks.projects import resolve_projects
from serviced_sched.operations.checks.renames import check_no_unpruned_rename, find_renames
from serviced_sched.operations.service_lookup import find_app, find_services
from serviced_sched.operations.validation import check_changes, check_quota_growth
from serviced_sched.planning import versions
from serviced_sched.planning.network.address_checks import check_stable_addresses

Verb = Literal["start", "stop", "pause", "restart", "remove", "hold", "release"]
Outcome = Literal["created", "changed", "unchanged", "removed"]

_STATE_AFTER: dict[Verb, RunState] = {
    "start": "running",
    "restart": "running",
    "stop": "stopped",
    "pause": "paused",
    "remove": "removed",
}
_MAX_CLASHES = 25
_BOOKKEEPING = ("task", "revision", *versions.BOOKKEEPING)


@dataclass(frozen=True)
class Edit:
    """One definition, before and after."""

    before: Definition | None
    after: Definition

    @property
    def subject(self) -> str:
        after = self.after
        return after.key if isinstance(after, Service) else f"{kind_of(after)} {after.name}"

    @property
    def outcome(self) -> Outcome:
        if self.before == self.after:
            return "unchanged"
        if _is_gone(self.after):
            return "removed"
        return "created" if _is_gone(self.before) else "changed"

    @property
    def changed_fields(self) -> list[str]:
        if self.outcome != "changed" or not self.before:
            return []
        names = [
            name for name in differing_fields(self.before, self.after) if name not in _BOOKKEEPING
        ]
        if isinstance(self.before, Service) and isinstance(self.after, Service):
            return _changes_to_task(self.before, self.after) + names
        return names

    @property
    def expectation(self) -> str:
        """What a saved plan keeps of the edit: where it starts, and then the build that it runs."""
        after = self.after
        build = after.build if isinstance(after, Service) and has_tag(after) else ""
        return f"{self.start} {build}".rstrip()

    @property
    def start(self) -> str:
        """Names what the edit starts from, so that a saved plan can tell if that has changed."""
        before = self.before
        if _is_gone(before):
            return "absent"
        if isinstance(before, Service):
            unset = Service(before.name)
            kept = {name: getattr(unset, name) for name in ("restarts", *versions.BOOKKEEPING)}
            before = replace(before, **kept)
        assert before
        return sha256(msgspec.json.encode(before, order="sorted")).hexdigest()[:16]


def _changes_to_task(before: Service, after: Service) -> list[str]:
    """A tag that has moved to another build counts as a change of `image`."""
    old, new = before.task, after.task
    names = [n for n in differing_fields(old, new) if n not in ("container", "image_build")]
    names += differing_fields(old.container, new.container)
    has_moved = before.build not in ("", after.build) or not names
    return ["image", *names] if old != new and old.image == new.image and has_moved else names


def snapshot_after(snapshot: Snapshot, edits: Sequence[Edit]) -> Snapshot:
    """The cluster after the edits, to read. Raises BadInput or Blocked if it cannot be allowed."""
    after, services, pools = snapshot.fork_intents(), [], []
    for edit in edits:
        if isinstance(edit.after, Service):
            after.set_service(edit.after)
            services.append(edit.after)
        elif isinstance(edit.after, Datastore):
            after.datastores[edit.after.name] = edit.after
        else:
            after.pools[edit.after.name] = edit.after
            pools.append(edit.after)
    check_totals(after, "the cluster", snapshot)
    check_changes(after, services, pools, snapshot.services)
    found = chain(
        find_port_conflicts(snapshot, after, services),
        find_domain_conflicts(snapshot, after, services),
    )
    if clashes := list(islice(found, _MAX_CLASHES)):
        raise BadInput(*clashes)
    check_quota_growth(snapshot, after)
    check_stable_addresses(snapshot, after, services)
    stores = (edit.after for edit in edits if isinstance(edit.after, Datastore))
    check_storage_changes(snapshot, service_changes(edits), stores)
    return after


def edits_for_apply(
    snapshot: Snapshot, definitions: Definitions, prune: bool, now: float
) -> list[Edit]:
    edits = [Edit(snapshot.pools.get(pool.name), pool) for pool in definitions.pools]
    edits += (Edit(snapshot.datastores.get(new.name), new) for new in definitions.datastores)
    orders = count(snapshot.next_order())
    for service in resolve_networks(snapshot, definitions.services):
        service = with_build(snapshot, service, definitions.builds.get(service.key, ()))
        old = snapshot.services.get(service.key)
        uncounted = service.key in definitions.uncounted
        if old is None or old.state == "removed":
            new = replace(service, state_since=now, order=next(orders))
            former = old.renamed_from if old else ""  # it may have yet to take that one's data
            new = replace(new, version=1, applied=now, restores=0, cause="", renamed_from=former)
        else:
            if uncounted and not (old.instances == PER_HOST and _is_bounded(service)):
                service = replace(service, instances=old.instances)
            new = versions.succeeding(old, service, now)
        if uncounted:
            new = replace(new, instances=_within_bounds(new))
        edits.append(Edit(old, new))
    edits = _with_projects(snapshot, definitions, edits, prune)
    named = {service.key for service in definitions.services}
    if prune:
        for key, old in sorted(snapshot.services.items()):
            if old.app in definitions.apps and key not in named and old.state != "removed":
                edits.append(Edit(old, _in_state(old, "removed", now)))
    else:
        renamed = (snapshot.services[key] for key in sorted(definitions.renamed))
        edits += (Edit(old, _in_state(old, "removed", now)) for old in renamed)
        check_no_unpruned_rename(snapshot, _services(edits, "created"), named | definitions.renamed)
    return _restarting_dependents(snapshot, _with_renames(snapshot, edits))


def find_restarting_dependents(
    replaced: Iterable[str], services: Iterable[Service]
) -> list[Service]:
    """Returns the running services that restart after these, directly or through others.

    A service asks for that with `restart: true` in its `depends_on`.
    """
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


def _restarting_dependents(snapshot: Snapshot, edits: list[Edit]) -> list[Edit]:
    replaced = [
        edit.after.key
        for edit in edits
        if isinstance(edit.before, Service)
        and isinstance(edit.after, Service)
        and edit.before.revision != edit.after.revision
    ]
    if not replaced:
        return edits
    by_subject = {edit.subject: edit for edit in edits}
    after = snapshot.services | {e.subject: e.after for e in edits if isinstance(e.after, Service)}
    for service in find_restarting_dependents(replaced, after.values()):
        if before := snapshot.services.get(service.key):
            by_subject[service.key] = Edit(before, replace(service, restarts=service.restarts + 1))
    return list(by_subject.values())


def _with_projects(
    snapshot: Snapshot, definitions: Definitions, edits: list[Edit], prune: bool
) -> list[Edit]:
    """Only services that change anyway record their project, so repeating an apply is no change."""
    if not definitions.projects:
        return edits
    changed = {s.key: s for s in (*_services(edits, "created"), *_services(edits, "changed"))}
    apps = {service.app for service in changed.values()}
    projects = resolve_projects(snapshot, definitions, None if prune else apps)
    return [
        Edit(edit.before, replace(service, project=projects[service.app]))
        if (service := changed.get(edit.subject)) and service.app in projects
        else edit
        for edit in edits
    ]


def _with_renames(snapshot: Snapshot, edits: list[Edit]) -> list[Edit]:
    created, removed = _services(edits, "created"), _services(edits, "removed")
    if not (former := find_renames(snapshot, created, removed)):
        return edits
    return [
        Edit(edit.before, replace(edit.after, renamed_from=former[edit.subject]))
        if edit.subject in former
        else edit
        for edit in edits
    ]


def _services(edits: Iterable[Edit], outcome: Outcome) -> list[Service]:
    return [e.after for e in edits if isinstance(e.after, Service) and e.outcome == outcome]


def service_changes(edits: Iterable[Edit]) -> list[ServiceChange]:
    """Of the services that mount something, or did."""
    changes = []
    for edit in edits:
        before = None if _is_gone(edit.before) else edit.before
        if isinstance(after := edit.after, Service) and isinstance(before, Service | None):
            is_plain = not (after.task.volumes or after.task.tmpfs or after.renamed_from)
            if not is_plain or (before and before.task.volumes):
                changes.append(ServiceChange(before, after))
    return changes


def select_planned_edits(edits: Iterable[Edit], expected: Mapping[str, str]) -> list[Edit]:
    """Only the edits that a saved plan showed, provided that each starts where it did then."""
    planned = {edit.subject: edit for edit in edits if edit.subject in expected}
    starts = {subject: basis.partition(" ")[0] for subject, basis in expected.items()}
    stale = [s for s, start in starts.items() if s not in planned or planned[s].start != start]
    if stale:
        raise Stale(f"{', '.join(stale)} changed after this plan was made; plan again")
    return list(planned.values())


def planned_builds(definitions: Definitions, expected: Mapping[str, str]) -> dict[str, Names]:
    """The builds that a saved plan showed, by service."""
    builds: dict[str, Names] = {}
    for service in definitions.services:
        if build := expected.get(service.key, "").partition(" ")[2]:
            if not is_build_of(service.task.image, build):
                raise BadInput(f"expect: {service.key} has a build of another image; plan again")
            builds[service.key] = (build,)
    return builds


def edit_for_scale(service: Service, instances: int) -> Edit:
    scaled = replace(service, instances=instances)
    if service.instances == PER_HOST:
        raise BadInput(f"{service.key} is per-host; to give it a count, apply `instances: N`")
    if not 0 <= instances <= MAX_INSTANCES:
        raise BadInput(f"a service has from 0 to {MAX_INSTANCES} instances, not {instances}")
    if (bound := _within_bounds(scaled)) != instances:
        limit = "min_instances" if instances < service.min_instances else "max_instances"
        raise BadInput(f"{service.key} cannot scale to {instances}: its {limit} is {bound}")
    return Edit(service, scaled)


def check_scale(snapshot: Snapshot, service: Service, instances: int) -> None:
    """Against the cluster's total alone, as a service may be scaled whatever else is amiss."""
    after = snapshot.fork_intents()
    after.set_service(replace(service, instances=min(instances, MAX_INSTANCES)))
    check_totals(after, "the cluster", snapshot)


def edit_for_rollback(
    snapshot: Snapshot, service: Service, version: int | None, now: float
) -> Edit:
    (earlier,) = resolve_networks(snapshot, [versions.rollback_target(snapshot, service, version)])
    if versions.is_same(earlier, service):
        return Edit(service, service)
    after = versions.restored(service, earlier, now)
    return Edit(service, replace(after, instances=_within_bounds(after)))


def edit_for_command(verb: Verb, service: Service, now: float) -> Edit:
    if verb == "hold":
        return Edit(service, replace(service, held=True))
    if verb == "release":  # deadlines and start levels count from here, as after a start
        released = replace(service, held=False, state_since=now)
        return Edit(service, released if service.held else service)
    if verb == "pause" and service.state == "stopped":
        return Edit(service, service)
    after = _in_state(service, _STATE_AFTER[verb], now)
    return Edit(service, replace(after, restarts=after.restarts + (verb == "restart")))


def find_targets(
    snapshot: Snapshot, verb: Verb, names: Sequence[str], app: str | None
) -> list[Service]:
    """The named services, or else the app's. A stopped manual service starts only by name."""
    if names:
        named = {service.key: service for service in find_services(snapshot, names, app)}
        dependents = (
            find_restarting_dependents(named, snapshot.services.values())
            if verb == "restart"
            else []
        )
        return [*named.values(), *dependents]
    if app is None:
        raise BadInput(f"name the services to {verb}, or an app with --app")
    starts = _STATE_AFTER.get(verb) == "running"
    return [
        service
        for service in find_app(snapshot, app)
        if not (starts and service.launch == "manual" and service.state == "stopped")
    ]


def _in_state(service: Service, state: RunState, now: float) -> Service:
    return service if service.state == state else replace(service, state=state, state_since=now)


def _is_bounded(service: Service) -> bool:
    return service.min_instances > 0 or service.max_instances is not None


def _within_bounds(service: Service) -> Count:
    """Zero is always allowed, as in serviced."""
    if isinstance(service.instances, str) or not service.instances:
        return service.instances
    highest = MAX_INSTANCES if service.max_instances is None else service.max_instances
    return min(max(service.instances, service.min_instances), highest)


def _is_gone(record: Definition | None) -> bool:
    return record is None or (isinstance(record, Service) and record.state == "removed")


def recover_from_assignments(
    snapshot: Snapshot, service: Service, tasks: Mapping[str, Task], *, uncounted: bool
) -> Service:
    """Returns a service that is applied again because its record was unreadable.

    Its assignments and its history tell enough for no instance to be restarted or stopped.
    """
    assignments = [
        c for c in snapshot.assignments() if c.service == service.key and c.goal != "stop"
    ]
    earlier = (each.version for each in snapshot.history.values() if each.key == service.key)
    for revision in sorted({assignment.revision for assignment in assignments} & tasks.keys()):
        task = tasks[revision]
        if replace(service.task, image_build=task.image_build) == task:  # it keeps their build
            service = replace(service, task=task, revision=revision, reported_build="")
    return replace(
        service,
        version=1 + max(earlier, default=0),
        restarts=max((assignment.restarts for assignment in assignments), default=0),
        instances=len({c.index for c in assignments})
        if uncounted and assignments
        else service.instances,
    )
