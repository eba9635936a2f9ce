"""The operations that list, define and control services."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model import api, limits
from serviced_sched.model.action import LIFETIME, Proposal, Suggestion
from serviced_sched.model.builds import digest_of
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.events import Event
from serviced_sched.model.job import NO_OPTIONS, JobOptions
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import jobs, permissions
from serviced_sched.operations.app_history import record_applies
from serviced_sched.operations.builds.artifacts import SecuredArtifacts, users_of
from serviced_sched.operations.builds.availability import check_restorable
from serviced_sched.operations.builds.record import (
    FoundBuilds,
    check_built_once,
    unknown_build_warnings,
    with_found_builds,
)
from serviced_sched.operations.checks.data_warnings import data_change_warnings
from serviced_sched.operations.checks.spelling import check_spelling
from serviced_sched.operations.commit import repairs_record
from serviced_sched.operations.cron import override_overdue
from serviced_sched.operations.edits import (
    Edit,
    Verb,
    check_scale,
    edit_for_command,
    edit_for_rollback,
    edit_for_scale,
    edits_for_apply,
    find_targets,
    planned_builds,
    recover_from_assignments,
    select_planned_edits,
    service_changes,
    snapshot_after,
)
from serviced_sched.operations.listings.query import ListRequest, Page
from serviced_sched.operations.operation import (
    Change,
    ClusterView,
    CommandRequest,
    QueuedRequest,
    command,
    query,
)
from serviced_sched.operations.plan import (
    Optimize,
    change_rows,
    check_as_planned,
    check_may_optimize,
    edits_report,
    optimization_report,
    plan_report,
    warn_of_missing_secrets,
)
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.validation import check_quota_growth, check_updates, find_unrunnable
from serviced_sched.operations.visibility import resolve_name, resolve_names, restrict_selection
from serviced_sched.operations.warnings import find_warnings, ingress_warnings
from serviced_sched.planning import version_history
from serviced_sched.planning.replace.rollout import build_update_jobs
from serviced_sched.store.records import ARTIFACTS
from serviced_sched.store.transactions import Record

_UPDATE_VERBS = ("apply", "restart", "rollback")


class ApplyRequest(QueuedRequest, frozen=True):
    definitions: Definitions
    prune: bool = False
    expect: Mapping[str, str] | None = None  # taken from a plan, to make exactly its changes
    optimize: Optimize | None = None
    proposal: Sequence[Suggestion] = ()


class ScaleRequest(CommandRequest, frozen=True):
    service: str
    instances: int
    other_services: Sequence[str] = ()  # these get the same count, in the same change
    skip_warnings: bool = False  # finding them reads every assignment of the cluster
    expect: Mapping[str, str] | None = None  # taken from a dry run


class ControlRequest(QueuedRequest, frozen=True):
    verb: Verb
    services: Sequence[str] = ()  # empty means all the services of `app`
    app: str | None = None
    skip: Collection[str] = ()  # the keys of services to leave alone
    expect: Mapping[str, str] | None = None  # taken from a dry run


class RollbackRequest(QueuedRequest, frozen=True):
    service: str
    version: int | None = None  # by default, the latest version that differs from the current one
    expect: Mapping[str, str] | None = None  # taken from a dry run


class HistoryRequest(Struct, frozen=True):
    service: str


@query("viewer", per_app=True)
def list_services(cluster: ClusterView, request: ListRequest) -> Page[api.ServiceRow]:
    return cluster.views.services(restrict_selection(cluster, request.selection), request.paging)


@query("viewer", per_app=True)
def list_instances(cluster: ClusterView, request: ListRequest) -> Page[api.InstanceRow]:
    return cluster.views.instances(restrict_selection(cluster, request.selection), request.paging)


@query("viewer", per_app=True)
def history(cluster: ClusterView, request: HistoryRequest) -> list[api.VersionRow]:
    service = find_service(cluster.snapshot, resolve_name(cluster, request.service))
    kept_versions = cluster.snapshot.versions(service)
    return [
        {
            "version": each.version,
            "current": each is service,
            "applied": each.applied,
            "revision": each.revision,
            "image": each.task.image,
            "digest": digest_of(each.build) or None,
            "fields": [
                field
                for field in Edit(before, each).changed_fields
                if field not in ("instances", "state", "restarts")
            ],
            "restores": each.restores or None,
            "note": version_history.describe_rollback(each),
        }
        for before, each in zip([None, *kept_versions], kept_versions, strict=False)
    ]


@command("operator", per_app=True, slow=True)
def apply(cluster: ClusterView, request: ApplyRequest) -> Change[api.ApplyResult]:
    """Stores the definitions, and queues the updates that they need.

    The slow work comes first, while other commands can still run: it asks the workers for builds,
    copies built images to a second host, and runs the solver if requested. The planner later drops
    any part of the solver's proposal that has gone out of date.
    """
    _check_proposal(cluster, request)
    if request.expect is None:
        found = cluster.agent.find_builds(cluster.token, request.definitions)
    else:
        found = FoundBuilds(planned_builds(request.definitions, request.expect))
    definitions = with_found_builds(request.definitions, found)
    if problems := list(find_unrunnable(definitions.services)):
        raise BadInput(*problems)
    secured = SecuredArtifacts() if request.dry_run else _secure_artifacts(cluster, definitions)
    solved = None
    if request.optimize:
        _, after = _edits_to_apply(cluster, definitions, request)
        solved = request.optimize.run(after, cluster.now)

    def store(latest: ClusterView) -> Change[api.ApplyResult]:
        edits, after = _edits_to_apply(latest, definitions, request)
        warnings = [*found.warnings, *secured.warnings, *find_warnings(after, edits)]
        warnings += warn_of_missing_secrets(latest, definitions.services)
        proposal = solved.suggestions if solved else request.proposal
        change = _store_edits(latest, "apply", edits, request.job, warnings, proposal)
        # A service whose unreadable record is replaced only seems to be new.
        real = (e for e in edits if e.before or not repairs_record(latest, e.after))
        histories = record_applies(latest.snapshot, real, latest.now, latest.token.name)
        change.records = [*change.records, *histories]
        if secured.records:
            stored = latest.cache.table(ARTIFACTS)
            changed = (each for each in secured.records if stored.get(each.ref.name) != each)
            change.records = [*changed, *change.records]
        if solved:
            change.answer["optimization"] = optimization_report(solved)
        return change

    if request.dry_run:
        change = store(cluster)
        permissions.check_writes(cluster.token, cluster.snapshot, change.records, ())
        return Change({**change.answer, "jobs": []})
    return Change({"changes": [], "jobs": [], "warnings": []}, next_step=store)


@command("operator", per_app=True, viewer_dry_run=True)
def scale(cluster: ClusterView, request: ScaleRequest) -> Change[api.ChangeResult | api.Plan]:
    snapshot = cluster.snapshot
    names = resolve_names(cluster, [request.service, *request.other_services])
    services = [find_service(snapshot, name) for name in names]
    check_scale(snapshot, services, request.instances)
    edits = [edit_for_scale(service, request.instances) for service in services]
    warnings = []
    if not request.skip_warnings and any(snapshot.grant(service.app) for service in services):
        warnings = find_warnings(snapshot_after(snapshot, edits), edits)
    warnings += (
        f"{each.key} is autoscaled, so its count continues from {request.instances} and follows "
        "its load; to fix it, apply equal `min_instances` and `max_instances`"
        for each in services
        if each.autoscale and request.instances and each.min_instances != each.max_instances
    )
    check_as_planned(edits, request.expect)
    change = store_service_edits(cluster, "scale", edits, NO_OPTIONS, warnings)
    return _stored_or_planned(cluster, request, edits, change)


@command("operator", per_app=True, viewer_dry_run=True)
def control(cluster: ClusterView, request: ControlRequest) -> Change[api.ChangeResult | api.Plan]:
    """Starts, stops, pauses, restarts, removes, holds or releases services."""
    snapshot, verb = cluster.snapshot, request.verb
    names = resolve_names(cluster, request.services, request.app)
    targets = find_targets(snapshot, verb, names, request.app)
    services = [service for service in targets if service.key not in request.skip]
    edits = [edit_for_command(verb, service, cluster.now) for service in services]
    if verb == "remove":  # This raises if another service depends on them.
        snapshot_after(snapshot, edits)
    elif verb == "restart":
        check_updates(snapshot_after(snapshot, edits), _services_to_update(edits))
    elif verb == "start":  # Their size may have been raised while their instances still run.
        after = snapshot.fork()
        after.services.update((s.key, replace(s, state="running")) for s in services)
        check_quota_growth(snapshot, after)
    check_as_planned(edits, request.expect)
    change = store_service_edits(cluster, verb, edits, request.job)
    return _stored_or_planned(cluster, request, edits, change)


@command("operator", per_app=True, viewer_dry_run=True, slow=True)
def rollback(
    cluster: ClusterView, request: RollbackRequest
) -> Change[api.RollbackResult | api.Plan]:
    """Returns a service to an earlier version.

    A dry run answers with a plan, which also shows where the instances would go.
    """
    warnings = check_restorable(cluster, [_edit_to_roll_back(cluster, request)])
    if request.dry_run:
        return _roll_back(cluster, request, warnings)
    unchanged: api.RollbackResult = {"changes": [], "jobs": [], "warnings": []}
    return Change(unchanged, next_step=lambda latest: _roll_back(latest, request, warnings))


def _edit_to_roll_back(cluster: ClusterView, request: RollbackRequest) -> Edit:
    service = find_service(cluster.snapshot, resolve_name(cluster, request.service))
    return edit_for_rollback(cluster.snapshot, service, request.version, cluster.now)


def _roll_back(
    cluster: ClusterView, request: RollbackRequest, image_warnings: Sequence[str]
) -> Change[api.RollbackResult | api.Plan]:
    snapshot, edit = cluster.snapshot, _edit_to_roll_back(cluster, request)
    assert isinstance(edit.after, Service)
    check_as_planned([edit], request.expect)
    warnings = [*image_warnings, *warn_of_missing_secrets(cluster, [edit.after])]
    if request.dry_run:
        plan = edits_report(snapshot, [edit], cluster.now)
        refusals = permissions.predict_refusals(cluster.token, snapshot, [edit])
        plan["warnings"] = refusals + plan["warnings"] + warnings
        return Change(plan)
    after = snapshot_after(snapshot, [edit])  # The old version's dependencies may be gone.
    warnings += unknown_build_warnings(edit.after)
    warnings += ingress_warnings(after, [edit])
    warnings += data_change_warnings(after, service_changes([edit]))
    change = store_service_edits(cluster, "rollback", [edit], request.job, warnings)
    return Change(change.answer, change.records, change.events)


def _stored_or_planned(
    cluster: ClusterView,
    request: CommandRequest,
    edits: Sequence[Edit],
    change: Change[api.ChangeResult],
) -> Change[api.ChangeResult | api.Plan]:
    """Returns the change or, for a dry run, the plan of what would follow from it."""
    if not request.dry_run:
        return Change(change.answer, change.records, change.events)
    after = cluster.snapshot.fork_intents()
    for service in (edit.after for edit in edits if isinstance(edit.after, Service)):
        after.set_service(service)
    refusals = permissions.predict_refusals(cluster.token, cluster.snapshot, edits)
    warnings = refusals + change.answer["warnings"]
    return Change(plan_report(edits, preview(after, cluster.now), warnings))


def _secure_artifacts(cluster: ClusterView, definitions: Definitions) -> SecuredArtifacts:
    """Covers only what the caller has sent. A build that a service keeps may be lost for now."""
    sent = [
        replace(each, task=replace(each.task, image_build=definitions.builds[each.key][0]))
        if definitions.builds.get(each.key)
        else each
        for each in definitions.services
    ]
    if not (users_of(sent) or definitions.kept_builds):
        return SecuredArtifacts()
    permissions.check_definitions(cluster.token, cluster.snapshot, definitions, prune=False)
    check_built_once(cluster.snapshot, definitions)
    return cluster.agent.secure_artifacts(sent)


def _check_proposal(cluster: ClusterView, request: ApplyRequest) -> None:
    if request.optimize and request.proposal:
        raise BadInput(Problem("would be replaced by `optimize`; give one of them", "proposal"))
    if request.optimize or request.proposal:
        check_may_optimize(cluster.token)
        size = limits.record_size(Proposal(tuple(request.proposal), 0.0))
        limits.PROPOSAL_SIZE.check(size, "proposal")


def _edits_to_apply(
    cluster: ClusterView, definitions: Definitions, request: ApplyRequest
) -> tuple[list[Edit], Snapshot]:
    """Returns the checked edits, and the cluster as they would leave it."""
    snapshot = cluster.snapshot
    permissions.check_definitions(cluster.token, snapshot, definitions, request.prune)
    edits = edits_for_apply(snapshot, definitions, request.prune, cluster.now)
    for position, edit in enumerate(edits):
        new = edit.after
        if not edit.before and isinstance(new, Service) and repairs_record(cluster, new):
            uncounted = new.key in definitions.uncounted or bool(new.autoscale and new.instances)
            kept = recover_from_assignments(snapshot, new, cluster.cache.tasks, uncounted=uncounted)
            edits[position] = Edit(None, kept)
    if request.expect is not None:
        edits = select_planned_edits(edits, request.expect)
    after = snapshot_after(snapshot, edits)
    check_spelling(after, edits)
    check_updates(after, _services_to_update(edits))
    return edits, after


def store_service_edits(
    cluster: ClusterView,
    verb: str,
    edits: Sequence[Edit],
    options: JobOptions,
    warnings: Sequence[str] = (),
) -> Change[api.ChangeResult]:
    """Like `_store_edits`, for edits of services only, whose answer has a narrower type."""
    change = _store_edits(cluster, verb, edits, options, warnings)
    answer: api.ChangeResult = {
        "changes": [row for row in change.answer["changes"] if "service" in row],
        "jobs": change.answer["jobs"],
        "warnings": change.answer["warnings"],
    }
    return Change(answer, change.records, change.events)


def _split_proposal(proposal: Proposal) -> list[Proposal]:
    """Returns parts that each fit in a record. The planner joins all proposals again."""
    if limits.record_size(proposal) <= limits.PROPOSAL_SIZE.most:
        return [proposal]
    half = len(proposal.suggestions) // 2
    parts = proposal.suggestions[:half], proposal.suggestions[half:]
    return [each for part in parts for each in _split_proposal(Proposal(part, proposal.expires))]


def _store_edits(
    cluster: ClusterView,
    verb: str,
    edits: Sequence[Edit],
    options: JobOptions,
    warnings: Sequence[str] = (),
    proposal: Sequence[Suggestion] = (),
) -> Change[api.ApplyResult]:
    """Returns the change that stores the edits, with the jobs and the events that they cause."""
    snapshot, now = cluster.snapshot, cluster.now
    needed = [e for e in edits if e.outcome != "unchanged" or repairs_record(cluster, e.after)]
    records: list[Record] = [edit.after for edit in needed]
    records += override_overdue(snapshot.schedules.values(), verb, edits, now)
    if proposal:
        records += _split_proposal(Proposal(tuple(proposal), now + LIFETIME))
    events = [_edit_event(verb, edit, now) for edit in needed]
    updated = (edit.after for edit in edits if isinstance(edit.after, Service))
    update_jobs = build_update_jobs(snapshot, updated) if verb in _UPDATE_VERBS else []
    new_jobs, wait_warnings = jobs.prepare_jobs(cluster, update_jobs, options)
    logged = {event.service for event in events}
    events += (jobs.request_event(job, now) for job in new_jobs if job.service not in logged)
    answer: api.ApplyResult = {
        "changes": change_rows(edits),
        "jobs": [job.id for job in new_jobs],
        "warnings": [*warnings, *wait_warnings],
    }
    return Change(answer, [*records, *new_jobs], events)


def _services_to_update(edits: Sequence[Edit]) -> list[Service]:
    """Returns the edited services whose instances must be replaced."""
    pairs = ((edit.before, edit.after) for edit in edits)
    return [
        new
        for old, new in pairs
        if isinstance(old, Service) and isinstance(new, Service)
        if (old.revision, old.restarts) != (new.revision, new.restarts)
    ]


def _edit_event(verb: str, edit: Edit, now: float) -> Event:
    fields = f": {', '.join(edit.changed_fields)}" if edit.changed_fields else ""
    if not isinstance(edit.after, Service):
        return Event(now, verb, f"{edit.subject} {edit.outcome}{fields}")
    message = {"apply": f"{edit.outcome}{fields}", "scale": f"to {edit.after.instances}"}
    is_restored = edit.outcome == "changed" and edit.after.applied == now
    message["rollback"] = (
        version_history.describe_rollback(edit.after) if is_restored else message["apply"]
    )
    return Event(now, verb, message.get(verb, "requested"), edit.after.key)
