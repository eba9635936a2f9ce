"""Every adaptation of Typer: lazy commands, command groups, help pages and usage errors.

Only this module relies on how Typer builds commands and on the errors that it raises, so check it
before raising Typer's upper bound. It imports the wording of help and errors only when needed.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import getdoc, signature
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from serviced_sched.cli.decorators import CommandFunction, command
from serviced_sched.cli.target import Target
from serviced_sched.model.errors import BadInput

# These apply to Typer's messages in order.
_REWORDINGS = {
    r"\n\t": " ",
    r"(: ).* is not a valid int\b.*": r"\1it must be a whole number",
    r"\S+ is not in the range x>=": "it must be greater than or equal to ",
    r"\S+ is not in the range (\d+)<=x<=(\d+)": r"it must be from \1 to \2",
    r"Got unexpected extra argument\(s\)": "too many arguments",
    r"\.$": "",
}


class PlainErrorGroup(TyperGroup):
    """A group that turns its usage errors, and those of its subcommands, into BadInput."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _plain_usage_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _plain_usage_errors(ctx):
            return super().invoke(ctx)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            from serviced_sched.cli.usage_errors import unknown_command_error

            raise unknown_command_error(ctx, args[0])
        return super().resolve_command(ctx, args)


def root_group_class(make_commands: Callable[[], Mapping[str, Any]]) -> type[TyperGroup]:
    """Returns a group class that takes its commands from a mapping, which may load them lazily."""

    class RootGroup(PlainErrorGroup):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            _use_our_help(self)
            # Typer wants a dict, but writes to it only to add a command, which never happens.
            self.commands = make_commands()  # type: ignore[assignment]

    return RootGroup


def no_echo_command_class(message: str) -> type[TyperCommand]:
    """Returns a command class that answers an unknown option with `message`, without quoting it."""

    class NoEchoCommand(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            try:
                return super().parse_args(ctx, args)
            except typer.TyperException as error:
                if _is_error(error, "NoSuchOption"):
                    raise BadInput(message) from None
                raise

    return NoEchoCommand


def takes_remote_command(function: CommandFunction) -> CommandFunction:
    """Marks a command whose last argument, `words`, is another program's command line."""
    vars(function)["command_class"] = _RemoteCommand
    return function


class _RemoteCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses `exec web sed -n 1p`, where `-n` could be meant for either program."""
        typed = list(args)
        rest = super().parse_args(ctx, args)
        words = list(ctx.params.get("words") or ())
        if words and typed[-len(words) :] != words and not ctx.resilient_parsing:
            raise BadInput(
                f"an option follows the command's first word; put the options of {self.name} "
                f"first, then --, then the command, as in `{self.name} web -T -- ls -a`"
            )
        return rest


def build_command(name: str, definition: CommandFunction | typer.Typer, panel: str) -> Any:
    """Builds Typer's command object for one function or group, to be listed in a help panel."""
    holder = typer.Typer(add_completion=False)
    if isinstance(definition, typer.Typer):
        holder.add_typer(definition, name=name, rich_help_panel=panel)
    else:
        kind = vars(definition).get("command_class")
        holder.command(name, cls=kind, rich_help_panel=panel)(definition)
    built = typer.main.get_group(holder).commands[name]
    _use_our_help(built)
    return built


def help_of(definition: CommandFunction | typer.Typer) -> str:
    """Returns the help that `build_command` would give the command."""
    if not isinstance(definition, typer.Typer):
        return getdoc(definition) or ""
    return typer.main.solve_typer_info_help(typer.models.TyperInfo(definition))


def command_group(name: str, about: str, commands: Mapping[str, CommandFunction]) -> typer.Typer:
    """Returns a command with subcommands, which runs `list` if none is given."""
    group = typer.Typer(
        name=name, help=f"{about}\n\nWith no command, it runs `list`.", cls=PlainErrorGroup
    )
    for word, function in commands.items():
        group.command(word)(function)

    @group.callback(invoke_without_command=True)
    @command()
    def run_group(invocation: typer.Context, target: Target) -> None:
        name = invocation.invoked_subcommand or "list"
        pass_to_subcommand(invocation, target, name)
        if not invocation.invoked_subcommand:
            accepted = signature(commands[name]).parameters
            commands[name](**{key: value for key, value in vars(target).items() if key in accepted})

    return group


def pass_to_subcommand(context: typer.Context, target: Target, name: str) -> None:
    """Makes the shared options that came before the subcommand into that subcommand's defaults."""
    defaults = vars(Target())
    options = {key: value for key, value in vars(target).items() if value != defaults[key]}
    subcommand = context.command.get_command(context, name)  # type: ignore[attr-defined]
    if refused := options.keys() - {parameter.name for parameter in subcommand.params}:
        words = " ".join([*context.command_path.split()[1:], name])
        raise BadInput(f"{words} does not take --{min(refused).replace('_', '-')}")
    context.default_map = {name: options}


def _use_our_help(built: Any) -> None:
    def get_help(context: Any) -> str:
        from serviced_sched.cli.help import format_help

        return format_help(context)

    built.get_help = get_help
    for subcommand in getattr(built, "commands", {}).values():
        _use_our_help(subcommand)


@contextmanager
def _plain_usage_errors(context: Any) -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        if not _is_error(error, "UsageError") or _is_error(error, "NoArgsIsHelpError"):
            raise
        from serviced_sched.cli.usage_errors import unknown_option_error, usage_error

        if _is_error(error, "NoSuchOption"):
            raise unknown_option_error(context, vars(error)["option_name"]) from None
        raise usage_error(context, _reword(error.format_message())) from None


def _is_error(error: Exception, class_name: str) -> bool:
    """Compares classes by name, because Typer does not export its classes of usage error."""
    return any(kind.__name__ == class_name for kind in type(error).__mro__)


def _reword(message: str) -> str:
    """Returns Typer's message in our style: plain words, on one line, with no full stop."""
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message[:1].lower() + message[1:]
