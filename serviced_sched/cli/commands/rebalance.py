"""Commands that score the cluster and rebalance it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import Bandwidth, DryRun, JobOptions, WaitOptions, parse_bandwidth
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import format_data_move, instance_name
from serviced_sched.cli.target import Target
from serviced_sched.cli.wait import wait_for_job
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted

if TYPE_CHECKING:
    from serviced_sched.model.api import RebalanceResult, Score, ScoreTerm

_TERM_LABELS = {"evenness": "uneven", "preference": "unmet", "rule": "broken"}


@command("score")
def score(target: Target) -> None:
    """Show how uneven the load is and which rules are broken. Lower is better."""
    target.show(target.open().score(), _print_score)


@command("rebalance --dry-run", "rebalance --max-moves 10 --wait")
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
    move_data: Annotated[
        bool,
        typer.Option("--move-data", help="Also move instances that have data, with their data."),
    ] = False,
    bandwidth: Bandwidth = None,
    dry_run: DryRun = False,
    *,
    job: JobOptions,
    waiting: WaitOptions,
    target: Target,
) -> None:
    """Move instances to fix broken rules and even out the load."""
    if max_moves is not None and max_moves < 0:
        raise BadInput(f"--max-moves: {max_moves} is negative; leave it out for no limit")
    limit, source = parse_bandwidth(bandwidth), target.open()
    report = source.rebalance(
        max_moves=max_moves,
        consolidate=consolidate,
        pool=pool,
        move_data=move_data,
        bandwidth=limit,
        dry_run=dry_run,
        job=job.request,
    )
    print_warnings(report["warnings"])
    target.show(report, _print_plan)
    if waiting.wait and report["job"] and isinstance(source, Client):
        raise typer.Exit(0 if wait_for_job(source, report["job"], waiting.seconds) else 1)


def _label_term(term: ScoreTerm) -> tuple[str, str]:
    return term["pool"], f"{_TERM_LABELS[term['kind']]} {term['name']}"


def _print_score(report: Score) -> None:
    rows = (
        (
            *_label_term(term),
            None if term["kind"] == "evenness" else term["amount"],
            f"{term['score']:.4f}",
        )
        for term in report["terms"]
    )
    print_table(("POOL", "TERM", "COUNT", "SCORE"), rows)
    pools = ", ".join(f"{pool['name']} {pool['score']:.4f}" for pool in report["pools"])
    by_pool = f" ({pools})" if len(report["pools"]) > 1 else ""
    print_line(f"Score: {report['score']:.4f}{by_pool}")


def _print_plan(report: RebalanceResult) -> None:
    if moves := report["moves"]:
        print_table(
            ("INSTANCE", "FROM", "TO"), ((instance_name(m), m["from"], m["to"]) for m in moves)
        )
        for data in report.get("data", ()):
            print_line(format_data_move(data))
        print_line()
    sides = [
        {_label_term(t): t["score"] for t in terms}
        for terms in (report["terms_before"], report["terms_after"])
    ]
    names = sorted(sides[0].keys() | sides[1].keys())
    rows = ((*name, *(f"{side.get(name, 0):.4f}" for side in sides)) for name in names)
    print_table(("POOL", "TERM", "BEFORE", "AFTER"), rows)
    if not moves:
        print_line(f"Nothing to move; the score is {report['score_before']:.4f}.")
        if report["job"]:
            print_line(f"Job {report['job']} will check again when its turn comes.")
        return
    job = f"job {report['job']}" if report["job"] else "a dry run"
    scores = f"{report['score_before']:.4f} to {report['score_after']:.4f}"
    print_line(f"{counted(len(moves), 'move')} ({job}); the score goes from {scores}.")
    if report["emptied"]:
        print_line(f"Emptied: {', '.join(report['emptied'])}")
