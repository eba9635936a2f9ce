"""Searches for the best hosts for all batches together.

The search minimises one objective after another, and each must keep what the earlier ones achieved.
It first places the most instances at each priority, from the highest down. It then avoids burst
hosts, uses the fewest hosts if asked to, meets soft affinities, and spreads instances. Last, it
follows the strategies or stays close to the ordinary plan.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Literal

from serviced_sched.analysis.solver import objectives
from serviced_sched.analysis.solver.constraints import Constraints, add_constraints
from serviced_sched.analysis.solver.integer_program import (
    IntegerProgram,
    Terms,
    Values,
    evaluate,
    sum_of,
)
from serviced_sched.analysis.solver.problem import Batch, Problem
from serviced_sched.model.action import Suggestion
from serviced_sched.placement.ledger import Ledger

# How to choose among plans that place equally many instances. "ordinary" chooses the plan that
# differs least from the ordinary plan.
Aim = Literal["strategies", "fewest-hosts", "ordinary"]

# The most matrix entries for each second of the time limit. With more, HiGHS runs past the limit
# before it first checks the time.
_ENTRIES_PER_SECOND = 60_000
_LAST_OBJECTIVE_GAP = 0.01
_TOLERANCE = 1e-4


@dataclass
class Solution:
    suggestions: list[Suggestion] = field(default_factory=list)
    # For each priority, the most instances that can be placed.
    bounds: dict[int, int] = field(default_factory=dict)
    min_new_hosts: int = 0  # No plan that places as many instances uses fewer empty hosts.
    preferred: bool = False  # Whether the objectives rate this solution above the ordinary plan.
    finished: bool = True


def solve(ledger: Ledger, batches: Sequence[Batch], aim: Aim, deadline: float) -> Solution:
    """Returns the best placement found by the deadline.

    Raises TooLarge if the program cannot be built in time.
    """
    problem = _build_problem(ledger, batches, deadline)
    program = problem.program
    if not problem.ordinary:
        return Solution(bounds={batch.service.priority: 0 for batch in batches})
    constraints = add_constraints(problem)
    counts, wanted = _build_count_objectives(problem)
    new_host_terms = objectives.new_hosts(problem) if aim == "fewest-hosts" else []
    tie_breakers = [
        objectives.on_burst_hosts(problem),
        new_host_terms,
        constraints.unmet,
        *objectives.crowding(problem),
    ]
    if aim == "strategies":
        tie_breakers.append(objectives.fullness(problem))
    else:
        tie_breakers.append(objectives.changes_from_ordinary(problem, problem.services))
    tie_breakers = [terms for terms in tie_breakers if terms]

    all_terms = [term for terms in tie_breakers for term in terms]
    ordinary = values = program.minimize(all_terms, deadline, fixed=problem.ordinary).values
    solution = Solution()
    for number, (priority, terms) in enumerate(counts.items(), 1):
        most = min(wanted[priority], int(program.max_sum(column for column, _ in terms)))
        if values is None or -evaluate(terms, values) < most:
            until = _share_of_time(deadline, 0.85 if number == len(counts) else 0.6)
            values, bound, finished = program.minimize(terms, until, start=values)
            most = -ceil(max(bound, -most) - _TOLERANCE)
            solution.finished &= finished
        solution.bounds[priority] = most
        if values is None:
            return solution
        program.force_row(terms, evaluate(terms, values))
    assert values is not None
    if aim == "ordinary" and values is ordinary:
        return solution
    for terms in tie_breakers:
        if terms is new_host_terms:
            objectives.limit_expected_use(problem, values)
        until = (
            deadline
            if terms is tie_breakers[-1]
            else _share_of_time(deadline, 0.8 if terms is new_host_terms else 0.5)
        )
        gap = _LAST_OBJECTIVE_GAP if terms is tie_breakers[-1] else 0.0
        result = program.minimize(terms, until, start=values, gap=gap)
        values = values if result.values is None else result.values
        solution.finished &= result.finished
        if terms is new_host_terms:
            solution.min_new_hosts = ceil(max(result.bound, 0) - _TOLERANCE)
        program.force_row(terms, evaluate(terms, values) + _TOLERANCE / 10)
    solution.preferred = ordinary is not None and _is_better(
        [*counts.values(), *tie_breakers], values, ordinary
    )
    solution.suggestions = list(_make_suggestions(problem, constraints, values))
    return solution


def place_most(
    ledger: Ledger, batches: Sequence[Batch], deadline: float
) -> tuple[list[Suggestion], int]:
    """Places as many instances as possible, ignoring priorities and preferences.

    Returns the suggestions, and an upper bound on how many can be placed. Raises TooLarge if the
    program cannot be built in time.
    """
    problem = _build_problem(ledger, batches, deadline)
    if not problem.ordinary:
        return [], 0
    constraints = add_constraints(problem)
    values, bound, _ = problem.program.minimize(sum_of(problem.ordinary, -1), deadline)
    most = -ceil(max(bound, -problem.wanted.total()) - _TOLERANCE)
    return [] if values is None else list(_make_suggestions(problem, constraints, values)), most


def _build_problem(ledger: Ledger, batches: Sequence[Batch], deadline: float) -> Problem:
    entries = int(_ENTRIES_PER_SECOND * (deadline - time.monotonic()))
    return Problem(ledger, batches, IntegerProgram(deadline, entries))


def _build_count_objectives(problem: Problem) -> tuple[dict[int, Terms], Counter[int]]:
    """Returns an objective for each priority, highest first, and the instances wanted at each.

    The solver minimises, so each objective is minus the number of instances placed.
    """
    counts: dict[int, Terms] = {}
    wanted: Counter[int] = Counter()
    for service in sorted(problem.services.values(), key=lambda service: -service.priority):
        columns = (column for _, column in problem.columns_of(service.key))
        counts.setdefault(service.priority, []).extend(sum_of(columns, -1))
        wanted[service.priority] += problem.wanted[service.key]
    return counts, wanted


def _share_of_time(deadline: float, share: float) -> float:
    """Returns the time at which this share of the remaining time will have passed."""
    now = time.monotonic()
    return now + share * (deadline - now)


def _is_better(in_order: list[Terms], values: Values, ordinary: Values) -> bool:
    """Whether `values` is better than `ordinary` at the first objective where they differ."""
    gains = (evaluate(terms, ordinary) - evaluate(terms, values) for terms in in_order)
    return next((gain > 0 for gain in gains if abs(gain) > _TOLERANCE), False)


def _make_suggestions(
    problem: Problem, constraints: Constraints, values: Values
) -> Iterator[Suggestion]:
    """Turns the solver's counts into a host for each slot.

    The lowest slots are filled. Each keeps its host from the ordinary plan, if the solver gives
    that host an instance.
    """
    claims = constraints.devices.claims(values) if constraints.devices else {}
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        left = +Counter({row: int(values[column]) for row, column in columns.items()})
        slots = sorted(batch.ordinary) if batch.keep_ordinary else batch.slots[: left.total()]
        rows = {}
        for slot in slots:
            if left[row := batch.ordinary.get(slot, -1)]:
                rows[slot] = row
                left[row] -= 1
        rows |= zip([slot for slot in slots if slot not in rows], left.elements(), strict=True)
        for slot, row in sorted(rows.items()):
            devices = claims[columns[row]].pop() if columns[row] in claims else ()
            yield Suggestion(batch.service.key, slot, problem.table.names[row], devices)
