"""The options of the commands that make jobs, and what those say of their jobs."""

from typing import Annotated, Any

import typer

from serviced_sched.cli.output import say, warn_of
from serviced_sched.cli.tables import Row
from serviced_sched.planning.queue.options import check_reason, parse_dependency, parse_priority

_PANEL = "Its job"
_LISTED = 10

PRIORITY_HELP = "high, normal, low, or a number from -20 (first) to 19."
Priority = Annotated[
    str | None, typer.Option(metavar="PRIORITY", help=PRIORITY_HELP, rich_help_panel=_PANEL)
]
Reason = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT", help="Why. rate-limit:N:NAME allows N such at once.", rich_help_panel=_PANEL
    ),
]
After = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ID[:STATE,...]",
        help="Only once this job has ended; by default as done or failed.",
        rich_help_panel=_PANEL,
    ),
]


def job_options(
    priority: str | None, reason: str | None, after: list[str] | None
) -> dict[str, Any] | None:
    """Checked here too, so that a preview refuses what the real thing would."""
    check_reason(reason or "")
    for dependency in after or ():
        parse_dependency(dependency)
    number = None if priority is None else parse_priority(priority)
    given = {"priority": number, "reason": reason, "after": after or None}
    return {name: value for name, value in given.items() if value is not None} or None


def tell_of_jobs(result: Row, options: object, *, listed: bool) -> None:
    """`listed` is false where the ids have been printed as JSON."""
    jobs = result.get("jobs", [])
    if jobs and listed:
        more = f" and {len(jobs) - _LISTED} more" * (len(jobs) > _LISTED)
        say(f"Job{'s' * (len(jobs) > 1)}: {', '.join(jobs[:_LISTED])}{more}")
    elif options and not jobs:
        warn_of(["this made no job, so --priority, --reason and --after had no effect"])
