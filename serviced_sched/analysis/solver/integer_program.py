"""Builds a mixed-integer linear program, and minimises one objective at a time with HiGHS.

As in HiGHS, a column is a variable and a row is a constraint. This module knows nothing about hosts
or services.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from math import gcd, inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Terms: TypeAlias = list[tuple[int, float]]  # A weighted sum, as (column, coefficient) pairs.
Values: TypeAlias = NDArray[np.float64]

# HiGHS treats a value within 1e-6 of an integer as that integer. Multiplied by a coefficient below
# this base, such an error is still far less than one unit.
_DIGIT_BASE = 2**12
_MIN_IMPROVEMENT = 1e-6


class TooLarge(Exception):
    """The program is too large to build and solve in the time allowed."""


class Result(NamedTuple):
    values: Values | None  # The value of each column, or None if no solution was found.
    bound: float  # No solution has a lower objective than this.
    finished: bool


def sum_of(columns: Iterable[int], coefficient: float = 1) -> Terms:
    """Returns the terms that add up these columns, each multiplied by `coefficient`."""
    return [(column, coefficient) for column in columns]


def evaluate(terms: Terms, values: Values) -> float:
    return float(sum(values[column] * coefficient for column, coefficient in terms))


class IntegerProgram:
    def __init__(self, deadline: float, max_entries: int) -> None:
        self.upper: list[float] = []
        self._lower: list[float] = []
        self._is_integer: list[bool] = []
        self._rows: list[tuple[float, float]] = []
        self._starts = [0]
        self._columns: list[int] = []
        self._coefficients: list[float] = []
        self._deadline, self._max_entries = deadline, max_entries

    def add_column(self, upper: float = inf, lower: float = 0, *, integer: bool = True) -> int:
        self.upper.append(upper)
        self._lower.append(lower)
        self._is_integer.append(integer)
        return len(self.upper) - 1

    def max_sum(self, columns: Iterable[int]) -> float:
        """Returns the largest value that the sum of these columns can have."""
        return sum(self.upper[column] for column in columns)

    def add_row(self, terms: Terms, upper: float = inf, lower: float = -inf) -> None:
        """Keeps the sum of the terms within the bounds. Raises TooLarge if out of time or space."""
        if len(self._columns) > self._max_entries or time.monotonic() > self._deadline:
            raise TooLarge
        self.force_row(terms, upper, lower)

    def force_row(self, terms: Terms, upper: float, lower: float = -inf) -> None:
        """Adds a row even if the deadline or the size limit has passed."""
        merged: dict[int, float] = {}
        for column, coefficient in terms:
            merged[column] = merged.get(column, 0) + coefficient
        self._columns += merged
        self._coefficients += merged.values()
        self._starts.append(len(self._columns))
        self._rows.append((lower, upper))

    def add_capacity(self, sizes: Mapping[int, int], free: int) -> None:
        """Requires that the columns, each multiplied by its size, add up to at most `free`.

        The limit is exact to the byte, because large sizes are added digit by digit, with a carry.
        """
        sizes, free = {column: size for column, size in sizes.items() if size}, max(free, 0)
        if sum(size * int(self.upper[column]) for column, size in sizes.items()) <= free:
            return
        unit = gcd(*sizes.values())
        sizes, free = {column: size // unit for column, size in sizes.items()}, free // unit
        if max(sizes.values()) <= _DIGIT_BASE:
            self.add_row(list(sizes.items()), free)
            return
        carry = self.add_column(self.max_sum(sizes))
        self.add_row(
            [*((c, size % _DIGIT_BASE) for c, size in sizes.items()), (carry, -_DIGIT_BASE)],
            free % _DIGIT_BASE,
        )
        self.add_capacity(
            {c: size // _DIGIT_BASE for c, size in sizes.items()} | {carry: 1}, free // _DIGIT_BASE
        )

    def add_indicator(self, columns: Sequence[int]) -> int:
        """Adds a column that must be 1 if any of these columns is above 0."""
        indicator = self.add_column(1)
        self.add_row([*sum_of(columns), (indicator, -self.max_sum(columns))], 0)
        return indicator

    def add_excess(self, terms: Terms, allowed: float) -> int:
        """Adds a column that is at least the amount by which the terms exceed `allowed`."""
        excess = self.add_column(integer=False)
        self.add_row([*terms, (excess, -1)], allowed)
        return excess

    def minimize(
        self,
        objective: Terms,
        until: float,
        *,
        start: Values | None = None,
        fixed: Mapping[int, int] | None = None,
        gap: float = 0.0,
    ) -> Result:
        """Searches until the time `until` for the values with the lowest objective.

        `start` is a known solution, which is returned unless a better one is found. `fixed` gives
        columns that must have a certain value. The search may stop within the relative `gap` of the
        optimum.
        """
        if time.monotonic() >= until:
            return Result(start, -inf, False)
        import highspy

        solver: Any = highspy.Highs()  # type: ignore[no-untyped-call,unused-ignore]
        solver.setOptionValue("output_flag", False)
        solver.passModel(self._build_model(highspy, objective, fixed or {}))
        if start is not None:
            solution = highspy.HighsSolution()
            solution.col_value = start.tolist()
            solver.setSolution(solution)
        solver.setOptionValue("threads", 1)
        solver.setOptionValue("mip_rel_gap", gap)
        solver.setOptionValue("time_limit", max(until - time.monotonic(), 0.001))
        solver.run()
        info, status = solver.getInfo(), solver.getModelStatus()
        finished = status == highspy.HighsModelStatus.kOptimal
        timed_out = status == highspy.HighsModelStatus.kTimeLimit
        bound = info.mip_dual_bound if finished or timed_out else -inf
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return Result(start, bound, False)
        values = np.array(solver.getSolution().col_value)
        values = np.where(self._is_integer, values.round(), values)
        if (
            start is not None
            and evaluate(objective, values) > evaluate(objective, start) - _MIN_IMPROVEMENT
        ):
            values = start
        return Result(values, bound, finished)

    def _build_model(self, highspy: Any, objective: Terms, fixed: Mapping[int, int]) -> Any:
        cost, lower, upper = np.zeros(len(self.upper)), self._lower.copy(), self.upper.copy()
        for column, coefficient in objective:
            cost[column] += coefficient
        for column, value in fixed.items():
            lower[column] = upper[column] = value
        model, kinds = highspy.HighsLp(), highspy.HighsVarType
        model.num_col_, model.num_row_ = len(cost), len(self._rows)
        model.col_cost_, model.col_lower_, model.col_upper_ = cost, lower, upper
        model.row_lower_ = [lower for lower, _ in self._rows]
        model.row_upper_ = [upper for _, upper in self._rows]
        model.integrality_ = [kinds.kInteger if w else kinds.kContinuous for w in self._is_integer]
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_, matrix.index_ = self._starts, self._columns
        matrix.value_ = self._coefficients
        return model
