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

from serviced_sched.cli.connecting import connect
from serviced_sched.cli.options import Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_json, say, tell
from serviced_sched.cli.tables import Row, instance_name, service_name
from serviced_sched.client import BadInput, Client, NotFound, SchedulerError, Unreachable

_EVENT_POLL_INTERVAL = 0.5
_Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on printing what comes.")]


def logs(
    target: Annotated[
        str, typer.Argument(metavar="SERVICE[/INDEX]", help="All its instances, or one.")
    ],
    follow: _Follow = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Only each one's last N lines.")
    ] = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
) -> None:
    """Print a service's output, from whichever hosts it runs on."""
    client = connect(server, token_file)
    rows = _instances_with_logs(client, target)
    # Each item is a line, or the end of one instance's output: None, or why it ended.
    lines: queue.Queue[tuple[Row, bytes | SchedulerError | None]] = queue.Queue(maxsize=1000)

    def read(row: Row) -> None:
        end = None
        try:
            for line in _lines(client.logs(row["id"], tail=tail, follow=follow)):
                lines.put((row, line))
        except SchedulerError as error:
            end = error
        finally:
            lines.put((row, end))

    def read_in_turn(group: list[Row]) -> None:
        for row in group:
            read(row)

    for group in [[row] for row in rows] if follow else [rows]:
        threading.Thread(target=read_in_turn, args=(group,), daemon=True).start()
    unfinished, failed = len(rows), False
    while unfinished:
        row, item = lines.get()
        if isinstance(item, bytes):
            _print_line(row, item, output, labelled=len(rows) > 1)
            continue
        unfinished -= 1
        if item:
            tell("error", f"{instance_name(row)}: {item}")
            failed = True
    raise typer.Exit(3 if failed else 0)


def _instances_with_logs(client: Client, target: str) -> list[Row]:
    name, slash, index = target.partition("/")
    if slash and not index.isdecimal():
        raise BadInput(f"{target!r} has no index after the slash; write it like {name}/0")
    rows: list[Row] = [r for r in client.instances(name) if not slash or r["index"] == int(index)]
    if not rows:
        raise NotFound(f"{target} has no instance; `ps {name}` lists them")
    started = [row for row in rows if row["container"]]
    if not started:
        why = rows[0]["reason"] or rows[0]["state"]
        tell("error", f"{target} has not started, so it has no logs: {why}")
        raise typer.Exit(1)
    return started


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    unfinished = b""
    for chunk in chunks:
        *complete, unfinished = (unfinished + chunk).split(b"\n")
        yield from complete
    if unfinished:
        yield unfinished


def _print_line(row: Row, line: bytes, output: Format, labelled: bool) -> None:
    if output is Format.json:
        source = {key: row[key] for key in ("app", "service", "index", "host")}
        line = json.dumps(source | {"line": line.decode(errors="replace")}).encode()
    elif labelled:
        line = f"{instance_name(row)} | ".encode() + line
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def events(
    follow: _Follow = False,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
) -> None:
    """Print recent history. As JSON it is a list or, with --follow, an object on each line."""
    client = connect(server, token_file)
    page = client.events()
    if output is Format.json and not follow:
        print_json(page["events"])
        return
    while True:
        for event in page["events"]:
            say(json.dumps(event) if output is Format.json else _event_line(event))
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
                tell("warning", f"{error}; still trying")
            warned = True
        else:
            return page


def _event_line(event: Row) -> str:
    subject = event["host"] or ""
    if event["service"]:
        subject = service_name(event) if event["index"] is None else instance_name(event)
        subject += f" on {event['host']}" if event["host"] else ""
    when = datetime.fromtimestamp(event["time"]).strftime("%Y-%m-%d %H:%M:%S")
    return f"{when}  {event['kind']:<11}  {subject}{': ' * bool(subject)}{event['message']}"
