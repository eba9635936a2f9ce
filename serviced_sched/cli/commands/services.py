"""Commands that scale, start, stop and restart services, and that list or restore versions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.completion import service_names
from serviced_sched.cli.decorators import CommandFunction, command
from serviced_sched.cli.options import (
    App,
    DryRun,
    JobOptions,
    Service,
    Services,
    WaitOptions,
    report_created_jobs,
)
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import format_image, local_time, service_name
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.wait import wait_for_changes
from serviced_sched.client import BadInput, Client
from serviced_sched.model.names import service_key
from serviced_sched.model.units import format_list

if TYPE_CHECKING:
    from serviced_sched.model.api import ApplyRow, ChangeResult, Plan, VersionRow

_MAX_NAMED = 5
_OptionalService = Annotated[
    str | None,
    typer.Argument(metavar="[SERVICE]", help="NAME or APP.NAME.", autocompletion=service_names),
]


@command("scale web 5 --wait")
def scale(
    service: Service,
    instances: Annotated[int, typer.Argument(metavar="N", help="How many instances to run.")],
    waiting: WaitOptions,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Set a service's count. New instances take the lowest free indexes; the highest go first."""
    client = target.connect()
    if dry_run:
        _show_plan_and_exit(client.scale(service, instances, dry_run=True), target)
    result = client.scale(service, instances)
    _report_and_wait(client, result, f"scaling to {instances}", waiting, target)


def _make_command(verb: str, progress: str, description: str, *examples: str) -> CommandFunction:
    """Returns a command that sends `verb` for some services, and prints `progress` for each."""

    def run(
        names: Services = None,
        app: App = None,
        *,
        waiting: WaitOptions,
        target: AgentTarget,
        dry_run: DryRun = False,
    ) -> None:
        client = target.connect()
        if dry_run:
            _show_plan_and_exit(client.command(verb, *names or (), app=app, dry_run=True), target)
        result = client.command(verb, *names or (), app=app)
        _report_and_wait(client, result, progress, waiting, target)

    run.__doc__ = description
    return command(*examples)(run)


start = _make_command(
    "start",
    "starting",
    "Start stopped services, or resume paused ones.",
    "start web --wait",
    "start --app shop",
)
stop = _make_command(
    "stop",
    "stopping",
    "Stop services. They stay stopped when applied again.",
    "stop web --wait",
    "stop --app shop",
)
pause = _make_command(
    "pause", "pausing", "Freeze services in place; `start` resumes them.", "pause web"
)
hold = _make_command(
    "hold", "held", "Keep services out of scheduling. What runs goes on.", "hold web"
)
release = _make_command(
    "release", "released", "Let held services be scheduled again.", "release web"
)
remove = _make_command(
    "remove",
    "removing",
    "Stop services and forget them. Volumes are kept.",
    "remove web --wait",
    "remove --app shop",
)


@command("restart web --wait")
def restart(
    names: Services = None,
    app: App = None,
    *,
    job: JobOptions,
    waiting: WaitOptions,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Replace services' instances, as an update would."""
    client = target.connect()
    if dry_run:
        plan = client.command("restart", *names or (), app=app, job=job.request, dry_run=True)
        _show_plan_and_exit(plan, target)
    result = client.command("restart", *names or (), app=app, job=job.request)
    _report_and_wait(client, result, "restarting", waiting, target, update_job=job)


@command("history web", "history --app shop")
def history(service: _OptionalService = None, app: App = None, *, target: Target) -> None:
    """List a service's latest versions or, with only --app, the app's latest applies."""
    if service is None:
        client, app = _connect_for_app(target, app)
        target.show(client.app_history(app), _print_applies)
    else:
        target.show(target.open().history(_qualified(service, app)), _print_history)


@command("rollback web --wait", "rollback web --to 2 --dry-run", "rollback --app shop --wait")
def rollback(
    service: _OptionalService = None,
    app: App = None,
    to: Annotated[
        int | None,
        typer.Option(metavar="N", help="A number from `history`. Default: the one before."),
    ] = None,
    dry_run: DryRun = False,
    *,
    job: JobOptions,
    waiting: WaitOptions,
    target: Target,
) -> None:
    """Return a service to an earlier version or, with only --app, undo the app's last apply.

    A service keeps its present count. An app gets back the services and counts that it had.
    """
    result: ChangeResult
    if service is None:
        client, app = _connect_for_app(target, app)
        if dry_run:
            plan = client.rollback_app(app, to=to, dry_run=True, job=job.request)
            _describe_app_rollback(f"App {app} would return", plan["restores"], target)
            _show_plan_and_exit(plan, target)
        result = returned = client.rollback_app(app, to=to, job=job.request)
        _describe_app_rollback(f"App {app} returns", returned["restores"], target)
    else:
        source, service = target.open(), _qualified(service, app)
        if dry_run or not isinstance(source, Client):
            _show_plan_and_exit(
                source.rollback(service, to=to, dry_run=True, job=job.request), target
            )
        client, result = source, source.rollback(service, to=to, job=job.request)
    print_warnings(result["warnings"])
    target.show(result, lambda result: tables.print_changes(result["changes"]))
    report_created_jobs(result["jobs"], job, target)
    if waiting.wait and not wait_for_changes(client, result, waiting.seconds):
        raise typer.Exit(1)


def _connect_for_app(target: Target, app: str | None) -> tuple[Client, str]:
    if app is None:
        raise BadInput("name a service, or a whole app with --app")
    if target.cluster:
        raise BadInput("a snapshot does not hold an app's applies; leave out --cluster")
    return target.connect(), app


def _qualified(service: str, app: str | None) -> str:
    return service if app is None else service_key(app, service.removeprefix(f"{app}."))


def _describe_app_rollback(opening: str, restores: int, target: Target) -> None:
    if not target.is_json:
        print_line(f"{opening} to its state before apply {restores + 1} (--to {restores}).")


def _show_plan_and_exit(plan: Plan, target: Target) -> NoReturn:
    print_warnings(plan["warnings"])
    target.show(plan, tables.print_plan)
    raise typer.Exit(1 if plan["pending"] or plan["blocked"] else 0)


def _report_and_wait(
    client: Client,
    result: ChangeResult,
    progress: str,
    waiting: WaitOptions,
    target: Target,
    update_job: JobOptions | None = None,
) -> None:
    """Prints a command's result, and waits if asked. Only an update has `update_job`."""

    def describe(result: ChangeResult) -> None:
        for change in result["changes"]:
            is_unchanged = change["change"] == "unchanged"
            text = f"unchanged ({change['state']})" if is_unchanged else progress
            print_line(f"{service_name(change)}: {text}")

    target.show(result, describe)
    print_warnings(result["warnings"])
    report_created_jobs(result["jobs"], update_job or JobOptions(), target)
    is_update = update_job is not None
    if waiting.wait and not wait_for_changes(client, result, waiting.seconds, is_update=is_update):
        raise typer.Exit(1)


def _print_history(rows: Sequence[VersionRow]) -> None:
    print_table(
        ("VERSION", "APPLIED", "IMAGE", "CHANGED", "DETAIL"),
        (
            (
                f"{row['version']} (current)" if row["current"] else row["version"],
                local_time(row["applied"]),
                format_image(row),
                ", ".join(row["fields"]),
                row["note"],
            )
            for row in rows
        ),
    )


def _print_applies(rows: Sequence[ApplyRow]) -> None:
    print_table(
        ("APPLY", "APPLIED", "BY", "ADDED", "CHANGED", "REMOVED", "DETAIL"),
        (
            (
                f"{row['number']} (current)" if row["current"] else row["number"],
                local_time(row["applied"]),
                row["by"],
                *(
                    format_list(names, _MAX_NAMED)
                    for names in (row["added"], row["changed"], row["removed"])
                ),
                "" if row["restores"] is None else f"rolled back to apply {row['restores']}",
            )
            for row in rows
        ),
    )
