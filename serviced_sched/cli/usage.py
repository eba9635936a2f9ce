"""Help, and mistakes on the command line. What words them is loaded only when it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup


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
            from serviced_sched.cli.mistakes import unknown_command

            raise unknown_command(ctx, args[0])
        return super().resolve_command(ctx, args)


def use_own_help(command: Any) -> None:
    def get_help(context: Any) -> str:
        from serviced_sched.cli.help_page import help_page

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
        from serviced_sched.cli.mistakes import misused

        raise misused(context, error) from None
