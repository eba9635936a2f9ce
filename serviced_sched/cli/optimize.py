"""The options that ask the solver to place instances, and the summary of its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_line
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted

if TYPE_CHECKING:
    from serviced_sched.model.api import OptimizationReport


@dataclass
class SolverOptions:
    """--optimize and its settings. `request` is the API's `optimize` field, or None."""

    optimize: Annotated[
        bool, typer.Option("--optimize", help="Place all pending instances jointly, with a solver.")
    ] = False
    time_limit: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help=f"For --optimize, like 30s or 2m. Default: {DEFAULT_TIME_LIMIT}s.",
        ),
    ] = None
    fewest_hosts: Annotated[
        bool, typer.Option("--fewest-hosts", help="For --optimize: use as few hosts as possible.")
    ] = False

    def __post_init__(self) -> None:
        self.request: dict[str, object] | None = None
        if self.optimize:
            text = str(DEFAULT_TIME_LIMIT) if self.time_limit is None else self.time_limit
            seconds = parse_option("time-limit", parse_time_limit, text)
            self.request = {"time_limit": seconds, "fewest_hosts": self.fewest_hosts}
        elif self.time_limit is not None or self.fewest_hosts:
            option = "--fewest-hosts" if self.fewest_hosts else "--time-limit"
            raise BadInput(f"{option} is for the solver; add --optimize")


def print_optimization(report: OptimizationReport) -> None:
    hosts = counted(report["hosts"], "host")
    placed = f"{report['placed']} of {report['wanted']} placed, {hosts} in use"
    ordinary = "stands"
    if report["improved"]:
        ordinary = f"places {report['ordinary_placed']} and uses {report['ordinary_hosts']}"
    proofs = {"optimal": "Proved optimal", "feasible": f"Within {report['gap']:.1%} of the optimum"}
    proof = proofs.get(report["status"], "Not proved optimal")
    print_line(f"Solver: {placed}; the ordinary plan {ordinary}. {proof}.")
    for note in report["notes"]:
        print_line(f"  {note}")
