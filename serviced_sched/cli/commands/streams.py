"""Commands whose output can go on: logs and events."""

import json
import queue
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated

import typer

from serviced_sched.cli.options import (
    CaFile,
    Format,
    Instances,
    Output,
    Server,
    TokenFile,
    split_instance,
)
from serviced_sched.cli.output import print_json, print_line, print_message
from serviced_sched.cli.tables import Row, instance_name, service_name
from serviced_sched.cli.target import connect
from serviced_sched.client import Client, Denied, NotFound, SchedulerError, Unreachable

_EVENT_POLL_INTERVAL = 0.5
_Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on printing what comes.")]
_Tail = Annotated[
    int | None,
    typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines of each log."),
]


def logs(
    target: Instances,
    follow: _Follow = False,
    tail: _Tail = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print a service's output. As JSON it is a list or, with --follow, an object on each line."""
    client = connect(server, token_file, ca_file)
    rows = _instances_with_logs(client, target)
    failures: list[SchedulerError] = []
    lines = _gather(client, rows, tail, follow, failures)
    if output is Format.json and not follow:
        print_json([_as_json(row, line) for row, line in lines])
    else:
        for row, line in lines:
            _print_line(row, line, output, labelled=len(rows) > 1)
    if failures:
        raise typer.Exit(1 if all(isinstance(error, NotFound) for error in failures) else 3)


def _gather(
    client: Client, rows: list[Row], tail: int | None, follow: bool, failures: list[SchedulerError]
) -> Iterator[tuple[Row, bytes]]:
    """Each instance's lines in turn or, when following, as they come. One may fail alone."""
    # Each item is some lines, or the end of one instance's output: None, or why it ended.
    items: queue.Queue[tuple[Row, list[bytes] | SchedulerError | None]] = queue.Queue(maxsize=100)

    def read(group: list[Row]) -> None:
        for row in group:
            end = None
            try:
                for lines in _lines(client.logs(row["id"], tail=tail, follow=follow)):
                    items.put((row, lines))
            except SchedulerError as error:
                end = _cause(client, error) if follow else error
            finally:
                items.put((row, end))

    for group in [[row] for row in rows] if follow else [rows]:
        threading.Thread(target=read, args=(group,), daemon=True).start()
    unfinished = len(rows)
    while unfinished:
        row, item = items.get()
        if isinstance(item, list):
            yield from ((row, line) for line in item)
            continue
        unfinished -= 1
        if item:
            print_message("error", f"{instance_name(row)}: {item}")
            failures.append(item)


def _cause(client: Client, error: SchedulerError) -> SchedulerError:
    """A stream whose token has ended is cut off, with no way to say so."""
    try:
        client.whoami()
    except SchedulerError as refusal:
        return refusal if isinstance(refusal, Denied) else error
    return error


def _instances_with_logs(client: Client, target: str) -> list[Row]:
    name, index = split_instance(target)
    rows: list[Row] = [row for row in client.instances(name) if index in (None, row["index"])]
    if not rows and index is not None:
        raise NotFound(f"there is no instance {target}; `ps {name}` lists them")
    if not rows:
        print_message("error", f"{target} has no instances, so it has no logs")
        raise typer.Exit(1)
    started = [row for row in rows if row["container"]]
    if not started:
        why = rows[0]["reason"] or rows[0]["state"]
        print_message("error", f"{target} has not started, so it has no logs: {why}")
        raise typer.Exit(1)
    return started


def _lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    unfinished = bytearray()
    for chunk in chunks:
        unfinished += chunk
        if b"\n" in chunk:
            *complete, rest = bytes(unfinished).split(b"\n")
            unfinished[:] = rest
            yield complete
    if unfinished:
        yield [bytes(unfinished)]


def _as_json(row: Row, line: bytes) -> Row:
    source = {key: row[key] for key in ("app", "service", "index", "host")}
    return source | {"line": line.decode(errors="replace")}


def _print_line(row: Row, line: bytes, output: Format, labelled: bool) -> None:
    """A file or a pipe gets the very bytes. A terminal gets none that it would obey."""
    label = f"{instance_name(row)} | " * labelled
    if output is Format.json:
        print_line(json.dumps(_as_json(row, line)))
    elif sys.stdout.isatty():
        print_line(label + line.removesuffix(b"\r").decode(errors="backslashreplace").expandtabs())
    else:
        sys.stdout.buffer.write(label.encode() + line + b"\n")
        sys.stdout.buffer.flush()


def events(
    follow: _Follow = False,
    tail: _Tail = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print recent history. As JSON it is a list or, with --follow, an object on each line."""
    client = connect(server, token_file, ca_file)
    page = client.events()
    if tail is not None:
        page["events"] = page["events"][-tail:] if tail else []
    if output is Format.json and not follow:
        print_json(page["events"])
        return
    while True:
        for event in page["events"]:
            print_line(json.dumps(event) if output is Format.json else _event_line(event))
        if not follow:
            return
        page = _next_page(client, page["cursor"])


def _next_page(client: Client, cursor: str) -> Row:
    warned = False
    while True:
        time.sleep(_EVENT_POLL_INTERVAL)
        try:
            page: Row = client.events(cursor)
        except Unreachable as error:
            if not warned:
                print_message("warning", f"{error}; still trying")
            warned = True
        else:
            return page


def _event_line(event: Row) -> str:
    subject = event["host"] or ""
    if event["service"]:
        subject = service_name(event) if event["index"] is None else instance_name(event)
        subject += f" on {event['host']}" if event["host"] else ""
    elif event["app"]:
        subject = event["app"]
    by = f" (by {event['by']})" if event.get("by") else ""
    when = datetime.fromtimestamp(event["time"]).strftime("%Y-%m-%d %H:%M:%S")
    return f"{when}  {event['kind']:<11}  {subject}{': ' * bool(subject)}{event['message']}{by}"
