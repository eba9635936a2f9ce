"""The options that ask for exact placement, and the summary of its outcome."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_line
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted

Optimize = Annotated[
    bool, typer.Option("--optimize", help="Place all pending instances jointly, with a solver.")
]
TimeLimit = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help=f"For --optimize, like 30s or 2m. Default: {DEFAULT_TIME_LIMIT}s."
    ),
]
FewestHosts = Annotated[
    bool, typer.Option("--fewest-hosts", help="For --optimize: use as few hosts as possible.")
]


def request(optimize: bool, time_limit: str | None, fewest_hosts: bool) -> dict[str, Any] | None:
    if not optimize:
        if time_limit is not None or fewest_hosts:
            option = "--fewest-hosts" if fewest_hosts else "--time-limit"
            raise BadInput(f"{option} is for the solver; add --optimize")
        return None
    text = str(DEFAULT_TIME_LIMIT) if time_limit is None else time_limit
    seconds = parse_option("time-limit", parse_time_limit, text)
    return {"time_limit": seconds, "fewest_hosts": fewest_hosts}


def print_outcome(report: Mapping[str, Any]) -> None:
    if not (found := report.get("optimization")):
        return
    placed = (
        f"{found['placed']} of {found['wanted']} placed, {counted(found['hosts'], 'host')} in use"
    )
    usual = f"places {found['ordinary_placed']} and uses {found['ordinary_hosts']}"
    proofs = {"optimal": "Proved optimal", "feasible": f"Within {found['gap']:.1%} of the optimum"}
    proof = proofs.get(found["status"], "Not proved optimal")
    print_line(
        f"Solver: {placed}; the ordinary plan {usual if found['improved'] else 'stands'}. {proof}."
    )
    for note in found["notes"]:
        print_line(f"  {note}")
