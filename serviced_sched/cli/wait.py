"""Asking an agent again and again, and showing its answers, until something has ended.

`--wait`: follow a job until it has ended.

`--wait`: follow services until each has settled.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Literal, NamedTuple

import typer

from serviced_sched.cli.output import escape_controls, print_message
from serviced_sched.cli.tables import (
    OPEN,
    Row,
    instance_name,
    job_detail,
    job_state,
    job_subject,
    service_name,
)
from serviced_sched.client import Client, Unreachable
from serviced_sched.model.names import service_key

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
                lines = [line._replace(text=escape_controls(line.text)) for line in look(client)]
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


def wait_for_job(client: Client, job_id: str, timeout: float) -> bool:
    """Whether it was done in time. If not, it has said why."""
    lines = follow(client, lambda client: list(_lines(client.job(job_id))), timeout)
    assert lines is not None
    if lines[0].state == "waiting":
        advice = f"The job goes on: `jobs watch {job_id}` follows it."
        print_message("error", f"{too_late(timeout, lines)}\n{advice}")
    elif lines[0].state == "failed":
        print_message("error", lines[0].text)
    return lines[0].state == "done"


def blocked_line(obstacle: Row) -> str:
    return f"{instance_name(obstacle)} blocked: {obstacle['reason']}"


def _lines(job: Row) -> Iterator[Line]:
    title = " ".join(filter(None, (job["kind"], job_subject(job))))
    count = f", {job['done']}/{job['total']}" * bool(job["total"])
    message = f" ({job_detail(job)})" * bool(job_detail(job))
    text = f"job {job['id']}, {title}: {job_state(job)}{count}{message}"
    if job["state"] in OPEN:
        yield Line("job", text, "waiting")
        yield from (Line(instance_name(row), blocked_line(row), "note") for row in job["blocked"])
    else:
        yield Line("job", text, "done" if job["state"] == "done" else "failed")
    for move in job["moves"]:
        if move["skipped"]:
            name = instance_name(move)
            yield Line(name, f"{name} not moved: {move['skipped']}", "note")
    yield from (Line(waiver, f"waived for {waiver}", "note") for waiver in job["waivers"])


_MAX_NAMED = 200  # so many fit in a request; for more it lists all
_GONE = {"state": "removed", "settled": True, "ready": 0, "wanted": 0, "reason": ""}


def wait_for(
    client: Client,
    changes: Iterable[Row],
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
    level: str = "error",
    *,
    updating: bool = True,
    jobs: Iterable[str] = (),
) -> bool:
    """Whether they settled in time. With `updating`, not if rolled back or called off.

    The wait ends as soon as one of them has failed, as others may be waiting for that one.
    """
    watched = {service_name(change): change for change in changes if "service" in change}
    keys = [service_key(change["app"], change["service"]) for change in watched.values()]
    if len(keys) > _MAX_NAMED:
        keys = []
    undone: dict[str, str] = {}
    called_off: dict[str, str] = {}
    failures: dict[str, str] = {}
    unfinished = set(jobs)
    settled_since: dict[str, float] = {}

    def look(client: Client) -> list[Line]:
        found, lines = {service_name(row): row for row in client.services(keys=keys)}, []
        current = {found[name].get("job") for name in watched if name in found} - {None}
        if updating and unfinished - current:
            open_now = set()
            for job in (job for job in client.jobs() if job["id"] in unfinished):
                if job["state"] in OPEN:
                    open_now.add(job["id"])
                elif why := _why_called_off(job):
                    called_off[service_name(job)] = why
            unfinished.intersection_update(open_now)
        unfinished.update(filter(None, current))
        for name, change in watched.items():
            if why := called_off.get(name, ""):
                lines.append(Line(name, f"{name}: {why}", "failed"))
                continue
            row = found.get(name) or {**change, **_GONE}
            if updating and row.get("rolled_back") and row["version"] > change["version"]:
                undone[name] = f"version {change['version']} was rolled back: {row['rolled_back']}"
            if row.get("failure"):
                failures[name] = row["failure"]
                row = row | {"settled": True}
            if change.get("change") == "created" and name not in failures:
                row = _monitored(row, settled_since, time.monotonic())
            lines.append(_line(row, undone.get(name) or failures.get(name)))
        if failures:
            return [
                each._replace(state="note") if each.state == "waiting" else each for each in lines
            ]
        return lines

    lines = follow(client, look, timeout, give_up)
    if lines is None:
        return False
    for name, why in (*undone.items(), *called_off.items(), *failures.items()):
        print_message(level, f"{name}: {why}")
    if any(line.state == "waiting" for line in lines):
        print_message(level, too_late(timeout, lines))
    return all(line.state == "done" for line in lines)


def _monitored(row: Row, settled_since: dict[str, float], now: float) -> Row:
    """A new service has no update to watch it, so the wait does: it must stay ready for a while."""
    name = service_name(row)
    if not row["settled"]:
        settled_since.pop(name, None)
        return row
    is_running = row["state"] == "running" and row["ready"] > row.get("completed", 0)
    monitor = row.get("monitor", 0)
    if not is_running or now - settled_since.setdefault(name, now) >= monitor:
        return row
    return {**row, "settled": False, "reason": f"checking that it stays ready for {monitor:g} s"}


def _why_called_off(job: Row) -> str:
    """One that fails after it has begun is rolled back, which is worth waiting for."""
    if job["state"] in ("cancelled", "rejected") or (
        job["state"] == "failed" and not job["started"]
    ):
        return f"{job['kind']} {job['id']} is {job['state']}: {job['message']}"
    return ""


def _line(row: Row, undone: str | None) -> Line:
    progress = f"{row['ready']}/{row['wanted']} ready"
    if row["state"] != "running":
        progress = row["state"] if row["settled"] else f"to be {row['state']}"
    elif row["outdated"]:
        progress += f", {row['outdated']} to replace"
    detail = undone or (f"stalled: {row['stalled']}" if row.get("stalled") else row["reason"])
    name = service_name(row)
    text = f"{name}: {progress}" + f" ({detail})" * bool(detail)
    return Line(name, text, "waiting" if not row["settled"] else "failed" if undone else "done")
