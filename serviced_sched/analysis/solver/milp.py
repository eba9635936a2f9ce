"""An integer program, and its lexicographic solution by HiGHS."""

import time
from collections.abc import Iterable, Mapping, Sequence
from math import gcd, inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Terms: TypeAlias = list[tuple[int, float]]  # column, coefficient
Values: TypeAlias = NDArray[np.float64]

# HiGHS takes 1e-6 off a whole number for whole. Times a coefficient below this, that is no unit.
_BASE = 2**12
_SLACK = 1e-6


class TooLarge(Exception):
    """The program cannot be built, let alone solved, in the time allowed."""


class Result(NamedTuple):
    values: Values | None
    bound: float  # no solution has a lower objective
    finished: bool


def ones(columns: Iterable[int], coefficient: float = 1) -> Terms:
    return [(column, coefficient) for column in columns]


def value_of(terms: Terms, values: Values) -> float:
    return float(sum(values[column] * coefficient for column, coefficient in terms))


class Program:
    def __init__(self, deadline: float, max_entries: int) -> None:
        self.upper: list[float] = []
        self._lower: list[float] = []
        self._whole: list[bool] = []
        self._rows: list[tuple[float, float]] = []
        self._starts = [0]
        self._columns: list[int] = []
        self._coefficients: list[float] = []
        self._deadline, self._max_entries = deadline, max_entries

    def column(self, upper: float = inf, lower: float = 0, *, whole: bool = True) -> int:
        self.upper.append(upper)
        self._lower.append(lower)
        self._whole.append(whole)
        return len(self.upper) - 1

    def most(self, columns: Iterable[int]) -> float:
        return sum(self.upper[column] for column in columns)

    def row(self, terms: Terms, upper: float = inf, lower: float = -inf) -> None:
        if len(self._columns) > self._max_entries or time.monotonic() > self._deadline:
            raise TooLarge
        self.keep(terms, upper, lower)

    def keep(self, terms: Terms, upper: float, lower: float = -inf) -> None:
        """A row that is added however late it is."""
        merged: dict[int, float] = {}
        for column, coefficient in terms:
            merged[column] = merged.get(column, 0) + coefficient
        self._columns += merged
        self._coefficients += merged.values()
        self._starts.append(len(self._columns))
        self._rows.append((lower, upper))

    def capacity(self, sizes: Mapping[int, int], free: int) -> None:
        """Exact to the byte: large sizes are added digit by digit, with a carry."""
        sizes, free = {column: size for column, size in sizes.items() if size}, max(free, 0)
        if sum(size * int(self.upper[column]) for column, size in sizes.items()) <= free:
            return
        unit = gcd(*sizes.values())
        sizes, free = {column: size // unit for column, size in sizes.items()}, free // unit
        if max(sizes.values()) <= _BASE:
            self.row(list(sizes.items()), free)
            return
        carry = self.column(self.most(sizes))
        self.row([*((c, size % _BASE) for c, size in sizes.items()), (carry, -_BASE)], free % _BASE)
        self.capacity({c: size // _BASE for c, size in sizes.items()} | {carry: 1}, free // _BASE)

    def switch(self, columns: Sequence[int]) -> int:
        """A column that is 1 if any of these is above 0."""
        switch = self.column(1)
        self.row([*ones(columns), (switch, -self.most(columns))], 0)
        return switch

    def excess(self, terms: Terms, allowed: float) -> int:
        """A column that is at least the amount by which the terms pass what is allowed."""
        excess = self.column(whole=False)
        self.row([*terms, (excess, -1)], allowed)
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
        if time.monotonic() >= until:
            return Result(start, -inf, False)
        import highspy

        solver: Any = highspy.Highs()  # type: ignore[no-untyped-call,unused-ignore]
        solver.setOptionValue("output_flag", False)
        solver.passModel(self._model(highspy, objective, fixed or {}))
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
        values = np.where(self._whole, values.round(), values)
        if start is not None and value_of(objective, values) > value_of(objective, start) - _SLACK:
            values = start
        return Result(values, bound, finished)

    def _model(self, highspy: Any, objective: Terms, fixed: Mapping[int, int]) -> Any:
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
        model.integrality_ = [kinds.kInteger if w else kinds.kContinuous for w in self._whole]
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_, matrix.index_ = self._starts, self._columns
        matrix.value_ = self._coefficients
        return model
