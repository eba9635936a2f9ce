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
        quote = written.partition("=")[2].lstrip()[:1]
        if value and quote == "'":
            value = value.replace("$", "$$")
        elif value and quote == '"':
            value = value.replace("\\$", "$$")
        if name or is_malformed:
            yield line, name or "", value


def _raw_lines(stream: io.StringIO) -> Iterator[_Line]:
    for line, written in enumerate(stream, 1):
        name, equals, value = written.lstrip().removesuffix("\n").partition("=")
        if (name or equals) and not name.startswith("#"):
            yield line, name, value.replace("$", "$$") if equals else None
