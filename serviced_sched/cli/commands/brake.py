"""`brake` and `declare-dead`: what an operator decides when hosts have vanished."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.connecting import look_at
from serviced_sched.cli.groups import group
from serviced_sched.cli.options import (
    CaFile,
    ClusterFile,
    DryRun,
    Format,
    Host,
    Output,
    Server,
    TokenFile,
)
from serviced_sched.cli.output import say
from serviced_sched.cli.tables import Row

_MAX_NAMED = 20


def list_brakes(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Say whether the brake is on, and why. Exits with 1 if it is."""
    rows = look_at(server, token_file, ca_file, cluster).brake()
    show(rows, output, _print_brakes)
    raise typer.Exit(int(bool(rows)))


def release(
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this pool's hosts.")
    ] = None,
    dry_run: DryRun = False,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Let scheduling go on. Hosts that are away are given up when their grace has ended."""
    report = look_at(server, token_file, ca_file, cluster).release_brake(pool=pool, dry_run=dry_run)

    def describe(report: Row) -> None:
        tables.print_outcome(report)
        for row in report["released"]:
            done = "would be released" if dry_run or cluster else "is released"
            say(f"The brake {done}. Its reason was: {row['reason']}.")
        if not report["released"]:
            say(f"The brake is off{f' for pool {pool}' if pool else ''}. Nothing was changed.")

    show(report, output, describe)


def declare_dead(
    host: Host,
    dry_run: DryRun = False,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Vouch that an unreachable host runs nothing, so that all its instances are replaced now.

    Switch it off first. It keeps its data, and may join again.
    """
    report = look_at(server, token_file, ca_file, cluster).declare_dead(host, dry_run=dry_run)

    def describe(report: Row) -> None:
        tables.print_outcome(report)
        say(f"{host}: {_would(dry_run, cluster)}declared dead")

    show(report, output, describe)


def _would(dry_run: bool, cluster: Path | None) -> str:
    return "would be " * bool(dry_run or cluster)


def _print_brakes(rows: Sequence[Row]) -> None:
    for row in rows:
        more = f" and {len(row['hosts']) - _MAX_NAMED} more" * (len(row["hosts"]) > _MAX_NAMED)
        names = f" ({', '.join(row['hosts'][:_MAX_NAMED])}{more})" * bool(row["hosts"])
        say(f"The brake is on: {row['reason']}{names}.")
    say("`brake release --dry-run` shows what a release would do." if rows else "The brake is off.")


GROUP = group(
    "brake",
    "Show or release the brake, which holds rescheduling when many hosts vanish at once.",
    {"list": list_brakes, "release": release},
)
