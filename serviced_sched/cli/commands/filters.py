"""`jobs filters`: the rules that accept, pause, reject or rate-limit jobs."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.connecting import connect, look_at
from serviced_sched.cli.groups import group
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_table, say
from serviced_sched.cli.tables import Row
from serviced_sched.model.errors import BadInput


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
    show(rule, output, lambda rule: say(f"filter {rule['id']} added: {_describe(rule)}"))


def remove_filter(
    rule: Annotated[str, typer.Argument(metavar="ID", help="As `jobs filters` lists it.")],
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove a rule. The jobs that it paused go on."""
    removed = connect(server, token_file, ca_file).remove_filter(rule)
    show(removed, output, lambda rule: say(f"filter {rule['id']} removed: {_describe(rule)}"))


def _action(rule: Row) -> str:
    return f"{rule['action']} {rule['limit']}" if rule["limit"] else str(rule["action"])


def _describe(rule: Row) -> str:
    return f"{_action(rule)} {'when ' + rule['when'] if rule['when'] else 'every job'}"


def _print_filters(rules: Sequence[Row]) -> None:
    print_table(
        ("FILTER", "PRIORITY", "ACTION", "WHEN", "REASON"),
        ((r["id"], r["priority"], _action(r), r["when"] or "always", r["reason"]) for r in rules),
    )


GROUP = group(
    "filters",
    "List, add and remove the rules that pause, reject or rate-limit jobs.",
    {"list": list_filters, "add": add_filter, "remove": remove_filter},
)
