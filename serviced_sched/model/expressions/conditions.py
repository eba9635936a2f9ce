"""The parts of a requirement: each says which rows meet it, and why a row does not."""

import operator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions.amounts import column_amounts, format_amount
from serviced_sched.model.expressions.facts import Column, Facts, Texts

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class OneRow:
    """One row of a table of facts.

    Without it, explaining each host would compare the labels of every host again.
    """

    def __init__(self, facts: Facts, row: int) -> None:
        self._facts, self._row = facts, row

    def __len__(self) -> int:
        return 1

    def column(self, name: str) -> Column | None:
        column = self._facts.column(name)
        if isinstance(column, Texts):
            return Texts([column.values[column.codes[self._row]]])
        return None if column is None else column[[self._row]]

    def value(self, name: str) -> str | float | None:
        column = self.column(name)
        if isinstance(column, Texts):
            return column.values[int(column.codes[0])]
        return None if column is None else float(column[0])

    def describe(self, name: str, named: bool = False) -> str:
        value = self.value(name)
        if value is None:
            return f"no label {name.removeprefix('labels.')}"
        shown = format_amount(value, name) if isinstance(value, float) else value or '""'
        return f"{name} {shown}" if named else shown


@dataclass(frozen=True)
class Comparison:
    text: str
    name: str
    operator: str  # an ordering, @>, = or !=; `in` is = with several values
    patterns: tuple[str, ...]
    numbers: tuple[float, ...]  # the same values as amounts, or NaN

    @property
    def names(self) -> frozenset[str]:
        return frozenset([self.name])

    def holds(self, facts: Facts) -> NDArray[np.bool_]:
        column = facts.column(self.name)
        met: NDArray[np.bool_]
        if column is None:
            met = np.zeros(len(facts), bool)
        elif compare := ORDERINGS.get(self.operator):
            met = compare(column_amounts(column, self.name), self.numbers[0])
        elif isinstance(column, Texts):
            met = np.array([self._matches(text) for text in column.values])[column.codes]
        else:
            met = np.isin(column, self.numbers) | ("*" in self.patterns)
        return ~met if self.operator == "!=" else met

    def _matches(self, text: str | None) -> bool:
        if text is None:
            return False
        parts = [part.strip() for part in text.split(",")] if self.operator == "@>" else [text]
        return any(
            part == pattern or fnmatchcase(part, pattern)
            for part in parts
            for pattern in self.patterns
        )

    def why_not(self, row: OneRow, nested: bool = False) -> str:
        actual, value, bound = row.describe(self.name), row.value(self.name), self.numbers[0]
        # Rounding must not produce "memory >= 8G (it has 8G)".
        if (
            isinstance(value, float)
            and abs(value - bound) > 0
            and actual == format_amount(bound, self.name)
        ):
            actual = f"just {'under' if value < bound else 'over'} {actual}"
        return f"{self.text} (it has {actual})"


@dataclass(frozen=True)
class Negation:
    text: str
    inner: "Condition"

    @property
    def names(self) -> frozenset[str]:
        return self.inner.names

    def holds(self, facts: Facts) -> NDArray[np.bool_]:
        return ~self.inner.holds(facts)

    def why_not(self, row: OneRow, nested: bool = False) -> str:
        names = sorted(self.names)
        actual = ", ".join(row.describe(name, named=len(names) > 1) for name in names)
        return f"{self.text} (it has {actual})"


@dataclass(frozen=True)
class Junction:
    word: str  # "and" or "or"
    parts: tuple["Condition", ...]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for part in self.parts for name in part.names)

    def holds(self, facts: Facts) -> NDArray[np.bool_]:
        join = operator.and_ if self.word == "and" else operator.or_
        met = np.full(len(facts), self.word == "and")
        for part in self.parts:
            met = join(met, part.holds(facts))
        return met

    def why_not(self, row: OneRow, nested: bool = False) -> str:
        failing = [part for part in self.parts if not part.holds(row)[0]]
        several = len(failing) > 1
        text = f" {self.word} ".join(part.why_not(row, nested or several) for part in failing)
        return f"({text})" if nested and several else text


Condition: TypeAlias = Comparison | Negation | Junction
