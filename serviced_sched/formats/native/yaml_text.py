"""Parses YAML into maps, lists, text and None.

Scalars stay as they were typed, and the schema decides what each one means. PyYAML's own loaders
would read `no` as False, `22:22` as 1342 and `1.10` as 1.1, and would drop repeated keys.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import yaml

from serviced_sched.formats.native.source import (
    MAX_PROBLEMS_TO_FIND,
    KeyPath,
    Source,
    combine_problems,
    explain_repeated_key,
    format_path,
)
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

# Aliases may add this much to a document: about a million values, or 50 MB of text.
MAX_EXPANSION = 50_000_000
_VALUE_WEIGHT = 50  # a value's weight is this, plus the length of its text

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = frozenset(
    _TAG_PREFIX + name for name in ("str", "int", "float", "bool", "null", "map", "seq")
)
RESET = "!reset"
_MERGE_TAGS = (RESET, "!override")
LINE_END = re.compile("\r\n?|[\n\x85\u2028\u2029]")  # as YAML counts lines
_TAB_FIRST = re.compile(" *\t")
_QUOTE_IT = "if this is text, put it in quotes"


@dataclass(frozen=True, slots=True)
class Tagged:
    """A value with one of Compose's tags, which say how it is merged with an earlier file's."""

    tag: str
    value: object


def parse_yaml(
    text: str,
    name: str,
    if_empty: object = None,
    allows_tags: Callable[[object], bool] = lambda _: False,
) -> Source:
    """Parses one YAML document. Raises BadInput.

    `if_empty` stands in for an empty document. `allows_tags` gets the parsed tree, and says whether
    it may hold `Tagged` values.
    """
    builder = _TreeBuilder(name)
    try:
        builder.read(text)
    except yaml.MarkedYAMLError as error:
        builder.problems.append(_explain_syntax_error(error, text, name))
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        message = "holds a control character; remove it, and save the file as UTF-8"
        builder.problems.append(Problem(message, f"{name}:{line}"))
    if builder.merge_tags and not builder.problems and not allows_tags(builder.tree):
        builder.problems += builder.merge_tags
    if builder.problems:
        raise combine_problems(builder.problems)
    tree = if_empty if builder.tree is None else builder.tree
    if tree is None:
        raise BadInput(Problem("is empty; a definition file starts like `services:`", name))
    return Source(tree, name, builder.line)


def _explain_syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> Problem:
    index = error.problem_mark.line if error.problem_mark else 0
    # libyaml looks ahead, so it can reach its own limit on nesting before the builder reaches ours.
    # Its errors have no code, and this one has no type of its own, so only the text identifies it.
    if "nesting depth" in str(error.problem):
        return Problem(limits.DEPTH.refusal, f"{name}:{index + 1}")
    above = next(islice(LINE_END.finditer(text), index - 1, None), None) if index else None
    message = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != index:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if _TAB_FIRST.match(text, above.end() if above else 0):
        message += "; indent with spaces, not tabs"
    elif "\xa0" in text:
        first = text.count("\n", 0, text.index("\xa0")) + 1
        message += f"; check the indentation, and the no-break space on line {first}"
    else:
        message += "; check indentation, brackets and quotes, and quote text that holds `: `"
    return Problem(message, f"{name}:{index + 1}")


@dataclass(slots=True)
class _OpenCollection:
    """A map or list whose end has not been read yet."""

    value: dict[str, Any] | list[Any]
    line: int
    anchor: str | None
    weight_before: int
    tag: str | None
    lines: dict[str | int, int] = field(default_factory=dict)
    key: str | None = None  # a key whose value has not been read yet
    key_line: int = 0
    merging: bool = False  # that key is `<<`
    merged_at: int = 0
    inherited: set[str] = field(default_factory=set)  # merged keys; the map may override them


class _TreeBuilder:
    """Builds the tree from the parser's events. It does not recurse, so no input can crash it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tree: object = None
        self.problems: list[Problem] = []
        self.merge_tags: list[Problem] = []  # reported unless the format allows these tags
        self._first_line = 1
        self._lines: dict[int, dict[str | int, int]] = {}  # by the id of a map or list
        self._anchors: dict[str, tuple[object, int]] = {}  # each anchor's value and weight
        self._open: list[_OpenCollection] = []
        self._weight = 0
        self._expansion = 0
        self._values = 0

    def line(self, path: KeyPath) -> int:
        value: Any = self.tree
        line = self._first_line
        for step in path:
            value = value.value if isinstance(value, Tagged) else value
            if not isinstance(value, dict | list) or step not in self._lines[id(value)]:
                break
            line, value = self._lines[id(value)][step], value[step]  # type: ignore[index]
        return line

    def read(self, text: str) -> None:
        next_event: Any = yaml.CSafeLoader(text).get_event
        while event := next_event():
            kind = type(event)
            if kind is yaml.ScalarEvent:
                self._on_scalar(event)
            elif kind is yaml.MappingStartEvent:
                self._on_collection_start(event, {})
            elif kind is yaml.SequenceStartEvent:
                self._on_collection_start(event, [])
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                self._on_collection_end()
            elif kind is yaml.AliasEvent:
                self._on_alias(event)

    def _on_scalar(self, event: Any) -> None:
        text, line = event.value, event.start_mark.line + 1
        plain = not event.style and not event.tag
        value: object = None if plain and text in _NULLS else text
        if event.tag:
            self._check_tag(event.tag, line)
            value = None if event.tag == _TAG_PREFIX + "null" else text
            if event.tag in _MERGE_TAGS:
                value = Tagged(event.tag, None if not event.style and text in _NULLS else text)
        weight = _VALUE_WEIGHT + len(text)
        self._weight += weight
        if event.anchor:
            self._anchors[event.anchor] = value, weight
        parent = self._open[-1] if self._open else None
        if parent and parent.key is None and type(parent.value) is dict:
            parent.key, parent.key_line, parent.merging = text, line, plain and text == "<<"
        else:
            self._add(value, line)

    def _on_collection_start(self, event: Any, value: dict[str, Any] | list[Any]) -> None:
        line = event.start_mark.line + 1
        if event.tag:
            self._check_tag(event.tag, line)
        if len(self._open) == limits.DEPTH.most:
            raise self._fatal_error(line, limits.DEPTH.refusal)
        if len(self._lines) + len(self._open) == limits.CONTAINERS.most:
            raise self._fatal_error(line, limits.CONTAINERS.refusal)
        self._open.append(_OpenCollection(value, line, event.anchor, self._weight, event.tag))
        self._weight += _VALUE_WEIGHT

    def _on_collection_end(self) -> None:
        done = self._open.pop()
        self._lines[id(done.value)] = done.lines
        value = Tagged(done.tag, done.value) if done.tag in _MERGE_TAGS else done.value
        if done.anchor:
            self._anchors[done.anchor] = value, self._weight - done.weight_before
        self._add(value, done.line)

    def _on_alias(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} needs a complete &{event.anchor} above it; {_QUOTE_IT}"
            raise self._fatal_error(line, message)
        value, weight = self._anchors[event.anchor]
        self._weight += weight
        self._expansion += weight
        if self._expansion > MAX_EXPANSION:
            raise self._fatal_error(line, "aliases make this file too large; use fewer of them")
        self._add(value, line)

    def _add(self, value: object, line: int) -> None:
        self._values += 1
        if self._values > limits.VALUES.most:
            raise self._fatal_error(line, limits.VALUES.refusal)
        if not self._open:
            self._add_document(value, line)
            return
        parent = self._open[-1]
        if isinstance(parent.value, list):
            parent.lines[len(parent.value)] = line
            parent.value.append(value)
        elif parent.key is None:
            if not isinstance(value, str):
                raise self._fatal_error(line, f"a map or list cannot be a key; {_QUOTE_IT}")
            parent.key, parent.key_line, parent.merging = value, line, False
        else:
            if parent.merging:
                self._merge(parent, parent.value, value)
            elif parent.key in parent.value and parent.key not in parent.inherited:
                message = explain_repeated_key(parent.key, parent.lines[parent.key])
                self._add_problem(parent.key_line, message)
            else:
                parent.value[parent.key] = value
                parent.lines[parent.key] = parent.key_line
                parent.inherited.discard(parent.key)
            parent.key = None

    def _merge(self, parent: _OpenCollection, into: dict[str, Any], value: object) -> None:
        """A map's own keys win over merged ones, and an earlier merged map over a later one."""
        if parent.merged_at:
            message = explain_repeated_key("<<", parent.merged_at) + ", as in `<<: [*one, *two]`"
            self._add_problem(parent.key_line, message)
        parent.merged_at = parent.key_line
        for other in value if isinstance(value, list) else [value]:
            if not isinstance(other, dict):
                self._add_problem(parent.key_line, "only maps can be merged, as in `<<: *defaults`")
                continue
            fresh = [key for key in other if key not in into]
            into.update((key, other[key]) for key in fresh)
            parent.lines.update((key, self._lines[id(other)][key]) for key in fresh)
            parent.inherited.update(fresh)

    def _add_document(self, value: object, line: int) -> None:
        if value is None:  # a stray `---`
            return
        if self.tree is not None:
            raise self._fatal_error(
                line, "a second YAML document starts here; use one file for each"
            )
        self.tree, self._first_line = value, line

    def _check_tag(self, tag: str, line: int) -> None:
        if tag not in _TAGS:
            shown = tag.replace(_TAG_PREFIX, "!!")
            message = f"the YAML tag {shown} is not supported; {_QUOTE_IT}"
            if tag not in _MERGE_TAGS:
                self._add_problem(line, message)
            elif len(self.merge_tags) < MAX_PROBLEMS_TO_FIND:
                self.merge_tags.append(self._make_problem(line, message))

    def _make_problem(self, line: int, message: str) -> Problem:
        steps = (len(o.value) if isinstance(o.value, list) else o.key for o in self._open)
        path = format_path(tuple(step for step in steps if step is not None)[:8])
        return Problem(message, f"{self.name}:{line}: {path}".removesuffix(": "))

    def _add_problem(self, line: int, message: str) -> None:
        self.problems.append(self._make_problem(line, message))
        if len(self.problems) == MAX_PROBLEMS_TO_FIND:
            raise combine_problems(self.problems)

    def _fatal_error(self, line: int, message: str) -> BadInput:
        self._add_problem(line, message)
        return combine_problems(self.problems)
