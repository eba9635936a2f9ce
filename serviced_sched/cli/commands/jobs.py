"""`jobs filters`: the rules that accept, pause, reject or rate-limit jobs.

`jobs`: the long operations, such as rollouts and drains.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    PRIORITY_HELP,
    CaFile,
    ClusterFile,
    Format,
    InState,
    Limit,
    OfApp,
    OnHost,
    Output,
    Server,
    TokenFile,
    parse_option,
)
from serviced_sched.cli.output import print_json, print_line, print_table
from serviced_sched.cli.tables import (
    Row,
    instance_name,
    job_detail,
    job_state,
    job_subject,
    local_time,
    print_fields,
)
from serviced_sched.cli.target import connect, look_at, warn_of_unknown
from serviced_sched.cli.typer_ext import group
from serviced_sched.cli.wait import blocked_line, wait_for_job
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration


class Action(StrEnum):
    accept = "accept"
    pause = "pause"
    reject = "reject"
    rate_limit = "rate-limit"


def list_filters(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List the rules in the order in which they are tried. The first that holds decides."""
    source = look_at(server, token_file, ca_file, cluster)
    rules = source.filters()
    show(rules, output, _print_filters)


def add_filter(
    action: Annotated[
        Action,
        typer.Argument(
            metavar="ACTION", help=f"For the jobs that match: one of {', '.join(Action)}."
        ),
    ],
    when: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Like 'kind = drain or app = shop'. Default: every job."),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="For rate-limit: how many at once.")] = 0,
    priority: Annotated[
        int, typer.Option(metavar="N", help="Among the rules; the lowest is tried first.")
    ] = 0,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown to those it stops.")] = "",
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Add a rule. It applies to every job that does not run yet."""
    if when is not None and not when.strip():  # a script's unset variable must not mean "all"
        raise BadInput("--when is empty; give a condition, or leave the option out")
    rule = connect(server, token_file, ca_file).add_filter(
        action.value, when=when or "", limit=limit, priority=priority, reason=reason
    )
    show(rule, output, lambda rule: print_line(f"filter {rule['id']} added: {_describe(rule)}"))


def remove_filter(
    rule: Annotated[str, typer.Argument(metavar="ID", help="As `jobs filters` lists it.")],
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove a rule. The jobs that it paused go on."""
    removed = connect(server, token_file, ca_file).remove_filter(rule)
    show(
        removed, output, lambda rule: print_line(f"filter {rule['id']} removed: {_describe(rule)}")
    )


def _action(rule: Row) -> str:
    return f"{rule['action']} {rule['limit']}" if rule["limit"] else str(rule["action"])


def _describe(rule: Row) -> str:
    return f"{_action(rule)} {'when ' + rule['when'] if rule['when'] else 'every job'}"


def _print_filters(rules: Sequence[Row]) -> None:
    print_table(
        ("FILTER", "PRIORITY", "ACTION", "WHEN", "REASON"),
        ((r["id"], r["priority"], _action(r), r["when"] or "always", r["reason"]) for r in rules),
    )


FILTERS = group(
    "filters",
    "List, add and remove the rules that pause, reject or rate-limit jobs.",
    {"list": list_filters, "add": add_filter, "remove": remove_filter},
)


JobId = Annotated[str, typer.Argument(metavar="ID", help="As `jobs` lists it.")]


def list_jobs(
    app: OfApp = None,
    host: OnHost = None,
    state: InState = None,
    limit: Limit = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List the open jobs and the latest that have ended, oldest first."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.jobs(app=app, host=host, state=state or (), limit=limit)
    warn_of_unknown(source, rows, app=app)
    show(rows, output, _print_jobs)


def show_job(
    job: JobId,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show one job, with its locks, its moves and what it waits for."""
    source = look_at(server, token_file, ca_file, cluster)
    report = source.job(job)
    show(report, output, _print_job)


def watch_job(
    job: JobId,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to watch, like 90s or 5m.")
    ] = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show a job's progress until it ends. Exits with 1 unless it is done."""
    patience = parse_option("timeout", parse_duration, timeout)
    client = connect(server, token_file, ca_file)
    client.job(job)  # an agent that was never there is not an outage to ride out
    done = wait_for_job(client, job, patience)
    if output is Format.json:
        print_json(client.job(job))
    raise typer.Exit(int(not done))


def cancel_job(
    job: JobId,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Have a job begin nothing more. What it has done stays done."""

    def describe(report: Row) -> None:
        state = job_state(report)
        print_line(
            f"job {report['id']}: {state if report['cancelling'] else f'unchanged ({state})'}"
        )

    show(connect(server, token_file, ca_file).cancel(job), output, describe)


def prioritise_job(
    job: JobId,
    priority: Annotated[str, typer.Argument(metavar="PRIORITY", help=PRIORITY_HELP)],
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Change a job's place in the queue. It interrupts no job that runs."""
    report = connect(server, token_file, ca_file).reprioritise(job, priority)
    show(
        report,
        output,
        lambda report: print_line(f"job {report['id']}: priority {report['priority']}"),
    )


def _lock(lock: Row) -> str:
    mode = "exclusive" if lock["exclusive"] else "shared"
    return " ".join(filter(None, (lock["level"], lock["name"], f"({mode})")))


def _progress(job: Row) -> str:
    return f"{job['done']}/{job['total']}" if job["total"] else ""


def _print_jobs(jobs: Sequence[Row]) -> None:
    print_table(
        ("JOB", "KIND", "SUBJECT", "STATE", "PRIORITY", "DONE", "BY", "SUBMITTED", "DETAIL"),
        (
            (
                job["id"],
                job["kind"],
                job_subject(job) or "-",
                job_state(job),
                job["priority"] or None,
                _progress(job) or "-",
                job["by"],
                local_time(job["submitted"]),
                job_detail(job) or job["reason"],
            )
            for job in jobs
        ),
    )


def _print_job(job: Row) -> None:
    print_fields(
        {
            "Job": job["id"],
            "Kind": job["kind"],
            "Subject": job_subject(job),
            "Reason": job["reason"],
            "By": job["by"] or "the leader",
            "Priority": str(job["priority"]),
            "After": " ".join(job["after"]),
            "State": job_state(job),
            "Waits for": job["waits_for"],
            "Locks": ", ".join(map(_lock, job["locks"])),
            "Done": _progress(job),
            "Detail": job["message"],
            **{at.capitalize(): local_time(job[at]) for at in ("submitted", "started", "ended")},
        }
    )
    if job["moves"]:
        print_line()
        print_table(
            ("INSTANCE", "FROM", "TO", "SKIPPED"),
            ((instance_name(m), m["from"], m["to"] or "any", m["skipped"]) for m in job["moves"]),
        )
    notes = [*map(blocked_line, job["blocked"]), *(f"waived for {w}" for w in job["waivers"])]
    for line in [""] * bool(notes) + notes:
        print_line(line)


GROUP = group(
    "jobs",
    "List, follow, reorder and cancel rollouts, drains and other moves.",
    {"list": list_jobs, "show": show_job, "watch": watch_job, "cancel": cancel_job},
)
# So that a negative priority is not taken for an option.
GROUP.command("priority", context_settings={"ignore_unknown_options": True})(prioritise_job)
GROUP.add_typer(FILTERS)
