"""`logs` and `events`, which can keep printing with --follow."""

from __future__ import annotations

import json
import queue
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import Instances, split_instance
from serviced_sched.cli.output import Format, print_json, print_line, print_message
from serviced_sched.cli.tables import format_service, instance_name
from serviced_sched.cli.target import AgentTarget
from serviced_sched.client import Client, Denied, NotFound, SchedulerError, Unreachable
from serviced_sched.client.connection import StreamBroken

if TYPE_CHECKING:
    from serviced_sched.model.api import EventRow, Events, InstanceRow

_EVENT_POLL_INTERVAL = 0.5
_RECONNECT_DELAY = 0.2
_Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new output.")]
_Tail = Annotated[
    int | None,
    typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines of each log."),
]


@command("logs web --follow", "logs web/0 --tail 20")
def logs(
    instance: Instances,
    follow: _Follow = False,
    tail: _Tail = None,
    *,
    target: AgentTarget,
) -> None:
    """Print a service's output. As JSON it is a list or, with --follow, an object on each line."""
    client = target.connect()
    rows = _instances_with_logs(client, instance)
    failures: list[SchedulerError] = []
    lines = _read_logs(client, rows, tail, follow, failures)
    if target.is_json and not follow:
        print_json([_line_as_json(row, line) for row, line in lines])
    else:
        for row, line in lines:
            _print_log_line(row, line, target.output, labelled=len(rows) > 1)
    if failures:
        raise typer.Exit(1 if all(isinstance(error, NotFound) for error in failures) else 3)


@command("events --follow", "events --tail 20")
def events(
    follow: _Follow = False,
    tail: _Tail = None,
    *,
    target: AgentTarget,
) -> None:
    """Print recent history. As JSON it is a list or, with --follow, an object on each line."""
    client = target.connect()
    page = client.events()
    if tail is not None:
        page["events"] = page["events"][-tail:] if tail else []
    if target.is_json and not follow:
        print_json(page["events"])
        return
    while True:
        for event in page["events"]:
            print_line(json.dumps(event) if target.is_json else _format_event(event))
        if not follow:
            return
        page = _wait_for_next_page(client, page["cursor"])


def _read_logs(
    client: Client,
    rows: list[InstanceRow],
    tail: int | None,
    follow: bool,
    failures: list[SchedulerError],
) -> Iterator[tuple[InstanceRow, bytes]]:
    """Yields each instance's lines in turn or, with `follow`, as they arrive.

    If one instance's log fails, this adds the error to `failures` and continues with the others.
    """
    # An item holds some lines, or ends one instance's output with None or with an error.
    items: queue.Queue[tuple[InstanceRow, list[bytes] | SchedulerError | None]] = queue.Queue(
        maxsize=100
    )

    def read(group: list[InstanceRow]) -> None:
        for row in group:
            end_error = None
            try:
                for lines in _read_log(client, row, tail, follow):
                    items.put((row, lines))
            except SchedulerError as error:
                end_error = _find_cause(client, error) if follow else error
            finally:
                items.put((row, end_error))

    groups = [[row] for row in rows] if follow else [rows]
    for group in groups:
        threading.Thread(target=read, args=(group,), daemon=True).start()
    pending = len(rows)
    while pending:
        row, item = items.get()
        if isinstance(item, list):
            yield from ((row, line) for line in item)
            continue
        pending -= 1
        if item:
            print_message("error", f"{instance_name(row)}: {item}")
            failures.append(item)


def _read_log(
    client: Client, row: InstanceRow, tail: int | None, follow: bool
) -> Iterator[list[bytes]]:
    """Yields one instance's lines. A followed log goes on through any other agent."""
    assert row["id"]  # Only a pending instance has none.
    while True:
        try:
            yield from _split_lines(client.logs(row["id"], tail=tail, follow=follow))
            return
        except StreamBroken as error:
            if not follow or len(client.destination.servers) == 1:
                raise
            note = "connecting again, and lines written meanwhile are not shown"
            print_message("warning", f"{instance_name(row)}: {error}; {note}")
        tail = 0
        time.sleep(_RECONNECT_DELAY)


def _find_cause(client: Client, error: SchedulerError) -> SchedulerError:
    """Returns the real cause of an error. An agent cuts a stream silently when its token ends."""
    try:
        client.whoami()
    except SchedulerError as refusal:
        return refusal if isinstance(refusal, Denied) else error
    return error


def _instances_with_logs(client: Client, instance: str) -> list[InstanceRow]:
    name, index = split_instance(instance)
    rows = [row for row in client.instances(name) if index in (None, row["index"])]
    if not rows and index is not None:
        raise NotFound(f"there is no instance {instance}; `ps {name}` lists them")
    if not rows:
        print_message("error", f"{instance} has no instances, so it has no logs")
        raise typer.Exit(1)
    started = [row for row in rows if row["container"]]
    if not started:
        why = rows[0]["reason"] or rows[0]["state"]
        print_message("error", f"{instance} has not started, so it has no logs: {why}")
        raise typer.Exit(1)
    return started


def _split_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        if b"\n" in chunk:
            *complete, rest = bytes(pending).split(b"\n")
            pending[:] = rest
            yield complete
    if pending:
        yield [bytes(pending)]


def _line_as_json(row: InstanceRow, line: bytes) -> dict[str, object]:
    return {
        "app": row["app"],
        "service": row["service"],
        "index": row["index"],
        "host": row["host"],
        "line": line.decode(errors="replace"),
    }


def _print_log_line(row: InstanceRow, line: bytes, output: Format, labelled: bool) -> None:
    """Writes the exact bytes to a file or a pipe, and escapes control characters on a terminal."""
    label = f"{instance_name(row)} | " if labelled else ""
    if output is Format.json:
        print_line(json.dumps(_line_as_json(row, line)))
    elif sys.stdout.isatty():
        print_line(label + line.removesuffix(b"\r").decode(errors="backslashreplace").expandtabs())
    else:
        sys.stdout.buffer.write(label.encode() + line + b"\n")
        sys.stdout.buffer.flush()


def _wait_for_next_page(client: Client, cursor: str) -> Events:
    warned = False
    while True:
        time.sleep(_EVENT_POLL_INTERVAL)
        try:
            page = client.events(cursor)
        except Unreachable as error:
            if not warned:
                print_message("warning", f"{error}; still trying")
            warned = True
        else:
            return page


def _format_event(event: EventRow) -> str:
    subject = event["app"] or event["host"] or ""
    if event["app"] and event["service"]:
        subject = format_service(event["app"], event["service"])
        if event["index"] is not None:
            subject += f"/{event['index']}"
        if event["host"]:
            subject += f" on {event['host']}"
    text = f"{subject}: {event['message']}" if subject else event["message"]
    by = f" (by {event['by']})" if event["by"] else ""
    when = datetime.fromtimestamp(event["time"]).strftime("%Y-%m-%d %H:%M:%S")
    return f"{when}  {event['kind']:<11}  {text}{by}"
