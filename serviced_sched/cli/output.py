"""Prints results to stdout and messages to stderr.

Control characters in users' text are escaped, so that a terminal never acts on them.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, TypeVar

import typer

# This also matches the line separators, and the characters that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    **dict.fromkeys(("running", "ready", "healthy", "created", "start", "done"), "green"),
    **dict.fromkeys(("completed", "succeeded"), "green"),
    **dict.fromkeys(("pending", "restarting", "degraded", "replace", "warning"), "yellow"),
    **dict.fromkeys(("cordoned", "draining", "queued", "cancelling"), "yellow"),
    "note": "cyan",
    **dict.fromkeys(("stalled", "exited"), "red"),
    **dict.fromkeys(("failed", "unreachable", "unknown", "unhealthy", "stop", "error"), "red"),
}
_COLOURED_COLUMNS = ("STATE", "HEALTH", "ACTION")


T = TypeVar("T")


class Format(StrEnum):
    table = "table"
    json = "json"


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_lines(text: str) -> str:
    """Escapes each line, and indents all but the first so that none looks like a new message."""
    first, *rest = map(escape_controls, text.split("\n"))
    return "\n  ".join([first, *(line.removeprefix("  ") for line in rest)])


def print_line(text: str = "") -> None:
    typer.echo(escape_controls(text))


def print_message(level: str, message: str) -> None:
    """Prints a note, a warning or an error to stderr. The message may have several lines."""
    lines = escape_lines(message)
    typer.echo(f"{typer.style(level, fg=_COLOURS[level], bold=True)}: {lines}", err=True)


def would_be(dry_run: bool, outcome: str, otherwise: str = "") -> str:
    """Returns an outcome such as "removed", as a dry run or the real command says it."""
    return f"would be {outcome}" if dry_run else otherwise or outcome


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message("warning", warning)


def print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row on one line, without cutting it. Empty columns are left out."""
    cells = [["" if cell is None else escape_controls(str(cell)) for cell in row] for row in rows]
    columns = [
        (number, max(len(heading), *(_display_width(row[number]) for row in cells), 0))
        for number, heading in enumerate(headings)
        if not cells or any(row[number] for row in cells)
    ]

    def format_row(row: Sequence[str], coloured: bool) -> str:
        parts = []
        for number, width in columns:
            text = row[number]
            colour = _COLOURS.get(text) if headings[number] in _COLOURED_COLUMNS else None
            styled = typer.style(text, fg=colour) if coloured and colour else text
            parts.append(styled + " " * (width - _display_width(text)))
        return "  ".join(parts).rstrip()

    heading = typer.style(format_row(headings, False), bold=True)
    typer.echo("\n".join([heading, *(format_row(row, True) for row in cells)]))


def show(data: T, output: Format, print_as_table: Callable[[T], None]) -> None:
    """Prints a result in the format that --output asks for."""
    if output is Format.json:
        print_json(data)
    else:
        print_as_table(data)


def print_yaml(document: dict[str, Any]) -> None:
    from serviced_sched.formats.native.write import to_yaml

    typer.echo(to_yaml(document).encode(), nl=False)


def _display_width(text: str) -> int:
    """Returns the width in terminal columns. A Chinese character takes two, and an accent none."""
    if text.isascii():  # Most commands then need not import Rich.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
