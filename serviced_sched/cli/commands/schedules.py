"""`schedule`: commands that the cluster gives itself at set times."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    App,
    CaFile,
    ClusterFile,
    Format,
    OfApp,
    Output,
    Server,
    Services,
    TokenFile,
)
from serviced_sched.cli.output import print_line, print_table
from serviced_sched.cli.target import check_in_sight, connect, look_at, warn_of_unknown
from serviced_sched.cli.typer_ext import group
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.schedule import ScheduledAction

Row = Mapping[str, Any]

_ACTIONS = get_args(ScheduledAction)
_ACTION = typer.Argument(
    metavar="ACTION", help=f"One of {', '.join(_ACTIONS)}.", autocompletion=lambda: _ACTIONS
)


def add_schedule(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its name within the app.")],
    action: Annotated[str, _ACTION],
    services: Services = None,
    app: App = None,
    instances: Annotated[
        int | None, typer.Option(metavar="N", help="The count to scale to.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Once: like 2030-01-31T22:00 or +10m.")
    ] = None,
    cron: Annotated[
        str | None, typer.Option(metavar="EXPR", help="Repeatedly: like '30 2 * * mon-fri'.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Like Europe/Berlin. Default: UTC.")
    ] = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Start, stop, restart, scale or rebalance, at a time or on a cron expression."""
    if action not in _ACTIONS:
        raise BadInput(f"{action!r} cannot be scheduled; give one of {', '.join(_ACTIONS)}")
    when = {"at": at, "cron": cron, "timezone": timezone}
    added = connect(server, token_file, ca_file).add_schedule(
        name, action, *services or (), app=app, instances=instances, **when
    )
    show(added, output, _print_added)


def list_schedules(
    app: OfApp = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List the schedules, with the next occurrence of each and what came of the last."""
    source = look_at(server, token_file, ca_file, cluster)
    check_in_sight(source, app)
    rows = [row for row in source.schedules() if app in (None, row["app"])]
    warn_of_unknown(source, rows, app=app)
    show(rows, output, _print_schedules)


def remove_schedule(
    name: Annotated[str, typer.Argument(metavar="NAME", help="NAME or APP.NAME.")],
    app: OfApp = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove a schedule. The jobs that it has made go on."""
    client = connect(server, token_file, ca_file)
    rows = [row for row in client.schedules() if app in (None, row["app"])]
    found = [row["id"] for row in rows if row["id"] == name]
    found = found or [row["id"] for row in rows if row["name"] == name]
    if len(found) > 1:
        raise BadInput(f"{name} is ambiguous; say {' or '.join(found)}")
    if not found:
        hint = did_you_mean(name, (row["id" if "." in name else "name"] for row in rows))
        raise NotFound(f"no schedule named {name!r}{hint or '; `schedule list` lists them'}")
    show(client.remove_schedule(found[0]), output, lambda row: print_line(f"{row['id']} removed"))


def _print_added(row: Row) -> None:
    print_line(f"{row['id']} will {_what(row)} at")
    for time in row["upcoming"]:
        print_line(f"  {_local(time, row)}")
    if row["cron"]:
        print_line("  ...")


def _print_schedules(rows: Sequence[Row]) -> None:
    print_table(
        ("SCHEDULE", "DOES", "CRON", "ZONE", "NEXT", "LAST", "BY", "OUTCOME"),
        (
            (
                *(row["id"], _what(row), row["cron"], row["timezone"]),
                *(_local(row["next"], row), _local(row["last"], row), row["by"]),
                ": ".join(filter(None, (row["outcome"], row["message"]))),
            )
            for row in rows
        ),
    )


def _what(row: Row) -> str:
    subject = ", ".join(row["services"]) or (row["app"] and f"app {row['app']}")
    count = "" if row["instances"] is None else f"to {row['instances']}"
    return " ".join(filter(None, (row["action"], subject, count)))


def _local(time: float | None, row: Row) -> str:
    if time is None:
        return ""
    try:
        moment = datetime.fromtimestamp(time, ZoneInfo(row["timezone"]))
    except (ZoneInfoNotFoundError, ValueError):  # the agent's zone database may be newer
        moment = datetime.fromtimestamp(time, UTC)
    return moment.strftime("%a %Y-%m-%d %H:%M:%S %Z")


GROUP = group(
    "schedule",
    "Start, stop, restart, scale or rebalance at set times.",
    {"list": list_schedules, "add": add_schedule, "remove": remove_schedule},
)
GROUP.command("create", hidden=True)(add_schedule)
