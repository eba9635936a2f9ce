"""`check` and `capacity`: which losses the cluster survives, and how much more it can run."""

from __future__ import annotations

import shlex
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.completion import service_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import instance_name
from serviced_sched.cli.target import Target
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.errors import parsed_field
from serviced_sched.model.named_resources import parse_resources
from serviced_sched.model.service import BY_HOST, MAX_INSTANCES
from serviced_sched.model.units import counted, format_size

if TYPE_CHECKING:
    from serviced_sched.model.api import CapacityResult, CheckResult

_MAX_DETAILED = 10  # The table lists the affected instances of only this many losses.


@command("check", "check --lose zone")
def check(
    lose: Annotated[
        str, typer.Option(metavar="host|LABEL", help="Lose each host, or each value of a label.")
    ] = BY_HOST,
    time_limit: Annotated[
        str, typer.Option(metavar="DURATION", help="For solving exactly, like 30s or 2m.")
    ] = str(DEFAULT_TIME_LIMIT),
    *,
    target: Target,
) -> None:
    """Check that any one loss would be repaired. Exits with 1 if it would not."""
    seconds = parse_option("time-limit", parse_time_limit, time_limit)
    source = target.open()
    report = source.check(lose=lose, time_limit=seconds)
    print_warnings(report["warnings"])
    target.show(report, _print_check)
    raise typer.Exit(0 if report["redundant"] else 1)


@command("capacity web", "capacity --cpu 2 --memory 4G")
def capacity(
    service: Annotated[
        str | None,
        typer.Argument(metavar="SERVICE", help="NAME or APP.NAME.", autocompletion=service_names),
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(metavar="CORES", help="Of each instance, like 0.5 or 500m.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each instance, like 512M or 2G.")
    ] = None,
    resource: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="Of each instance, like licences=1.")
    ] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="The pool to count in. Default: default.")
    ] = None,
    lose: Annotated[
        str | None,
        typer.Option(metavar="host|LABEL", help="For N+1. Default: the pool's, or else host."),
    ] = None,
    *,
    target: Target,
) -> None:
    """Count how many more instances of a service or a size fit, with and without N+1."""
    named = parsed_field("--resource", parse_resources, resource or [])
    source = target.open()
    report = source.capacity(service, cpu=cpu, memory=memory, pool=pool, lose=lose, resources=named)
    print_warnings(report["warnings"])
    target.show(report, _print_capacity)


def _print_verdict_by_estimates(report: CheckResult) -> None:
    by, count = report["by"], report["unreserved"]
    headline, outcome = "Fits by estimates", f"everything fits after losing any one {by}"
    if report["overloads"]:
        headline, outcome = "Fits by reservations only", f"losing one {by} overloads the rest"
    unreserved = f"no memory is reserved for {counted(count, 'instance')}, and " if count else ""
    print_line(f"{headline}: {unreserved}by estimates {outcome} ({report['losses']} checked).")


def _print_check(report: CheckResult) -> None:
    failures, by = report["failures"], report["by"]
    if not failures and (report["unreserved"] or report["overloads"]):
        _print_verdict_by_estimates(report)
        return
    if not failures:
        print_line(
            f"Redundant: everything fits after losing any one {by} ({report['losses']} checked)."
        )
        return
    rows: list[tuple[str, ...]] = []
    for number, failure in enumerate(failures):
        unplaced = counted(failure["unplaced"], "instance")
        outcome = f"{unplaced} would not fit"
        if failure["verdict"] == "unknown":
            outcome = f"time ran out with {unplaced} unplaced; raise --time-limit"
        elif failure["verdict"] == "blocked":
            outcome = f"{unplaced} would wait for an operator"
        elif causes := failure["blocked_by"]:
            outcome += f"; repairs would also be blocked ({', '.join(causes)})"
        rows.append((failure["lose"], failure["verdict"], "", outcome))
        if number < _MAX_DETAILED:
            rows += (("", "", instance_name(each), each["reason"]) for each in failure["instances"])
    print_table(("LOSE", "VERDICT", "INSTANCE", "REASON"), rows)
    counts = Counter(failure["verdict"] for failure in failures)
    headline = "Not redundant" if counts["unknown"] < len(failures) else "Not shown to be redundant"
    summary = ", ".join(f"{number} {verdict}" for verdict, number in counts.items())
    first = failures[0]["lose"] if by == BY_HOST else f"{by}={failures[0]['lose']}"
    print_line()
    print_line(
        f"{headline}: {summary} of {report['losses']} checked. "
        f"`plan --without {shlex.quote(first)}` shows one loss in full."
    )


def _print_capacity(report: CapacityResult) -> None:
    size = [f"{report['cpu']} cpu"] if report["cpu"] else []
    if report["memory"]:
        size.append(f"{format_size(report['memory'])} of memory")
    size += (f"{amount} {name}" for name, amount in report["resources"].items())
    what = f"{report['service']}, with " if report["service"] else ""
    print_line(
        f"More instances of {what}{' and '.join(size) or 'no size'}, in pool {report['pool']}:"
    )
    limits = ", ".join(f"{e['rule']} on {counted(e['hosts'], 'host')}" for e in report["limits"])
    limits = limits or f"no service may have more than {MAX_INSTANCES}"
    loss = report["limiting_loss"]
    if blocker := report["blocker"]:
        loss = f"{loss}: {blocker}"
    rows = [
        ("without N+1", report["fit"], limits),
        (
            f"with N+1 by {report['by']}",
            report["fit_redundant"],
            f"losing {loss}" if loss else limits,
        ),
    ]
    print_table(("CASE", "FIT", "LIMITED BY"), rows)
