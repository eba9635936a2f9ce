"""`token`: creates, lists and revokes the tokens that give access to the cluster."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.completion import app_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line, print_table, print_warnings, would_be
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, SchedulerError

if TYPE_CHECKING:
    from serviced_sched.model.api import TokenRow

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Events name the token by this.")]


class Role(StrEnum):
    viewer = "viewer"
    operator = "operator"
    admin = "admin"


@command("token create shop-ci --role operator --app shop --expires 30d")
def create(
    name: _Name,
    role: Annotated[
        Role,
        typer.Option(help="A viewer reads, an operator also runs services, and an admin does all."),
    ],
    app: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Limit it to this app.", autocompletion=app_names),
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Like 30d, or 2031-01-31T18:00.")
    ] = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    client = target.connect()
    created = client.create_token(
        name,
        role.value,
        apps=app or [],
        expires=expires and add_local_zone(expires),
        dry_run=dry_run,
    )
    if dry_run:
        target.show(created, lambda _: print_line(f"token {name} would be created"))
        return
    target.show(created, lambda created: print_line(created["token"]))
    # The time is shown because a duration is easy to get wrong: 6m is minutes, and 30 is seconds.
    if created["expires"] and not target.is_json:
        typer.echo(f"Token {name} expires at {format_time(created['expires'])}.", err=True)
    if not target.is_json and (line := _login_command(client)):
        typer.echo(f"Its user logs in with this, and is asked for the token:\n  {line}", err=True)


@command("token list")
def list_tokens(target: Target) -> None:
    """List the tokens."""
    if target.cluster:
        raise BadInput("a snapshot holds no tokens; leave out --cluster")
    target.show(target.connect().tokens(), _print_tokens)


@command("token revoke shop-ci")
def revoke(name: _Name, target: AgentTarget, dry_run: DryRun = False) -> None:
    """Revoke a token, on every agent at once."""
    revoked = target.connect().revoke_token(name, dry_run=dry_run)
    print_warnings(revoked["warnings"])
    target.show(
        revoked, lambda _: print_line(f"token {name} {would_be(dry_run, 'revoked', 'is revoked')}")
    )


@command("token whoami")
def whoami(target: AgentTarget) -> None:
    """Show the token in use."""
    target.show(target.connect().whoami(), lambda token: _print_tokens([token]))


def _login_command(client: Client) -> str:
    """Returns the command that logs in to a cluster which has its own CA, or else nothing."""
    from serviced_sched.client.pinning import split_certificates

    if not client.server.startswith("https:"):  # Anyone could have changed a plain answer.
        return ""
    try:
        cas, schedulers = client.directory()
    except SchedulerError:
        return ""
    addresses = ",".join(schedulers or [client.server])
    fingerprints = ",".join(split_certificates(cas.encode()))
    return shlex.join(["serviced-sched", "login", addresses, "--ca-fingerprint", fingerprints])


def add_local_zone(when: str) -> str:
    """Adds this machine's zone to a time that has none. The agent parses any other text."""
    try:
        return datetime.fromisoformat(when).astimezone().isoformat()
    except (ValueError, OverflowError):
        return when


def _print_tokens(tokens: Sequence[TokenRow]) -> None:
    rows = (
        (
            token["name"],
            token["role"],
            ",".join(token["apps"]) or "(all)",
            format_time(token["created"]),
            (format_time(token["expires"]) or "never") + (" (expired)" if token["expired"] else ""),
        )
        for token in tokens
    )
    print_table(("NAME", "ROLE", "APPS", "CREATED", "EXPIRES"), rows)


def format_time(seconds: float | None) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M") if seconds else ""


GROUP = command_group(
    "token",
    "Make, list and revoke tokens.",
    {"create": create, "list": list_tokens, "revoke": revoke, "whoami": whoami},
)
