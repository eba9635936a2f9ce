"""Commands that cordon, drain and remove hosts, move one instance, and deal with lost hosts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.completion import host_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import (
    Bandwidth,
    DryRun,
    Host,
    Hosts,
    Instances,
    JobOptions,
    WaitOptions,
    parse_bandwidth,
    split_instance,
)
from serviced_sched.cli.output import print_line, print_warnings, would_be
from serviced_sched.cli.tables import format_blocked, instance_name
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.cli.wait import wait_for_job
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.units import counted, format_list

if TYPE_CHECKING:
    from serviced_sched.cli.offline import SnapshotFile
    from serviced_sched.model.api import (
        BrakeRelease,
        BrakeRow,
        CordonResult,
        DeadHostResult,
        InstanceRow,
        MovePlan,
        RemovedHostResult,
    )

_MAX_HOSTS_LISTED = 20

_NoMoveData = Annotated[
    bool, typer.Option("--no-move-data", help="Copy no data. An instance with local data stays.")
]


@command("cordon host-1 host-2")
def cordon(hosts: Hosts, target: AgentTarget, dry_run: DryRun = False) -> None:
    """Close hosts to new work. What runs there stays."""
    _change_each_host(target, hosts, Client.cordon, "cordoned", dry_run)


@command("uncordon host-1")
def uncordon(hosts: Hosts, target: AgentTarget, dry_run: DryRun = False) -> None:
    """Open hosts again, and cancel their drains. Nothing moves back."""
    _change_each_host(target, hosts, Client.uncordon, "uncordoned", dry_run)


@command("drain host-1 --dry-run", "drain host-1 --wait")
def drain(
    host: Host,
    ignore_soft: Annotated[
        bool, typer.Option("--ignore-soft", help="Ignore the CPU ratio and required redundancy.")
    ] = False,
    no_move_data: _NoMoveData = False,
    bandwidth: Bandwidth = None,
    dry_run: DryRun = False,
    *,
    job: JobOptions,
    waiting: WaitOptions,
    target: Target,
) -> None:
    """Cordon a host and move everything off it, with its data. Exits with 1 if any is blocked."""
    limit, source = parse_bandwidth(bandwidth), target.open()
    report = source.drain(
        host,
        ignore_soft=ignore_soft,
        move_data=not no_move_data,
        bandwidth=limit,
        dry_run=dry_run,
        job=job.request,
    )
    _report_moves_and_exit(source, report, waiting, target)


@command("reschedule web/0 --to host-2 --wait")
def reschedule(
    instance: Instances,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="Where to. Default: its strategy's choice.",
            autocompletion=host_names,
        ),
    ] = None,
    no_move_data: _NoMoveData = False,
    bandwidth: Bandwidth = None,
    dry_run: DryRun = False,
    *,
    job: JobOptions,
    waiting: WaitOptions,
    target: Target,
) -> None:
    """Move one instance to another host, with its data. Exits with 1 if it cannot move."""
    if to == "":  # This is probably a script's unset variable, and must not mean "anywhere".
        raise BadInput("--to is empty; name a host, or leave the option out")
    name, index = split_instance(instance)
    limit, source = parse_bandwidth(bandwidth), target.open()
    if index is None:
        index = _find_only_index(name, source.instances(name))
    report = source.reschedule(
        name,
        index,
        to=to or "",
        move_data=not no_move_data,
        bandwidth=limit,
        dry_run=dry_run,
        job=job.request,
    )
    _report_moves_and_exit(source, report, waiting, target)


@command("remove-host host-1")
def remove_host(
    host: Host,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it has instances or data, which are then lost.")
    ] = False,
    dry_run: DryRun = False,
    *,
    target: Target,
) -> None:
    """Forget a host, and end its access. Unless it used `join`, its agent must have stopped."""
    report = target.open().remove_host(host, force=force, dry_run=dry_run)

    def describe(report: RemovedHostResult) -> None:
        tables.print_consequences(report)
        print_line(f"{host}: {'would be removed' if dry_run or target.cluster else 'removed'}")

    target.show(report, describe)
    print_warnings(report["warnings"])


@command("declare-dead host-1 --dry-run")
def declare_dead(host: Host, dry_run: DryRun = False, *, target: Target) -> None:
    """Confirm that an unreachable host runs nothing, so that all its instances are replaced now.

    Switch it off first. It keeps its data, and may join again.
    """

    def describe(report: DeadHostResult) -> None:
        tables.print_consequences(report)
        outcome = "would be declared dead" if dry_run or target.cluster else "declared dead"
        print_line(f"{host}: {outcome}")

    target.show(target.open().declare_dead(host, dry_run=dry_run), describe)


@command("brake list")
def list_brakes(target: Target) -> None:
    """Say whether the brake is on, and why. Exits with 1 if it is."""
    rows = target.open().brake()
    target.show(rows, _print_brakes)
    raise typer.Exit(1 if rows else 0)


@command("brake release --dry-run")
def release_brake(
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this pool's hosts.")
    ] = None,
    dry_run: DryRun = False,
    *,
    target: Target,
) -> None:
    """Let scheduling go on. Unreachable hosts are marked as lost when their grace has ended."""

    def describe(report: BrakeRelease) -> None:
        tables.print_consequences(report)
        outcome = "would be released" if dry_run or target.cluster else "is released"
        for row in report["released"]:
            print_line(f"The brake {outcome}. Its reason was: {row['reason']}.")
        if not report["released"]:
            scope = f" for pool {pool}" if pool else ""
            print_line(f"The brake is off{scope}. Nothing was changed.")

    target.show(target.open().release_brake(pool=pool, dry_run=dry_run), describe)


BRAKE = command_group(
    "brake",
    "Show or release the brake, which stops rescheduling when many hosts vanish at once.",
    {"list": list_brakes, "release": release_brake},
)


def _change_each_host(
    target: Target,
    hosts: list[str],
    change: Callable[..., CordonResult],
    outcome: str,
    dry_run: bool,
) -> None:
    client = target.connect()
    known = [row["name"] for row in client.hosts()]
    # Every name is checked first, so that one typo leaves all the hosts unchanged.
    if unknown := [name for name in hosts if name not in known]:
        raise NotFound(*(f"no host named {name!r}{did_you_mean(name, known)}" for name in unknown))

    def describe(rows: Sequence[CordonResult]) -> None:
        for row in rows:
            text = would_be(dry_run, outcome) if row["changed"] else f"unchanged ({outcome})"
            print_line(f"{row['host']}: {text}")

    target.show([change(client, name, dry_run=dry_run) for name in dict.fromkeys(hosts)], describe)


def _find_only_index(name: str, rows: Sequence[InstanceRow]) -> int:
    indexes = sorted({row["index"] for row in rows})
    if not indexes:
        raise BadInput(f"{name} has no instance to move; `services {name}` shows its state")
    if len(indexes) > 1:
        raise BadInput(f"{name} has {len(indexes)} instances; name one, like {name}/{indexes[0]}")
    return indexes[0]


def _report_moves_and_exit(
    source: Client | SnapshotFile, report: MovePlan, waiting: WaitOptions, target: Target
) -> None:
    target.show(report, _print_moves)
    print_warnings(report["warnings"])
    # --wait continues even if an instance is blocked, because room may still appear.
    if isinstance(source, Client) and report["job"] and waiting.wait:
        raise typer.Exit(0 if wait_for_job(source, report["job"], waiting.seconds) else 1)
    raise typer.Exit(1 if report["blocked"] else 0)


def _print_moves(report: MovePlan) -> None:
    for move in report["moves"]:
        print_line(f"{instance_name(move)} moves: {move['from']} -> {move['to']}")
    for data in report["data"]:
        print_line(tables.format_data_move(data))
    for stop in report["stops"]:
        print_line(f"{instance_name(stop)} stops")
    for waiver in report["waivers"]:
        print_line(f"waived for {instance_name(waiver)}: {waiver['reason']}")
    for row in report["blocked"]:
        print_line(format_blocked(row))
    counts = [counted(len(report["moves"]), "move")]
    if report["stops"]:
        counts.append(counted(len(report["stops"]), "stop"))
    if report["blocked"]:
        counts.append(f"{len(report['blocked'])} blocked")
    if report["job"]:
        print_line(f"Job {report['job']}: {', '.join(counts)}.")
    else:
        print_line(f"Plan: {', '.join(counts)}. Nothing was changed.")


def _print_brakes(rows: Sequence[BrakeRow]) -> None:
    for row in rows:
        names = f" ({format_list(row['hosts'], _MAX_HOSTS_LISTED)})" if row["hosts"] else ""
        print_line(f"The brake is on: {row['reason']}{names}.")
    if rows:
        print_line("`brake release --dry-run` shows what a release would do.")
    else:
        print_line("The brake is off.")
