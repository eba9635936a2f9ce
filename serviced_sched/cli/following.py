"""Asking an agent again and again, and showing its answers, until something has ended."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Literal, NamedTuple

import typer

from serviced_sched.cli.output import printable
from serviced_sched.client import Client, Unreachable

_POLL_INTERVAL = 0.2
_MAX_LIVE_LINES = 20
_MIN_ANSWER_TIME = 5.0
_MARKS = {"done": ("✓ ", "green"), "failed": ("✗ ", "red"), "note": ("  ", "")}


class Line(NamedTuple):
    subject: str  # stays the same as the text changes
    text: str
    state: Literal["waiting", "done", "failed", "note"]


def follow(
    client: Client,
    look: Callable[[Client], Sequence[Line]],
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
) -> Sequence[Line] | None:
    """The last lines, once none waits or the time is up. It rides out a brief outage."""
    deadline = time.monotonic() + timeout
    client = copy(client)  # shares its connections, but has a timeout of its own
    with _display() as display:
        while True:
            expired = time.monotonic() >= deadline
            # An agent that hangs must not hold the wait far past its deadline.
            client.timeout = max(deadline - time.monotonic(), _MIN_ANSWER_TIME)
            try:
                lines = [line._replace(text=printable(line.text)) for line in look(client)]
            except Unreachable:
                if time.monotonic() >= deadline:
                    raise
            else:
                display(lines)
                if expired or all(line.state != "waiting" for line in lines):
                    return lines
            if give_up():
                return None
            time.sleep(_POLL_INTERVAL)


def too_late(timeout: float, lines: Sequence[Line]) -> str:
    left = (line.text for line in lines if line.state in ("waiting", "note"))
    return "\n  ".join([f"not done after {timeout:g} s:", *left])


@contextmanager
def _display() -> Iterator[Callable[[Sequence[Line]], None]]:
    """Lines that update in place on a terminal; elsewhere, a line for each change."""
    if not sys.stderr.isatty():
        shown: dict[str, str] = {}

        def print_news(lines: Sequence[Line]) -> None:
            for line in lines:
                if shown.get(line.subject) != line.text:
                    shown[line.subject] = line.text
                    typer.echo(line.text, err=True)

        yield print_news
        return

    from rich.console import Console, Group
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinners: dict[str, Spinner] = {}

    def draw(line: Line) -> Text | Spinner:
        if line.state != "waiting":
            return Text.assemble(_MARKS[line.state], line.text)
        spinner = spinners.setdefault(line.subject, Spinner("dots"))
        spinner.update(text=Text(line.text))
        return spinner

    with Live(console=Console(stderr=True)) as live:

        def redraw(lines: Sequence[Line]) -> None:
            if len(lines) <= _MAX_LIVE_LINES:
                live.update(Group(*map(draw, lines)))
                return
            left = [line for line in lines if line.state != "done"]
            done, hidden = len(lines) - len(left), len(left[_MAX_LIVE_LINES:])
            summary = [f"{done} of {len(lines)} services are done"] * bool(done)
            summary += [f"{hidden} more lines"] * bool(hidden)
            live.update(Group(*map(draw, left[:_MAX_LIVE_LINES]), Text("; ".join(summary))))

        yield redraw
