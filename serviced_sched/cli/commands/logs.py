"""`logs`: chooses the containers whose output to print."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.completion import service_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.log_follower import Follower
from serviced_sched.cli.log_reader import LinePrinter, LogQuery, LogSource, print_logs
from serviced_sched.cli.options import App, Follow, Tail, parse_option, split_instance
from serviced_sched.cli.output import print_message
from serviced_sched.cli.tables import instance_name, local_time
from serviced_sched.cli.target import AgentTarget
from serviced_sched.client import BadInput, Client, Forbidden, NotFound
from serviced_sched.model.units import counted, format_list, parse_duration

if TYPE_CHECKING:
    from serviced_sched.model.api import InstanceRow, LogRow

_MAX_DESCRIBED = 10
_WHOLE_APP = ""
_FIRST_UNIX_TIME, _LAST_UNIX_TIME = 10**9, 2**33  # A smaller number is a duration in seconds.


@command("logs web --follow", "logs web/0 --previous", "logs --app shop --since 10m --timestamps")
def logs(
    services: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SERVICE[/INDEX]",
            help="Services, or single instances.",
            autocompletion=service_names,
        ),
    ] = None,
    app: App = None,
    follow: Follow = False,
    tail: Tail = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Only later lines: like 10m, or 2031-01-31T18:00."),
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Show each line's time, in UTC.")
    ] = False,
    previous: Annotated[
        bool, typer.Option("--previous", help="The container that each one replaced.")
    ] = False,
    *,
    target: AgentTarget,
) -> None:
    """Print services' output. As JSON it is a list or, with --follow, an object on each line."""
    names = list(dict.fromkeys(services or ()))
    if not names and app is None:
        raise BadInput("name a service, or an app with --app")
    if _WHOLE_APP in names:  # This is probably a script's unset variable.
        raise BadInput("a service's name is empty; give one, or leave it out")
    if previous and follow:
        raise BadInput("a replaced container writes nothing more; leave out --follow")
    start = None if since is None else parse_option("since", parse_since, since)
    query, client = LogQuery(tail, follow, start, timestamps), target.connect()
    labelled = len(names) != 1
    if previous:
        sources, status = _find_previous(client, names, app)
    else:
        rows, status = _find_started(client, names, app)
        sources = list(map(LogSource.of_instance, rows))
        if follow and rows:
            follower = Follower(client, query, LinePrinter(query, target.output, labelled))
            raise typer.Exit(follower.run(rows, partial(_find_again, client, names, app)) or status)
    if sources:
        status = max(status, print_logs(client, sources, query, target.output, labelled=labelled))
    raise typer.Exit(status)


def parse_since(text: str) -> float:
    """Takes a duration before now, a time in this machine's zone or its own, or Unix seconds."""
    with suppress(ValueError):
        if _FIRST_UNIX_TIME <= float(text) <= _LAST_UNIX_TIME:
            return float(text)
    with suppress(ValueError):
        return time.time() - parse_duration(text)
    try:
        moment = datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither a duration, like 10m, nor a time, like 2031-01-31T18:00"
        ) from None
    return min(max(moment, 0), _LAST_UNIX_TIME)


def _rows_of(client: Client, instance: str, app: str | None) -> list[InstanceRow]:
    name, index = split_instance(instance)
    return [row for row in client.instances(name, app=app) if index in (None, row["index"])]


def _find_started(
    client: Client, names: Sequence[str], app: str | None
) -> tuple[list[InstanceRow], int]:
    """Returns the instances that have a container, and 1 if some name has none."""
    found = {name: _rows_of(client, name, app) for name in names}
    for name, rows in found.items():
        if not rows and "/" in name:
            service = split_instance(name)[0]
            raise NotFound(f"there is no instance {name}; `ps {service}` lists them")
    found = found or {_WHOLE_APP: client.instances(app=app)}
    status = 0
    for name, rows in found.items():
        if not any(row["container"] for row in rows):
            hint = _runs_hint(client, name, app) or "--previous shows its last output"
            why = f"has no instances, so it has no logs; {hint}"
            if rows:
                why = f"has not started, so it has no logs: {rows[0]['reason'] or rows[0]['state']}"
            print_message("error", f"{name or f'app {app}'} {why}")
            status = 1
    started = {row["id"]: row for rows in found.values() for row in rows if row["container"]}
    return list(started.values()), status


def _runs_hint(client: Client, name: str, app: str | None) -> str:
    """The output of a batch or scheduled service belongs to its runs."""
    with suppress(BadInput):
        if name and any(row.get("batch") for row in client.services(name, app=app)):
            return f"`runs logs {name}` shows its last run's output"
    return ""


def _find_again(client: Client, names: Sequence[str], app: str | None) -> list[InstanceRow]:
    """A service may have been removed, which a limited token cannot tell from a refusal."""
    rows = []
    for name in names or [_WHOLE_APP]:
        with suppress(NotFound, Forbidden):
            rows += _rows_of(client, name, app) if name else client.instances(app=app)
    return rows


def _find_previous(
    client: Client, names: Sequence[str], app: str | None
) -> tuple[list[LogSource], int]:
    """Returns the replaced containers, and the exit status if some name has none."""
    chosen: dict[LogSource, LogRow] = {}
    unreachable: dict[str, str] = {}
    missing = []
    for instance in names or [_WHOLE_APP]:
        name, index = split_instance(instance)
        listed = client.log_list(name, app=app) if instance else client.log_list(app=app)
        unreachable |= listed["unreachable"]
        rows = [row for row in listed["logs"] if row["previous"]]
        own = {LogSource.of_log(row): row for row in rows if index in (None, row["index"])}
        if not own:
            others = format_list(list(map(instance_name, rows)))
            hint = f"there is one for {others}" if rows else _runs_hint(client, name, app)
            hint = hint or "`logs` alone covers its restarts"
            where = " on the hosts that answered" if listed["unreachable"] else ""
            subject = instance or f"app {app}"
            missing.append(f"{subject} has no kept log of a replaced container{where}; {hint}")
        chosen |= own
    for reason in list(unreachable.values())[:_MAX_DESCRIBED]:
        print_message("warning", f"a later container may be missing, since {reason}")
    if (more := len(unreachable) - _MAX_DESCRIBED) > 0:
        print_message("warning", f"{counted(more, 'more host')} did not answer")
    for message in missing:
        print_message("error", message)
    for row in list(chosen.values())[:_MAX_DESCRIBED]:
        print_message("note", _describe(row))
    return list(chosen), 0 if not missing else 3 if unreachable else 1


def _describe(row: LogRow) -> str:
    parts = [
        f"version {row['version']} on {row['host']}" if row["version"] else f"on {row['host']}",
        f"removed at {local_time(row['ended_at'])}" if row["ended_at"] else "being stopped",
        f"last exit code {row['exit_code']}" if row["exit_code"] is not None else "",
        "" if row["complete"] else "not all of its output was kept",
    ]
    return f"{instance_name(row)}: {', '.join(filter(None, parts))}"
