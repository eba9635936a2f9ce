"""Refuses what is too large to read, before reading it costs much."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from serviced_sched.model import limits
from serviced_sched.model.limits import Allowance

_CHUNK = 1024**2


def read_stream(stream: BinaryIO, name: str, allowance: Allowance) -> bytearray:
    """In pieces, since a pipe or a device has no size to ask for, and may never end."""
    data = bytearray()
    while chunk := stream.read(_CHUNK):
        allowance.spend(limits.INPUT_SIZE, len(chunk), name)
        data += chunk
    return data


def read_file(path: Path, allowance: Allowance) -> bytearray:
    with path.open("rb") as file:
        return read_stream(file, str(path), allowance)


def check_text(text: str, name: str, allowance: Allowance) -> None:
    """Parsed, a value takes up to a hundred times the room of its text, so it is counted first.

    Marks inside quotes count too. That is quick, and no real file comes near.
    """
    allowance.spend(limits.LINES, max(text.count("\n"), text.count("\r")), name)
    allowance.spend(limits.CONTAINERS, text.count("{") + text.count("["), name)
    # A value in brackets can have both a comma and a colon, so the two counts are not added.
    in_blocks = sum(text.count(mark + after) for mark in "-:" for after in " \n\r")
    allowance.spend(limits.VALUES, max(text.count(",") + text.count("|"), in_blocks), name)


def level_sizes(value: object) -> Iterator[int]:
    """How many values it holds at each depth, for as long as there are maps or lists."""
    level = [value]
    while holders := [each for each in level if isinstance(each, dict | list | tuple)]:
        level = []
        for holder in holders:
            level += holder.values() if isinstance(holder, dict) else holder
        yield len(level)


def check_depth(value: object, name: str) -> None:
    for depth, _ in enumerate(level_sizes(value), 1):
        limits.DEPTH.check(depth, name)
