"""Help, and mistakes on the command line. What words them is loaded only when it is needed.

Commands with subcommands. The common options may come before any of their words.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.model.errors import BadInput


class PlainErrors(TyperGroup):
    """A group whose usage errors, and those of its subcommands, read like any other error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _reworded(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reworded(ctx):
            return super().invoke(ctx)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            from serviced_sched.cli.help import unknown_command

            raise unknown_command(ctx, args[0])
        return super().resolve_command(ctx, args)


def use_own_help(command: Any) -> None:
    def get_help(context: Any) -> str:
        from serviced_sched.cli.help import help_page

        return help_page(context)

    command.get_help = get_help


@contextmanager
def _reworded(context: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # Typer does not export them
        if "UsageError" not in kinds or "NoArgsIsHelpError" in kinds:
            raise
        from serviced_sched.cli.help import misused

        raise misused(context, error) from None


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
