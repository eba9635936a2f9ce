"""`$NAME`, `${NAME}` and `${NAME:-default}` with its kin, filled in as Compose does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from serviced_sched.formats.compose.notes import Notes, Topic
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput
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
