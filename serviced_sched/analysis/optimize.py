"""Searches for a better plan than the ordinary one, for `--optimize` and for the leader.

The ordinary plan is the one that the planner makes by itself, one service at a time. The solver
instead chooses hosts for all vacant slots together. Its answer is then replayed through the real
planner, which checks every rule, and is kept only if the result is better.
"""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.solver.constraints import why_not_formulated
from serviced_sched.analysis.solver.integer_program import TooLarge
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
from serviced_sched.planning.slots import compute_demand, slots_of
from serviced_sched.planning.state import PlanState

Status = Literal["optimal", "feasible", "restricted", "too-large"]


class PlanCounts(NamedTuple):
    """The numbers by which two plans are compared."""

    placed: Counter[int]  # The vacant slots that the plan fills, counted by priority.
    waiting: int  # All waiting slots, including those whose replacement has no room.
    bursting: int  # The instances on burst hosts.
    hosts: int  # The hosts that run any instance.


@dataclass
class Optimization:
    preview: Preview  # The preview of the better plan.
    wanted: Counter[int]  # The vacant slots, counted by priority.
    ordinary: PlanCounts
    best: PlanCounts
    # The most instances that can be placed at each priority, given what the higher ones got.
    bounds: dict[int, int]
    hosts_bound: int | None = None  # No equally good plan uses fewer hosts.
    status: Status = "optimal"
    suggestions: tuple[Suggestion, ...] = ()  # Empty if the ordinary plan is kept.
    notes: list[str] = field(default_factory=list)

    @property
    def gap(self) -> float:
        """Returns how far the first unproved objective may be from its optimum, from 0 to 1."""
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
    """Returns the better of the ordinary plan and the solver's plan.

    `only` names the services that the solver may place. This function reads the clock, so the
    planner must not call it.
    """
    began = time.monotonic()
    snapshot = snapshot.fork()
    snapshot.proposals.clear()
    ordinary_preview = preview(snapshot, now)
    # Leave time to replay the solver's answer.
    deadline = began + time_limit - 1.5 * (time.monotonic() - began)
    planner = Planner(snapshot)
    requests = [each for each in planner.openings(now) if only is None or each.service.key in only]
    state = planner.state
    running = [s for s in map(state.ledger.service, snapshot.services) if s.state == "running"]
    vacant = {s.key: len(compute_demand(state, s, slots_of(state, s)).vacancies) for s in running}
    wanted: Counter[int] = Counter()
    for service in (service for service in running if vacant[service.key]):
        wanted[service.priority] += vacant[service.key]
    ordinary = _count_plan(state, vacant, ordinary_preview)
    result = Optimization(ordinary_preview, wanted, ordinary, ordinary, dict(wanted))

    kept = {each.service.key: why for each in requests if (why := _why_keep_ordinary(state, each))}
    result.notes = [f"{key} is as in the ordinary plan: {why}" for key, why in kept.items()]
    if not_ready := wanted.total() - len(requests):
        result.notes.append(
            f"left to the ordinary plan: {counted(not_ready, 'instance')} that cannot start yet"
        )
    if any(
        assignment.goal == "stop"
        for key in snapshot.services
        for assignment in state.ledger.assignments_of(key)
    ):
        result.notes.append("the solver did not count the room that stopping instances will free")
    restricted = bool(result.notes)
    try:
        solution = _solve(snapshot, state, requests, kept, aim, deadline)
    except TooLarge:
        result.status = "too-large"
        result.notes.append(f"too large to solve in {time_limit:g} s; this is the ordinary plan")
        return result
    if solution.suggestions:
        _replay_solution(result, snapshot, state, vacant, solution, aim)
    if not restricted:
        _record_bounds(result, state, solution, aim)
    elif aim == "fewest-hosts":
        result.hosts_bound = 0
    if not solution.finished:
        result.notes.append("the time ran out before the solver had finished every objective")
    if result.gap:
        result.status = "restricted" if restricted and solution.finished else "feasible"
    return result


def _why_keep_ordinary(state: PlanState, request: PlacementRequest) -> str:
    """Says why the solver must leave this slot as in the ordinary plan. Empty if it need not."""
    service, has_data = request.service, request.only_host or request.disks
    if service.disposable_data and service.instances != PER_HOST and has_data:
        return "it goes back to the host that has its disposable data, if it can"
    if service.instances == PER_HOST:
        return "it is per-host, and so is placed before others"
    if service.standby and not request.replaces:
        return "it needs room for a standby too"
    return why_unpredictable(state.ledger, service) or why_not_formulated(state.ledger, service)


def _solve(
    snapshot: Snapshot,
    state: PlanState,
    requests: list[PlacementRequest],
    kept: Collection[str],
    aim: Aim,
    deadline: float,
) -> Solution:
    """Groups interchangeable slots into batches, and runs the solver. May raise TooLarge."""
    hosts = Counter(host.pool for host in snapshot.hosts.values())
    pairs = sum({each.service.key: hosts[each.service.pool] for each in requests}.values())
    if not requests:
        return Solution()
    if not is_tractable(pairs, len(requests), max(deadline - time.monotonic(), 0) * 2):
        raise TooLarge
    ordinary_hosts = _find_ordinary_hosts(snapshot, state.now)
    batches: dict[tuple[object, ...], Batch] = {}
    for request in requests:
        key = request.service.key
        batch_key = key, request.only_host, *sorted(request.disks.items())
        batch = batches.setdefault(batch_key, Batch(request, key in kept))
        batch.slots.append(request.index)
        if host := ordinary_hosts.get(slot_key(request)):
            batch.ordinary[request.index] = state.ledger.table.row[host]
    return solve(state.ledger, list(batches.values()), aim, deadline)


def _find_ordinary_hosts(snapshot: Snapshot, now: float) -> dict[tuple[str, int | str | None], str]:
    """Returns the host that the ordinary plan gives each slot.

    No worker reports during these steps, so the plan uses only the room that is free now.
    """
    planner, more = Planner(snapshot), True
    hosts: dict[tuple[str, int | str | None], str] = {}
    while more:
        step = planner.step(now)
        for start in (action for action in step.actions if action.kind == "start"):
            hosts[start.service, start.index] = hosts[start.service, start.host] = start.host
        more = step.has_more_work
    return hosts


def _replay_solution(
    result: Optimization,
    snapshot: Snapshot,
    state: PlanState,
    vacant: dict[str, int],
    solution: Solution,
    aim: Aim,
) -> None:
    """Runs the planner with the solver's answer, and puts that plan in `result` if it is better."""
    suggestions = tuple(solution.suggestions)
    snapshot.proposals["replay"] = Proposal(suggestions, state.now + LIFETIME)
    replayed = preview(snapshot, state.now)
    counts = _count_plan(state, vacant, replayed)

    def cost(counts: PlanCounts) -> tuple[int, ...]:
        placed = (-counts.placed[priority] for priority in sorted(result.wanted, reverse=True))
        hosts = counts.hosts if aim == "fewest-hosts" else 0
        return *placed, counts.waiting, counts.bursting, hosts

    starts = Counter((a.service, a.host) for a in replayed.actions if a.kind == "start")
    followed = Counter((each.service, each.host) for each in suggestions) <= starts
    preferred = solution.preferred and followed and aim != "ordinary"
    if cost(counts) < cost(result.ordinary) or (
        preferred and cost(counts) == cost(result.ordinary)
    ):
        result.preview, result.best, result.suggestions = replayed, counts, suggestions
    if not followed:
        result.notes.append("the rules did not allow all of the solver's answer")


def _record_bounds(result: Optimization, state: PlanState, solution: Solution, aim: Aim) -> None:
    """Copies the solver's bounds into `result`.

    The bound for a priority assumes the solver's counts at the higher priorities. So it is copied
    only if the best plan reached those counts.
    """
    for priority, bound in solution.bounds.items():
        result.bounds[priority] = max(bound, result.best.placed[priority])
        if result.best.placed[priority] != bound:
            break
    if aim == "fewest-hosts":
        in_use = int(((state.ledger.table.instances > 0) & ~state.ledger.table.lost).sum())
        new_hosts = 0 if result.gap else solution.min_new_hosts
        result.hosts_bound = min(in_use + new_hosts, result.best.hosts)


def _count_plan(state: PlanState, vacant: dict[str, int], result: Preview) -> PlanCounts:
    after = PlanState(result.outcome)
    placed: Counter[int] = Counter()
    for key, number in vacant.items():
        service = state.ledger.service(key)
        if number:
            left = compute_demand(after, service, slots_of(after, service)).vacancies
            placed[service.priority] += number - len(left)
    waiting = (entry for entries in result.outcome.waiting.values() for entry in entries)
    table = after.ledger.table
    return PlanCounts(
        placed,
        sum(stop - start for entry in waiting for start, stop in entry.spans),
        int(table.instances[table.burst].sum()),
        int(((table.instances > 0) & ~table.lost).sum()),
    )
