"""Parses the ports and virtual addresses of imports, which may depend on an instance's index."""

import re
from collections.abc import Iterator

from serviced_sched.model.imports import IndexedPort
from serviced_sched.model.placeholders import fill

_MAX_PORT = 65535
_MAX_TEXT = 2000
_PORT = re.compile(r"[0-9]{1,5}")
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_NAME = re.compile(rf"(?![0-9.]+$|localhost$)(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*")
_CASE = re.compile(r"@\{case ([0-9]{1,19})\}")


def port_at(port: IndexedPort, index: int) -> int | None:
    """Returns the port for this index, or None if it is invalid, as when an offset is too large."""
    text = fill(str(port), index).strip()
    return int(text) if _PORT.fullmatch(text) and 0 < int(text) <= _MAX_PORT else None


def address_at(address: str, index: int) -> tuple[str, int] | None:
    """Returns the lower-case name and the port for this index, or None if they are invalid."""
    name, _, port = fill(address, index).strip().lower().rpartition(":")
    number = port_at(port, index)
    return (name, number) if number and _NAME.fullmatch(name) else None


def parse_port(text: str) -> IndexedPort:
    if len(text) > _MAX_TEXT or not all(port_at(text, index) for index in _sample_indexes(text)):
        raise ValueError(f"is not a port from 1 to {_MAX_PORT}, or a form like @{{index+2181}}")
    return int(text) if _PORT.fullmatch(text.strip()) else text.strip()


def parse_address(text: str) -> str:
    if len(text) > _MAX_TEXT or not all(address_at(text, index) for index in _sample_indexes(text)):
        raise ValueError("is not a host name and a port, like db:3306 or zk@{index+1}:2181")
    return text.strip()


def _sample_indexes(text: str) -> Iterator[int]:
    """Yields the index of each case in the text, and the lowest index that has no case."""
    cases = {int(index) for index in _CASE.findall(text)}
    yield from cases
    yield min(set(range(len(cases) + 1)) - cases)
