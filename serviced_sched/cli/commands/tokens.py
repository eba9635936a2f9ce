"""`token`: who may use the cluster."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.completion import app_names
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.tables import Row
from serviced_sched.cli.target import connect
from serviced_sched.cli.typer_ext import group
from serviced_sched.model.errors import BadInput

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Events name the token by this.")]


class Role(StrEnum):
    viewer = "viewer"
    operator = "operator"
    admin = "admin"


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
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    client = connect(server, token_file, ca_file)
    made = client.create_token(
        name, role.value, apps=app or [], expires=expires and _zoned(expires)
    )
    show(made, output, lambda made: print_line(made["token"]))
    if made["expires"] and output is Format.table:  # 6m is minutes, and a bare 30 is seconds
        typer.echo(f"Token {name} expires at {_time(made['expires'])}.", err=True)


def list_tokens(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List the tokens."""
    if cluster:
        raise BadInput("a snapshot holds no tokens; leave out --cluster")
    show(connect(server, token_file, ca_file).tokens(), output, _print_tokens)


def revoke(
    name: _Name,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """End a token, on every agent at once."""
    revoked = connect(server, token_file, ca_file).revoke_token(name)
    print_warnings(revoked["warnings"])
    show(revoked, output, lambda _: print_line(f"token {name} is revoked"))


def whoami(
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show the token in use."""
    show(
        connect(server, token_file, ca_file).whoami(), output, lambda token: _print_tokens([token])
    )


def _zoned(when: str) -> str:
    """A time with no zone is this machine's. The agent judges anything else."""
    try:
        return datetime.fromisoformat(when).astimezone().isoformat()
    except (ValueError, OverflowError):
        return when


def _print_tokens(tokens: list[Row]) -> None:
    rows = (
        (
            token["name"],
            token["role"],
            ",".join(token["apps"]) or "(all)",
            _time(token["created"]),
            (_time(token["expires"]) or "never") + " (expired)" * token["expired"],
        )
        for token in tokens
    )
    print_table(("NAME", "ROLE", "APPS", "CREATED", "EXPIRES"), rows)


def _time(seconds: float | None) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M") if seconds else ""


GROUP = group(
    "token",
    "Make, list and revoke tokens.",
    {"create": create, "list": list_tokens, "revoke": revoke, "whoami": whoami},
)
