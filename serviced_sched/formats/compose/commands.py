"""A `command` or `entrypoint` that is one string. Compose splits it, and no shell runs it."""

import re

from serviced_sched.formats.compose.keys import note
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.notes import Topic

_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|(?P<escaped>\\.)"""
    r"""|(?P<blank>[ \t\r\n]+)|(?P<bare>[^ \t\r\n'"\\]+)|(?P<unclosed>.)""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CONTROLS = {"n": "\n", "t": "\t"}
_OPERATOR = re.compile("[;&|<>]")


def command(line: Node, service: str) -> Node:
    """It stays a string unless it has a backslash, the one thing that a shell reads otherwise."""
    if not line.is_text:
        return line
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(line.text()):
        kind = piece.lastgroup or ""
        if kind == "unclosed":  # the native reader names the fault
            return line
        if kind == "blank":
            words.append([])
        else:
            words[-1].append(piece[kind] if kind == "single" else _unescaped(piece[kind]))
        if kind == "bare" and _OPERATOR.search(piece[0]):
            note(line, Topic.NO_SHELL, str(line.step), service)
    return line.holding(["".join(w) for w in words if w]) if "\\" in line.text() else line


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: _CONTROLS.get(found[1], found[1]), text)
