"""Commands that score the cluster and rebalance it."""

from typing import Annotated

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    After,
    CaFile,
    ClusterFile,
    DryRun,
    Format,
    Output,
    Priority,
    Reason,
    Server,
    Timeout,
    TokenFile,
    Wait,
    job_options,
    parse_option,
)
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import Row, instance_name
from serviced_sched.cli.target import look_at
from serviced_sched.cli.wait import wait_for_job
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted, parse_duration

_KINDS = {"evenness": "uneven", "preference": "unmet", "rule": "broken"}


def score(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show how uneven the load is and which rules are broken. Lower is better."""
    source = look_at(server, token_file, ca_file, cluster)
    report = source.score()
    show(report, output, _print_score)


def rebalance(
    max_moves: Annotated[
        int | None, typer.Option(metavar="N", help="The most instances to move.")
    ] = None,
    consolidate: Annotated[
        bool, typer.Option("--consolidate", help="Empty as many hosts as possible instead.")
    ] = False,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Move only this pool's services.")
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
    """Move instances so as to mend broken rules and even out the load."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    if max_moves is not None and max_moves < 0:
        raise BadInput(f"--max-moves: {max_moves} is negative; leave it out for no limit")
    source = look_at(server, token_file, ca_file, cluster)
    report = source.rebalance(
        max_moves=max_moves, consolidate=consolidate, pool=pool, dry_run=dry_run, job=job
    )
    print_warnings(report["warnings"])
    show(report, output, _print_plan)
    if wait and report["job"] and isinstance(source, Client):
        raise typer.Exit(0 if wait_for_job(source, report["job"], patience) else 1)


def _name(term: Row) -> tuple[str, str]:
    return term["pool"], f"{_KINDS[term['kind']]} {term['name']}"


def _print_score(report: Row) -> None:
    rows = (
        (
            *_name(term),
            None if term["kind"] == "evenness" else term["amount"],
            f"{term['score']:.4f}",
        )
        for term in report["terms"]
    )
    print_table(("POOL", "TERM", "COUNT", "SCORE"), rows)
    pools = ", ".join(f"{pool['name']} {pool['score']:.4f}" for pool in report["pools"])
    print_line(f"Score: {report['score']:.4f}" + f" ({pools})" * (len(report["pools"]) > 1))


def _print_plan(report: Row) -> None:
    if moves := report["moves"]:
        print_table(
            ("INSTANCE", "FROM", "TO"), ((instance_name(m), m["from"], m["to"]) for m in moves)
        )
        print_line()
    sides = [{_name(t): t["score"] for t in report[key]} for key in ("terms_before", "terms_after")]
    names = sorted(sides[0].keys() | sides[1].keys())
    rows = ((*name, *(f"{side.get(name, 0):.4f}" for side in sides)) for name in names)
    print_table(("POOL", "TERM", "BEFORE", "AFTER"), rows)
    if not moves:
        print_line(f"Nothing to move; the score is {report['score_before']:.4f}.")
        if report["job"]:
            print_line(f"Job {report['job']} will look again in its turn.")
        return
    job = f"job {report['job']}" if report["job"] else "a dry run"
    scores = f"{report['score_before']:.4f} to {report['score_after']:.4f}"
    print_line(f"{counted(len(moves), 'move')} ({job}); the score goes from {scores}.")
    if report["emptied"]:
        print_line(f"Emptied: {', '.join(report['emptied'])}")
