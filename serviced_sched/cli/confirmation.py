"""Asks before a command does something that cannot be undone."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from serviced_sched.cli.output import escape_controls
from serviced_sched.model.errors import BadInput, Blocked

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def confirm(consequences: Iterable[str], otherwise: str) -> None:
    """Raises an error that starts with `otherwise`, unless the answer is yes."""
    for line in consequences:
        typer.echo(escape_controls(line), err=True)
    typer.echo("Go on? [y/N] ", err=True, nl=False)
    answer = sys.stdin.readline()
    if not answer:
        typer.echo(err=True)
        raise BadInput(f"{otherwise}, as there was no answer; add --yes to confirm")
    if answer.strip().lower() not in ("y", "yes"):
        raise Blocked(otherwise)
