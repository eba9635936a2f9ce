"""Commands with subcommands. The common options may come before any of their words."""

from collections.abc import Callable, Mapping
from pathlib import Path

import typer

from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.usage import PlainErrors
from serviced_sched.model.errors import BadInput


def group(name: str, about: str, commands: Mapping[str, Callable[..., None]]) -> typer.Typer:
    """With no subcommand it runs `list`."""
    app = typer.Typer(
        name=name, help=f"{about}\n\nWith no command, it runs `list`.", cls=PlainErrors
    )
    for word, command in commands.items():
        app.command(word)(command)

    @app.callback(invoke_without_command=True)
    def common(
        context: typer.Context,
        output: Output = Format.table,
        cluster: ClusterFile = None,
        server: Server = None,
        token_file: TokenFile = None,
        ca_file: CaFile = None,
    ) -> None:
        if context.invoked_subcommand:
            hand_down(context, server, token_file, ca_file, cluster, output)
        else:
            commands["list"](
                output=output,
                cluster=cluster,
                server=server,
                token_file=token_file,
                ca_file=ca_file,
            )

    return app


def hand_down(
    context: typer.Context,
    server: str | None,
    token_file: Path | None,
    ca_file: str | None,
    cluster: Path | None,
    output: Format,
) -> None:
    """Make the options that came before the subcommand its defaults."""
    name = context.invoked_subcommand or ""
    given: dict[str, object] = {"server": server, "token_file": token_file, "ca_file": ca_file}
    given["cluster"] = cluster
    given["output"] = None if output is Format.table else output.value
    given = {option: value for option, value in given.items() if value is not None}
    subcommand = context.command.get_command(context, name)  # type: ignore[attr-defined]
    for option in sorted(given.keys() - {parameter.name for parameter in subcommand.params}):
        words = " ".join([*context.command_path.split()[1:], name])
        raise BadInput(f"{words} does not take --{option.replace('_', '-')}")
    context.default_map = {name: given}
