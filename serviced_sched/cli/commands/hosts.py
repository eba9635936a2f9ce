"""Commands that close, empty and remove hosts, and that move one instance.

`brake` and `declare-dead`: what an operator decides when hosts have vanished.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.completion import host_names
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    After,
    CaFile,
    ClusterFile,
    DryRun,
    Format,
    Host,
    Hosts,
    Instances,
    Output,
    Priority,
    Reason,
    Server,
    Timeout,
    TokenFile,
    Wait,
    job_options,
    parse_option,
    split_instance,
)
from serviced_sched.cli.output import print_line, print_warnings
from serviced_sched.cli.tables import Row, instance_name
from serviced_sched.cli.target import connect, look_at
from serviced_sched.cli.typer_ext import group
from serviced_sched.cli.wait import blocked_line, wait_for_job
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean
from serviced_sched.model.units import counted, format_list, parse_duration


def cordon(
    hosts: Hosts,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Close hosts to new work. What runs there stays."""
    _on_each(connect(server, token_file, ca_file), hosts, Client.cordon, "cordoned", output)


def uncordon(
    hosts: Hosts,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Open hosts again, and call off their drains. Nothing moves back."""
    _on_each(connect(server, token_file, ca_file), hosts, Client.uncordon, "uncordoned", output)


def drain(
    host: Host,
    ignore_soft: Annotated[
        bool, typer.Option("--ignore-soft", help="Waive the CPU ratio and required redundancy.")
    ] = False,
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
    """Cordon a host and move everything off it. Exits with 1 if something is blocked."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    source = look_at(server, token_file, ca_file, cluster)
    report = source.drain(host, ignore_soft=ignore_soft, dry_run=dry_run, job=job)
    _conclude(source, report, output, patience if wait else None)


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
    """Move one instance to another host. Exits with 1 if it cannot move."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    if to == "":  # a script's unset variable, which must not mean "anywhere"
        raise BadInput("--to is empty; name a host, or leave the option out")
    name, given = split_instance(instance)
    source = look_at(server, token_file, ca_file, cluster)
    index = _only_index(name, source.instances(name)) if given is None else given
    report = source.reschedule(name, index, to=to or "", dry_run=dry_run, job=job)
    _conclude(source, report, output, patience if wait else None)


def remove_host(
    host: Host,
    force: Annotated[
        bool, typer.Option("--force", help="Give up its instances and its data.")
    ] = False,
    dry_run: DryRun = False,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Forget a host whose agent has stopped."""
    source = look_at(server, token_file, ca_file, cluster)
    report = source.remove_host(host, force=force, dry_run=dry_run)

    def describe(report: Row) -> None:
        tables.print_outcome(report)
        print_line(f"{host}: {'would be removed' if dry_run or cluster else 'removed'}")

    show(report, output, describe)
    print_warnings(report.get("warnings", ()))


def _on_each(
    client: Client, hosts: list[str], act: Callable[[Client, str], Row], done: str, output: Format
) -> None:
    known = [row["name"] for row in client.hosts()]
    if unknown := [name for name in hosts if name not in known]:  # one typo keeps it from all
        raise NotFound(*(f"no host named {name!r}{did_you_mean(name, known)}" for name in unknown))

    def describe(rows: Sequence[Row]) -> None:
        for row in rows:
            print_line(f"{row['host']}: {done if row['changed'] else f'unchanged ({done})'}")

    show([act(client, name) for name in dict.fromkeys(hosts)], output, describe)


def _only_index(name: str, rows: Sequence[Row]) -> int:
    indexes = sorted({int(row["index"]) for row in rows})
    if not indexes:
        raise BadInput(f"{name} has no instance to move; `services {name}` shows its state")
    if len(indexes) > 1:
        raise BadInput(f"{name} has {len(indexes)} instances; name one, like {name}/{indexes[0]}")
    return indexes[0]


def _conclude(source: object, report: Row, output: Format, wait: float | None) -> None:
    """A wait goes on past what is blocked, since room may yet appear."""
    show(report, output, _print_moves)
    print_warnings(report["warnings"])
    if isinstance(source, Client) and report["job"] and wait is not None:
        raise typer.Exit(int(not wait_for_job(source, report["job"], wait)))
    raise typer.Exit(int(bool(report["blocked"])))


def _print_moves(report: Row) -> None:
    for move in report["moves"]:
        print_line(f"{instance_name(move)} moves: {move['from']} -> {move['to']}")
    for stop in report["stops"]:
        print_line(f"{instance_name(stop)} stops")
    for waiver in report["waivers"]:
        print_line(f"waived for {instance_name(waiver)}: {waiver['reason']}")
    for obstacle in report["blocked"]:
        print_line(blocked_line(obstacle))
    counts = [counted(len(report["moves"]), "move")]
    counts += [counted(len(report["stops"]), "stop")] * bool(report["stops"])
    counts += [f"{len(report['blocked'])} blocked"] * bool(report["blocked"])
    if report["job"]:
        print_line(f"Job {report['job']}: {', '.join(counts)}.")
    else:
        print_line(f"Plan: {', '.join(counts)}. Nothing was changed.")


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
            print_line(f"The brake {done}. Its reason was: {row['reason']}.")
        if not report["released"]:
            print_line(
                f"The brake is off{f' for pool {pool}' if pool else ''}. Nothing was changed."
            )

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
        print_line(f"{host}: {_would(dry_run, cluster)}declared dead")

    show(report, output, describe)


def _would(dry_run: bool, cluster: Path | None) -> str:
    return "would be " * bool(dry_run or cluster)


def _print_brakes(rows: Sequence[Row]) -> None:
    for row in rows:
        names = f" ({format_list(row['hosts'], _MAX_NAMED)})" if row["hosts"] else ""
        print_line(f"The brake is on: {row['reason']}{names}.")
    print_line(
        "`brake release --dry-run` shows what a release would do." if rows else "The brake is off."
    )


BRAKE = group(
    "brake",
    "Show or release the brake, which holds rescheduling when many hosts vanish at once.",
    {"list": list_brakes, "release": release},
)
