"""`$NAME`, `${NAME}` and `${NAME:-default}` with its kin, filled in as Compose does.

`.env`, and the files of `env_file`. No message quotes a line, which may hold a password.
"""

import io
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from serviced_sched.formats.compose.notes import Notes, Topic
from serviced_sched.formats.text import text_of
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, parsed_field
from serviced_sched.model.limits import Allowance

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(
    rf"\$\$|\$(?P<bare>{_NAME})|\$\{{(?P<name>{_NAME})(?P<operator>\}}|:?[-+?])|\$\{{|[{{}}]"
)
# The text is not quoted, as it may be a password.
_MALFORMED = "has a malformed variable; write ${NAME} or ${NAME:-default}, or $$ for a dollar sign"


@dataclass(frozen=True, repr=False)
class Variables:
    values: Mapping[str, str]
    allowance: Allowance
    notes: Notes

    def get(self, name: str) -> str | None:
        """Each use is paid for, or a few lines could stand for gigabytes."""
        value = self.values.get(name)
        self._spend(limits.COMPOSE_TEXT, len(value or ""))
        return value

    def fill(self, text: str) -> str:
        """Raises ValueError, with the fix."""
        if "$" not in text:
            return text
        self._spend(limits.COMPOSE_VALUES, sum(map(text.count, "${}")))
        return self._fill(text, 0, 0, wanted=True)[0]

    def _spend(self, limit: limits.Limit, amount: int) -> None:
        try:
            self.allowance.spend(limit, amount, "")
        except BadInput as error:  # the caller knows where
            raise ValueError(str(error)) from None

    def _fill(self, text: str, position: int, depth: int, wanted: bool) -> tuple[str, int]:
        """Up to the brace that closes this level. What is not wanted is only passed over."""
        if depth > limits.DEPTH.most:
            raise ValueError(limits.DEPTH.refusal)
        pieces: list[str] = []
        braces = 0
        while found := _TOKEN.search(text, position):
            pieces.append(text[position : found.start()])
            token, position = found[0], found.end()
            if token == "}" and depth and not braces:
                return _joined(pieces), position
            if token == "${":
                raise ValueError(_MALFORMED)
            if name := found["bare"] or found["name"]:
                if found["operator"] in (None, "}"):
                    pieces.append(self._value(name) if wanted else "")
                else:
                    chosen, position = self._choice(found, depth, wanted)
                    pieces.append(chosen)
            else:
                braces += (token == "{") - (token == "}")
                pieces.append(token[0])
        if depth:
            raise ValueError(_MALFORMED)
        return _joined([*pieces, text[position:]]), len(text)

    def _value(self, name: str) -> str:
        if (value := self.get(name)) is None:
            self.notes.add(Topic.UNSET, name)
        return value or ""

    def _choice(self, found: re.Match[str], depth: int, wanted: bool) -> tuple[str, int]:
        name, operator = found["name"], found["operator"]
        value = self.get(name) if wanted else None
        is_set = bool(value) if operator.startswith(":") else value is not None
        takes_other = wanted and is_set == operator.endswith("+")
        other, end = self._fill(found.string, found.end(), depth + 1, takes_other)
        if takes_other and operator.endswith("?"):
            why = f" ({other})" if other else ""
            raise ValueError(f"needs a value for {name}{why}; set it in the environment or in .env")
        return other if takes_other else value or "", end


def _joined(pieces: list[str]) -> str:
    if sum(map(len, pieces)) > limits.TEXT_LENGTH.most:
        raise ValueError(limits.TEXT_LENGTH.refusal)
    return "".join(pieces)


_ENV_NAME = re.compile(r"[\w.\[\]-]+")
_WITH_COLON = re.compile(rf"\s*+(export\s+)?{_ENV_NAME.pattern}[ \t]*:")
_QUOTED = re.compile(
    r"""'(?P<single>(?:[^'\\]|\\.)*+)'|"(?P<double>(?:[^"\\]|\\.)*+)\"""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:0([0-3][0-7]{2})|(.))")
_ESCAPED = dict(zip('abfnrtv"\\$', (*'\a\b\f\n\r\t\v"\\', "$$"), strict=True))
_MALFORMED_LINE = "is not a variable; write NAME=value, and close any quote"

_Line = tuple[int, str, str | None]  # its number, a name, and a value that is yet to be filled in


def with_env_files(variables: Variables, folder: Path, paths: Sequence[Path]) -> Variables:
    """Those that are set already win. With no paths, the folder's `.env` is read if it has one."""
    found: dict[str, str] = {}
    for path in paths or filter(Path.is_file, [folder / ".env"]):
        read_env_file(path, variables, found)
    return replace(variables, values={**found, **variables.values})


def read_env_file(
    path: Path, variables: Variables, into: dict[str, str], raw: bool = False
) -> None:
    """A value may use the variables, and what was read before it."""
    allowance = variables.allowance
    allowance.spend(limits.COMPOSE_FILES, 1, str(path))
    stream = io.StringIO(text_of(path, allowance), newline=None)
    allowance.spend(limits.COMPOSE_VALUES, stream.getvalue().count("\n") + 1, str(path))
    known = replace(variables, values=ChainMap(variables.values, into))  # type: ignore[arg-type]
    for line, name, text in _raw_lines(stream) if raw else _lines(stream):
        where = f"{path}:{line}"
        if not _ENV_NAME.fullmatch(name):
            raise BadInput(Problem(_MALFORMED_LINE, where))
        if text is not None:
            into[name] = parsed_field(where, known.fill, text)
        elif (value := parsed_field(where, known.get, name)) is not None:
            into[name] = value


def _lines(stream: io.StringIO) -> Iterator[_Line]:
    from dotenv.parser import parse_stream

    for name, value, (written, line), is_malformed in parse_stream(stream):
        line += written.removesuffix(written.lstrip()).count("\n")  # the blank lines before it
        if _WITH_COLON.match(written):
            written = written.replace(":", "=", 1)
            name, value, _, is_malformed = next(parse_stream(io.StringIO(written)))
        if name or is_malformed:
            yield line, name or "", None if value is None else _value(written.partition("=")[2])


def _value(written: str) -> str:
    """Read again, as the library's escapes and comments are not Compose's."""
    if not (found := _QUOTED.match(written := written.lstrip(" \t"))):
        return written.partition(" #")[0].rstrip()
    if found["single"] is not None:
        return found["single"].replace("\\'", "'").replace("$", "$$")
    return _ESCAPE.sub(_unescaped, found["double"])


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1], 8)) if found[1] else _ESCAPED.get(found[2], found[0])


def _raw_lines(stream: io.StringIO) -> Iterator[_Line]:
    for line, written in enumerate(stream, 1):
        name, equals, value = written.lstrip().removesuffix("\n").partition("=")
        if (name or equals) and not name.startswith("#"):
            yield line, name, value.replace("$", "$$") if equals else None
