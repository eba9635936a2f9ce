"""Rankings, which are arithmetic over facts and give a finite result for every row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions import grammar
from serviced_sched.model.expressions.amounts import column_amounts, parse_amount
from serviced_sched.model.expressions.facts import Facts

if TYPE_CHECKING:
    from lark import Tree

_Values: TypeAlias = NDArray[np.float64]
# A number, a name, or operations that are applied to 0 from left to right.
_Term: TypeAlias = float | str | tuple[tuple[str, "_Term"], ...]

_LARGEST = np.finfo(np.float64).max
_OPERATIONS: dict[str, Callable[[_Values, _Values], _Values]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": lambda left, right: np.where(right == 0, 0.0, left / right),
}


@dataclass(frozen=True)
class Ranking:
    names: frozenset[str]
    _term: _Term

    def value(self, facts: Facts) -> NDArray[np.float64]:
        """Returns each row's value.

        A missing or unreadable fact counts as 0, and so does division by 0. A result that overflows
        becomes the largest finite number.
        """
        with np.errstate(all="ignore"):
            return _evaluate(self._term, facts)


@lru_cache(grammar.CACHE_SIZE)
def parse_ranking(text: str) -> Ranking:
    if not text.strip():
        return Ranking(frozenset(), 0.0)
    term = _build_term(grammar.parse(grammar.RANKING, text), text, 0)
    return Ranking(_names(term), term)


def _build_term(tree: "Tree[Any]", text: str, depth: int) -> _Term:
    children: list[Any] = tree.children
    if tree.data == "name":
        return grammar.unquote(children[0])
    if tree.data == "number":
        return _parse_number(children[0], text)
    if tree.data in ("sum", "product"):
        steps = zip(["+", *children[1::2]], children[::2], strict=True)
        return tuple((str(sign), _build_term(part, text, depth)) for sign, part in steps)
    grammar.check_depth(tree, text, depth + 1)
    inner = _build_term(children[1], text, depth + 1)
    return inner if tree.data == "group" else ((str(children[0]), inner),)


def _parse_number(token: Any, text: str) -> float:
    if math.isnan(number := parse_amount(token)):
        raise grammar.syntax_error("write a number or a size, like 4 or 8G", text, token.start_pos)
    if token.endswith("m"):  # it could mean millicores or a size, and no name says which
        digits = token[:-1]
        fix = f"write {float(digits) / 1000:g} for cores, or {digits}M for a size"
        raise grammar.syntax_error(fix, text, token.start_pos)
    return number


def _names(term: _Term) -> frozenset[str]:
    if isinstance(term, tuple):
        return frozenset(name for _, part in term for name in _names(part))
    return frozenset([term] if isinstance(term, str) else [])


def _evaluate(term: _Term, facts: Facts) -> _Values:
    if isinstance(term, float):
        return np.full(len(facts), term)
    total: _Values = np.zeros(len(facts))
    if isinstance(term, str):
        column = facts.column(term)
        return total if column is None else np.nan_to_num(column_amounts(column, term))
    for sign, part in term:
        total = _OPERATIONS[sign](total, _evaluate(part, facts)).clip(-_LARGEST, _LARGEST)
    return total
