"""A parsed document that knows the line of each value, and helpers for reporting problems."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.units import counted

MAX_PROBLEMS = 25  # how many are shown
MAX_PROBLEMS_TO_FIND = 1000  # a reader stops looking after this many
_MAX_MESSAGE = 2000

KeyPath = tuple[str | int, ...]
Fault = tuple[KeyPath, str]  # a path and a message; `Source.error` turns it into a `Problem`

_SIMPLE_KEY = re.compile(r"[\w-]{1,80}")


@dataclass(frozen=True)
class Source:
    tree: object
    name: str = ""  # empty for a document that came from no file
    # This returns the line of the value at a path. If that value is absent, it returns the line of
    # the nearest parent.
    line: Callable[[KeyPath], int] | None = None

    @property
    def title(self) -> str:
        """The location to show for a problem with the whole document."""
        return self.name or "definitions"

    def origin(self, path: KeyPath) -> str:
        """Returns a location like "shop.yaml:12", or the key path if there is no file."""
        return f"{self.name}:{self.line(path)}" if self.line else format_path(path)

    def where(self, path: KeyPath) -> str:
        """Returns a location like "shop.yaml:12: services[0].memory"."""
        origin = self.origin(path)
        return f"{origin}: {format_path(path)}" if self.line and path else origin

    def error(self, faults: Sequence[Fault], total: int = 0) -> BadInput:
        """Returns an error that lists the faults in the order of the file.

        `total` is the number of faults, if there are more than were passed.
        """
        shown = list(faults[:MAX_PROBLEMS])
        if line := self.line:
            shown.sort(key=lambda fault: line(fault[0]))
        problems = [Problem(message, self.where(path)) for path, message in shown]
        return combine_problems(problems, max(total, len(faults)))


def combine_problems(problems: Sequence[Problem], total: int = 0) -> BadInput:
    """Returns an error with the first MAX_PROBLEMS problems, and a count of the rest."""
    shown = [
        replace(p, message=shorten(p.message), where=shorten(p.where))
        for p in problems[:MAX_PROBLEMS]
    ]
    total = max(total, len(problems))
    if hidden := total - len(shown):
        about = "at least " if total >= MAX_PROBLEMS_TO_FIND else ""
        shown.append(Problem(f"and {about}{counted(hidden, 'more problem')}"))
    return BadInput(*shown)


def shorten(message: str) -> str:
    """Shortens a long message in the middle.

    A message may quote a value of any length. Its start says what is wrong, and its end the fix.
    """
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]}...{message[-half:]}"


def format_path(path: KeyPath) -> str:
    steps = (
        f".{step}" if isinstance(step, str) and _SIMPLE_KEY.fullmatch(step) else f"[{quote(step)}]"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def quote(value: str | int) -> str:
    """Formats a user's value for a message: escaped, and shortened if it is long."""
    shown = repr(value)
    return shown if len(shown) <= 80 else f"{shown[:76]}...{shown[-1]}"


def explain_repeated_key(key: str, first_line: int) -> str:
    return f"{quote(key)} is given twice, first on line {first_line}; keep one"
