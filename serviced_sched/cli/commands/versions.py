"""Commands that list a service's versions, and go back to one."""

from collections.abc import Sequence
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.connecting import look_at
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    CaFile,
    ClusterFile,
    DryRun,
    Format,
    Output,
    Server,
    Service,
    Timeout,
    TokenFile,
    Wait,
    parsed,
)
from serviced_sched.cli.output import print_table, warn_of
from serviced_sched.cli.progress import wait_for
from serviced_sched.cli.queueing import After, Priority, Reason, job_options, tell_of_jobs
from serviced_sched.cli.tables import Row, local_time
from serviced_sched.client import Client
from serviced_sched.model.units import parse_duration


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
    patience = parsed("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    source = look_at(server, token_file, ca_file, cluster)
    report = source.rollback(service, to=to, dry_run=dry_run, job=job)
    warn_of(report["warnings"])
    if dry_run or not isinstance(source, Client):
        show(report, output, tables.print_plan)
        raise typer.Exit(int(bool(report["pending"] or report["blocked"])))
    show(report, output, lambda report: tables.print_changes(report["changes"]))
    tell_of_jobs(report, job, listed=output is Format.table)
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
