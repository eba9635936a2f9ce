"""Commands that change a service's count or run state.

Commands that list a service's versions, and go back to one.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    After,
    App,
    CaFile,
    ClusterFile,
    DryRun,
    Format,
    Output,
    Priority,
    Reason,
    Server,
    Service,
    Services,
    Timeout,
    TokenFile,
    Wait,
    job_options,
    parse_option,
    tell_of_jobs,
)
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import Row, local_time, service_name
from serviced_sched.cli.target import connect, look_at
from serviced_sched.cli.wait import wait_for
from serviced_sched.client import Client
from serviced_sched.model.units import parse_duration


def scale(
    service: Service,
    instances: Annotated[int, typer.Argument(metavar="N", help="How many instances to run.")],
    wait: Wait = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Set a service's count. New instances take the lowest free indexes; the highest go first."""
    patience = parse_option("timeout", parse_duration, timeout)
    client = connect(server, token_file, ca_file)
    result = client.scale(service, instances)
    _conclude(client, result, f"scaling to {instances}", output, patience if wait else None)


def _command(verb: str, doing: str, description: str) -> Callable[..., None]:
    def command(
        names: Services = None,
        app: App = None,
        wait: Wait = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        output: Output = Format.table,
        server: Server = None,
        token_file: TokenFile = None,
        ca_file: CaFile = None,
    ) -> None:
        patience = parse_option("timeout", parse_duration, timeout)
        client = connect(server, token_file, ca_file)
        result = client.command(verb, *names or (), app=app)
        _conclude(client, result, doing, output, patience if wait else None)

    command.__name__, command.__doc__ = verb, description
    return command


start = _command("start", "starting", "Start stopped services, or resume paused ones.")
stop = _command("stop", "stopping", "Stop services. They stay stopped when applied again.")
pause = _command("pause", "pausing", "Freeze services in place; `start` resumes them.")
hold = _command("hold", "held", "Keep services out of scheduling. What runs goes on.")
release = _command("release", "released", "Let held services be scheduled again.")
remove = _command("remove", "removing", "Stop services and forget them. Volumes are kept.")


def restart(
    names: Services = None,
    app: App = None,
    priority: Priority = None,
    reason: Reason = None,
    after: After = None,
    wait: Wait = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Replace services' instances, as an update would."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    client = connect(server, token_file, ca_file)
    result = client.command("restart", *names or (), app=app, job=job)
    _conclude(client, result, "restarting", output, patience if wait else None, True, job)


def _conclude(
    client: Client,
    result: Row,
    doing: str,
    output: Format,
    wait: float | None,
    updating: bool = False,
    job: object = None,
) -> None:
    def describe(result: Row) -> None:
        for change in result["changes"]:
            news = f"unchanged ({change['state']})" if change["change"] == "unchanged" else doing
            print_line(f"{service_name(change)}: {news}")

    show(result, output, describe)
    print_warnings(result.get("warnings", ()))
    tell_of_jobs(result, job, format_names=output is Format.table)
    changes, jobs = result["changes"], result.get("jobs", ())
    if wait is not None and not wait_for(client, changes, wait, updating=updating, jobs=jobs):
        raise typer.Exit(1)


def history(
    service: Service,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List a service's latest versions, and what each changed."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.history(service)
    show(rows, output, _print_history)


def rollback(
    service: Service,
    to: Annotated[
        int | None,
        typer.Option(metavar="N", help="A version from `history`. Default: the one before."),
    ] = None,
    dry_run: DryRun = False,
    priority: Priority = None,
    reason: Reason = None,
    after: After = None,
    wait: Wait = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Return a service to an earlier version, at its present count."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    source = look_at(server, token_file, ca_file, cluster)
    report: Any = source.rollback(service, to=to, dry_run=dry_run, job=job)
    print_warnings(report["warnings"])
    if dry_run or not isinstance(source, Client):
        show(report, output, tables.print_plan)
        raise typer.Exit(int(bool(report["pending"] or report["blocked"])))
    show(report, output, lambda report: tables.print_changes(report["changes"]))
    tell_of_jobs(report, job, format_names=output is Format.table)
    if wait and not wait_for(source, report["changes"], patience, jobs=report.get("jobs", ())):
        raise typer.Exit(1)


def _print_history(rows: Sequence[Row]) -> None:
    print_table(
        ("VERSION", "APPLIED", "IMAGE", "CHANGED", "DETAIL"),
        (
            (
                f"{row['version']}{' (current)' * row['current']}",
                local_time(row["applied"]),
                tables.image_of(row),
                ", ".join(row["fields"]),
                row["note"],
            )
            for row in rows
        ),
    )
