"""`--wait`: follow services until each has settled."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy

import typer

from serviced_sched.cli.output import printable, tell
from serviced_sched.cli.tables import Row, service_name
from serviced_sched.client import Client, Unreachable

_POLL_INTERVAL = 0.2
_MAX_LIVE_LINES = 20
_MIN_ANSWER_TIME = 5.0
_GONE = {"state": "removed", "settled": True, "ready": 0, "wanted": 0, "reason": ""}


def wait_for(
    client: Client,
    changes: Iterable[Row],
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
    level: str = "error",
) -> bool:
    """Whether they settled in time. It rides out an agent or a store that is briefly away."""
    watched = {service_name(change): change for change in changes if "service" in change}
    deadline = time.monotonic() + timeout
    client = copy(client)  # shares its connections, but has a timeout of its own
    with _display() as display:
        while True:
            expired = time.monotonic() >= deadline
            # An agent that hangs must not hold the wait far past its deadline.
            client.timeout = max(deadline - time.monotonic(), _MIN_ANSWER_TIME)
            try:
                rows = _progress(client, watched)
            except Unreachable:
                if time.monotonic() >= deadline:
                    raise
            else:
                display(rows)
                unsettled = [row for row in rows if not row["settled"]]
                if expired or not unsettled:
                    break
            if give_up():
                return False
            time.sleep(_POLL_INTERVAL)
    if unsettled:
        tell(level, "\n  ".join([f"not done after {timeout:g} s:", *map(_line, unsettled)]))
    return not unsettled


def _progress(client: Client, watched: Mapping[str, Row]) -> list[Row]:
    found = {service_name(row): row for row in client.services()}
    return [found.get(name) or {**change, **_GONE} for name, change in watched.items()]


def _line(row: Row) -> str:
    progress = f"{row['ready']}/{row['wanted']} ready"
    if row["state"] != "running":
        progress = row["state"] if row["settled"] else f"to be {row['state']}"
    elif row["outdated"]:
        progress += f", {row['outdated']} to replace"
    return printable(
        f"{service_name(row)}: {progress}" + f" ({row['reason']})" * bool(row["reason"])
    )


@contextmanager
def _display() -> Iterator[Callable[[Sequence[Row]], None]]:
    """Lines that update in place on a terminal; elsewhere, a line for each change."""
    if not sys.stderr.isatty():
        shown: dict[str, str] = {}

        def print_news(rows: Sequence[Row]) -> None:
            for row in rows:
                if shown.get(service_name(row)) != (line := _line(row)):
                    shown[service_name(row)] = line
                    typer.echo(line, err=True)

        yield print_news
        return

    from rich.console import Console, Group
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinners: dict[str, Spinner] = {}

    def draw(row: Row) -> Text | Spinner:
        if row["settled"]:
            return Text.assemble(("✓ ", "green"), _line(row))
        spinner = spinners.setdefault(service_name(row), Spinner("dots"))
        spinner.update(text=Text(_line(row)))
        return spinner

    with Live(console=Console(stderr=True)) as live:

        def redraw(rows: Sequence[Row]) -> None:
            if len(rows) <= _MAX_LIVE_LINES:
                live.update(Group(*map(draw, rows)))
                return
            unsettled = [row for row in rows if not row["settled"]]
            total = Text(f"{len(rows) - len(unsettled)} of {len(rows)} services are done")
            live.update(Group(*map(draw, unsettled[:_MAX_LIVE_LINES]), total))

        yield redraw
