"""Printing. Data goes to stdout and all else to stderr, and users' text is never interpreted."""

import json
import re
from collections.abc import Iterable, Sequence

import typer

# With the line separators, and the characters that reverse the direction of what follows.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    **dict.fromkeys(("running", "ready", "healthy", "created", "start", "done"), "green"),
    "completed": "green",
    **dict.fromkeys(("pending", "restarting", "degraded", "replace", "warning"), "yellow"),
    **dict.fromkeys(("cordoned", "draining", "queued", "cancelling"), "yellow"),
    "note": "cyan",
    **dict.fromkeys(("stalled", "exited"), "red"),
    **dict.fromkeys(("failed", "unreachable", "unknown", "unhealthy", "stop", "error"), "red"),
}
_COLOURED_COLUMNS = ("STATE", "HEALTH", "ACTION")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """All but the first are indented, so that none can pass for a message of its own."""
    first, *rest = map(printable, text.split("\n"))
    return "\n  ".join([first, *(line.removeprefix("  ") for line in rest)])


def say(text: str = "") -> None:
    typer.echo(printable(text))


def tell(level: str, message: str) -> None:
    """A warning or an error, which may run over several lines."""
    lines = printable_lines(message)
    typer.echo(f"{typer.style(level, fg=_COLOURS[level], bold=True)}: {lines}", err=True)


def warn_of(warnings: Iterable[str]) -> None:
    for warning in warnings:
        tell("warning", warning)


def print_json(data: object) -> None:
    typer.echo(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line for each row, never cut. A column that is empty throughout is left out."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    columns = [
        (number, max(len(heading), *(_width(row[number]) for row in cells), 0))
        for number, heading in enumerate(headings)
        if not cells or any(row[number] for row in cells)
    ]

    def line(row: Sequence[str], coloured: bool) -> str:
        parts = []
        for number, width in columns:
            text = row[number]
            colour = _COLOURS.get(text) if headings[number] in _COLOURED_COLUMNS else None
            styled = typer.style(text, fg=colour) if coloured and colour else text
            parts.append(styled + " " * (width - _width(text)))
        return "  ".join(parts).rstrip()

    heading = typer.style(line(headings, False), bold=True)
    typer.echo("\n".join([heading, *(line(row, True) for row in cells)]))


def _width(text: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two and an accent none."""
    if text.isascii():  # spares most commands the import
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
