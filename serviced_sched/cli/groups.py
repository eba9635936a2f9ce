"""Commands with subcommands. The common options may come before any of their words."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.options import ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.client.locating import CA_VARIABLE
from serviced_sched.model.errors import BadInput


def group(name: str, about: str, commands: Mapping[str, Callable[..., None]]) -> typer.Typer:
    """With no subcommand it runs `list`."""
    app = typer.Typer(name=name, help=about)
    for word, command in commands.items():
        app.command(word)(command)

    @app.callback(invoke_without_command=True)
    def common(
        context: typer.Context,
        output: Output = Format.table,
        cluster: ClusterFile = None,
        server: Server = None,
        token_file: TokenFile = None,
    ) -> None:
        if context.invoked_subcommand:
            hand_down(context, server, token_file, cluster, output)
        else:
            commands["list"](output=output, cluster=cluster, server=server, token_file=token_file)

    return app


def _offer_ca_file(command: Any) -> None:
    """To every command that takes --server. Clients find it in the environment, wherever made."""

    def export(path: str | None) -> None:
        if path == "":
            raise BadInput("--ca-file is empty; give it a value, or leave it out")
        if path:
            os.environ[CA_VARIABLE] = path

    def carrier(
        ca_file: Annotated[
            str | None,
            typer.Option(
                metavar="FILE",
                callback=export,
                expose_value=False,
                help=f"Vouches for the agent's certificate. Default: {CA_VARIABLE}.",
            ),
        ] = None,
    ) -> None: ...

    names = {parameter.name for parameter in command.params}
    if "server" in names and "ca_file" not in names:
        app = typer.Typer(add_completion=False)
        app.command()(carrier)
        command.params.extend(typer.main.get_command(app).params)


def hand_down(
    context: typer.Context,
    server: str | None,
    token_file: Path | None,
    cluster: Path | None,
    output: Format,
) -> None:
    """Make the options that came before the subcommand its defaults."""
    name = context.invoked_subcommand or ""
    given: dict[str, object] = {"server": server, "token_file": token_file, "cluster": cluster}
    given["output"] = None if output is Format.table else output.value
    given = {option: value for option, value in given.items() if value is not None}
    subcommand = context.command.get_command(context, name)  # type: ignore[attr-defined]
    _offer_ca_file(subcommand)
    for option in sorted(given.keys() - {parameter.name for parameter in subcommand.params}):
        words = " ".join([*context.command_path.split()[1:], name])
        raise BadInput(f"{words} does not take --{option.replace('_', '-')}")
    context.default_map = {name: given}
