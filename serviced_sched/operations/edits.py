"""Works out how a command changes services, pools and datastores. These functions are pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain, count, islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from serviced_sched.model.builds import Names
from serviced_sched.model.definitions import Definition, Definitions, kind_of
from serviced_sched.model.errors import BadInput, Stale
from serviced_sched.model.hidden_values import HIDDEN, has_placeholders
from serviced_sched.model.limits import check_totals
from serviced_sched.model.names import service_key
from serviced_sched.model.service import MAX_INSTANCES, PER_HOST, Count, RunState, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task
from serviced_sched.model.value import differing_fields
from serviced_sched.operations.builds.record import has_tag, may_run, with_build
from serviced_sched.operations.checks.data_changes import ServiceChange, check_storage_changes
from serviced_sched.operations.checks.device_kinds import resolve_device_kinds
from serviced_sched.operations.checks.domains import find_domain_conflicts
from serviced_sched.operations.checks.ingress import find_port_conflicts
from serviced_sched.operations.checks.network_names import resolve_networks
from serviced_sched.operations.checks.project_folders import keep_created_folders
from serviced_sched.operations.checks.projects import resolve_projects
from serviced_sched.operations.checks.renames import check_no_unpruned_rename, find_renames
from serviced_sched.operations.service_lookup import check_not_run, find_app, find_services
from serviced_sched.operations.validation import check_changes, check_quota_growth
from serviced_sched.planning import version_history
from serviced_sched.planning.network.address_checks import check_stable_addresses
from serviced_sched.planning.runs.applied import with_recovered_cursor

Verb = Literal["start", "stop", "pause", "restart", "remove", "hold", "release"]
Outcome = Literal["created", "changed", "unchanged", "removed"]

_STATE_AFTER: dict[Verb, RunState] = {
    "start": "running",
    "restart": "running",
    "stop": "stopped",
    "pause": "paused",
    "remove": "removed",
}
_MAX_CONFLICTS = 25
_BOOKKEEPING = ("task", "revision", *version_history.BOOKKEEPING_FIELDS)


@dataclass(frozen=True)
class Edit:
    """The change of one definition, as its state before and after."""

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
            return _changed_task_fields(self.before, self.after) + names
        return names

    @property
    def has_hidden_start(self) -> bool:
        """Whether the old definition is a viewer's, with placeholders for its values."""
        return isinstance(self.before, Service) and has_placeholders(self.before)

    @property
    def expectation(self) -> str:
        """What a saved plan stores for this edit: `start_hash`, and then the build to run."""
        if self.has_hidden_start:
            return HIDDEN
        after = self.after
        build = after.build if isinstance(after, Service) and has_tag(after) else ""
        return f"{self.start_hash} {build}".rstrip()

    @property
    def start_hash(self) -> str:
        """A hash of the old definition, by which a saved plan detects that it has changed."""
        before = self.before
        if _is_gone(before):
            return "absent"
        if isinstance(before, Service):
            defaults = Service(before.name)
            ignored = {
                name: getattr(defaults, name)
                for name in ("restarts", *version_history.BOOKKEEPING_FIELDS)
            }
            if before.autoscale:  # Its count may change at any moment, and an apply keeps it.
                ignored["instances"] = int(bool(before.instances))
            before = replace(before, **ignored)
        assert before
        return sha256(msgspec.json.encode(before, order="sorted")).hexdigest()[:16]


def snapshot_after(snapshot: Snapshot, edits: Sequence[Edit]) -> Snapshot:
    """Checks the edits, and returns the cluster as it would be after them, for reading only.

    Raises BadInput or Blocked if the edits are not allowed.
    """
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
    if conflicts := list(islice(found, _MAX_CONFLICTS)):
        raise BadInput(*conflicts)
    check_quota_growth(snapshot, after)
    check_stable_addresses(snapshot, after, services)
    datastores = (edit.after for edit in edits if isinstance(edit.after, Datastore))
    check_storage_changes(snapshot, service_changes(edits), datastores)
    return after


def edits_for_apply(
    snapshot: Snapshot, definitions: Definitions, prune: bool, now: float
) -> list[Edit]:
    """Returns the edits that applying the definitions would make, including unchanged ones."""
    edits = [Edit(snapshot.pools.get(pool.name), pool) for pool in definitions.pools]
    edits += (Edit(snapshot.datastores.get(new.name), new) for new in definitions.datastores)
    orders = count(snapshot.next_order())
    services = list(
        resolve_device_kinds(snapshot, keep_created_folders(snapshot, definitions.services))
    )
    for service in resolve_networks(snapshot, services):
        service = with_build(snapshot, service, definitions.builds.get(service.key, ()))
        old = snapshot.services.get(service.key)
        uncounted = service.key in definitions.uncounted
        if old is None or old.state == "removed":
            new = replace(service, state_since=now, order=next(orders))
            # The removed service may not have taken over the data of its former name yet.
            former = old.renamed_from if old else ""
            new = replace(new, version=1, applied=now, restores=0, cause="", renamed_from=former)
        else:
            has_count = not (old.batch or service.batch)
            uncounted |= keeps_live_count(service, old.instances)
            if (
                uncounted
                and has_count
                and not (old.instances == PER_HOST and _has_instance_limits(service))
            ):
                service = replace(service, instances=old.instances)
            new = version_history.apply_definition(old, service, now)
            new = with_recovered_cursor(snapshot, new, old)
        if uncounted:
            new = replace(new, instances=clamped_instances(new))
        edits.append(Edit(old, new))
    edits = _with_projects(snapshot, definitions, edits, prune)
    defined_keys = {service.key for service in definitions.services}
    if prune:
        for key, old in sorted(snapshot.services.items()):
            is_left_out = old.app in definitions.apps and key not in defined_keys
            if is_left_out and old.state != "removed" and not old.run:
                edits.append(Edit(old, _with_state(old, "removed", now)))
    else:
        renamed = (snapshot.services[key] for key in sorted(definitions.renamed))
        edits += (Edit(old, _with_state(old, "removed", now)) for old in renamed)
        check_no_unpruned_rename(
            snapshot, _services_with_outcome(edits, "created"), defined_keys | definitions.renamed
        )
    return with_dependent_restarts(snapshot, _with_renames(snapshot, edits))


def find_restarting_dependents(
    replaced: Iterable[str], services: Iterable[Service]
) -> list[Service]:
    """Returns the running services that restart after these, directly or through others.

    A service asks for that with `restart: true` in its `depends_on`.
    """
    dependents = defaultdict(list)
    for service in services:
        if service.state == "running":
            for name in service.restarts_with:
                dependents[service_key(service.app, name)].append(service)
    keys = list(replaced)
    known, found = set(keys), []
    for key in keys:
        for service in dependents[key]:
            if service.key not in known:
                known.add(service.key)
                keys.append(service.key)
                found.append(service)
    return found


def service_changes(edits: Iterable[Edit]) -> list[ServiceChange]:
    """Returns the changes of the services that have mounts, had mounts, or were renamed."""
    changes = []
    for edit in edits:
        before = None if _is_gone(edit.before) else edit.before
        if isinstance(after := edit.after, Service) and isinstance(before, Service | None):
            is_plain = not (after.task.volumes or after.task.tmpfs or after.renamed_from)
            if not is_plain or (before and before.task.volumes):
                changes.append(ServiceChange(before, after))
    return changes


def select_planned_edits(edits: Iterable[Edit], expected: Mapping[str, str]) -> list[Edit]:
    """Returns only the edits that a saved plan showed.

    Raises Stale if one of their definitions has changed since the plan was made.
    """
    if HIDDEN in expected.values():
        raise BadInput(
            "this plan was made with a viewer's token or snapshot, so it did not compare "
            "variables, configs or commands; plan again with an operator's token"
        )
    planned = {edit.subject: edit for edit in edits if edit.subject in expected}
    start_hashes = {
        subject: expectation.partition(" ")[0] for subject, expectation in expected.items()
    }
    stale = [
        s
        for s, start_hash in start_hashes.items()
        if s not in planned or planned[s].start_hash != start_hash
    ]
    if stale:
        raise Stale(f"{', '.join(stale)} changed after this plan was made; plan again")
    return list(planned.values())


def planned_builds(definitions: Definitions, expected: Mapping[str, str]) -> dict[str, Names]:
    """Returns the builds that a saved plan showed, by service key."""
    builds: dict[str, Names] = {}
    for service in definitions.services:
        if build := expected.get(service.key, "").partition(" ")[2]:
            if not may_run(service, build):
                raise BadInput(f"expect: {service.key} has a build of another image; plan again")
            builds[service.key] = (build,)
    return builds


def edit_for_scale(service: Service, instances: int) -> Edit:
    scaled = replace(check_not_run(service), instances=instances)
    if service.batch:
        raise BadInput(f"{service.key} runs as a batch; change `parallelism` in its `batch`")
    if service.instances == PER_HOST:
        raise BadInput(f"{service.key} is per-host; to give it a count, apply `instances: N`")
    if not 0 <= instances <= MAX_INSTANCES:
        raise BadInput(f"a service has from 0 to {MAX_INSTANCES} instances, not {instances}")
    if (bound := clamped_instances(scaled)) != instances:
        limit = "min_instances" if instances < service.min_instances else "max_instances"
        raise BadInput(f"{service.key} cannot scale to {instances}: its {limit} is {bound}")
    return Edit(service, scaled)


def check_scale(snapshot: Snapshot, services: Sequence[Service], instances: int) -> None:
    """Raises BadInput if the new count would exceed the cluster's limit on instances.

    Nothing else is checked, because a service may be scaled even while it has other problems.
    """
    after = snapshot.fork_intents()
    for service in services:
        after.set_service(replace(service, instances=min(instances, MAX_INSTANCES)))
    check_totals(after, "the cluster", snapshot)


def edit_for_rollback(
    snapshot: Snapshot, service: Service, version: int | None, now: float
) -> Edit:
    (earlier,) = resolve_networks(
        snapshot, [version_history.rollback_target(snapshot, service, version)]
    )
    if version_history.is_same_definition(earlier, service):
        return Edit(service, service)
    after = version_history.restore_version(service, earlier, now)
    return Edit(service, replace(after, instances=clamped_instances(after)))


def edit_for_command(verb: Verb, service: Service, now: float) -> Edit:
    check_not_run(service)
    if verb == "hold":
        return Edit(service, replace(service, held=True))
    if verb == "release":  # Deadlines and start levels count from now, as they do after a start.
        released = replace(service, held=False, state_since=now)
        return Edit(service, released if service.held else service)
    if verb == "pause" and service.state == "stopped":
        return Edit(service, service)
    after = _with_state(service, _STATE_AFTER[verb], now)
    return Edit(service, replace(after, restarts=after.restarts + (verb == "restart")))


def find_targets(
    snapshot: Snapshot, verb: Verb, names: Sequence[str], app: str | None
) -> list[Service]:
    """Returns the services that a command acts on: the named ones, or else all of the app's.

    A stopped service with `launch: manual` starts only if it is named.
    """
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


def recover_from_assignments(
    snapshot: Snapshot, service: Service, tasks: Mapping[str, Task], *, uncounted: bool
) -> Service:
    """Restores the state of a service that is applied again because its record was unreadable.

    Its assignments and its history hold enough information that no instance restarts or stops,
    and that no batch runs again.
    """
    assignments = [
        assignment
        for assignment in snapshot.assignments()
        if assignment.service == service.key and assignment.goal != "stop"
    ]
    old_versions = (each.version for each in snapshot.history.values() if each.key == service.key)
    for revision in sorted({assignment.revision for assignment in assignments} & tasks.keys()):
        task = tasks[revision]
        if (
            replace(service.task, image_build=task.image_build) == task
        ):  # It keeps the running build.
            service = replace(service, task=task, revision=revision, reported_build="")
    service = replace(
        service,
        version=1 + max(old_versions, default=0),
        restarts=max((assignment.restarts for assignment in assignments), default=0),
        instances=len({assignment.index for assignment in assignments})
        if uncounted and assignments and not service.batch
        else service.instances,
    )
    return with_recovered_cursor(snapshot, service, None)


def _changed_task_fields(before: Service, after: Service) -> list[str]:
    """Returns the task's changed fields. A tag with a new build counts as a change of `image`."""
    old, new = before.task, after.task
    names = [n for n in differing_fields(old, new) if n not in ("container", "image_build")]
    names += differing_fields(old.container, new.container)
    has_new_build = before.build not in ("", after.build) or not names
    return ["image", *names] if old != new and old.image == new.image and has_new_build else names


def with_dependent_restarts(snapshot: Snapshot, edits: list[Edit]) -> list[Edit]:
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
    """Records the Compose project on the services that change anyway.

    The other services are left alone, so that repeating an apply changes nothing.
    """
    if not definitions.projects:
        return edits
    changed = {
        s.key: s
        for s in (
            *_services_with_outcome(edits, "created"),
            *_services_with_outcome(edits, "changed"),
        )
    }
    apps = {service.app for service in changed.values()}
    projects = resolve_projects(snapshot, definitions, None if prune else apps)
    return [
        Edit(edit.before, replace(service, project=projects[service.app]))
        if (service := changed.get(edit.subject)) and service.app in projects
        else edit
        for edit in edits
    ]


def _with_renames(snapshot: Snapshot, edits: list[Edit]) -> list[Edit]:
    created, removed = (
        _services_with_outcome(edits, "created"),
        _services_with_outcome(edits, "removed"),
    )
    if not (former_names := find_renames(snapshot, created, removed)):
        return edits
    return [
        Edit(edit.before, replace(edit.after, renamed_from=former_names[edit.subject]))
        if edit.subject in former_names
        else edit
        for edit in edits
    ]


def _services_with_outcome(edits: Iterable[Edit], outcome: Outcome) -> list[Service]:
    return [e.after for e in edits if isinstance(e.after, Service) and e.outcome == outcome]


def _with_state(service: Service, state: RunState, now: float) -> Service:
    return service if service.state == state else replace(service, state=state, state_since=now)


def _has_instance_limits(service: Service) -> bool:
    return service.min_instances > 0 or service.max_instances is not None


def keeps_live_count(service: Service, other_count: Count) -> bool:
    """Whether the autoscaler's count outranks a written one. Going to or from 0 is the user's."""
    return service.autoscale is not None and 0 not in (service.instances, other_count)


def clamped_instances(service: Service) -> Count:
    """Returns the count, moved within the service's limits. As in serviced, 0 is always valid."""
    if isinstance(service.instances, str) or not service.instances:
        return service.instances
    highest = MAX_INSTANCES if service.max_instances is None else service.max_instances
    return min(max(service.instances, service.min_instances), highest)


def _is_gone(record: Definition | None) -> bool:
    return record is None or (isinstance(record, Service) and record.state == "removed")
