"""Cordons, drains, removals and single moves: their reports, and storing them."""

from msgspec.structs import replace

from serviced_sched.api.committing import Change
from serviced_sched.api.jobs import obstacles
from serviced_sched.api.operations import Operations
from serviced_sched.api.previews import consequences
from serviced_sched.api.views import Json, slot
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon
from serviced_sched.model.job import NO_OPTIONS
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning import data_notes, maintenance
from serviced_sched.planning.intents import find_service
from serviced_sched.planning.maintenance import Rehearsal, drain_of, find_host
from serviced_sched.store import layout
from serviced_sched.store.intents import Record


def rehearsal_report(rehearsal: Rehearsal) -> Json:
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
    if cordon := maintenance.removal(snapshot, name, now, force=force):
        after.hosts[name] = replace(after.hosts[name], cordon=cordon)
    warnings = data_notes.left_on_removed_host(snapshot, name)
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
    rehearsal = maintenance.drain(snapshot, name, now, ignore_soft=ignore_soft)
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
    rehearsal = maintenance.reschedule(snapshot, find_service(snapshot, name), index, target, now)
    report = rehearsal_report(rehearsal)
    if dry_run or rehearsal.blocked:
        return report
    return operations.submit(rehearsal.job, report)


def remove_host(operations: Operations, name: str, force: bool, dry_run: bool) -> Json:
    snapshot, now = operations.now()
    report = removal_report(snapshot, name, now, force)

    def decide(snapshot: Snapshot, now: float) -> Change:
        cordon = maintenance.removal(snapshot, name, now, force=force)
        folders = [layout.HOSTS, layout.STATUS, *[layout.CORDONS] * (not cordon)]
        news = Event(now, "remove-host", "requested", host=name)
        deletions = [layout.key(folder, name) for folder in folders]
        return Change(report, [cordon] if cordon else [], [news], deletions)

    return report if dry_run else operations.commit(decide)
