"""Exact placement: solve, replay the answer through the planner, and keep it only if better."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.solver.constraints import why_not_formulated
from serviced_sched.analysis.solver.milp import TooLarge
from serviced_sched.analysis.solver.problem import Batch
from serviced_sched.analysis.solver.solve import Aim, Solution, solve
from serviced_sched.model.action import LIFETIME, Proposal, Suggestion
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.placement.feasibility import why_unpredictable
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.planner import Planner
from serviced_sched.planning.proposals import is_tractable, slot_key
from serviced_sched.planning.slots import demand, slots_of
from serviced_sched.planning.state import PlanState

Status = Literal["optimal", "feasible", "restricted", "too-large"]


class PlanCounts(NamedTuple):
    """Of the slots that were vacant, by priority."""

    placed: Counter[int]
    waiting: int  # slots of any kind, such as those whose replacement has no room
    bursting: int
    hosts: int  # in use, by any instance


@dataclass
class Optimization:
    preview: Preview  # of the better plan
    wanted: Counter[int]  # by priority
    ordinary: PlanCounts
    best: PlanCounts
    bounds: dict[int, int]  # each holds given what the higher priorities have
    hosts_bound: int | None = None
    status: Status = "optimal"
    suggestions: tuple[Suggestion, ...] = ()  # none if the ordinary plan stands
    notes: list[str] = field(default_factory=list)

    @property
    def gap(self) -> float:
        """How far the first objective that is not proved may be from its optimum, as a share."""
        for priority, bound in sorted(self.bounds.items(), reverse=True):
            if self.best.placed[priority] < bound:
                return 1 - self.best.placed[priority] / bound
        if self.hosts_bound is not None and self.hosts_bound < self.best.hosts:
            return 1 - self.hosts_bound / self.best.hosts
        return 0.0


def optimize(
    snapshot: Snapshot,
    now: float,
    time_limit: float,
    aim: Aim = "strategies",
    only: Collection[str] | None = None,
) -> Optimization:
    """`only` names the services to decide on. It reads the clock, so it is no part of `plan`."""
    began = time.monotonic()
    snapshot = snapshot.fork()
    snapshot.proposals.clear()
    usual = preview(snapshot, now)
    deadline = began + time_limit - 1.5 * (time.monotonic() - began)  # leaves time to replay
    planner = Planner(snapshot)
    due = [each for each in planner.openings(now) if only is None or each.service.key in only]
    state = planner.state
    running = [s for s in map(state.ledger.service, snapshot.services) if s.state == "running"]
    vacant = {s.key: len(demand(state, s, slots_of(state, s)).vacancies) for s in running}
    wanted: Counter[int] = Counter()
    for service in (service for service in running if vacant[service.key]):
        wanted[service.priority] += vacant[service.key]
    ordinary = _tally(state, vacant, usual)
    result = Optimization(usual, wanted, ordinary, ordinary, dict(wanted))

    kept = {each.service.key: why for each in due if (why := _why_kept(state, each))}
    result.notes = [f"{key} is as in the ordinary plan: {why}" for key, why in kept.items()]
    if behind := wanted.total() - len(due):
        result.notes.append(f"left to the ordinary plan: {counted(behind, 'instance')} not yet due")
    if any(
        assignment.goal == "stop"
        for key in snapshot.services
        for assignment in state.ledger.assignments_of(key)
    ):
        result.notes.append("the room that stopping instances will free was not counted on")
    restricted = bool(result.notes)
    try:
        solution = _solve(snapshot, state, due, kept, aim, deadline)
    except TooLarge:
        result.status = "too-large"
        result.notes.append(f"too large to solve in {time_limit:g} s; this is the ordinary plan")
        return result
    if solution.suggestions:
        _replay(result, snapshot, state, vacant, solution, aim)
    if not restricted:
        _enter_bounds(result, state, solution, aim)
    elif aim == "fewest-hosts":
        result.hosts_bound = 0
    if not solution.finished:
        result.notes.append("the time ran out before every objective was settled")
    if result.gap:
        result.status = "restricted" if restricted and solution.finished else "feasible"
    return result


def _why_kept(state: PlanState, request: PlacementRequest) -> str:
    service, has_data = request.service, request.only_host or request.disks
    if service.disposable_data and service.instances != PER_HOST and has_data:
        return "it returns to its disposable data where it can"
    if service.instances == PER_HOST:
        return "it is per-host, and so is placed before others"
    if service.standby and not request.replaces:
        return "it needs room for a standby too"
    return why_unpredictable(state.ledger, service) or why_not_formulated(state.ledger, service)


def _solve(
    snapshot: Snapshot,
    state: PlanState,
    due: list[PlacementRequest],
    kept: Collection[str],
    aim: Aim,
    deadline: float,
) -> Solution:
    hosts = Counter(host.pool for host in snapshot.hosts.values())
    pairs = sum({each.service.key: hosts[each.service.pool] for each in due}.values())
    if not due:
        return Solution()
    if not is_tractable(pairs, len(due), max(deadline - time.monotonic(), 0) * 2):
        raise TooLarge
    usual = _ordinary_hosts(snapshot, state.now)
    batches: dict[tuple[object, ...], Batch] = {}
    for request in due:
        key = request.service.key
        alike = key, request.only_host, *sorted(request.disks.items())
        batch = batches.setdefault(alike, Batch(request, key in kept))
        batch.slots.append(request.index)
        if host := usual.get(slot_key(request)):
            batch.ordinary[request.index] = state.ledger.table.row[host]
    return solve(state.ledger, list(batches.values()), aim, deadline)


def _ordinary_hosts(snapshot: Snapshot, now: float) -> dict[tuple[str, int | str | None], str]:
    """With no worker reporting, so that it uses only the room that there is now."""
    planner, more = Planner(snapshot), True
    hosts: dict[tuple[str, int | str | None], str] = {}
    while more:
        step = planner.step(now)
        for start in (action for action in step.actions if action.kind == "start"):
            hosts[start.service, start.index] = hosts[start.service, start.host] = start.host
        more = step.has_more_work
    return hosts


def _replay(
    result: Optimization,
    snapshot: Snapshot,
    state: PlanState,
    vacant: dict[str, int],
    solution: Solution,
    aim: Aim,
) -> None:
    suggestions = tuple(solution.suggestions)
    snapshot.proposals["replay"] = Proposal(suggestions, state.now + LIFETIME)
    replayed = preview(snapshot, state.now)
    tally = _tally(state, vacant, replayed)

    def cost(tally: PlanCounts) -> tuple[int, ...]:
        placed = (-tally.placed[priority] for priority in sorted(result.wanted, reverse=True))
        return *placed, tally.waiting, tally.bursting, tally.hosts * (aim == "fewest-hosts")

    starts = Counter((a.service, a.host) for a in replayed.actions if a.kind == "start")
    followed = Counter((each.service, each.host) for each in suggestions) <= starts
    preferred = solution.preferred and followed and aim != "ordinary"
    if cost(tally) < cost(result.ordinary) or (preferred and cost(tally) == cost(result.ordinary)):
        result.preview, result.best, result.suggestions = replayed, tally, suggestions
    if not followed:
        result.notes.append("the rules did not allow all of the solver's answer")


def _enter_bounds(result: Optimization, state: PlanState, solution: Solution, aim: Aim) -> None:
    """A bound rests on the solver's counts at higher priorities, so it needs those reached."""
    for priority, bound in solution.bounds.items():
        result.bounds[priority] = max(bound, result.best.placed[priority])
        if result.best.placed[priority] != bound:
            break
    if aim == "fewest-hosts":
        in_use = int(((state.ledger.table.instances > 0) & ~state.ledger.table.lost).sum())
        result.hosts_bound = min(
            in_use + solution.least_opened * (not result.gap), result.best.hosts
        )


def _tally(state: PlanState, vacant: dict[str, int], result: Preview) -> PlanCounts:
    after = PlanState(result.outcome)
    placed: Counter[int] = Counter()
    for key, number in vacant.items():
        service = state.ledger.service(key)
        if number:
            left = demand(after, service, slots_of(after, service)).vacancies
            placed[service.priority] += number - len(left)
    waiting = (entry for entries in result.outcome.waiting.values() for entry in entries)
    table = after.ledger.table
    return PlanCounts(
        placed,
        sum(stop - start for entry in waiting for start, stop in entry.spans),
        int(table.instances[table.burst].sum()),
        int(((table.instances > 0) & ~table.lost).sum()),
    )
