"""`schedule`: commands that the cluster runs by itself at set times."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import App, DryRun, OfApp, Services
from serviced_sched.cli.output import print_line, print_table, would_be
from serviced_sched.cli.target import (
    AgentTarget,
    Target,
    check_token_sees_app,
    warn_if_filter_is_unknown,
)
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.schedule import ScheduledAction

if TYPE_CHECKING:
    from serviced_sched.model.api import AddedSchedule, ScheduleRow


_ACTIONS = get_args(ScheduledAction)
_ACTION = typer.Argument(
    metavar="ACTION", help=f"One of {', '.join(_ACTIONS)}.", autocompletion=lambda: _ACTIONS
)


@command(
    "schedule add night stop --app shop --cron '0 22 * * *'",
    "schedule add sale scale web --instances 12 --at +2h",
    "schedule create soon restart web --at +10m",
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
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Start, stop, restart, scale or rebalance, at a time or on a cron expression."""
    if action not in _ACTIONS:
        raise BadInput(f"{action!r} cannot be scheduled; give one of {', '.join(_ACTIONS)}")
    when = {"at": at, "cron": cron, "timezone": timezone}
    added = target.connect().add_schedule(
        name, action, *services or (), app=app, instances=instances, dry_run=dry_run, **when
    )
    target.show(added, lambda row: _print_added(row, dry_run))


@command("schedule list")
def list_schedules(
    app: OfApp = None,
    *,
    target: Target,
) -> None:
    """List the schedules, with the next time of each and the outcome of the last."""
    source = target.open()
    check_token_sees_app(source, app)
    rows = [row for row in source.schedules() if app in (None, row["app"])]
    warn_if_filter_is_unknown(source, rows, app=app)
    target.show(rows, _print_schedules)


@command("schedule remove night")
def remove_schedule(
    name: Annotated[str, typer.Argument(metavar="NAME", help="NAME or APP.NAME.")],
    app: OfApp = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Remove a schedule. The jobs that it has made go on."""
    client = target.connect()
    rows = [row for row in client.schedules() if app in (None, row["app"])]
    found = [row["id"] for row in rows if row["id"] == name]
    found = found or [row["id"] for row in rows if row["name"] == name]
    if len(found) > 1:
        raise BadInput(f"{name} is ambiguous; say {' or '.join(found)}")
    if not found:
        hint = did_you_mean(name, (row["id"] if "." in name else row["name"] for row in rows))
        raise NotFound(f"no schedule named {name!r}{hint or '; `schedule list` lists them'}")
    removed = client.remove_schedule(found[0], dry_run=dry_run)
    target.show(removed, lambda row: print_line(f"{row['id']} {would_be(dry_run, 'removed')}"))


GROUP = command_group(
    "schedule",
    "Start, stop, restart, scale or rebalance at set times.",
    {"list": list_schedules, "add": add_schedule, "remove": remove_schedule},
)
GROUP.command("create", hidden=True)(add_schedule)


def _print_added(row: AddedSchedule, dry_run: bool) -> None:
    print_line(f"{row['id']} {'would' if dry_run else 'will'} {_describe_action(row)} at")
    for time in row["upcoming"]:
        print_line(f"  {_format_in_its_zone(time, row)}")
    if row["cron"]:
        print_line("  ...")


def _print_schedules(rows: Sequence[ScheduleRow]) -> None:
    print_table(
        ("SCHEDULE", "DOES", "CRON", "ZONE", "NEXT", "LAST", "BY", "OUTCOME"),
        (
            (
                *(row["id"], _describe_action(row), row["cron"], row["timezone"]),
                *(
                    _format_in_its_zone(row["next"], row),
                    _format_in_its_zone(row["last"], row),
                    row["by"],
                ),
                ": ".join(filter(None, (row["outcome"], row["message"]))),
            )
            for row in rows
        ),
    )


def _describe_action(row: ScheduleRow) -> str:
    subject = ", ".join(row["services"]) or (row["app"] and f"app {row['app']}")
    count = "" if row["instances"] is None else f"to {row['instances']}"
    return " ".join(filter(None, (row["action"], subject, count)))


def _format_in_its_zone(time: float | None, row: ScheduleRow) -> str:
    if time is None:
        return ""
    try:
        moment = datetime.fromtimestamp(time, ZoneInfo(row["timezone"]))
    # The agent's time zone database may be newer than this one.
    except (ZoneInfoNotFoundError, ValueError):
        moment = datetime.fromtimestamp(time, UTC)
    return moment.strftime("%a %Y-%m-%d %H:%M:%S %Z")
