"""The ports and virtual addresses of imports, which may depend on an instance's index."""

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
    """None if it is no port for this index, as when an offset takes it past the highest."""
    text = fill(str(port), index).strip()
    return int(text) if _PORT.fullmatch(text) and 0 < int(text) <= _MAX_PORT else None


def address_at(address: str, index: int) -> tuple[str, int] | None:
    """The name, in lower case, and the port. None if it is no address for this index."""
    name, _, port = fill(address, index).strip().lower().rpartition(":")
    number = port_at(port, index)
    return (name, number) if number and _NAME.fullmatch(name) else None


def parse_port(text: str) -> IndexedPort:
    if len(text) > _MAX_TEXT or not all(port_at(text, index) for index in _samples(text)):
        raise ValueError(f"is not a port from 1 to {_MAX_PORT}, or a form like @{{index+2181}}")
    return int(text) if _PORT.fullmatch(text.strip()) else text.strip()


def parse_address(text: str) -> str:
    if len(text) > _MAX_TEXT or not all(address_at(text, index) for index in _samples(text)):
        raise ValueError("is not a host name and a port, like db:3306 or zk@{index+1}:2181")
    return text.strip()


def _samples(text: str) -> Iterator[int]:
    """An index for each case of the text, and the lowest one that has no case."""
    cases = {int(index) for index in _CASE.findall(text)}
    yield from cases
    yield min(set(range(len(cases) + 1)) - cases)
