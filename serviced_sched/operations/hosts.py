"""The operations on hosts: listing, cordoning, draining and removing them, and the brake.

Rescheduling one instance is here too, since it finds its move as a drain does.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.redundancy_check import after_losing, exact_repair
from serviced_sched.model import api
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Action
from serviced_sched.model.brake import HostRuling, HostRulings
from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon, Host, Ruling
from serviced_sched.model.job import NO_OPTIONS, Job, JobStatus, Move, Obstacle
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.operations.checks.data_warnings import (
    pinned_by_data_notes,
    removed_host_warnings,
)
from serviced_sched.operations.jobs import obstacles, submit_job
from serviced_sched.operations.listings.query import ListRequest, Page
from serviced_sched.operations.listings.views import brake_report, slot, slot_with_reason
from serviced_sched.operations.operation import (
    Change,
    ClusterView,
    CommandRequest,
    QueuedRequest,
    command,
    query,
)
from serviced_sched.operations.plan import consequences
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.planning.queue.submit import numbered
from serviced_sched.planning.redundancy.losses import lost_assignment
from serviced_sched.planning.replace.moves import is_finished
from serviced_sched.planning.slots import is_current
from serviced_sched.planning.state import PlanState
from serviced_sched.store import layout
from serviced_sched.store.transactions import Record

_MAX_MOVED_IN_TURNS = (
    4  # with more instances on a host, a service is previewed as moving all at once
)


class DryRun(NamedTuple):
    """What a drain or a reschedule would do."""

    job: Job  # with the moves that were found
    moves: list[Action]
    blocked: list[Obstacle]
    stops: list[Action]
    notes: list[str]  # say which data keeps the blocked instances on their host


class HostRequest(CommandRequest, frozen=True):
    host: str


class DrainRequest(QueuedRequest, frozen=True):
    host: str
    ignore_soft: bool = False


class RemoveHostRequest(HostRequest, frozen=True):
    force: bool = False


class RescheduleRequest(QueuedRequest, frozen=True):
    service: str
    index: int
    to: str = ""  # a host; by default, the strategy chooses


class ReleaseBrakeRequest(CommandRequest, frozen=True):
    pool: str | None = None  # None releases every pool, and the brake of a restored store


@query("viewer", per_app=True)
def list_hosts(cluster: ClusterView, request: ListRequest) -> Page[api.HostRow]:
    return cluster.views.hosts(request.selection, request.paging)


@command("operator")
def cordon(cluster: ClusterView, request: HostRequest) -> Change[api.CordonResult]:
    name = request.host
    if find_host(cluster.snapshot, name).cordon:
        return Change({"host": name, "changed": False})
    event = Event(cluster.now, "cordon", "requested", host=name)
    return Change({"host": name, "changed": True}, [Cordon(name, cluster.now)], [event])


@command("operator")
def uncordon(cluster: ClusterView, request: HostRequest) -> Change[api.CordonResult]:
    """Lets the host take new instances again, and cancels its drain.

    Instances that have already moved stay on their new hosts.
    """
    name = request.host
    if not find_host(cluster.snapshot, name).cordon:
        return Change({"host": name, "changed": False})
    job = find_open_drain(cluster.snapshot, name)
    cancelled = [replace(job, cancelled=True)] if job else []
    event = Event(cluster.now, "uncordon", "requested", host=name)
    deletions = [layout.key(layout.CORDONS, name)]
    return Change({"host": name, "changed": True}, cancelled, [event], deletions)


@command("operator", viewer_dry_run=True, slow=True)
def drain(cluster: ClusterView, request: DrainRequest) -> Change[api.MovePlan]:
    """Cordons the host and queues a job that empties it.

    If the host is already being drained, the request updates that job.
    """
    name = request.host
    planned = plan_drain(cluster.snapshot, name, cluster.now, ignore_soft=request.ignore_soft)
    report = _move_plan_report(planned)

    def store(latest: ClusterView) -> Change[api.MovePlan]:
        is_cordoned = find_host(latest.snapshot, name).cordon
        records: list[Record] = [] if is_cordoned else [Cordon(name, latest.now)]
        if not (earlier := find_open_drain(latest.snapshot, name)):
            return submit_job(latest, planned.job, request.job, report, records)
        job = replace(earlier, ignore_soft=request.ignore_soft, moves=planned.job.moves)
        event = Event(latest.now, "drain", f"requested again, as job {job.id}", host=name)
        warnings = list(report["warnings"])
        if request.job != NO_OPTIONS:
            warnings.append(
                f"job {job.id} is open already, and keeps its priority, reason and dependencies"
            )
        return Change({**report, "job": job.id, "warnings": warnings}, [*records, job], [event])

    return Change(report, next_step=store)


@command("operator", per_app=True, viewer_dry_run=True, slow=True)
def reschedule(cluster: ClusterView, request: RescheduleRequest) -> Change[api.MovePlan]:
    """Queues a job that moves one instance. A blocked move is reported, and not stored."""
    service = find_service(cluster.snapshot, resolve_name(cluster, request.service))
    planned = plan_reschedule(cluster.snapshot, service, request.index, request.to, cluster.now)
    report = _move_plan_report(planned)
    if planned.blocked:
        return Change(report)
    return Change(
        report, next_step=lambda latest: submit_job(latest, planned.job, request.job, report)
    )


@command("admin", viewer_dry_run=True, slow=True)
def remove_host(cluster: ClusterView, request: RemoveHostRequest) -> Change[api.RemovedHostResult]:
    name, after = request.host, cluster.snapshot.fork()
    if record := _make_removal_record(cluster.snapshot, name, cluster.now, force=request.force):
        after.hosts[name] = replace(after.hosts[name], cordon=record)
    warnings = removed_host_warnings(cluster.snapshot, name)
    report: api.RemovedHostResult = {
        "host": name,
        **consequences(after, cluster.now),
        "warnings": warnings,
    }

    def store(latest: ClusterView) -> Change[api.RemovedHostResult]:
        record = _make_removal_record(latest.snapshot, name, latest.now, force=request.force)
        folders = [layout.HOSTS, layout.STATUS]
        if not record:
            folders.append(layout.CORDONS)
        event = Event(latest.now, "remove-host", "requested", host=name)
        deletions = [layout.key(folder, name) for folder in folders]
        return Change(report, [record] if record else [], [event], deletions)

    return Change(report, next_step=store)


@command("operator", viewer_dry_run=True, slow=True)
def declare_dead(cluster: ClusterView, request: HostRequest) -> Change[api.DeadHostResult]:
    name, after = request.host, cluster.snapshot.fork()
    after.hosts[name] = replace(
        after.hosts[_check_unreachable(cluster.snapshot, name)], ruling="dead"
    )
    report: api.DeadHostResult = {"host": name, **consequences(after, cluster.now)}

    def store(latest: ClusterView) -> Change[api.DeadHostResult]:
        rulings = make_rulings(latest.snapshot, [_check_unreachable(latest.snapshot, name)], "dead")
        event = Event(latest.now, "dead", "by an operator's word", host=name)
        return Change(report, [rulings], [event])

    return Change(report, next_step=store)


@query("viewer", per_app=True)
def list_brakes(cluster: ClusterView, _request: None) -> list[api.BrakeRow]:
    return brake_report(cluster.snapshot)


@command("operator", viewer_dry_run=True)
def release_brake(cluster: ClusterView, request: ReleaseBrakeRequest) -> Change[api.BrakeRelease]:
    """Releases the brake for the hosts that are unreachable now, until they come back."""
    snapshot, now = cluster.snapshot, cluster.now
    released = _find_brakes_to_release(snapshot, request.pool)
    hosts = [host for row in released for host in row["hosts"]]
    answer: api.BrakeRelease = {"released": released}
    # Only a dry run is previewed. A real release is urgent, and may concern a whole zone.
    if request.dry_run:
        after = after_losing(snapshot, hosts, now, others=False) if hosts else snapshot
        outcome = consequences(after, now)
        answer["actions"], answer["pending"] = outcome["actions"], outcome["pending"]
    events = [Event(now, "brake", f"released: {row['reason']}") for row in released]
    records = [make_rulings(snapshot, hosts, "released")] if hosts else []
    deletions = [layout.RESTORED] if snapshot.restored and request.pool is None else []
    return Change(answer, records, events, deletions)


def find_host(snapshot: Snapshot, name: str) -> Host:
    if name not in snapshot.hosts:
        raise NotFound(f"no host named {name!r}{did_you_mean(name, snapshot.hosts)}")
    return snapshot.hosts[name]


def find_open_drain(snapshot: Snapshot, host: str) -> Job | None:
    drains = (job for job in snapshot.open_jobs() if job.traits.empties_host and not job.cancelled)
    return next((job for job in drains if job.host == host), None)


def plan_drain(snapshot: Snapshot, name: str, now: float, *, ignore_soft: bool = False) -> DryRun:
    host, cordoned = find_host(snapshot, name), snapshot.fork()
    cordoned.hosts[name] = replace(host, cordon=host.cordon or Cordon(name, now))
    _allow_parallel_moves(cordoned, name)
    job = find_open_drain(snapshot, name) or Job("drain", host=name)
    job = replace(job, ignore_soft=ignore_soft)
    one_by_one = _preview_job(cordoned, job, now)
    if one_by_one.blocked and (moves := _solve_moves(cordoned, name)):
        solved = _preview_job(cordoned, replace(job, moves=moves), now)
        return solved if len(solved.blocked) < len(one_by_one.blocked) else one_by_one
    return one_by_one


def plan_reschedule(
    snapshot: Snapshot, service: Service, index: int, target: str, now: float
) -> DryRun:
    slot = service.key, index
    old = next(
        (c for c in snapshot.assignments() if (c.service, c.index) == slot and c.is_active), None
    )
    if not old:
        raise NotFound(
            f"{service.key}/{index} is not on a host; `ps {service.name}` lists its instances"
        )
    if target and find_host(snapshot, target).name == old.host:
        raise Blocked(f"{service.key}/{index} is on {target} already; name another host")
    job = Job("reschedule", moves=(Move.of(old, target),), service=service.key)
    return _preview_job(snapshot, job, now)._replace(job=job)


def _make_removal_record(
    snapshot: Snapshot, name: str, now: float, *, force: bool
) -> Cordon | None:
    """Returns the record that tells the leader to forget the host's assignments and data.

    Returns None if the host has none. Raises Blocked if the host may not be removed.
    """
    host, document = find_host(snapshot, name), snapshot.host_assignments.get(name)
    if host.reachable:
        raise Blocked(
            f"{name} is still in the cluster, and would register again; drain it, stop its agent, "
            "and then remove it"
        )
    if not document or document.is_empty:
        return None
    state = PlanState(snapshot)
    volumes = state.ledger.volumes
    users = {user for r in volumes.on_host(name) if volumes.is_local(r) for user in r.users}
    owners = (snapshot.services.get(key) for key, _ in users)
    with_data = sum(1 for service in owners if not (service and service.disposable_data))
    unfinished = sum(not is_finished(state, assignment) for assignment in document.assignments)
    remaining = [counted(unfinished, "instance")] if unfinished else []
    if with_data:
        remaining.append(f"the data of {counted(with_data, 'instance')}")
    if remaining and not force:
        raise Blocked(
            f"{name} has {' and '.join(remaining)}; if it is gone for good, --force starts them "
            "elsewhere, and leaves any data behind"
        )
    completed = tuple(
        assignment.serial
        for assignment in document.assignments
        if snapshot.is_completed(assignment)
    )
    return Cordon(name, now, removed=True, completed=completed)


def _allow_parallel_moves(snapshot: Snapshot, name: str) -> None:
    """Speeds up a preview, by letting a service move all its instances off the host at once.

    Moving them in turns would choose the same hosts, but the preview would look at every instance
    of the service in each turn.
    """
    counts = Counter(
        assignment.service for assignment in snapshot.assignments() if assignment.host == name
    )
    large_services = {
        key
        for key, number in counts.items()
        if number > _MAX_MOVED_IN_TURNS and key in snapshot.services
    }
    if not large_services:
        return
    for assignment in snapshot.assignments():
        if assignment.service in large_services:
            settled = assignment.goal == "standby" or (
                assignment.goal == "run" and snapshot.report(assignment).ready
            )
            if not (settled and is_current(assignment, snapshot.services[assignment.service])):
                large_services.remove(assignment.service)
    for service in map(snapshot.services.__getitem__, large_services):
        policy = replace(service.update_config, parallelism=0)
        snapshot.services[service.key] = replace(service, update_config=policy)


def _solve_moves(snapshot: Snapshot, name: str) -> tuple[Move, ...]:
    """Returns the moves that the solver finds by placing all the host's instances together.

    This is the same search that follows the loss of the host.
    """
    state = PlanState(snapshot)
    found = exact_repair(state, state.ledger.table.only(name), DEFAULT_TIME_LIMIT, takeovers=False)
    return tuple(Move.of(lost_assignment(each.request), each.host) for each in found.placements)


def _preview_job(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    """Previews the job in its turn in the queue.

    If the preview ends before the job's turn comes, it is previewed as if it started now.
    """
    snapshot, job = snapshot.fork(), job if job.id else numbered(snapshot, [job], now)[0]
    snapshot.jobs[job.id] = job
    result = preview(snapshot, now)
    if result.outcome.status(job).started is None:
        snapshot.progress[job.id] = JobStatus("running", started=now, progressed=now)
        result = preview(snapshot, now)
    return _summarise_preview(snapshot, job, result)


def _summarise_preview(before: Snapshot, job: Job, result: Preview) -> DryRun:
    moves = [action for action in result.actions if action.job == job.id]
    status = result.outcome.status(job)
    blocked = result.blocked.get(job.id, []) + [
        Obstacle(job.moves[position].service, job.moves[position].index, why)
        for position, why in status.skipped.items()
    ]
    if status.is_open and not blocked and job.moves:
        # The job waits for something that a preview cannot fix.
        blocked = [Obstacle(job.moves[0].service, job.moves[0].index, status.message)]
    active = {(c.service, c.index, c.host): c for c in before.assignments() if c.is_active}
    old_assignments = (active.get((a.service, a.index, a.previous_host or "")) for a in moves)
    job_moves = tuple(
        Move.of(old, a.host) for old, a in zip(old_assignments, moves, strict=True) if old
    )
    stops = [a for a in result.actions if a.kind == "stop" and a.host == job.host]
    notes = pinned_by_data_notes(before, [(each.service, each.index) for each in blocked])
    return DryRun(replace(job, moves=job_moves), moves, blocked, stops, notes)


def _move_plan_report(dry_run: DryRun) -> api.MovePlan:
    moves = dry_run.moves
    move_warnings = [f"{a.service}/{a.index} {a.warning}" for a in moves if a.warning]
    return {
        "job": None,
        "moves": [
            {**slot(a.service, a.index), "from": a.previous_host or "", "to": a.host} for a in moves
        ],
        "stops": [slot(action.service, action.index) for action in dry_run.stops],
        "blocked": obstacles(dry_run.blocked),
        "waivers": [slot_with_reason(a.service, a.index, w) for a in moves for w in a.waivers],
        "warnings": [*move_warnings, *dry_run.notes],
    }


def _find_brakes_to_release(snapshot: Snapshot, pool: str | None) -> list[api.BrakeRow]:
    pools = {host.pool for host in snapshot.hosts.values()}
    if pool is not None and pool not in pools:
        raise NotFound(f"no host is in a pool named {pool!r}{did_you_mean(pool, pools)}")
    return [row for row in brake_report(snapshot) if pool in (None, row["pool"])]


def _check_unreachable(snapshot: Snapshot, name: str) -> str:
    if find_host(snapshot, name).reachable:
        raise Blocked(f"{name} is not dead: its agent answers. To empty it, use `drain {name}`")
    return name


def make_rulings(snapshot: Snapshot, names: Iterable[str], ruling: Ruling) -> HostRulings:
    """Returns the record with this ruling for these hosts, and the rulings that still apply."""
    rulings = {host.name: host.ruling for host in snapshot.hosts.values() if host.ruling}
    return HostRulings(
        {
            name: HostRuling(each, snapshot.pulse(name))
            for name, each in sorted((rulings | dict.fromkeys(names, ruling)).items())
        }
    )
