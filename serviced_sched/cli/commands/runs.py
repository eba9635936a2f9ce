"""`runs`: the history of batch, scheduled and one-off runs, and starting and cancelling them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.failure_logs import print_failed_task
from serviced_sched.cli.log_reader import LogQuery, LogSource, print_logs
from serviced_sched.cli.options import (
    DryRun,
    InState,
    Limit,
    OfApp,
    Service,
    Services,
    Tail,
    WaitOptions,
    split_instance,
)
from serviced_sched.cli.output import print_line, print_message, print_table, would_be
from serviced_sched.cli.tables import format_service, local_time, print_fields
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.cli.wait import ProgressLine, format_timeout, poll
from serviced_sched.model.errors import NotFound
from serviced_sched.model.names import split_run_name
from serviced_sched.model.units import format_duration, format_list

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile
    from serviced_sched.client import Client
    from serviced_sched.model.api import AttemptRow, RunDetail, RunRow

RunName = Annotated[
    str,
    typer.Argument(metavar="RUN", help="As `runs` lists it, or a service for its latest run."),
]


@command("runs list", "runs list backup --state failed")
def list_runs(
    services: Services = None,
    app: OfApp = None,
    state: InState = None,
    limit: Limit = None,
    *,
    target: Target,
) -> None:
    """List the runs, newest first. Each service keeps its last ten of each result."""
    rows = target.open().runs(*services or (), app=app, state=state or (), limit=limit)
    target.show(rows, _print_runs)


@command("runs show backup", "runs show backup.run-12")
def show_run(run: RunName, target: Target) -> None:
    """Show a run, with its tasks that are under way and its latest attempts."""
    source = target.open()
    target.show(source.get_run(find_run(source, run)), _print_run)


@command("runs logs backup", "runs logs resize.run-3/417 --tail 20")
def run_logs(
    run: Annotated[
        str, typer.Argument(metavar="RUN[/INDEX]", help="A run, a service, or one task of either.")
    ],
    tail: Tail = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Show each line's time, in UTC.")
    ] = False,
    *,
    target: AgentTarget,
) -> None:
    """Print the output of a run's latest attempts, or of every attempt of one task."""
    client, (name, index) = target.connect(), split_instance(run)
    detail = client.get_run(find_run(client, name))
    sources = {
        row["id"]: LogSource.of_attempt(detail, row)
        for row in detail["attempts"]
        if row["id"] and row["started"] and index in (None, row["index"])
    }
    if index is not None:  # Its hosts may keep more attempts than the run lists.
        kept = (row for row in client.log_list(detail["id"])["logs"] if row["index"] == index)
        sources = {row["id"]: LogSource.of_log(row) for row in kept} | sources
    if not sources:
        task = "" if index is None else f" of task {index}"
        why = ": ".join(filter(None, (detail["state"], detail["reason"])))
        print_message("error", f"{run_name(detail)} has no output{task}; the run is {why}")
        raise typer.Exit(1)
    query = LogQuery(tail, timestamps=timestamps)
    raise typer.Exit(print_logs(client, list(sources.values()), query, target.output))


@command("runs start backup --wait")
def start_run(
    service: Service,
    dry_run: DryRun = False,
    *,
    waiting: WaitOptions,
    target: AgentTarget,
) -> None:
    """Start a run of a batch or scheduled service now."""
    client = target.connect()
    row = client.start_run(service, dry_run=dry_run)
    target.show(row, lambda row: print_line(f"{run_name(row)} {would_be(dry_run, 'started')}"))
    if waiting.wait and not dry_run and not _wait_for_run(client, row["id"], waiting.seconds):
        raise typer.Exit(1)


@command("runs cancel backup.run-12")
def cancel_run(run: RunName, dry_run: DryRun = False, *, target: AgentTarget) -> None:
    """End a run, and stop its tasks."""
    client = target.connect()
    row = client.cancel_run(find_run(client, run, ("pending", "running")), dry_run=dry_run)
    ended = f"had already ended: {row['state']}"
    outcome = would_be(dry_run, "cancelled") if row["ended"] is None else ended
    target.show(row, lambda row: print_line(f"{run_name(row)} {outcome}"))


GROUP = command_group(
    "runs",
    "List, inspect, start and cancel the runs of batch and scheduled services.",
    {
        "list": list_runs,
        "show": show_run,
        "logs": run_logs,
        "start": start_run,
        "cancel": cancel_run,
    },
)


def find_run(source: Client | SnapshotFile, name: str, states: Sequence[str] = ()) -> str:
    """Returns the id of the named run, or of the named service's latest run in these states."""
    service, number = split_run_name(name)
    rows = source.runs(service, state=() if number else states)
    if found := [row["id"] for row in rows if number in (None, row["number"])]:
        return found[0]
    what = f"run {number}" if number else "open run" if states else "run yet"
    raise NotFound(f"{service} has no {what}; `runs list {service}` lists those that are kept")


def run_name(row: RunRow) -> str:
    return f"{format_service(row['app'], row['service'])}.run-{row['number']}"


def _wait_for_run(client: Client, run_id: str, timeout: float) -> bool:
    def fetch_lines(client: Client) -> list[ProgressLine]:
        row = client.get_run(run_id)
        text = f"{run_name(row)}: {row['state']}, {_format_tasks(row)} succeeded"
        text += f" ({row['reason']})" if row["reason"] else ""
        if row["ended"] is None:
            return [ProgressLine(run_id, text, "waiting")]
        return [ProgressLine(run_id, text, "done" if row["state"] == "succeeded" else "failed")]

    lines = poll(client, fetch_lines, timeout)
    assert lines
    if lines[0].state == "waiting":
        print_message("error", f"{format_timeout(timeout, lines)}\nThe run goes on.")
    elif lines[0].state == "failed":
        print_message("error", lines[0].text)
        print_failed_task(client, run_id)
    return lines[0].state == "done"


def _print_runs(rows: Sequence[RunRow]) -> None:
    print_table(
        ("RUN", "STATE", "TRIGGER", "CREATED", "TOOK", "SUCCEEDED", "RETRIES", "EXIT", "DETAIL"),
        (
            (
                *(run_name(row), row["state"], row["trigger"], local_time(row["created"])),
                *(_format_time_taken(row), _format_tasks(row), row["retries"] or None),
                *(row["exit_code"], row["reason"]),
            )
            for row in rows
        ),
    )


def _print_run(run: RunDetail) -> None:
    retries = "retry" if run["retries"] == 1 else "retries"
    counts = {"under way": run["active"], "failed": run["failed"], retries: run["retries"]}
    tasks = [f"{_format_tasks(run)} succeeded", *(f"{n} {k}" for k, n in counts.items() if n)]
    print_fields(
        {
            "Run": run_name(run),
            "State": run["state"],
            "Detail": run["reason"],
            "Trigger": run["trigger"] + (f", by {run['by']}" if run["by"] else ""),
            "Version": run["version"],
            "Due": local_time(run["scheduled_for"]),
            "Created": local_time(run["created"]),
            "Started": local_time(run["started"]),
            "Ended": local_time(run["ended"]),
            "Tasks": ", ".join(tasks),
            "Failed": format_list([str(index) for index in run["failed_indexes"]], 20),
        }
    )
    if run["attempts"]:
        print_line()
        print_table(
            ("TASK", "HOST", "STATE", "STARTED", "TOOK", "EXIT", "DETAIL"),
            (
                (
                    *(row["index"], row["host"] or "-", row["state"], local_time(row["started"])),
                    *(_format_time_taken(row), row["exit_code"], row["reason"]),
                )
                for row in run["attempts"]
            ),
        )


def _format_tasks(row: RunRow) -> str:
    return f"{row['succeeded']}/{row['tasks']}"


def _format_time_taken(row: RunRow | AttemptRow) -> str:
    if row["started"] is None or row["ended"] is None:
        return ""
    return format_duration(max(row["ended"] - row["started"], 0))
