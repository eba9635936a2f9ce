"""Reads input within the size limits, and refuses what is too large before it is parsed."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from glob import glob
from pathlib import Path
from typing import BinaryIO

from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, did_you_mean
from serviced_sched.model.limits import Allowance

_CHUNK_SIZE = 1024**2

STANDARD_INPUT = Path("-")

_substitutes: ContextVar[Mapping[Path, str] | None] = ContextVar("substitutes", default=None)


@contextmanager
def substitute_texts(texts: Mapping[Path, str]) -> Iterator[None]:
    """Makes `read_text` return these texts for the files at these resolved paths.

    An edit can then be tried without writing it, even in a file that another one includes.
    """
    token = _substitutes.set(texts)
    try:
        yield
    finally:
        _substitutes.reset(token)


def _read_stream(stream: BinaryIO, name: str, allowance: Allowance) -> bytearray:
    """Reads in chunks, because a pipe or a device has no known size and may never end."""
    data = bytearray()
    while chunk := stream.read(_CHUNK_SIZE):
        allowance.spend(limits.INPUT_SIZE, len(chunk), name)
        data += chunk
    return data


def read_file(path: Path, allowance: Allowance) -> bytearray:
    with path.open("rb") as file:
        return _read_stream(file, str(path), allowance)


def display_name(path: Path) -> str:
    return "<stdin>" if path == STANDARD_INPUT else str(path)


def read_text(path: Path, allowance: Allowance) -> str:
    """Returns the UTF-8 text of a file or of standard input. Raises BadInput."""
    name = display_name(path)
    if (texts := _substitutes.get()) and path.resolve() in texts:
        return texts[path.resolve()]
    try:
        text = _read_bytes(path, allowance).decode("utf-8-sig")
    except OSError as error:
        problem = (
            f"cannot be read: {error.strerror}{_suggest_file_name(path) or '; check the path'}"
        )
        raise BadInput(Problem(problem, name)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(Problem("is not UTF-8 text; save it as UTF-8", f"{name}:{line}")) from None
    check_text_size(text, name, allowance)
    return text


def _read_bytes(path: Path, allowance: Allowance) -> bytearray:
    if path == STANDARD_INPUT:
        return _read_stream(sys.stdin.buffer, display_name(path), allowance)
    return read_file(path, allowance)


def _suggest_file_name(path: Path) -> str:
    """Returns a hint that names a similar file in the same folder, or "".

    Names are first compared without their suffix, which makes any two short names look alike.
    """
    others = glob("*", root_dir=path.parent)  # noqa: PTH207 (never raises)
    alike = [other for other in others if did_you_mean(path.stem, [Path(other).stem])]
    return "" if path.name in others else did_you_mean(path.name, alike)


def check_text_size(text: str, name: str, allowance: Allowance) -> None:
    """Counts the text's lines, brackets and values against the limits, without parsing it.

    A parsed value takes up to a hundred times the memory of its text, so the count comes first.
    Punctuation inside quotes counts too. That keeps the count fast, and no real file comes near the
    limits.
    """
    allowance.spend(limits.LINES, max(text.count("\n"), text.count("\r")), name)
    allowance.spend(limits.CONTAINERS, text.count("{") + text.count("["), name)
    # A value in brackets can have both a comma and a colon, so the two counts are not added.
    in_blocks = sum(text.count(mark + after) for mark in "-:" for after in " \n\r")
    allowance.spend(limits.VALUES, max(text.count(",") + text.count("|"), in_blocks), name)


def count_values_by_depth(value: object) -> Iterator[int]:
    """Yields the number of values at each level of nested maps and lists."""
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list | tuple)]:
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
        yield len(level)


def check_depth(value: object, name: str) -> None:
    for depth, _ in enumerate(count_values_by_depth(value), 1):
        limits.DEPTH.check(depth, name)
