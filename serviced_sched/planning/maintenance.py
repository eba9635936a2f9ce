"""What an operator's commands on hosts and single instances would do."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.action import Action
from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.host import Cordon, Host
from serviced_sched.model.job import Job, JobStatus, Move, Obstacle
from serviced_sched.model.proposal import DEFAULT_TIME_LIMIT
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning.data_notes import held_by_data
from serviced_sched.planning.moving.draining import is_finished
from serviced_sched.planning.preview import Preview, preview
from serviced_sched.planning.queue.submitting import numbered
from serviced_sched.planning.redundancy.checking import exact_repair
from serviced_sched.planning.slots import is_current
from serviced_sched.planning.working import WorkingState

_FEW = 4


class Rehearsal(NamedTuple):
    job: Job  # with the moves that were found
    moves: list[Action]
    blocked: list[Obstacle]
    stops: list[Action]
    notes: list[str]  # on the data that holds the blocked instances


def find_host(snapshot: Snapshot, name: str) -> Host:
    if name not in snapshot.hosts:
        raise NotFound(f"no host named {name!r}{did_you_mean(name, snapshot.hosts)}")
    return snapshot.hosts[name]


def drain_of(snapshot: Snapshot, host: str) -> Job | None:
    drains = (job for job in snapshot.open_jobs() if job.kind == "drain" and not job.cancelled)
    return next((job for job in drains if job.host == host), None)


def drain(snapshot: Snapshot, name: str, now: float, *, ignore_soft: bool = False) -> Rehearsal:
    host, closed = find_host(snapshot, name), snapshot.fork()
    closed.hosts[name] = replace(host, cordon=host.cordon or Cordon(name, now))
    _move_at_once(closed, name)
    job = drain_of(snapshot, name) or Job("drain", host=name)
    job = replace(job, ignore_soft=ignore_soft)
    usual = _rehearse(closed, job, now)
    if usual.blocked and (moves := _arranged(closed, name)):
        arranged = _rehearse(closed, replace(job, moves=moves), now)
        return arranged if len(arranged.blocked) < len(usual.blocked) else usual
    return usual


def reschedule(
    snapshot: Snapshot, service: Service, index: int, target: str, now: float
) -> Rehearsal:
    slot = service.key, index
    old = next((c for c in snapshot.copies() if (c.service, c.index) == slot and c.is_active), None)
    if not old:
        raise NotFound(
            f"{service.key}/{index} is not on a host; `ps {service.name}` lists its instances"
        )
    if target and find_host(snapshot, target).name == old.host:
        raise Blocked(f"{service.key}/{index} is on {target} already; name another host")
    job = Job("reschedule", moves=(Move.of(old, target),), service=service.key)
    return _rehearse(snapshot, job, now)._replace(job=job)


def removal(snapshot: Snapshot, name: str, now: float, *, force: bool) -> Cordon | None:
    """The record that has the leader forget the host; None if it has nothing to forget."""
    host, document = find_host(snapshot, name), snapshot.assignments.get(name)
    if host.reachable:
        raise Blocked(
            f"{name} is still in the cluster, and would register again; drain it, stop its agent, "
            "and then remove it"
        )
    if not document or document.is_empty:
        return None
    state = WorkingState(snapshot)
    volumes = state.ledger.volumes
    users = {user for r in volumes.on_host(name) if volumes.is_local(r) for user in r.users}
    kept = (snapshot.services.get(key) for key, _ in users)
    data = sum(1 for service in kept if not (service and service.disposable_data))
    unfinished = sum(not is_finished(state, copy) for copy in document.copies)
    held = [counted(unfinished, "instance")] if unfinished else []
    held += [f"the data of {counted(data, 'instance')}"] * bool(data)
    if held and not force:
        raise Blocked(
            f"{name} has {' and '.join(held)}; if it is gone for good, --force starts them "
            "elsewhere, and leaves any data behind"
        )
    completed = tuple(copy.serial for copy in document.copies if snapshot.is_completed(copy))
    return Cordon(name, now, removed=True, completed=completed)


def _move_at_once(snapshot: Snapshot, name: str) -> None:
    """Taking turns changes no destination, and a preview looks at every replica in each turn."""
    there = Counter(copy.service for copy in snapshot.copies() if copy.host == name)
    many = {key for key, number in there.items() if number > _FEW and key in snapshot.services}
    for copy in snapshot.copies() if many else ():
        if copy.service in many:
            settled = copy.goal == "standby" or (copy.goal == "run" and snapshot.report(copy).ready)
            if not (settled and is_current(copy, snapshot.services[copy.service])):
                many.remove(copy.service)
    for service in map(snapshot.services.__getitem__, many):
        policy = replace(service.update_config, parallelism=0)
        snapshot.services[service.key] = replace(service, update_config=policy)


def _arranged(snapshot: Snapshot, name: str) -> tuple[Move, ...]:
    """Where its instances could go if they were placed all together, as after its loss."""
    state = WorkingState(snapshot)
    found = exact_repair(state, state.ledger.table.only(name), DEFAULT_TIME_LIMIT, takeovers=False)
    return tuple(Move.of(seat.need.copy, seat.host) for seat in found.seats)


def _rehearse(snapshot: Snapshot, job: Job, now: float) -> Rehearsal:
    """In its turn or, where that is not in sight, at once."""
    snapshot, job = snapshot.fork(), job if job.id else numbered(snapshot, [job], now)[0]
    snapshot.jobs[job.id] = job
    result = preview(snapshot, now)
    if result.outcome.status(job).started is None:
        snapshot.progress[job.id] = JobStatus("running", started=now, progressed=now)
        result = preview(snapshot, now)
    return _outcome(snapshot, job, result)


def _outcome(before: Snapshot, job: Job, result: Preview) -> Rehearsal:
    moves = [action for action in result.actions if action.job == job.id]
    status = result.outcome.status(job)
    blocked = result.blocked.get(job.id, []) + [
        Obstacle(job.moves[position].service, job.moves[position].index, why)
        for position, why in status.skipped.items()
    ]
    if status.is_open and not blocked and job.moves:  # behind something that a preview cannot mend
        blocked = [Obstacle(job.moves[0].service, job.moves[0].index, status.message)]
    active = {(c.service, c.index, c.host): c for c in before.copies() if c.is_active}
    olds = (active.get((a.service, a.index, a.previous_host or "")) for a in moves)
    found = tuple(Move.of(old, a.host) for old, a in zip(olds, moves, strict=True) if old)
    stops = [a for a in result.actions if a.kind == "stop" and a.host == job.host]
    notes = held_by_data(before, [(each.service, each.index) for each in blocked])
    return Rehearsal(replace(job, moves=found), moves, blocked, stops, notes)
