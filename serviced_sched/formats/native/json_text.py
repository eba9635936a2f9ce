"""Parses JSON. Numbers stay as the text that was typed, and repeated keys are refused."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

from serviced_sched.formats.input import check_depth
from serviced_sched.formats.native.source import (
    MAX_PROBLEMS,
    KeyPath,
    Source,
    combine_problems,
    explain_repeated_key,
    format_path,
)
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_TOKEN_START = re.compile(r"[^\s,:]")


def parse_json(text: str, name: str) -> Source:
    repeats = False

    def as_map(pairs: list[tuple[str, object]]) -> dict[str, object]:
        nonlocal repeats
        result = dict(pairs)
        repeats |= len(result) < len(pairs)
        return result

    lines = _LineFinder(text)
    try:
        tree = json.loads(
            text, object_pairs_hook=as_map, parse_int=str, parse_float=str, parse_constant=str
        )
        check_depth(tree, name)
        if repeats:
            raise combine_problems(
                list(islice(lines.find_repeated_keys(name, lines.start, ()), MAX_PROBLEMS))
            )
    except json.JSONDecodeError as error:
        message = (
            f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}; "
            "check quotes, brackets and commas (JSON has no comments or trailing commas)"
        )
        raise BadInput(Problem(message, f"{name}:{error.lineno}")) from None
    except RecursionError:
        raise BadInput(Problem(limits.DEPTH.refusal, name)) from None
    return Source(tree, name, lines.line)


class _LineFinder:
    """Finds the lines of values in valid JSON.

    It parses only the parts that it is asked about, so a large file costs little.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._known: dict[int, dict[str | int, tuple[int, int]]] = {}
        self.start = self._skip_separators(0)

    def line(self, path: KeyPath) -> int:
        key_at = value_at = self.start
        for step in path:
            if value_at not in self._known:
                self._known[value_at] = dict(self._members(value_at))
            if step not in self._known[value_at]:
                break
            key_at, value_at = self._known[value_at][step]
        return self._line_at(key_at)

    def find_repeated_keys(self, name: str, offset: int, path: KeyPath) -> Iterator[Problem]:
        first: dict[str | int, int] = {}
        for step, (key_at, value_at) in self._members(offset):
            if first.setdefault(step, key_at) != key_at:
                where = f"{name}:{self._line_at(key_at)}: {format_path((*path, step))}"
                yield Problem(explain_repeated_key(str(step), self._line_at(first[step])), where)
            yield from self.find_repeated_keys(name, value_at, (*path, step))

    def _members(self, offset: int) -> Iterator[tuple[str | int, tuple[int, int]]]:
        """Yields each key or index of the value at an offset, and where its key and value start."""
        opener = self._text[offset]
        if opener not in "{[":
            return
        offset = self._skip_separators(offset + 1)
        for position in count():
            if self._text[offset] in "}]":
                return
            key_at = offset
            step, offset = self._decode_at(offset) if opener == "{" else (position, offset)
            yield step, (key_at, offset)
            _, offset = self._decode_at(offset)

    def _decode_at(self, offset: int) -> tuple[Any, int]:
        value, end = _DECODER.raw_decode(self._text, offset)
        return value, self._skip_separators(end)

    def _skip_separators(self, offset: int) -> int:
        found = _TOKEN_START.search(self._text, offset)
        return found.start() if found else offset

    def _line_at(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self._text)]
