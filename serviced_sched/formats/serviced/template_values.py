"""The fields and functions that a template can use: serviced's own, and Go's comparisons."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.template_syntax import CannotExpand
from serviced_sched.model import limits

T = TypeVar("T")

MAX_SPECIAL_INDEXES = 64
_MAX_INTEGER = 2**63
_TEXT_FIELDS = ("Title", "Version", "Description", "ImageID")


@dataclass(frozen=True)
class AnyIndex:
    """Stands for the index, plus an offset, of every instance that needs no special case.

    It compares as greater than any number. It records in `special` the indexes for which that may
    be wrong, so that the template can be run again for each of them.
    """

    special: set[int]
    offset: int = 0

    def mark_special(self, number: int, and_below: bool) -> None:
        index = number - self.offset
        indexes = range(0 if and_below else max(index, 0), index + 1)
        merged = self.special.union(indexes[: MAX_SPECIAL_INDEXES + 1])
        if len(merged) > MAX_SPECIAL_INDEXES:
            raise CannotExpand
        self.special.update(merged)


@dataclass(frozen=True)
class Instance:
    """The value of the dot at the top of a template.

    As in serviced, a parent or a child is seen as its instance 0.
    """

    definition: Definition
    index: int | AnyIndex = 0


def get_field(value: object, name: str) -> object:
    if isinstance(value, dict):
        return value.get(name)
    instance = _require_type(Instance, value)
    definition = instance.definition
    if name in _TEXT_FIELDS:
        return definition.fields.get(name) or ""
    known = {
        "Name": definition.name,
        "InstanceID": instance.index,
        "Instances": definition.counts.initial,
        "RAMCommitment": definition.memory,
        "CPUCommitment": definition.core_percent,
    }
    if name not in known:
        raise CannotExpand
    return known[name]


def is_true(value: object) -> bool:
    return not _equal(value, 0) if isinstance(value, AnyIndex) else bool(value)


def format_value(value: object) -> str | AnyIndex:
    """Formats a value for output.

    An absent value is refused, because Go would put "<no value>" into the user's command.
    """
    if isinstance(value, str | AnyIndex):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    return str(_require_number(value)).removesuffix(".0")


def call_function(name: str, arguments: Sequence[object]) -> object:
    if name not in _FUNCTIONS:
        raise CannotExpand
    function, arity = _FUNCTIONS[name]
    if not arguments or arity not in (None, len(arguments)):
        raise CannotExpand
    return function(*arguments)


def _require_type(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise CannotExpand
    return value


def _require_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise CannotExpand
    if not abs(value) < _MAX_INTEGER:  # also refuses NaN
        raise CannotExpand
    return value


def _require_integer(value: object) -> int:
    number = _require_number(value)
    if number % 1:
        raise CannotExpand
    return int(number)


def _parent(of: object) -> Instance:
    return Instance(_require_type(Definition, _require_type(Instance, of).definition.parent))


def _child(of: object, name: object) -> Instance:
    children = _require_type(Instance, of).definition.children_by_name
    return Instance(_require_type(Definition, children.get(_require_type(str, name))))


def _context(of: object) -> dict[str, object]:
    return _require_type(Instance, of).definition.context


def _context_filter(of: object, prefix: object) -> dict[str, object]:
    start = _require_type(str, prefix)
    _require_type(Instance, of).definition.fields.spend(limits.TEMPLATE_STEPS, len(_context(of)))
    return {k.removeprefix(start): v for k, v in _context(of).items() if k.startswith(start)}


def _plus(left: object, right: object) -> int | AnyIndex:
    if isinstance(right, AnyIndex):
        left, right = right, left
    if isinstance(left, AnyIndex):
        return AnyIndex(left.special, _require_integer(left.offset + _require_integer(right)))
    return _require_integer(left) + _require_integer(right)


def _round_half_up(number: float) -> int:
    """Rounds as serviced does. Python's `round` would take a half to the even neighbour."""
    return math.floor(number + 0.5)


def _make_comparable(left: object, right: object, ordering: bool) -> tuple[Any, Any]:
    if isinstance(left, AnyIndex) and isinstance(right, AnyIndex):
        return left.offset, right.offset
    if isinstance(left, AnyIndex):
        left.mark_special(_require_integer(right), ordering)
        return math.inf, right
    if isinstance(right, AnyIndex):
        right.mark_special(_require_integer(left), ordering)
        return left, math.inf
    if not ordering and (left is None or right is None):
        return left, right
    if isinstance(left, str | bool) and type(left) is type(right):
        return left, right
    return _require_number(left), _require_number(right)


def _equal(left: object, right: object) -> bool:
    return bool(operator.eq(*_make_comparable(left, right, ordering=False)))


def _less(left: object, right: object) -> bool:
    return bool(operator.lt(*_make_comparable(left, right, ordering=True)))


# Each function has its number of arguments. None means one or more.
_FUNCTIONS: dict[str, tuple[Callable[..., object], int | None]] = {
    "parent": (_parent, 1),
    "child": (_child, 2),
    "context": (_context, 1),
    "getContext": (lambda of, key: _context(of).get(_require_type(str, key)), 2),
    "contextFilter": (_context_filter, 2),
    "percentScale": (
        lambda amount, share: _round_half_up(_require_number(amount) * _require_number(share)),
        2,
    ),
    "bytesToMB": (lambda size: _round_half_up(_require_number(size) / 1024**2), 1),
    "uintToInt": (_require_integer, 1),
    "plus": (_plus, 2),
    "each": (lambda count: range(_require_integer(count)), 1),
    "index": (lambda table, key: _require_type(dict, table).get(_require_type(str, key)), 2),
    "eq": (lambda first, *others: any(_equal(first, other) for other in others), None),
    "ne": (lambda left, right: not _equal(left, right), 2),
    "lt": (_less, 2),
    "gt": (lambda left, right: _less(right, left), 2),
    "le": (lambda left, right: not _less(right, left), 2),
    "ge": (lambda left, right: not _less(left, right), 2),
    "not": (lambda value: not is_true(value), 1),
    "and": (lambda *values: next((v for v in values if not is_true(v)), values[-1]), None),
    "or": (lambda *values: next((v for v in values if is_true(v)), values[-1]), None),
}
