"""A parsed document that can say where each of its values was written."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.units import counted

MAX_PROBLEMS = 25
MAX_SOUGHT = 1000  # problems, after which a reader looks for no more
_MAX_MESSAGE = 2000

KeyPath = tuple[str | int, ...]
Fault = tuple[KeyPath, str]

_SIMPLE_KEY = re.compile(r"[\w-]{1,80}")


@dataclass(frozen=True)
class Source:
    tree: object
    name: str = ""  # empty for a document that came from no file
    # The line of the value at a path or, where it is absent, of the nearest one around it.
    line: Callable[[KeyPath], int] | None = None

    @property
    def title(self) -> str:
        """For a fault of the whole."""
        return self.name or "definitions"

    def origin(self, path: KeyPath) -> str:
        """As in "shop.yaml:12", or the key path where there is no file."""
        return f"{self.name}:{self.line(path)}" if self.line else format_path(path)

    def where(self, path: KeyPath) -> str:
        origin = self.origin(path)
        return f"{origin}: {format_path(path)}" if self.line and path else origin

    def refusal(self, faults: Sequence[Fault], total: int = 0) -> BadInput:
        """The faults in the order of the file. `total` counts any that were not passed too."""
        shown = list(faults[:MAX_PROBLEMS])
        if line := self.line:
            shown.sort(key=lambda fault: line(fault[0]))
        problems = [Problem(message, self.where(path)) for path, message in shown]
        return capped(problems, max(total, len(faults)))


def capped(problems: Sequence[Problem], total: int = 0) -> BadInput:
    shown = [
        replace(p, message=cut(p.message), where=cut(p.where)) for p in problems[:MAX_PROBLEMS]
    ]
    total = max(total, len(problems))
    if hidden := total - len(shown):
        about = "at least " * (total >= MAX_SOUGHT)
        shown.append(Problem(f"and {about}{counted(hidden, 'more problem')}"))
    return BadInput(*shown)


def cut(message: str) -> str:
    """It may quote a value of any length. Its start says what is wrong, and its end the fix."""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]}...{message[-half:]}"


def format_path(path: KeyPath) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and _SIMPLE_KEY.fullmatch(step) else f"[{quoted(step)}]"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def quoted(value: str | int) -> str:
    """A user's value as it is shown in a message: escaped, and cut if it is long."""
    shown = repr(value)
    return shown if len(shown) <= 80 else f"{shown[:76]}...{shown[-1]}"


def repeated_key(key: str, first_line: int) -> str:
    return f"{quoted(key)} is given twice, first on line {first_line}; keep one"
