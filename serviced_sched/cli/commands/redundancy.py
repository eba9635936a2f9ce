"""Commands that ask what the cluster could survive, and what more it could take."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.completion import service_names
from serviced_sched.cli.options import (
    CaFile,
    ClusterFile,
    Format,
    Output,
    Server,
    TokenFile,
    parse_option,
)
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import instance_name
from serviced_sched.cli.target import look_at
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.service import BY_HOST, MAX_INSTANCES
from serviced_sched.model.units import counted, format_size

_MAX_DETAILED = 10  # losses whose instances a table names


def check(
    lose: Annotated[
        str, typer.Option(metavar="host|LABEL", help="Lose each host, or each value of a label.")
    ] = BY_HOST,
    time_limit: Annotated[
        str, typer.Option(metavar="DURATION", help="For solving exactly, like 30s or 2m.")
    ] = str(DEFAULT_TIME_LIMIT),
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Check that any one loss would be repaired. Exits with 1 if it would not."""
    seconds = parse_option("time-limit", parse_time_limit, time_limit)
    source = look_at(server, token_file, ca_file, cluster)
    report = source.check(lose=lose, time_limit=seconds)
    print_warnings(report["warnings"])
    show(report, output, _print_check)
    raise typer.Exit(int(not report["redundant"]))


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
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="The pool to count in. Default: default.")
    ] = None,
    lose: Annotated[
        str | None,
        typer.Option(metavar="host|LABEL", help="For N+1. Default: the pool's, or else host."),
    ] = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Count how many more instances of a service or a size fit, with and without N+1."""
    source = look_at(server, token_file, ca_file, cluster)
    options = {"cpu": cpu, "memory": memory, "pool": pool, "lose": lose}
    report = source.capacity(service, **options)
    print_warnings(report["warnings"])
    show(report, output, _print_capacity)


def _print_check(report: Mapping[str, Any]) -> None:
    failures, by = report["failures"], report["by"]
    if not failures and (unreserved := report.get("unreserved")):
        instances = counted(unreserved, "instance")
        print_line(
            f"Fits by reservations only: no memory is reserved for {instances}, "
            f"so losing one {by} may overload the rest ({report['losses']} checked)."
        )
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
        elif causes := failure.get("blocked_by"):
            outcome += f"; repairs would also be blocked ({', '.join(causes)})"
        rows.append((failure["lose"], failure["verdict"], "", outcome))
        named = failure["instances"] if number < _MAX_DETAILED else ()
        rows += (("", "", instance_name(each), each["reason"]) for each in named)
    print_table(("LOSE", "VERDICT", "INSTANCE", "REASON"), rows)
    counts = Counter(failure["verdict"] for failure in failures)
    headline = "Not redundant" if counts["unknown"] < len(failures) else "Not shown to be redundant"
    summary = ", ".join(f"{number} {verdict}" for verdict, number in counts.items())
    first = f"{by}=" * (by != BY_HOST) + failures[0]["lose"]
    print_line()
    print_line(
        f"{headline}: {summary} of {report['losses']} checked. "
        f"`plan --without {shlex.quote(first)}` shows one loss in full."
    )


def _print_capacity(report: Mapping[str, Any]) -> None:
    size = [f"{report['cpu']} cpu"] * bool(report["cpu"])
    size += [f"{format_size(report['memory'])} of memory"] * bool(report["memory"])
    what = f"{report['service']}, with " * bool(report["service"])
    print_line(
        f"More instances of {what}{' and '.join(size) or 'no size'}, in pool {report['pool']}:"
    )
    limits = ", ".join(f"{e['rule']} on {counted(e['hosts'], 'host')}" for e in report["limits"])
    most = f"no service may have more than {MAX_INSTANCES}"
    limits = limits or most
    loss = report["limiting_loss"]
    if blocker := report.get("blocker"):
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
