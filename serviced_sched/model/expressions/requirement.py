"""Turns the text of a requirement into conditions."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions import grammar
from serviced_sched.model.expressions.amounts import parse_amount
from serviced_sched.model.expressions.conditions import (
    ORDERINGS,
    Comparison,
    Condition,
    Junction,
    Negation,
    OneRow,
)
from serviced_sched.model.expressions.facts import Facts

if TYPE_CHECKING:
    from lark import Tree


@dataclass(frozen=True)
class Requirement:
    names: frozenset[str]
    _condition: Condition

    def holds(self, facts: Facts) -> NDArray[np.bool_]:
        return self._condition.holds(facts)

    def why_not(self, facts: Facts, row: int) -> str:
        """Returns the failing comparisons as typed, with the row's values; empty if none fails."""
        one = OneRow(facts, row)
        return "" if self._condition.holds(one)[0] else self._condition.why_not(one)


@lru_cache(grammar.CACHE_SIZE)
def parse_requirement(text: str) -> Requirement:
    if not text.strip():
        return Requirement(frozenset(), Junction("and", ()))
    condition = _build_condition(grammar.parse(grammar.REQUIREMENT, text), text, 0)
    return Requirement(condition.names, condition)


def _build_condition(tree: "Tree[Any]", text: str, depth: int) -> Condition:
    if tree.data in ("comparison", "membership"):
        return _build_comparison(tree, text)
    grammar.check_depth(tree, text, depth)
    if tree.data == "negation":
        return Negation(
            _source_text(tree, text), _build_condition(tree.children[1], text, depth + 1)
        )
    chain: list[Any] = tree.children[1:-1] if tree.data == "group" else tree.children
    joins = chain[1::2]
    if different := next((join for join in joins if join.type != joins[0].type), None):
        fix = "add brackets to mix 'and' with 'or': write (a and b) or c, or a and (b or c)"
        raise grammar.syntax_error(fix, text, different.start_pos)
    parts = tuple(_build_condition(part, text, depth + 1) for part in chain[::2])
    return Junction(joins[0].type.lower(), parts) if joins else parts[0]


def _build_comparison(tree: "Tree[Any]", text: str) -> Comparison:
    tokens: list[Any] = tree.children
    name, sign = grammar.unquote(tokens[0]), tokens[1]
    operator = {"IN": "=", "NOT": "!="}.get(sign.type) or str(sign).replace("==", "=")
    patterns = tuple(grammar.unquote(t) for t in tokens[2:] if t.type in ("WORD", "QUOTED"))
    numbers = tuple(parse_amount(pattern, name) for pattern in patterns)
    if operator in ORDERINGS and math.isnan(numbers[0]):
        fix = f"put a number or a size after {operator}, like 4 or 8G"
        raise grammar.syntax_error(fix, text, tokens[2].start_pos)
    return Comparison(_source_text(tree, text), name, operator, patterns, numbers)


def _source_text(tree: "Tree[Any]", text: str) -> str:
    """Returns the text of the tree as it was typed, but on one line, as a reason must be."""
    lines = text[tree.meta.start_pos : tree.meta.end_pos].splitlines()
    return " ".join(line.strip() for line in lines)
