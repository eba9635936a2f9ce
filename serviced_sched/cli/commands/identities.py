"""`join-token` and `ca`: let hosts join, and show and replace the cluster's CA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.commands.tokens import add_local_zone, format_time
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun, WaitOptions
from serviced_sched.cli.output import (
    print_line,
    print_message,
    print_table,
    print_warnings,
    would_be,
)
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import PlainErrorGroup, pass_to_subcommand
from serviced_sched.cli.wait import ProgressLine, format_timeout, poll
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import format_list

if TYPE_CHECKING:
    from serviced_sched.model.api import AuthorityRow, CAStatus, JoinTokenRow

_SHOWN_ID_LENGTH = 12
_MAX_NAMED = 10
_AWAITED = {
    "trust": "to trust the new CA",
    "renew": "to get a certificate from the new CA",
    "drop": "to drop the old CA",
}


class Role(StrEnum):
    worker = "worker"
    scheduler = "scheduler"


JOIN_TOKEN = typer.Typer(name="join-token", cls=PlainErrorGroup)
CA = typer.Typer(name="ca", cls=PlainErrorGroup)


@JOIN_TOKEN.callback(invoke_without_command=True)
@command("join-token", "join-token --role scheduler --expires 1h", "join-token --host host-3")
def join_token(
    typer_context: typer.Context,
    role: Annotated[
        Role | None,
        typer.Option(help="A scheduler also holds the cluster's keys. Default: worker."),
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Like 2h, or 2031-01-31T18:00. Default: 24h."),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Admit only this name, even if a host has had it."),
    ] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Admit hosts only to this pool.")
    ] = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Make a token with which hosts can join, and print it. Or list or revoke such tokens."""
    if subcommand := typer_context.invoked_subcommand:
        if {role, expires, host, pool} != {None}:
            raise BadInput(f"join-token {subcommand} takes no option that describes a new token")
        if dry_run:
            raise BadInput(f"put --dry-run after `{subcommand}`")
        pass_to_subcommand(typer_context, target, subcommand)
        return
    created = target.connect().create_join_token(
        (role or Role.worker).value,
        expires=expires and add_local_zone(expires),
        host=host,
        pool=pool,
        dry_run=dry_run,
    )
    if dry_run:
        target.show(created, lambda row: print_line(f"a {row['role']}'s token would be created"))
        return
    target.show(created, lambda created: print_line(created["token"]))
    if not target.is_json:
        hosts = f"host {host}" if host else "each new host"
        typer.echo(
            f"Run `serviced-sched join TOKEN` on {hosts}, to add it as a {created['role']}.\n"
            f"The token is a secret. It expires at {format_time(created['expires'])}; "
            f"`join-token revoke {created['id']}` ends it sooner.",
            err=True,
        )


@JOIN_TOKEN.command("list")
@command("join-token list")
def list_join_tokens(target: AgentTarget) -> None:
    """List the join tokens that are still valid."""
    target.show(target.connect().join_tokens(), _print_join_tokens)


@JOIN_TOKEN.command("revoke")
@command("join-token revoke 5d4c3b2a")
def revoke(
    token: Annotated[str, typer.Argument(metavar="ID", help="Its id, or the whole token.")],
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Revoke a join token. The hosts that have joined with it stay."""
    revoked = target.connect().revoke_join_token(token, dry_run=dry_run)
    outcome = would_be(dry_run, "revoked", "is revoked")
    target.show(revoked, lambda row: print_line(f"join token {row['id']} {outcome}"))


@CA.callback(invoke_without_command=True)
@command()
def ca(typer_context: typer.Context, target: AgentTarget) -> None:
    """Show or replace the cluster's CA.

    With no command, it runs `status`.
    """
    if subcommand := typer_context.invoked_subcommand:
        pass_to_subcommand(typer_context, target, subcommand)
    else:
        _show_status(target)


@CA.command("status")
@command("ca status")
def status(target: AgentTarget) -> None:
    """Show the CAs, what a rotation waits for, and when each host's certificate expires."""
    _show_status(target)


@CA.command("certificate")
@command("ca certificate > ca.pem")
def certificate(target: AgentTarget) -> None:
    """Print the CA's certificate, in PEM. During a rotation there are several."""
    answer = {"certificate": target.connect().ca_status()["certificate"]}
    target.show(answer, lambda answer: typer.echo(answer["certificate"], nl=False))


@CA.command("rotate")
@command("ca rotate --wait")
def rotate(
    force: Annotated[
        bool,
        typer.Option("--force", help="Go on without hosts that are away. They must join again."),
    ] = False,
    *,
    waiting: WaitOptions,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Replace the CAs and every host's certificate. No container is restarted."""
    client = target.connect()
    result = client.rotate_ca(force=force, dry_run=dry_run)
    state = would_be(dry_run, "started", "has started")
    if not result["started"]:
        state = "is already under way"
    target.show(result, lambda _: print_line(f"the rotation {state}; `ca status` follows it"))
    print_warnings(result["warnings"])
    if dry_run or not waiting.wait:
        return
    lines = poll(client, lambda client: list(_progress(client.ca_status())), waiting.seconds) or ()
    if any(line.state == "waiting" for line in lines):
        print_message("error", f"{format_timeout(waiting.seconds, lines)}\nThe rotation goes on.")
        raise typer.Exit(1)


def _show_status(target: Target) -> None:
    target.show(target.connect().ca_status(), _print_status)


def _print_status(status: CAStatus) -> None:
    for line in _progress(status):
        print_line(line.text)
    print_line()
    rows = (
        (
            host["name"],
            host["role"],
            "live" if host["live"] else "away",
            "current" if host["current"] else "old",
            format_time(host["expires"]) + (" (expired)" if host["expired"] else ""),
        )
        for host in status["hosts"]
    )
    print_table(("HOST", "ROLE", "AGENT", "CA", "EXPIRES"), rows)


def _progress(status: CAStatus) -> Iterator[ProgressLine]:
    absent = {host["name"] for host in status["hosts"] if not host["live"]}
    for row in status["authorities"]:
        text = f"CA for {row['purpose']}: {_describe(row, absent)}"
        yield ProgressLine(row["purpose"], text, "waiting" if row["step"] else "done")


def _describe(row: AuthorityRow, absent: set[str]) -> str:
    newest = row["trusted"][-1][:_SHOWN_ID_LENGTH]
    if not row["step"]:
        return newest
    hosts = format_list(row["waiting_for"], _MAX_NAMED)
    text = f"rotating to {newest}; waits for " + (
        f"{hosts} {_AWAITED[row['step']]}" if hosts else "the leader"
    )
    if away := sorted(absent.intersection(row["waiting_for"])):
        force = ", or run `ca rotate --force`" if row["purpose"] == "hosts" else ""
        text += f". Start or remove {format_list(away, _MAX_NAMED)}{force}"
    return text


def _print_join_tokens(tokens: Sequence[JoinTokenRow]) -> None:
    rows = (
        (
            token["id"],
            token["role"],
            token["host"] or "(any)",
            token["pool"] or "(any)",
            format_time(token["created"]),
            format_time(token["expires"]),
        )
        for token in tokens
    )
    print_table(("ID", "ROLE", "HOST", "POOL", "CREATED", "EXPIRES"), rows)
