"""Fills in variables such as `${NAME:-default}` as Compose does, and reads env files.

No message quotes a value or a line of an env file, because it may hold a password.
"""

import io
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from serviced_sched.formats.compose.warnings import Topic, WarningCollector
from serviced_sched.formats.input import read_text
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem, parsed_field
from serviced_sched.model.limits import Allowance

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(
    rf"\$\$|\$(?P<bare>{_NAME})|\$\{{(?P<name>{_NAME})(?P<operator>\}}|:?[-+?])|\$\{{|[{{}}]"
)
# This message does not quote the text, which may be a password.
_MALFORMED = "has a malformed variable; write ${NAME} or ${NAME:-default}, or $$ for a dollar sign"

_ENV_NAME = re.compile(r"[\w.\[\]-]+")
_WITH_COLON = re.compile(rf"\s*+(export\s+)?{_ENV_NAME.pattern}[ \t]*:")
_QUOTED = re.compile(
    r"""'(?P<single>(?:[^'\\]|\\.)*+)'|"(?P<double>(?:[^"\\]|\\.)*+)\"""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:0([0-3][0-7]{2})|(.))")
_ESCAPED = dict(zip('abfnrtv"\\$', (*'\a\b\f\n\r\t\v"\\', "$$"), strict=True))
_MALFORMED_LINE = "is not a variable; write NAME=value, and close any quote"

_Line = tuple[int, str, str | None]  # a line number, a name, and a value that is not filled in yet


@dataclass(frozen=True, repr=False)
class Variables:
    values: Mapping[str, str]
    allowance: Allowance
    warnings: WarningCollector

    def get(self, name: str) -> str | None:
        """Returns a variable's value.

        Each use counts against a limit. Otherwise a few lines could expand to gigabytes.
        """
        value = self.values.get(name)
        self._spend(limits.COMPOSE_TEXT, len(value or ""))
        return value

    def fill(self, text: str) -> str:
        """Returns the text with its variables filled in. Raises ValueError, which names the fix."""
        if "$" not in text:
            return text
        self._spend(limits.COMPOSE_VALUES, sum(map(text.count, "${}")))
        return self._fill(text, 0, 0, is_used=True)[0]

    def _spend(self, limit: limits.Limit, amount: int) -> None:
        try:
            self.allowance.spend(limit, amount, "")
        except BadInput as error:  # the caller adds the location
            raise ValueError(str(error)) from None

    def _fill(self, text: str, position: int, depth: int, is_used: bool) -> tuple[str, int]:
        """Fills in the text up to the brace that closes this level, and returns where it stopped.

        If `is_used` is false, the text is only skipped, and no variable is looked up.
        """
        if depth > limits.DEPTH.most:
            raise ValueError(limits.DEPTH.refusal)
        pieces: list[str] = []
        braces = 0
        while found := _TOKEN.search(text, position):
            pieces.append(text[position : found.start()])
            token, position = found[0], found.end()
            if token == "}" and depth and not braces:
                return _join_within_limit(pieces), position
            if token == "${":
                raise ValueError(_MALFORMED)
            if name := found["bare"] or found["name"]:
                if found["operator"] in (None, "}"):
                    pieces.append(self._get_or_warn(name) if is_used else "")
                else:
                    chosen, position = self._apply_operator(found, depth, is_used)
                    pieces.append(chosen)
            else:
                braces += (token == "{") - (token == "}")
                pieces.append(token[0])
        if depth:
            raise ValueError(_MALFORMED)
        return _join_within_limit([*pieces, text[position:]]), len(text)

    def _get_or_warn(self, name: str) -> str:
        if (value := self.get(name)) is None:
            self.warnings.add(Topic.UNSET, name)
        return value or ""

    def _apply_operator(self, found: re.Match[str], depth: int, is_used: bool) -> tuple[str, int]:
        """Evaluates a form with an operator, such as `${NAME:-default}`."""
        name, operator = found["name"], found["operator"]
        value = self.get(name) if is_used else None
        is_set = bool(value) if operator.startswith(":") else value is not None
        takes_other = is_used and is_set == operator.endswith("+")
        other, end = self._fill(found.string, found.end(), depth + 1, takes_other)
        if takes_other and operator.endswith("?"):
            why = f" ({other})" if other else ""
            raise ValueError(f"needs a value for {name}{why}; set it in the environment or in .env")
        return other if takes_other else value or "", end


def with_env_files(variables: Variables, folder: Path, paths: Sequence[Path]) -> Variables:
    """Returns the variables with those of the env files added. Variables that are already set win.

    With no paths, it reads the folder's `.env` if there is one.
    """
    found: dict[str, str] = {}
    for path in paths or filter(Path.is_file, [folder / ".env"]):
        read_env_file(path, variables, found)
    return replace(variables, values={**found, **variables.values})


def read_env_file(
    path: Path, variables: Variables, into: dict[str, str], raw: bool = False
) -> None:
    """Adds a file's variables to `into`.

    Values may use `variables`, and what `into` already has.
    """
    allowance = variables.allowance
    allowance.spend(limits.COMPOSE_FILES, 1, str(path))
    stream = io.StringIO(read_text(path, allowance), newline=None)
    allowance.spend(limits.COMPOSE_VALUES, stream.getvalue().count("\n") + 1, str(path))
    known = replace(variables, values=ChainMap(variables.values, into))  # type: ignore[arg-type]
    for line, name, text in _parse_raw_env_lines(stream) if raw else _parse_env_lines(stream):
        where = f"{path}:{line}"
        if not _ENV_NAME.fullmatch(name):
            raise BadInput(Problem(_MALFORMED_LINE, where))
        if text is not None:
            into[name] = parsed_field(where, known.fill, text)
        elif (value := parsed_field(where, known.get, name)) is not None:
            into[name] = value


def _join_within_limit(pieces: list[str]) -> str:
    if sum(map(len, pieces)) > limits.TEXT_LENGTH.most:
        raise ValueError(limits.TEXT_LENGTH.refusal)
    return "".join(pieces)


def _parse_env_lines(stream: io.StringIO) -> Iterator[_Line]:
    from dotenv.parser import parse_stream

    for name, value, (written, line), is_malformed in parse_stream(stream):
        # The library's line number is that of the blank lines before the entry.
        line += written.removesuffix(written.lstrip()).count("\n")
        if _WITH_COLON.match(written):
            written = written.replace(":", "=", 1)
            name, value, _, is_malformed = next(parse_stream(io.StringIO(written)))
        if name or is_malformed:
            yield (
                line,
                name or "",
                None if value is None else _parse_env_value(written.partition("=")[2]),
            )


def _parse_env_value(written: str) -> str:
    """Parses a value again, because python-dotenv treats escapes and comments unlike Compose."""
    if not (found := _QUOTED.match(written := written.lstrip(" \t"))):
        return written.partition(" #")[0].rstrip()
    if found["single"] is not None:
        return found["single"].replace("\\'", "'").replace("$", "$$")
    return _ESCAPE.sub(_unescape, found["double"])


def _unescape(found: re.Match[str]) -> str:
    return chr(int(found[1], 8)) if found[1] else _ESCAPED.get(found[2], found[0])


def _parse_raw_env_lines(stream: io.StringIO) -> Iterator[_Line]:
    for line, written in enumerate(stream, 1):
        name, equals, value = written.lstrip().removesuffix("\n").partition("=")
        if (name or equals) and not name.startswith("#"):
            yield line, name, value.replace("$", "$$") if equals else None
