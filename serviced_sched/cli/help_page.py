"""The page that --help prints. Typer's own shows Python's types, and has no place for examples."""

import inspect
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import Any, get_args, get_type_hints

import typer

from serviced_sched.cli.examples import examples_of

_CONNECTION = {
    "server",
    "token_file",
    "ca_file",
    "cluster",
    "zookeeper",
    "root",
    "config",
    "data_dir",
}
_WIDEST_TERM = 28  # a wider one has a line to itself
_NARROWEST, _WIDEST = 60, 100


def help_page(context: Any) -> str:
    command = context.command
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
    examples = examples_of(context.command_path.split()[1:], list(_subcommands(command)))
    parts = [f"{_heading('Usage')} {_usage(context)}", *_paragraphs(command.help, width)]
    parts.append("\n  ".join([_heading("Examples"), *examples]))
    for title, rows in _sections(context).items():
        parts.append("\n".join([_heading(title), *_columns(rows, width)]))
    return "\n\n".join([*parts, *_paragraphs(command.epilog, width)])


def _usage(context: Any) -> str:
    words = [context.command_path]
    for argument in _parameters(context, "argument"):
        word = _value(context.command, argument) + "..." * (argument.nargs == -1)
        words.append(word if argument.required else f"[{word}]")
    if _subcommands(context.command):
        words.append("[COMMAND]" if context.command.invoke_without_command else "COMMAND")
    return " ".join([*words, "[OPTIONS]"])


def _sections(context: Any) -> dict[str, list[tuple[str, str]]]:
    command = context.command
    sections = defaultdict(list)
    for name, subcommand in _subcommands(command).items():
        summary = _one_line(subcommand.help.split("\n\n")[0])
        sections[_panel(subcommand) or "Commands"].append((name, summary))
    for argument in _parameters(context, "argument"):
        sections["Arguments"].append((_value(command, argument), argument.help))
    options = _parameters(context, "option")
    connects = any(option.name == "server" for option in options)
    for option in options:
        usual = "Which cluster" if connects and option.name in _CONNECTION else "Options"
        names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
        term = names if option.is_flag else f"{names} {_value(command, option)}"
        sections[_panel(option) or usual].append((term, _about(option)))
    return sections


def _about(option: Any) -> str:
    default = option.default.value if isinstance(option.default, Enum) else option.default
    notes = [option.help, *["Required."] * option.required, *["Repeatable."] * option.multiple]
    return " ".join(notes + [f"Default: {default}."] * bool(default))


def _value(command: Any, parameter: Any) -> str:
    """Its placeholder, or else its choices."""
    if parameter.metavar:
        return str(parameter.metavar)
    kind = get_type_hints(command.callback)[parameter.name]
    while get_args(kind):  # an optional one, or a list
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
    return panel if isinstance(panel, str) else None  # Typer has a placeholder for "not given"


def _columns(rows: list[tuple[str, str]], width: int) -> Iterator[str]:
    margin = 4 + max((len(term) for term, _ in rows if len(term) <= _WIDEST_TERM), default=2)
    for term, about in rows:
        lines = _wrapped(about, width - margin)
        beside = lines.pop(0) if len(term) <= _WIDEST_TERM else ""
        yield f"  {term:<{margin - 2}}{beside}".rstrip()
        yield from (" " * margin + line for line in lines)


def _paragraphs(text: str | None, width: int) -> list[str]:
    paragraphs = inspect.cleandoc(text).split("\n\n") if text else []
    return ["\n".join(_wrapped(each, width)) for each in paragraphs]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(_one_line(text), width, break_on_hyphens=False, break_long_words=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _heading(title: str) -> str:
    return typer.style(f"{title}:", bold=True)
