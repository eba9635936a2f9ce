"""Formats the page that --help prints.

Typer's own page shows Python's types, and has no examples.
"""

import inspect
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import Any, get_args, get_type_hints

import typer

from serviced_sched.cli.decorators import examples_of

PROGRAM = "serviced-sched"

_FIRST_STEPS = ("up", "ps", "apply", "logs")


_CLUSTER_OPTIONS = {
    "context",
    "server",
    "token_file",
    "ca_file",
    "cluster",
    "zookeeper",
    "root",
    "config",
    "data_dir",
}
_MAX_TERM_WIDTH = 28  # A wider term gets a line to itself.
_MIN_WIDTH, _MAX_WIDTH = 60, 100


def find_examples(command: Any, path: list[str]) -> list[str]:
    """Returns a command's examples. A group shows the first example of each subcommand.

    `path` holds the command's words, without the program's name.
    """
    if names := _subcommands(command) if path else _FIRST_STEPS:
        firsts = [find_examples(command.commands[name], [*path, name])[0] for name in names]
        # A group may do something itself, like `join-token`.
        own = examples_of(command.callback) if path and command.callback else ()
        return [*(f"{PROGRAM} {line}" for line in own), *firsts]
    # One function may serve under two names, like `secret set` and `secret create`.
    lines = examples_of(command.callback)
    return [f"{PROGRAM} {line}" for line in lines if line.split()[: len(path)] == path]


def format_help(context: Any) -> str:
    command = context.command
    width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
    examples = find_examples(command, context.command_path.split()[1:])
    parts = [f"{_heading('Usage')} {_format_usage(context)}", *_paragraphs(command.help, width)]
    parts.append("\n  ".join([_heading("Examples"), *examples]))
    for title, rows in _sections(context).items():
        parts.append("\n".join([_heading(title), *_format_columns(rows, width)]))
    return "\n\n".join([*parts, *_paragraphs(command.epilog, width)])


def _format_usage(context: Any) -> str:
    words = [context.command_path]
    for argument in _parameters(context, "argument"):
        word = _format_placeholder(context.command, argument) + (
            "..." if argument.nargs == -1 else ""
        )
        words.append(word if argument.required else f"[{word}]")
    if hasattr(context.command, "commands"):
        words.append("[COMMAND]" if context.command.invoke_without_command else "COMMAND")
    return " ".join([*words, "[OPTIONS]"])


def _sections(context: Any) -> dict[str, list[tuple[str, str]]]:
    command = context.command
    sections = defaultdict(list)
    for panel, name, about in _describe_subcommands(context):
        sections[panel].append((name, _one_line(about.split("\n\n")[0])))
    for argument in _parameters(context, "argument"):
        sections["Arguments"].append((_format_placeholder(command, argument), argument.help))
    options = _parameters(context, "option")
    connects = any(option.name == "server" for option in options)
    for option in options:
        default_section = (
            "Which cluster" if connects and option.name in _CLUSTER_OPTIONS else "Options"
        )
        names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
        term = names if option.is_flag else f"{names} {_format_placeholder(command, option)}"
        sections[_panel(option) or default_section].append((term, _describe_option(option)))
    return sections


def _describe_subcommands(context: Any) -> list[tuple[str, str, str]]:
    """Returns each one's panel, name and help."""
    if context.parent is None:
        return list(context.command.commands.descriptions())
    subcommands = _subcommands(context.command).items()
    return [(_panel(each) or "Commands", name, each.help) for name, each in subcommands]


def _describe_option(option: Any) -> str:
    notes = [option.help]
    if option.required:
        notes.append("Required.")
    if option.multiple:
        notes.append("Repeatable.")
    if default := option.default.value if isinstance(option.default, Enum) else option.default:
        notes.append(f"Default: {default}.")
    return " ".join(notes)


def _format_placeholder(command: Any, parameter: Any) -> str:
    """Returns a parameter's placeholder, such as FILE, or else its choices."""
    if parameter.metavar:
        return str(parameter.metavar)
    kind = get_type_hints(command.callback)[parameter.name]
    while get_args(kind):  # This unwraps an optional type or a list.
        kind = get_args(kind)[0]
    return "|".join(kind)


def _parameters(context: Any, kind: str) -> list[Any]:
    parameters = context.command.get_params(context)
    return [each for each in parameters if each.param_type_name == kind and not each.hidden]


def _subcommands(command: Any) -> dict[str, Any]:
    return {
        name: each for name, each in getattr(command, "commands", {}).items() if not each.hidden
    }


def _panel(item: Any) -> str | None:
    panel = getattr(item, "rich_help_panel", None)
    # If no panel was given, Typer has a placeholder object here.
    return panel if isinstance(panel, str) else None


def _format_columns(rows: list[tuple[str, str]], width: int) -> Iterator[str]:
    margin = 4 + max((len(term) for term, _ in rows if len(term) <= _MAX_TERM_WIDTH), default=2)
    for term, about in rows:
        lines = _wrap(about, width - margin)
        first_line = lines.pop(0) if len(term) <= _MAX_TERM_WIDTH else ""
        yield f"  {term:<{margin - 2}}{first_line}".rstrip()
        yield from (" " * margin + line for line in lines)


def _paragraphs(text: str | None, width: int) -> list[str]:
    paragraphs = inspect.cleandoc(text).split("\n\n") if text else []
    return ["\n".join(_wrap(each, width)) for each in paragraphs]


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(_one_line(text), width, break_on_hyphens=False, break_long_words=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _heading(title: str) -> str:
    return typer.style(f"{title}:", bold=True)
