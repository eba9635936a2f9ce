"""`jobs`: long operations such as rollouts and drains, and the filters that admit them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    PRIORITY_HELP,
    DryRun,
    InState,
    Limit,
    OfApp,
    OnHost,
    parse_option,
)
from serviced_sched.cli.output import print_json, print_line, print_table, would_be
from serviced_sched.cli.tables import (
    format_blocked,
    instance_name,
    job_detail,
    job_progress,
    job_state,
    job_subject,
    local_time,
    print_fields,
)
from serviced_sched.cli.target import AgentTarget, Target, warn_if_filter_is_unknown
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.cli.wait import wait_for_job
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration

if TYPE_CHECKING:
    from serviced_sched.model.api import ClusterLock, FilterRow, JobDetail, JobRow, ServiceLock


JobId = Annotated[str, typer.Argument(metavar="ID", help="As `jobs` lists it.")]


class FilterActionChoice(StrEnum):
    accept = "accept"
    pause = "pause"
    reject = "reject"
    rate_limit = "rate-limit"


@command("jobs filters list")
def list_filters(target: Target) -> None:
    """List the rules in the order in which they are tried. The first that matches decides."""
    target.show(target.open().filters(), _print_filters)


@command(
    "jobs filters add pause --reason 'year-end freeze'",
    "jobs filters add rate-limit --limit 2 --when 'kind = drain'",
)
def add_filter(
    action: Annotated[
        FilterActionChoice,
        typer.Argument(
            metavar="ACTION",
            help=f"For the jobs that match: one of {', '.join(FilterActionChoice)}.",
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
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Add a rule. It applies to every job that does not run yet."""
    # This is probably a script's unset variable, and must not mean "every job".
    if when is not None and not when.strip():
        raise BadInput("--when is empty; give a condition, or leave the option out")
    rule = target.connect().add_filter(
        action.value,
        when=when or "",
        limit=limit,
        priority=priority,
        reason=reason,
        dry_run=dry_run,
    )
    target.show(
        rule,
        lambda rule: print_line(
            f"filter {rule['id']} {would_be(dry_run, 'added')}: {_describe_filter(rule)}"
        ),
    )


@command("jobs filters remove 1")
def remove_filter(
    rule: Annotated[str, typer.Argument(metavar="ID", help="As `jobs filters` lists it.")],
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Remove a rule. The jobs that it paused go on."""
    removed = target.connect().remove_filter(rule, dry_run=dry_run)
    target.show(
        removed,
        lambda rule: print_line(
            f"filter {rule['id']} {would_be(dry_run, 'removed')}: {_describe_filter(rule)}"
        ),
    )


FILTERS = command_group(
    "filters",
    "List, add and remove the rules that pause, reject or rate-limit jobs.",
    {"list": list_filters, "add": add_filter, "remove": remove_filter},
)


@command("jobs list --state running")
def list_jobs(
    app: OfApp = None,
    host: OnHost = None,
    state: InState = None,
    limit: Limit = None,
    *,
    target: Target,
) -> None:
    """List the open jobs and the latest that have ended, oldest first."""
    source = target.open()
    rows = source.jobs(app=app, host=host, state=state or (), limit=limit)
    warn_if_filter_is_unknown(source, rows, app=app)
    target.show(rows, _print_jobs)


@command("jobs show 12")
def show_job(job: JobId, target: Target) -> None:
    """Show one job, with its locks, its moves and what it waits for."""
    target.show(target.open().job(job), _print_job)


@command("jobs watch 12")
def watch_job(
    job: JobId,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to watch, like 90s or 5m.")
    ] = DEFAULT_TIMEOUT,
    *,
    target: AgentTarget,
) -> None:
    """Show a job's progress until it ends. Exits with 1 unless it is done."""
    seconds = parse_option("timeout", parse_duration, timeout)
    client = target.connect()
    # This fails at once for a wrong address, which the wait would treat as an outage.
    client.job(job)
    done = wait_for_job(client, job, seconds)
    if target.is_json:
        print_json(client.job(job))
    raise typer.Exit(0 if done else 1)


@command("jobs cancel 12")
def cancel_job(job: JobId, target: AgentTarget, dry_run: DryRun = False) -> None:
    """Cancel a job, so that it starts nothing more. What it has done stays done."""

    def describe(report: JobDetail) -> None:
        state = job_state(report)
        text = would_be(dry_run, "cancelled", state)
        print_line(
            f"job {report['id']}: {text if report['cancelling'] else f'unchanged ({state})'}"
        )

    target.show(target.connect().cancel(job, dry_run=dry_run), describe)


@command("jobs priority 12 high")
def prioritise_job(
    job: JobId,
    priority: Annotated[str, typer.Argument(metavar="PRIORITY", help=PRIORITY_HELP)],
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Change a job's place in the queue. It interrupts no job that runs."""
    report = target.connect().reprioritise(job, priority, dry_run=dry_run)
    outcome = f"priority {would_be(dry_run, str(report['priority']))}"
    target.show(report, lambda report: print_line(f"job {report['id']}: {outcome}"))


GROUP = command_group(
    "jobs",
    "List, follow, reorder and cancel rollouts, drains and other moves.",
    {"list": list_jobs, "show": show_job, "watch": watch_job, "cancel": cancel_job},
)
# Unknown options are passed on as arguments, so that a priority can be negative.
GROUP.command("priority", context_settings={"ignore_unknown_options": True})(prioritise_job)
GROUP.add_typer(FILTERS)


def _format_action(rule: FilterRow) -> str:
    return f"{rule['action']} {rule['limit']}" if rule["limit"] else rule["action"]


def _describe_filter(rule: FilterRow) -> str:
    return f"{_format_action(rule)} {'when ' + rule['when'] if rule['when'] else 'every job'}"


def _print_filters(rules: Sequence[FilterRow]) -> None:
    print_table(
        ("FILTER", "PRIORITY", "ACTION", "WHEN", "REASON"),
        (
            (r["id"], r["priority"], _format_action(r), r["when"] or "always", r["reason"])
            for r in rules
        ),
    )


def _format_lock(lock: ServiceLock | ClusterLock) -> str:
    mode = "exclusive" if lock["exclusive"] else "shared"
    return " ".join(filter(None, (lock["level"], lock["name"], f"({mode})")))


def _print_jobs(jobs: Sequence[JobRow]) -> None:
    print_table(
        ("JOB", "KIND", "SUBJECT", "STATE", "PRIORITY", "DONE", "BY", "SUBMITTED", "DETAIL"),
        (
            (
                job["id"],
                job["kind"],
                job_subject(job) or "-",
                job_state(job),
                job["priority"] or None,
                job_progress(job) or "-",
                job["by"],
                local_time(job["submitted"]),
                job_detail(job) or job["reason"],
            )
            for job in jobs
        ),
    )


def _print_job(job: JobDetail) -> None:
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
            "Locks": ", ".join(map(_format_lock, job["locks"])),
            "Done": job_progress(job),
            "Detail": job["message"],
            "Submitted": local_time(job["submitted"]),
            "Started": local_time(job["started"]),
            "Ended": local_time(job["ended"]),
        }
    )
    if job["moves"]:
        print_line()
        print_table(
            ("INSTANCE", "FROM", "TO", "SKIPPED"),
            ((instance_name(m), m["from"], m["to"] or "any", m["skipped"]) for m in job["moves"]),
        )
    notes = [*map(format_blocked, job["blocked"]), *(f"waived for {w}" for w in job["waivers"])]
    if notes:
        print_line()
    for note in notes:
        print_line(note)
