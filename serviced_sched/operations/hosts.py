"""What an operator's commands on hosts and single instances would do.

Cordons, drains, removals and single moves: their reports, and storing them.

The brake, and an operator's word on absent hosts.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.redundancy_check import after_losing, exact_repair
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Action
from serviced_sched.model.brake import HostRuling, HostRulings
from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon, Host, Ruling
from serviced_sched.model.job import NO_OPTIONS, Job, JobStatus, Move, Obstacle
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.operations.checks import data_warnings
from serviced_sched.operations.checks.data_warnings import held_by_data
from serviced_sched.operations.commit import Change
from serviced_sched.operations.edits import find_service
from serviced_sched.operations.jobs import obstacles
from serviced_sched.operations.listings.views import Json, brake_report, slot
from serviced_sched.operations.plan import consequences
from serviced_sched.operations.services import Operations
from serviced_sched.planning.queue.submit import numbered
from serviced_sched.planning.replace.moves import is_finished
from serviced_sched.planning.slots import is_current
from serviced_sched.planning.state import PlanState
from serviced_sched.store import layout
from serviced_sched.store.transactions import Record

_FEW = 4


class DryRun(NamedTuple):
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
    drains = (job for job in snapshot.open_jobs() if job.traits.empties_host and not job.cancelled)
    return next((job for job in drains if job.host == host), None)


def plan_drain(snapshot: Snapshot, name: str, now: float, *, ignore_soft: bool = False) -> DryRun:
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
    return _rehearse(snapshot, job, now)._replace(job=job)


def removal(snapshot: Snapshot, name: str, now: float, *, force: bool) -> Cordon | None:
    """The record that has the leader forget the host; None if it has nothing to forget."""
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
    kept = (snapshot.services.get(key) for key, _ in users)
    data = sum(1 for service in kept if not (service and service.disposable_data))
    unfinished = sum(not is_finished(state, assignment) for assignment in document.assignments)
    held = [counted(unfinished, "instance")] if unfinished else []
    held += [f"the data of {counted(data, 'instance')}"] * bool(data)
    if held and not force:
        raise Blocked(
            f"{name} has {' and '.join(held)}; if it is gone for good, --force starts them "
            "elsewhere, and leaves any data behind"
        )
    completed = tuple(
        assignment.serial
        for assignment in document.assignments
        if snapshot.is_completed(assignment)
    )
    return Cordon(name, now, removed=True, completed=completed)


def _move_at_once(snapshot: Snapshot, name: str) -> None:
    """Taking turns changes no destination, and a preview looks at every replica in each turn."""
    there = Counter(
        assignment.service for assignment in snapshot.assignments() if assignment.host == name
    )
    many = {key for key, number in there.items() if number > _FEW and key in snapshot.services}
    for assignment in snapshot.assignments() if many else ():
        if assignment.service in many:
            settled = assignment.goal == "standby" or (
                assignment.goal == "run" and snapshot.report(assignment).ready
            )
            if not (settled and is_current(assignment, snapshot.services[assignment.service])):
                many.remove(assignment.service)
    for service in map(snapshot.services.__getitem__, many):
        policy = replace(service.update_config, parallelism=0)
        snapshot.services[service.key] = replace(service, update_config=policy)


def _arranged(snapshot: Snapshot, name: str) -> tuple[Move, ...]:
    """Where its instances could go if they were placed all together, as after its loss."""
    state = PlanState(snapshot)
    found = exact_repair(state, state.ledger.table.only(name), DEFAULT_TIME_LIMIT, takeovers=False)
    return tuple(Move.of(seat.need.assignment, seat.host) for seat in found.seats)


def _rehearse(snapshot: Snapshot, job: Job, now: float) -> DryRun:
    """In its turn or, where that is not in sight, at once."""
    snapshot, job = snapshot.fork(), job if job.id else numbered(snapshot, [job], now)[0]
    snapshot.jobs[job.id] = job
    result = preview(snapshot, now)
    if result.outcome.status(job).started is None:
        snapshot.progress[job.id] = JobStatus("running", started=now, progressed=now)
        result = preview(snapshot, now)
    return _outcome(snapshot, job, result)


def _outcome(before: Snapshot, job: Job, result: Preview) -> DryRun:
    moves = [action for action in result.actions if action.job == job.id]
    status = result.outcome.status(job)
    blocked = result.blocked.get(job.id, []) + [
        Obstacle(job.moves[position].service, job.moves[position].index, why)
        for position, why in status.skipped.items()
    ]
    if status.is_open and not blocked and job.moves:  # behind something that a preview cannot mend
        blocked = [Obstacle(job.moves[0].service, job.moves[0].index, status.message)]
    active = {(c.service, c.index, c.host): c for c in before.assignments() if c.is_active}
    olds = (active.get((a.service, a.index, a.previous_host or "")) for a in moves)
    found = tuple(Move.of(old, a.host) for old, a in zip(olds, moves, strict=True) if old)
    stops = [a for a in result.actions if a.kind == "stop" and a.host == job.host]
    notes = held_by_data(before, [(each.service, each.index) for each in blocked])
    return DryRun(replace(job, moves=found), moves, blocked, stops, notes)


def rehearsal_report(rehearsal: DryRun) -> Json:
    moves = rehearsal.moves
    left = [f"{a.service}/{a.index} {a.warning}" for a in moves if a.warning]
    return {
        "job": None,
        "moves": [
            slot(a.service, a.index) | {"from": a.previous_host, "to": a.host} for a in moves
        ],
        "stops": [slot(action.service, action.index) for action in rehearsal.stops],
        "blocked": obstacles(rehearsal.blocked),
        "waivers": [slot(a.service, a.index) | {"reason": w} for a in moves for w in a.waivers],
        "warnings": [*left, *rehearsal.notes],
    }


def removal_report(snapshot: Snapshot, name: str, now: float, force: bool) -> Json:
    after = snapshot.fork()
    if cordon := removal(snapshot, name, now, force=force):
        after.hosts[name] = replace(after.hosts[name], cordon=cordon)
    warnings = data_warnings.left_on_removed_host(snapshot, name)
    return {"host": name} | consequences(after, now) | {"warnings": warnings}


def cordon(operations: Operations, name: str) -> Json:
    def decide(snapshot: Snapshot, now: float) -> Change:
        if find_host(snapshot, name).cordon:
            return Change({"host": name, "changed": False})
        news = Event(now, "cordon", "requested", host=name)
        return Change({"host": name, "changed": True}, [Cordon(name, now)], [news])

    return operations.commit(decide)


def uncordon(operations: Operations, name: str) -> Json:
    """It also calls off a drain. What has left stays where it went."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        if not find_host(snapshot, name).cordon:
            return Change({"host": name, "changed": False})
        cancelled = [replace(job, cancelled=True) for job in [drain_of(snapshot, name)] if job]
        news = Event(now, "uncordon", "requested", host=name)
        deletions = [layout.key(layout.CORDONS, name)]
        return Change({"host": name, "changed": True}, cancelled, [news], deletions)

    return operations.commit(decide)


def drain(operations: Operations, name: str, ignore_soft: bool, dry_run: bool) -> Json:
    """Asking again joins the drain that is under way."""
    snapshot, now = operations.now()
    rehearsal = plan_drain(snapshot, name, now, ignore_soft=ignore_soft)
    report = rehearsal_report(rehearsal)

    def decide(snapshot: Snapshot, now: float) -> Change:
        records: list[Record] = [] if find_host(snapshot, name).cordon else [Cordon(name, now)]
        if not (earlier := drain_of(snapshot, name)):
            return operations.submission(snapshot, rehearsal.job, now, report, records)
        job = replace(earlier, ignore_soft=ignore_soft, moves=rehearsal.job.moves)
        news = Event(now, "drain", f"requested again, as job {job.id}", host=name)
        kept = f"job {job.id} is open already, and keeps its priority, reason and dependencies"
        warnings = report["warnings"] + [kept] * (operations.options != NO_OPTIONS)
        return Change(report | {"job": job.id, "warnings": warnings}, [*records, job], [news])

    return report if dry_run else operations.commit(decide)


def reschedule(operations: Operations, name: str, index: int, target: str, dry_run: bool) -> Json:
    """One that is blocked is not stored."""
    snapshot, now = operations.now()
    rehearsal = plan_reschedule(snapshot, find_service(snapshot, name), index, target, now)
    report = rehearsal_report(rehearsal)
    if dry_run or rehearsal.blocked:
        return report
    return operations.submit(rehearsal.job, report)


def remove_host(operations: Operations, name: str, force: bool, dry_run: bool) -> Json:
    snapshot, now = operations.now()
    report = removal_report(snapshot, name, now, force)

    def decide(snapshot: Snapshot, now: float) -> Change:
        cordon = removal(snapshot, name, now, force=force)
        folders = [layout.HOSTS, layout.STATUS, *[layout.CORDONS] * (not cordon)]
        news = Event(now, "remove-host", "requested", host=name)
        deletions = [layout.key(folder, name) for folder in folders]
        return Change(report, [cordon] if cordon else [], [news], deletions)

    return report if dry_run else operations.commit(decide)


def release_report(snapshot: Snapshot, now: float, pool: str | None) -> Json:
    released = _releasable(snapshot, pool)
    hosts = [host for row in released for host in row["hosts"]]
    return {"released": released} | consequences(
        after_losing(snapshot, hosts, now, others=False) if hosts else snapshot, now
    )


def release(operations: Operations, pool: str | None = None, dry_run: bool = False) -> Json:
    """It covers the hosts that are away now, for as long as they stay away."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        released = _releasable(snapshot, pool)
        hosts = [host for row in released for host in row["hosts"]]
        news = [Event(now, "brake", f"released: {row['reason']}") for row in released]
        records = [_verdicts(snapshot, hosts, "released")] if hosts else []
        deletions = [layout.RESTORED] * (snapshot.restored and pool is None)
        return Change({"released": released}, records, news, deletions)

    # Not previewed as well: it is asked for in a hurry, and may concern a whole zone.
    return release_report(*operations.now(), pool) if dry_run else operations.commit(decide)


def death_report(snapshot: Snapshot, name: str, now: float) -> Json:
    after = snapshot.fork()
    after.hosts[name] = replace(snapshot.hosts[_absent(snapshot, name)], ruling="dead")
    return {"host": name} | consequences(after, now)


def declare_dead(operations: Operations, name: str, dry_run: bool = False) -> Json:
    snapshot, now = operations.now()
    report = death_report(snapshot, name, now)

    def decide(snapshot: Snapshot, now: float) -> Change:
        verdicts = _verdicts(snapshot, [_absent(snapshot, name)], "dead")
        return Change(report, [verdicts], [Event(now, "dead", "by an operator's word", host=name)])

    return report if dry_run else operations.commit(decide)


def _releasable(snapshot: Snapshot, pool: str | None) -> list[Json]:
    pools = {host.pool for host in snapshot.hosts.values()}
    if pool is not None and pool not in pools:
        raise NotFound(f"no host is in a pool named {pool!r}{did_you_mean(pool, pools)}")
    return [row for row in brake_report(snapshot) if pool in (None, row["pool"])]


def _absent(snapshot: Snapshot, name: str) -> str:
    if find_host(snapshot, name).reachable:
        raise Blocked(f"{name} is not dead: its agent answers. To empty it, use `drain {name}`")
    return name


def _verdicts(snapshot: Snapshot, names: Iterable[str], ruling: Ruling) -> HostRulings:
    """With the earlier ones that still stand."""
    rulings = {host.name: host.ruling for host in snapshot.hosts.values() if host.ruling}
    return HostRulings(
        {
            name: HostRuling(each, snapshot.pulse(name))
            for name, each in sorted((rulings | dict.fromkeys(names, ruling)).items())
        }
    )
