"""Parses Go's text/template syntax, as far as service definitions use it."""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache

MAX_NESTING = 30

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
# An unclosed comment matches the rest of the text, and \" is skipped as a unit. Otherwise each
# later /* or " would start another search to the end.
_ACTION = re.compile(
    rf"\{{\{{(?P<before>-\s)?(?P<code>(?:\s*+/\*.*?(?:\*/|\Z))?+"
    rf"(?:{_STRING}|\\\"|(?!\s-\}}\}}|\}}\}}).)*+)"
    r"(?P<after>\s-)?\}\}",
    re.DOTALL,
)
_KEYWORD = re.compile(r"(if|with|range|define|block|else|end)\b\s*(.*)", re.DOTALL)
_DECLARATION = re.compile(r"(\$\w+)\s*(?:,\s*(\$\w+)\s*)?:=")
_TOKEN = re.compile(rf"{_STRING}|\)[\w.]*|[-+$.\w]+|\\\"|\S")
_REFERENCE = re.compile(r"(\$\w*|\)|)((?:\.\w+)*)")
_SPACE = " \t\r\n"
_CONSTANTS = {"true": True, "false": False, "nil": None}


class CannotExpand(Exception):
    """The form is wrong, unsupported, too large, or needs a value that is not known."""


@dataclass
class Branch:
    keyword: str  # if, with or range; empty for a plain else
    code: str
    body: list["Node"] = field(default_factory=list)


@dataclass
class Form:
    """An action, or a block from its opening action to its end."""

    source: str
    code: str = ""  # an action's code; a form with neither code nor branches is malformed
    branches: list[Branch] = field(default_factory=list)


Node = str | Form


def parse_template(text: str) -> list[Node]:
    """Parses a template. It never fails: malformed text becomes a form that cannot be expanded."""
    top: list[Node] = []
    blocks: list[tuple[int, Form]] = []  # the open blocks, each with its start offset
    position, trim = 0, False
    while True:
        body = blocks[-1][1].branches[-1].body if blocks else top
        start = text.find("{{", position)
        action = _ACTION.match(text, start) if start >= 0 else None
        plain = text[position : start if start >= 0 else None]
        plain = plain.lstrip(_SPACE) if trim else plain
        body.append(plain.rstrip(_SPACE) if action and action["before"] else plain)
        if not action:
            unclosed = blocks[0][0] if blocks else start
            return [*top, Form(text[unclosed:])] if unclosed >= 0 else top
        position, trim = action.end(), bool(action["after"])

        code = action["code"].strip()
        keyword, rest = _split_keyword(code)
        if keyword == "end" and blocks and not rest:
            opening, block = blocks.pop()
            block.source = text[opening:position]
            (blocks[-1][1].branches[-1].body if blocks else top).append(block)
        elif keyword == "else" and blocks:
            blocks[-1][1].branches.append(Branch(*_split_keyword(rest)))
        elif keyword in ("else", "end"):
            body.append(Form(action[0]))
        elif keyword:
            if len(blocks) == MAX_NESTING:
                return [*top, Form(text[blocks[0][0] :])]
            blocks.append((start, Form("", branches=[Branch(keyword, rest)])))
        elif not (code.startswith("/*") and code.endswith("*/")):
            body.append(Form(action[0], code))


def _split_keyword(code: str) -> tuple[str, str]:
    found = _KEYWORD.fullmatch(code)
    return (found[1], found[2]) if found else ("", code)


@dataclass(frozen=True)
class Constant:
    value: object


@dataclass(frozen=True)
class Function:
    name: str


@dataclass(frozen=True)
class Reference:
    base: "str | Pipeline"  # the dot, a variable, or something in parentheses
    fields: tuple[str, ...]


Operand = Constant | Function | Reference
Pipeline = tuple[tuple[Operand, ...], ...]  # commands, each of which feeds the next


@lru_cache(maxsize=1024)
def parse_code(code: str) -> tuple[tuple[str, ...], Pipeline]:
    """Returns the variables that an action declares, and its pipeline."""
    declaration = _DECLARATION.match(code)
    variables = tuple(filter(None, declaration.groups())) if declaration else ()
    tokens = deque(_TOKEN.findall(code, declaration.end() if declaration else 0))
    pipeline = _parse_pipeline(tokens, 0)
    if tokens:
        raise CannotExpand
    return variables, pipeline


def _parse_pipeline(tokens: deque[str], depth: int) -> Pipeline:
    commands: list[list[Operand]] = [[]]
    while tokens and not tokens[0].startswith(")"):
        token = tokens.popleft()
        if token == "|":
            commands.append([])
        elif token == "(" and depth < MAX_NESTING:
            inner = _parse_pipeline(tokens, depth + 1)
            closing = _REFERENCE.fullmatch(tokens.popleft()) if tokens else None
            if not closing:
                raise CannotExpand
            commands[-1].append(Reference(inner, tuple(closing[2].split(".")[1:])))
        else:
            commands[-1].append(_parse_operand(token))
    if not all(commands):
        raise CannotExpand
    return tuple(map(tuple, commands))


def _parse_operand(token: str) -> Operand:
    if token in _CONSTANTS:
        return Constant(_CONSTANTS[token])
    if token.isidentifier():
        return Function(token)
    if token == ".":
        return Reference(".", ())
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,17})", token):
        return Constant(int(token))
    if re.fullmatch(r"[-+]?([0-9]{1,18}\.[0-9]*|\.[0-9]+)", token):
        return Constant(float(token))
    if found := _REFERENCE.fullmatch(token):
        return Reference(found[1] or ".", tuple(found[2].split(".")[1:]))
    if len(token) > 1 and token.startswith("`"):
        return Constant(token[1:-1])
    if token.startswith('"'):
        try:
            # Go's common escapes are the same as JSON's.
            return Constant(json.loads(token, strict=False))
        except ValueError:
            raise CannotExpand from None
    raise CannotExpand
