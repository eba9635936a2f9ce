"""`.env`, and the files of `env_file`. No message quotes a line, which may hold a password."""

import io
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from serviced_sched.formats.compose.variables import Variables
from serviced_sched.formats.text import text_of
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, parsed_field

_NAME = re.compile(r"[\w.\[\]-]+")
_WITH_COLON = re.compile(rf"\s*+(export\s+)?{_NAME.pattern}[ \t]*:")
_QUOTED = re.compile(
    r"""'(?P<single>(?:[^'\\]|\\.)*+)'|"(?P<double>(?:[^"\\]|\\.)*+)\"""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:0([0-3][0-7]{2})|(.))")
_ESCAPED = dict(zip('abfnrtv"\\$', (*'\a\b\f\n\r\t\v"\\', "$$"), strict=True))
_MALFORMED = "is not a variable; write NAME=value, and close any quote"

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
        if not _NAME.fullmatch(name):
            raise BadInput(Problem(_MALFORMED, where))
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
