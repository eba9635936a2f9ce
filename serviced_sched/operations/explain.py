"""The `explain` operation, which says why an instance waits, or why its host was chosen."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from serviced_sched.model import api
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import NotFound
from serviced_sched.model.estimates import NO_ESTIMATE, Estimate
from serviced_sched.model.job import Move
from serviced_sched.model.run import Run
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.cron import format_local_time
from serviced_sched.operations.listings.autoscaling import autoscale_summary
from serviced_sched.operations.listings.rows import move_row, slot_row
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.run_timetable import next_run_time
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.placement import resources
from serviced_sched.placement.explain import compare_host, explain_hosts, find_gang_fix
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.preemption.make_room import find_offer
from serviced_sched.planning.runs.applied import open_hosts, open_runs
from serviced_sched.planning.runs.derive import batch_run, last_run_numbers
from serviced_sched.planning.state import PlanState


class ExplainRequest(Struct, frozen=True):
    service: str
    index: int | None = None  # by default the first instance that is pending, or else the first


@query("viewer", per_app=True)
def explain(cluster: ClusterView, request: ExplainRequest) -> api.Explanation:
    snapshot, name, index = cluster.snapshot, resolve_name(cluster, request.service), request.index
    snapshot, key, why_no_run = _with_run(snapshot, find_service(snapshot, name), cluster.now)
    views = Views(snapshot)
    state, ledger = views.state, views.state.ledger
    # The time decides whether the service still waits for an earlier start level.
    state.now = cluster.now
    service = ledger.service(key)
    vacancies = {vacancy.slot: vacancy for vacancy in views.vacancies(service)}
    assignments = [
        assignment
        for assignment in ledger.assignments_of(service.key)
        if assignment.goal not in ("stop", "standby")
    ]
    indexes = [*vacancies, *(assignment.index for assignment in assignments)]
    if index is None and indexes:
        index = indexes[0]
    if index is None or index not in indexes:
        missing = "no instances" if index is None else f"no instance {index}"
        raise NotFound(f"{service.key} is {service.state} with {missing}; `ps {name}` lists them")

    in_slot = [assignment for assignment in assignments if assignment.index == index]
    placed = None if index in vacancies else min(in_slot, key=lambda each: each.is_successor)
    only_host, why_not_elsewhere = state.tied_host(service, index), "does not hold its data"
    if service.instances == PER_HOST:
        only_host = placed.host if placed else vacancies[index].host
        why_not_elsewhere = "is not the host that this instance is for"
    reason = views.reasons(service).get(index, why_no_run)
    to_place = ledger.request(service, index, only_host)
    with ledger.trial() as trial:
        trial.remove(in_slot)
        found = explain_hosts(ledger, to_place, why_not_elsewhere)
        has_choice = not only_host and not any("displacing" in each.marks for each in in_slot)
        today = (
            compare_host(ledger, to_place, placed.host, found) if placed and has_choice else None
        )

    fix = None if placed else found.fix
    if service.gang and reason and not placed and not only_host and found.funnel["matching"]:
        fix = find_gang_fix(ledger, to_place, len(vacancies))
    if placed:
        make_room, preempt = _find_moves_that_made_room(state, service, placed), None
    else:
        make_room, preempt = _find_ways_to_make_room(state, service, index)
    by_estimates = ledger.places_by_estimates(service)
    estimate = ledger.estimate(service) if by_estimates else NO_ESTIMATE
    busy = {ledger.table.names[row] for row in ledger.too_busy_for(service) if by_estimates}
    others_count = by_estimates and bool(resources.estimated(ledger.table).any())
    return {
        **slot_row(service.key, index),
        "state": "placed" if placed else "pending",
        "host": placed.host if placed else None,
        "strategy": ledger.service_adapter(service).host_policy,
        "reason": reason or ("" if placed else "not placed yet"),
        "why": (placed.why or None) if placed else None,
        "today": today,
        "fix": fix,
        "pool": service.pool,
        "estimate": _estimate_row(estimate),
        "counts_estimates": others_count or estimate != NO_ESTIMATE,
        "make_room": make_room,
        "preempt": preempt,
        "funnel": {
            "hosts": len(found.results),
            "pool": found.funnel["pool"],
            "allowed": found.funnel["allowed"],
            "room": found.funnel["room"],
            "matching": found.funnel["matching"],
        },
        "nearest": [result.host for result in found.nearest if result.refusals][:5],
        "hosts": [
            {
                "name": result.host,
                "refusals": [refusal.reason for refusal in result.refusals],
                "rules": [refusal.rule for refusal in result.refusals],
                "fix": result.fix,
                "score": result.score,
                "siblings": result.siblings,
                "instances": result.instances,
                "busy": result.host in busy,
            }
            for result in found.results
        ],
        "autoscale": autoscale_summary(snapshot, service),
    }


def _estimate_row(estimate: Estimate) -> api.InstanceEstimate | None:
    if estimate == NO_ESTIMATE:
        return None
    return {
        "cpu": to_cores(estimate.cpu),
        "memory": estimate.memory,
        "cpu_source": estimate.cpu_source,
        "memory_source": estimate.memory_source,
    }


def _with_run(snapshot: Snapshot, service: Service, now: float) -> tuple[Snapshot, str, str]:
    """Returns the snapshot and the key to explain, and why that has no instance yet.

    For a batch service that is its open run, or else a run that is imagined to start now.
    """
    if service.run or not service.batch:
        return snapshot, service.key, ""
    live = [each for each in snapshot.services.values() if each.run and each.parent == service.key]
    if runs := open_runs(snapshot, live):
        return snapshot, min(runs, key=lambda each: each.applied).key, ""
    why = f"no run is under way; `runs {service.key}` lists the earlier ones"
    if service.schedule and (time := next_run_time(service)) < inf:
        why = f"its next run is due at {format_local_time(time, service.schedule.timezone)}"
    hosts = open_hosts(Ledger(snapshot), service) if service.batch.completions == PER_HOST else ()
    number = last_run_numbers(snapshot)[service.key] + 1
    run, snapshot = batch_run(service, Run(number, "manual", now, hosts=hosts)), snapshot.fork()
    snapshot.set_service(run)
    return snapshot, run.key, why


def _find_ways_to_make_room(
    state: PlanState, service: Service, index: int
) -> tuple[api.MakeRoomOption | None, api.PreemptOption | None]:
    """Returns how moving other instances, or preempting them, would make room for this one."""
    if not (found := find_offer(state, service, index)):
        return None, None
    make_room = None
    preempt: api.PreemptOption | None = None
    if found.moving:
        host = next(s.host for s in found.moving.placements if s.request.index == index)
        make_room = _make_room_option(state, service, host, found.moving.moves)
    elif found.why_no_moves:
        make_room = _make_room_option(state, service, None, (), found.why_no_moves.text)
    if eviction := found.preempting:
        preempt = {
            "host": next(s.host for s in eviction.placements if s.request.index == index),
            "victims": [{**slot_row(a.service, a.index), "host": a.host} for a in eviction.victims],
            "allowed": state.snapshot.pool(service.pool).preempt,
        }
    return make_room, preempt


def _find_moves_that_made_room(
    state: PlanState, service: Service, assignment: Assignment
) -> api.MakeRoomOption | None:
    """Returns the moves that make or made room for the assignment, while their job is kept."""
    jobs = state.snapshot.jobs.values() if assignment.room_made_by == "moving" else ()
    for_service = (job for job in jobs if job.traits.makes_room and job.service == service.key)
    for_host = (job for job in for_service if service.gang or job.host == assignment.host)
    job = max(for_host, key=lambda job: job.submitted, default=None)
    return _make_room_option(state, service, assignment.host, job.moves) if job else None


def _make_room_option(
    state: PlanState,
    service: Service,
    host: str | None,
    moves: Iterable[Move],
    reason: str | None = None,
) -> api.MakeRoomOption:
    return {
        "host": host,
        "moves": list(map(move_row, moves)),
        "allowed": state.snapshot.pool(service.pool).make_room,
        "reason": reason,
    }
