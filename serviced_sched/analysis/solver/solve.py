"""Places batches jointly: one objective after another, each holding what the last achieved."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Literal

from serviced_sched.analysis.solver import objectives
from serviced_sched.analysis.solver.constraints import Constraints, constrain
from serviced_sched.analysis.solver.milp import Program, Terms, Values, ones, value_of
from serviced_sched.analysis.solver.problem import Batch, Problem
from serviced_sched.model.action import Suggestion
from serviced_sched.placement.ledger import Ledger

# What decides among plans that place as many. "ordinary" is the least change from that plan.
Aim = Literal["strategies", "fewest-hosts", "ordinary"]

_ENTRIES_PER_SECOND = 60_000  # more, and HiGHS overruns its limit before it first looks at it
_WISH_GAP = 0.01
_TOLERANCE = 1e-4


@dataclass
class Solution:
    suggestions: list[Suggestion] = field(default_factory=list)
    bounds: dict[int, int] = field(default_factory=dict)  # by priority: the most that can be placed
    least_opened: int = 0  # no plan that places as many takes fewer empty hosts
    preferred: bool = False  # by the objectives, over the ordinary plan
    finished: bool = True


def solve(ledger: Ledger, batches: Sequence[Batch], aim: Aim, deadline: float) -> Solution:
    """Raises TooLarge if the model cannot be built in time."""
    problem = _problem(ledger, batches, deadline)
    program = problem.program
    if not problem.ordinary:
        return Solution(bounds={batch.service.priority: 0 for batch in batches})
    constraints = constrain(problem)
    counts, wanted = _counts(problem)
    opened = objectives.hosts_opened(problem) if aim == "fewest-hosts" else []
    later = [
        objectives.on_burst_hosts(problem),
        opened,
        constraints.unmet,
        *objectives.crowding(problem),
    ]
    if aim == "strategies":
        later.append(objectives.fullness(problem))
    else:
        later.append(objectives.departures(problem, problem.services))
    later = [terms for terms in later if terms]

    everything = [term for terms in later for term in terms]
    usual = values = program.minimize(everything, deadline, fixed=problem.ordinary).values
    solution = Solution()
    for number, (priority, terms) in enumerate(counts.items(), 1):
        most = min(wanted[priority], int(program.most(column for column, _ in terms)))
        if values is None or -value_of(terms, values) < most:
            until = _part(deadline, 0.85 if number == len(counts) else 0.6)
            values, bound, finished = program.minimize(terms, until, start=values)
            most = -ceil(max(bound, -most) - _TOLERANCE)
            solution.finished &= finished
        solution.bounds[priority] = most
        if values is None:
            return solution
        program.keep(terms, value_of(terms, values))
    assert values is not None
    if aim == "ordinary" and values is usual:
        return solution
    for terms in later:
        until = deadline if terms is later[-1] else _part(deadline, 0.8 if terms is opened else 0.5)
        gap = _WISH_GAP if terms is later[-1] else 0.0
        result = program.minimize(terms, until, start=values, gap=gap)
        values = values if result.values is None else result.values
        solution.finished &= result.finished
        if terms is opened:
            solution.least_opened = ceil(max(result.bound, 0) - _TOLERANCE)
        program.keep(terms, value_of(terms, values) + _TOLERANCE / 10)
    solution.preferred = usual is not None and _beats([*counts.values(), *later], values, usual)
    solution.suggestions = list(_suggestions(problem, constraints, values))
    return solution


def fit(ledger: Ledger, batches: Sequence[Batch], deadline: float) -> tuple[list[Suggestion], int]:
    """As many as possible, whatever their priority and wishes, and a bound on that number.

    Raises TooLarge as `solve` does.
    """
    problem = _problem(ledger, batches, deadline)
    if not problem.ordinary:
        return [], 0
    constraints = constrain(problem)
    values, bound, _ = problem.program.minimize(ones(problem.ordinary, -1), deadline)
    most = -ceil(max(bound, -problem.wanted.total()) - _TOLERANCE)
    return [] if values is None else list(_suggestions(problem, constraints, values)), most


def _problem(ledger: Ledger, batches: Sequence[Batch], deadline: float) -> Problem:
    entries = int(_ENTRIES_PER_SECOND * (deadline - time.monotonic()))
    return Problem(ledger, batches, Program(deadline, entries))


def _counts(problem: Problem) -> tuple[dict[int, Terms], Counter[int]]:
    """By falling priority: minus the instances placed, and how many are wanted."""
    counts: dict[int, Terms] = {}
    wanted: Counter[int] = Counter()
    for service in sorted(problem.services.values(), key=lambda service: -service.priority):
        columns = (column for _, column in problem.of(service.key))
        counts.setdefault(service.priority, []).extend(ones(columns, -1))
        wanted[service.priority] += problem.wanted[service.key]
    return counts, wanted


def _part(deadline: float, share: float) -> float:
    now = time.monotonic()
    return now + share * (deadline - now)


def _beats(in_order: list[Terms], values: Values, usual: Values) -> bool:
    gains = (value_of(terms, usual) - value_of(terms, values) for terms in in_order)
    return next((gain > 0 for gain in gains if abs(gain) > _TOLERANCE), False)


def _suggestions(
    problem: Problem, constraints: Constraints, values: Values
) -> Iterator[Suggestion]:
    """The lowest slots are filled, each on its ordinary host where that still takes one."""
    claims = constraints.devices.claims(values) if constraints.devices else {}
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        left = +Counter({row: int(values[column]) for row, column in columns.items()})
        slots = sorted(batch.ordinary) if batch.kept else batch.slots[: left.total()]
        rows = {}
        for slot in slots:
            if left[row := batch.ordinary.get(slot, -1)]:
                rows[slot] = row
                left[row] -= 1
        rows |= zip([slot for slot in slots if slot not in rows], left.elements(), strict=True)
        for slot, row in sorted(rows.items()):
            own = claims[columns[row]].pop() if columns[row] in claims else ()
            yield Suggestion(batch.service.key, slot, problem.table.names[row], own)
