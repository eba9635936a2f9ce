"""Searches for a better plan than the ordinary one, for `--optimize` and for the leader.

The ordinary plan is the one that the planner makes by itself, one service at a time. The solver
instead chooses hosts for all vacant slots together. Its answer is then replayed through the real
planner, which checks every rule, and is kept only if the result is better.

For the fewest hosts, the packing search goes first, as it handles any size. The solver then starts
from its plan, if the problem is small enough and something is left to improve or to prove.
"""

import time
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from serviced_sched.analysis.packing.budget import Budget, Clock
from serviced_sched.analysis.packing.from_ledger import Item
from serviced_sched.analysis.packing.problem import NO_HOST
from serviced_sched.analysis.packing.usage import find_used_hosts
from serviced_sched.analysis.packing.vacancies import pack_vacancies
from serviced_sched.analysis.preview import Preview, preview
from serviced_sched.analysis.solver.constraints import why_not_formulated
from serviced_sched.analysis.solver.integer_program import TooLarge
from serviced_sched.analysis.solver.problem import Batch
from serviced_sched.analysis.solver.solve import Aim, Solution, solve
from serviced_sched.model.action import LIFETIME, Proposal, Suggestion
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.placement.feasibility import offered_room, why_unpredictable
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.proposals import is_tractable, slot_key
from serviced_sched.planning.slots import compute_demand, slots_of
from serviced_sched.planning.state import PlanState

Status = Literal["optimal", "feasible", "restricted", "too-large"]

# Up to this many pairs of a service and a host, the solver gets a share of the time. With more, it
# gets only what the packing search leaves.
_SMALL_PAIRS_PER_SECOND = 150
_SOLVER_SHARE = 0.5
_TIMED_REQUESTS = 50
_QUERIES_PER_CHECK = 3  # Checking a suggestion takes as long as asking the rules this many times.
_REFUSED = "the rules did not allow all of the solver's answer"


class PlanCounts(NamedTuple):
    """The numbers by which two plans are compared."""

    placed: Counter[int]  # The vacant slots that the plan fills, counted by priority.
    waiting: int  # All waiting slots, including those whose replacement has no room.
    bursting: int  # The instances on burst hosts.
    hosts: int  # The hosts in use.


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
    *,
    clock: Clock = time.monotonic,
) -> Optimization:
    """Returns the best of the ordinary plan and the plans that the searches find.

    `only` names the services that they may place. This function reads the clock, so the planner
    must not call it.
    """
    began = clock()
    snapshot = snapshot.fork()
    snapshot.proposals.clear()
    ordinary_preview = preview(snapshot, now)
    # Leave time to replay the answer.
    budget = Budget(deadline=began + time_limit - 1.5 * (clock() - began), clock=clock)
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
    run = _Run(snapshot, state, requests, vacant, aim, budget, result, ordinary_preview.first_step)
    run.note_what_is_left_out()
    if aim == "fewest-hosts":
        result.hosts_bound = 0
    needs_solver = run.pack() if aim == "fewest-hosts" and requests and snapshot.hosts else True
    try:
        if needs_solver:
            run.solve()
    except TooLarge:
        if aim != "fewest-hosts":
            result.status = "too-large"
            result.notes.append(
                f"too large to solve in {time_limit:g} s; this is the ordinary plan"
            )
            return result
    if not run.is_finished:
        result.notes.append("the time ran out before the solver had finished every objective")
    if result.gap:
        result.status = "restricted" if run.is_restricted and run.is_finished else "feasible"
    return result


@dataclass
class _Run:
    """One optimization. Its methods improve `result`."""

    snapshot: Snapshot
    state: PlanState
    requests: list[PlacementRequest]
    vacant: dict[str, int]  # The number of vacant slots of each service.
    aim: Aim
    budget: Budget
    result: Optimization
    first_step: Plan | None  # of the ordinary plan
    kept: set[str] = field(default_factory=set)  # The services that stay as in the ordinary plan.
    leaves_out: bool = False  # Whether the searches ignore some choices, per-host services apart.
    is_finished: bool = True

    @property
    def is_restricted(self) -> bool:
        """Whether the searches' bounds may not hold for the whole problem.

        A per-host service has no choice of hosts, so keeping it matters only if something waits.
        """
        is_complete = self.result.best.placed == self.result.wanted
        return self.leaves_out or (bool(self.kept) and not is_complete)

    def note_what_is_left_out(self) -> None:
        state, notes = self.state, self.result.notes
        distinct = {(_batch_key(each), bool(each.replaces)): each for each in self.requests}
        kept = {
            each.service.key: why for each in distinct.values() if (why := _why_keep(state, each))
        }
        notes += (f"{key} is as in the ordinary plan: {why}" for key, why in kept.items())
        if not_ready := self.result.wanted.total() - len(self.requests):
            notes.append(
                f"left to the ordinary plan: {counted(not_ready, 'instance')} that cannot start yet"
            )
        if any(
            assignment.goal == "stop"
            for key in self.snapshot.services
            for assignment in state.ledger.unordered_assignments(key)
        ):
            notes.append("the solver did not count the room that stopping instances will free")
        per_host = sum(state.ledger.service(key).instances == PER_HOST for key in kept)
        self.kept, self.leaves_out = set(kept), len(notes) > per_host

    def pack(self) -> bool:
        """Runs the packing search, and returns whether the solver could add anything."""
        result, budget = self.result, self.budget
        slots = list(map(Item, self.requests, self._starts))
        budget.deadline -= self._estimate_checking_time()
        is_small = self._pairs <= _SMALL_PAIRS_PER_SECOND * budget.seconds_left
        deadline = budget.hold_back(_SOLVER_SHARE if is_small else 0)
        packed = pack_vacancies(self.state.ledger, slots, self.kept, budget)
        budget.deadline, self.is_finished = deadline, packed.is_finished
        table = self.state.ledger.table
        rows = {(each.service, each.index): table.row[each.host] for each in packed.suggestions}
        # The planner puts a slot that has no suggestion on a burst host again, if it did before.
        starts = [
            rows.get((request.service.key, request.index), old if table.burst[old] else NO_HOST)
            for request, old in zip(self.requests, self._starts, strict=True)
        ]
        if starts != self._starts and self._replay(packed.suggestions, packed.has_preferences):
            self._starts = starts
        if not self.is_restricted:
            is_complete = len(packed.suggestions) == len(self.requests)
            least = packed.hosts_bound if is_complete else self._hosts_in_use
            result.hosts_bound = min(least, result.best.hosts)
        return bool(result.gap or result.best.bursting or (is_small and packed.has_preferences))

    def solve(self) -> None:
        """Runs the solver, on batches of interchangeable slots. May raise TooLarge."""
        ledger, result = self.state.ledger, self.result
        services = {request.service.key: request.service for request in self.requests}
        seconds, solution = self.budget.seconds_left, Solution()
        if not is_tractable(self._pairs, len(self.requests), seconds * 2):
            raise TooLarge
        deadline = time.monotonic() + seconds
        source = "the packing search has it" if result.suggestions else "in the ordinary plan"
        for key, service in services.items():
            if key not in self.kept and (why := why_not_formulated(ledger, service)):
                result.notes.append(f"{key} is as {source}: {why}")
                self.kept.add(key)
                self.leaves_out = True
        if self.requests:
            batches: dict[Hashable, Batch] = {}
            for request, start in zip(self.requests, self._starts, strict=True):
                is_kept = request.service.key in self.kept
                batch = batches.setdefault(_batch_key(request), Batch(request, is_kept))
                batch.slots.append(request.index)
                if start != NO_HOST:
                    batch.ordinary[request.index] = start
            solution = solve(ledger, list(batches.values()), self.aim, deadline)
        self.is_finished = solution.finished
        if solution.suggestions:
            self._replay(solution.suggestions, solution.preferred and self.aim != "ordinary")
        if not self.is_restricted:
            self._record_bounds(solution)

    @cached_property
    def _starts(self) -> list[int]:
        """For each request, the row of its host in the plan from which the next search starts."""
        hosts = _find_ordinary_hosts(self.snapshot, self.state.now, self.first_step)
        row = self.state.ledger.table.row
        return [row.get(hosts.get(slot_key(request), ""), NO_HOST) for request in self.requests]

    @cached_property
    def _pairs(self) -> int:
        """The number of pairs of a service and a host of its pool."""
        hosts = Counter(host.pool for host in self.snapshot.hosts.values())
        return sum({each.service.key: hosts[each.service.pool] for each in self.requests}.values())

    @property
    def _hosts_in_use(self) -> int:
        return _count_used_hosts(self.state.ledger)

    def _estimate_checking_time(self) -> float:
        """Returns how long the planner will take to check a suggestion for every request."""
        sample = self.requests[:: -(-len(self.requests) // _TIMED_REQUESTS)]
        began = self.budget.clock()
        for request in sample:
            offered_room(self.state.ledger, request)
        each = (self.budget.clock() - began) / len(sample)
        return _QUERIES_PER_CHECK * each * len(self.requests)

    def _replay(self, suggested: Sequence[Suggestion], wins_ties: bool) -> bool:
        """Runs the planner with these suggestions, and keeps that plan if it is better.

        Returns whether it was kept, and follows all the suggestions.
        """
        result, suggestions, now = self.result, tuple(suggested), self.state.now
        snapshot = self.snapshot.fork()
        snapshot.proposals["replay"] = Proposal(suggestions, now + LIFETIME)
        replayed = preview(snapshot, now)
        counts = _count_plan(self.state, self.vacant, replayed)

        def cost(counts: PlanCounts) -> tuple[int, ...]:
            placed = (-counts.placed[priority] for priority in sorted(result.wanted, reverse=True))
            hosts = counts.hosts if self.aim == "fewest-hosts" else 0
            return *placed, counts.waiting, counts.bursting, hosts

        starts = Counter((a.service, a.host) for a in replayed.actions if a.kind == "start")
        followed = Counter((each.service, each.host) for each in suggestions) <= starts
        is_better = cost(counts) < cost(result.best) or (
            wins_ties and followed and cost(counts) == cost(result.best)
        )
        if is_better:
            result.preview, result.best, result.suggestions = replayed, counts, suggestions
        if not followed and _REFUSED not in result.notes:
            result.notes.append(_REFUSED)
        return is_better and followed

    def _record_bounds(self, solution: Solution) -> None:
        """Copies the solver's bounds into the result.

        The bound for a priority assumes the solver's counts at the higher priorities. So it is
        copied only if the best plan reached those counts.
        """
        result = self.result
        for priority, bound in solution.bounds.items():
            result.bounds[priority] = max(bound, result.best.placed[priority])
            if result.best.placed[priority] != bound:
                break
        if result.hosts_bound is not None:
            is_proved = all(result.best.placed[p] >= most for p, most in result.bounds.items())
            least = self._hosts_in_use + (solution.min_new_hosts if is_proved else 0)
            result.hosts_bound = min(max(least, result.hosts_bound), result.best.hosts)


def _batch_key(request: PlacementRequest) -> Hashable:
    return request.service.key, request.only_host, *sorted(request.disks.items())


def _why_keep(state: PlanState, request: PlacementRequest) -> str:
    """Says why a search must leave this slot as in the ordinary plan. Empty if it need not."""
    service, has_data = request.service, request.only_host or request.disks
    if service.disposable_data and service.instances != PER_HOST and has_data:
        return "it goes back to the host that has its disposable data, if it can"
    if service.instances == PER_HOST:
        return "it is per-host, and so is placed before others"
    if service.standby and not request.replaces:
        return "it needs room for a standby too"
    return why_unpredictable(state.ledger, service)


def _find_ordinary_hosts(
    snapshot: Snapshot, now: float, first_step: Plan | None
) -> dict[tuple[str, int | str | None], str]:
    """Returns the host that the ordinary plan gives each slot.

    No worker reports during these steps, so the plan uses only the room that is free now. A
    preview's first step is the same, unless it is paced or the preview has added runs.
    """
    has_runs = any(service.batch for service in snapshot.services.values())
    if first_step and not (first_step.has_more_work or has_runs):
        steps = [first_step]
    else:
        planner = Planner(snapshot)
        steps = [planner.step(now)]
        while steps[-1].has_more_work:
            steps.append(planner.step(now))
    hosts: dict[tuple[str, int | str | None], str] = {}
    for start in (action for step in steps for action in step.actions if action.kind == "start"):
        hosts[start.service, start.index] = hosts[start.service, start.host] = start.host
    return hosts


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
        _count_used_hosts(after.ledger),
    )


def _count_used_hosts(ledger: Ledger) -> int:
    return int((find_used_hosts(ledger) & ~ledger.table.lost).sum())
