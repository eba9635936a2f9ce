"""The operations that move instances on request: `drain` and `reschedule`.

Each previews its job to find the moves and whatever blocks them, and then queues the job.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis import mirrors
from serviced_sched.analysis.exact_repair import find_exact_repair
from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.model import api
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Action
from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon
from serviced_sched.model.job import NO_OPTIONS, Job, JobStatus, Move, Obstacle
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.checks.batch_warnings import stranded_schedule_warnings
from serviced_sched.operations.checks.data_warnings import idle_data_notes, pinned_by_data_notes
from serviced_sched.operations.data_moves import (
    can_move_data,
    data_move_row,
    mirror_row,
    notes_on_moves_under_way,
    with_measured_data,
)
from serviced_sched.operations.hosts import find_host, find_open_drain
from serviced_sched.operations.jobs import obstacle_rows, submit_job
from serviced_sched.operations.listings.rows import slot_row, slot_with_reason
from serviced_sched.operations.operation import Change, ClusterView, QueuedRequest, command
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.planning.queue.submit import number_jobs
from serviced_sched.planning.redundancy.losses import lost_assignment
from serviced_sched.planning.slots import is_current
from serviced_sched.planning.state import PlanState
from serviced_sched.store.transactions import Record

# A service with more instances than this on a host is previewed as moving them all at once.
_MAX_MOVED_IN_TURNS = 4


class DryRun(NamedTuple):
    """What a drain or a reschedule would do."""

    job: Job  # with the moves that were found
    moves: list[Action]
    blocked: list[Obstacle]
    stops: list[Action]
    notes: list[str]  # say which data keeps the blocked instances on their host, or stays there
    data: list[api.DataMoveRow]
    outcome: Snapshot


class DrainRequest(QueuedRequest, frozen=True):
    host: str
    ignore_soft: bool = False
    move_data: bool = True
    bandwidth: int = 0


class RescheduleRequest(QueuedRequest, frozen=True):
    service: str
    index: int
    to: str = ""  # a host; by default, the strategy chooses
    move_data: bool = True
    bandwidth: int = 0


@command("operator", viewer_dry_run=True, slow=True)
def drain(cluster: ClusterView, request: DrainRequest) -> Change[api.MovePlan]:
    """Cordons the host and queues a job that empties it.

    If the host is already being drained, the request updates that job.
    """
    name = find_host(cluster.snapshot, request.host).name
    move_data = request.move_data and can_move_data(cluster.snapshot)
    snapshot = with_measured_data(cluster, [name] if move_data else [], lambda _: True)
    asked = Job("drain", host=name, ignore_soft=request.ignore_soft, move_data=move_data)
    planned = _plan_with_mirrors(snapshot, _with_bandwidth(asked, request.bandwidth), cluster.now)
    report = _move_plan_report(planned)

    def store(latest: ClusterView) -> Change[api.MovePlan]:
        is_cordoned = find_host(latest.snapshot, name).cordon
        records: list[Record] = [] if is_cordoned else [Cordon(name, latest.now)]
        if not (earlier := find_open_drain(latest.snapshot, name)):
            return submit_job(latest, planned.job, request.job, report, records)
        job = _repeat(earlier, planned.job, latest.now)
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
    move = _find_move(cluster.snapshot, service, request.index, request.to)
    move_data = request.move_data and can_move_data(cluster.snapshot)
    hosts = [move.source] if move_data else []
    snapshot = with_measured_data(cluster, hosts, lambda record: record.id.app == service.app)
    asked = Job("reschedule", moves=(move,), service=service.key, move_data=move_data)
    planned = _plan_reschedule(snapshot, _with_bandwidth(asked, request.bandwidth), cluster.now)
    report = _move_plan_report(planned)
    if planned.blocked:
        return Change(report)
    return Change(
        report, next_step=lambda latest: submit_job(latest, planned.job, request.job, report)
    )


def plan_drain(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    name = job.host
    host, cordoned = find_host(snapshot, name), snapshot.fork()
    cordoned.hosts[name] = replace(host, cordon=host.cordon or Cordon(name, now))
    _allow_parallel_moves(cordoned, name)
    if earlier := find_open_drain(snapshot, name):
        job = _repeat(earlier, replace(job, moves=earlier.moves), now)
    one_by_one = _preview_job(cordoned, job, now)
    if one_by_one.blocked and (moves := _solve_moves(cordoned, name)):
        solved = _preview_job(cordoned, replace(job, moves=moves), now)
        return solved if len(solved.blocked) < len(one_by_one.blocked) else one_by_one
    return one_by_one


def _plan_with_mirrors(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    """Plans a drain, and then a new copy of each mirrored disk that a Ganeti file has there."""
    if not (job.move_data and (services := mirrors.mirrored_on(snapshot, job.host))):
        return plan_drain(snapshot, job, now)
    planned = plan_drain(mirrors.without_secondaries(snapshot, job.host), job, now)
    staying = {each.service for each in planned.blocked}
    services = [service for service in services if service.key not in staying]
    for each in mirrors.rebuild_mirrors(planned.outcome, services, job.host):
        if isinstance(each, Obstacle):
            planned.blocked.append(each)
        else:
            planned.data.append(mirror_row(each))
    return planned


def _with_bandwidth(job: Job, bandwidth: int) -> Job:
    return replace(job, bandwidth=bandwidth) if job.move_data else job


def _repeat(earlier: Job, asked: Job, now: float) -> Job:
    """Returns an open drain with the options of a new request."""
    return replace(
        earlier,
        moves=asked.moves,
        ignore_soft=asked.ignore_soft,
        move_data=asked.move_data,
        bandwidth=asked.bandwidth,
        data_size=max(earlier.data_size, asked.data_size),
        repeated=now if asked.move_data else earlier.repeated,
    )


def _find_move(snapshot: Snapshot, service: Service, index: int, target: str) -> Move:
    slot = service.key, index
    old = next(
        (a for a in snapshot.assignments() if (a.service, a.index) == slot and a.is_active),
        None,
    )
    if not old:
        raise NotFound(
            f"{service.key}/{index} is not on a host; `ps {service.name}` lists its instances"
        )
    if target and find_host(snapshot, target).name == old.host:
        raise Blocked(f"{service.key}/{index} is on {target} already; name another host")
    return Move.of(old, target)


def _plan_reschedule(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    """The job also gets the moves of the instances that share data, so it locks their services."""
    planned, (asked,) = _preview_job(snapshot, job, now), job.moves
    others = (replace(each, target=asked.target) for each in planned.job.moves)
    moves = tuple(dict.fromkeys((asked, *others))) if planned.data else job.moves
    return planned._replace(job=replace(job, moves=moves, data_size=planned.job.data_size))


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
    found = find_exact_repair(
        state, state.ledger.table.only(name), DEFAULT_TIME_LIMIT, takeovers=False
    )
    return tuple(Move.of(lost_assignment(each.request), each.host) for each in found.placements)


def _preview_job(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    """Previews the job in its turn in the queue.

    If the preview ends before the job's turn comes, it is previewed as if it started now.
    """
    snapshot, job = snapshot.fork(), job if job.id else number_jobs(snapshot, [job], now)[0]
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
    active = {(a.service, a.index, a.host): a for a in before.assignments() if a.is_active}
    old_assignments = (active.get((a.service, a.index, a.previous_host or "")) for a in moves)
    job_moves = tuple(
        Move.of(old, a.host) for old, a in zip(old_assignments, moves, strict=True) if old
    )
    stops = [a for a in result.actions if a.kind == "stop" and a.host == job.host]
    data = [data_move_row(before, a, job.bandwidth) for a in result.copies if a.job == job.id]
    notes = pinned_by_data_notes(before, [(each.service, each.index) for each in blocked], job)
    notes += notes_on_moves_under_way(before, job)
    if job.traits.empties_host:
        notes += idle_data_notes(result.outcome, job.host) if job.move_data else []
        notes += stranded_schedule_warnings(result.outcome, job.host)
    job = replace(job, moves=job_moves, data_size=sum(row["bytes"] or 0 for row in data))
    return DryRun(job, moves, blocked, stops, notes, data, result.outcome)


def _move_plan_report(dry_run: DryRun) -> api.MovePlan:
    moves = dry_run.moves
    move_warnings = [f"{a.service}/{a.index} {a.warning}" for a in moves if a.warning]
    return {
        "job": None,
        "moves": [
            {**slot_row(a.service, a.index), "from": a.previous_host or "", "to": a.host}
            for a in moves
        ],
        "data": dry_run.data,
        "stops": [slot_row(action.service, action.index) for action in dry_run.stops],
        "blocked": obstacle_rows(dry_run.blocked),
        "waivers": [slot_with_reason(a.service, a.index, w) for a in moves for w in a.waivers],
        "warnings": [*move_warnings, *dry_run.notes],
    }
