"""Typed access to a JSON object, as Go reads it: keys in any case, and null means absent."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import TypeVar

from serviced_sched.formats.native.source import MAX_PROBLEMS_TO_FIND
from serviced_sched.formats.serviced.warnings import Topic, WarningCollector
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

T = TypeVar("T")
S = TypeVar("S", bound=str)

# JSON can spell NUL and half a surrogate pair, but no command line or stored record can hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class JsonObject(dict[str, object]):
    """A dict for `object_pairs_hook` that records repeated keys.

    The last one wins, and comes last.
    """

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        self.written = [key for key, _ in pairs]
        for key, value in pairs:
            self.pop(key, None)
            self[key] = value


class Fields:
    """One JSON object of a definition. Its getters check types, and report the file and key."""

    def __init__(self, data: object, file: str, warnings: WarningCollector, path: str = "") -> None:
        self.file = file
        self.warnings = warnings
        self._path = path
        if not isinstance(data, dict):
            raise self.error("", f"expected an object in braces, not {_format_value(data)}")
        self.spend(limits.ENTRIES, 1)
        limits.ENTRY_VALUES.check(len(data), self.where())
        self._data = {str(key): value for key, value in data.items()}
        self._written = data.written if isinstance(data, JsonObject) else list(self._data)
        self._values = {key.lower(): value for key, value in self._data.items()}

    def where(self, key: str = "") -> str:
        path = self._path_to(key)
        return f"{self.file}: {path}" if path else self.file

    def error(self, key: str, message: str) -> BadInput:
        return BadInput(Problem(message, where=self.where(key)))

    def spend(self, limit: limits.Limit, amount: int) -> None:
        self.warnings.allowance.spend(limit, amount, self.file)

    def has_only(self, keys: Iterable[str]) -> bool:
        return self._values.keys() <= {key.lower() for key in keys}

    def get(self, key: str) -> object:
        return self._values.get(key.lower())

    def text(self, key: str) -> str:
        value = self.get(key)
        return "" if value is None else self.check_text(key, value)

    def check_text(self, key: str, value: object) -> str:
        if not isinstance(value, str):
            raise self.error(key, f"expected text in quotes, not {_format_value(value)}")
        if len(value) > limits.TEXT_LENGTH.most:
            raise self.error(key, limits.TEXT_LENGTH.refusal)
        if found := _NOT_TEXT.search(value):
            raise self.error(
                key, f"{_format_value(found[0])} is not a character of text; remove it"
            )
        return value

    def whole_number(self, key: str, maximum: int, hint: str = "") -> int:
        value = self.get(key)
        if value is None:
            return 0
        digits = re.fullmatch(r"\s*([0-9]{1,20})(?:\.0*)?\s*", _as_text(value))
        if not digits or int(digits[1]) > maximum:
            message = f"expected a whole number from 0 to {maximum}, not {_format_value(value)}"
            raise self.error(key, f"{message}; {hint}" if hint else message)
        return int(digits[1])

    def parse(self, key: str, parse: Callable[[str], T], default: T) -> T:
        """Parses a text or a number.

        `parse` raises ValueError with a message that names the fix.
        """
        value = self.get(key)
        if value is None or value == "":
            return default
        try:
            return parse(_as_text(value))
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def choice(self, key: str, choices: Sequence[S], text: str | None = None) -> S | None:
        """Returns the choice that the field's text, or `text`, matches. It ignores case."""
        text = (self.text(key) if text is None else text).strip()
        chosen = next((choice for choice in choices if choice.lower() == text.lower()), None)
        if text and not chosen:
            meant = _find_closest(text, choices)
            fix = f"did you mean {meant}?" if meant else f"use {' or '.join(choices)}"
            raise self.error(key, f"{_format_value(text)} is not known; {fix}")
        return chosen

    def section(self, key: str) -> "Fields":
        value = self.get(key)
        return self._nested({} if value is None else value, key)

    def mapping(self, key: str) -> dict[str, object]:
        """Returns an object whose keys the user chose, so they keep their case."""
        nested = self.section(key)
        nested._warn_repeated(nested._written)
        return nested._data

    def named_objects(self, key: str) -> Iterator[tuple[str, "Fields"]]:
        for name, value in sorted(self.mapping(key).items()):
            yield self.check_text(key, name), self._nested(value, f'{key}["{name}"]')

    def objects(self, key: str) -> list["Fields"]:
        return [self._nested(value, place) for place, value in self._items(key)]

    def texts(self, key: str) -> list[tuple[str, str]]:
        """Returns the items of a list of text, each with its key, such as `Environment[2]`."""
        return [(place, self.check_text(place, value)) for place, value in self._items(key)]

    def check_keys(
        self, known: Iterable[str], ignored: Iterable[str] = (), within: str = ""
    ) -> None:
        """Warns of unknown and repeated keys, and of `ignored` keys that have a value."""
        spellings = {key.lower(): key for key in (*known, *ignored)}
        # JSON has no comments, so serviced's users write them as keys.
        written = [key for key in self._written if not key.startswith(("#", "//"))]
        self._warn_repeated(spellings.get(key.lower(), key) for key in written)
        for key in written:
            if key.lower() not in spellings:
                self._warn_unknown(key, spellings)
        self.warn_ignored(ignored, within)

    def warn_ignored(self, keys: Iterable[str], within: str = "") -> None:
        for key in keys:
            if _has_content(self.get(key)):
                self.warnings.add(Topic.NO_EFFECT, f"{within}.{key}" if within else key)

    def _warn_unknown(self, key: str, spellings: dict[str, str]) -> None:
        self.warnings.unknown_keys += 1
        if (
            self.warnings.unknown_keys > MAX_PROBLEMS_TO_FIND
        ):  # a hint is slow to find, and few are shown
            return
        if meant := _find_closest(key, spellings.values()):
            self.warnings.add(
                Topic.MISSPELT, f"{_format_value(key)} (did you mean {meant}?)", self.where()
            )
        else:
            self.warnings.add(Topic.UNKNOWN, _format_value(key), self.where())

    def _warn_repeated(self, keys: Iterable[str]) -> None:
        for key, count in Counter(keys).items():
            if count > 1:
                self.warnings.add(Topic.REPEATED, _format_value(key), self.where())

    def _items(self, key: str) -> list[tuple[str, object]]:
        value = self.get(key)
        if value is None:
            return []
        if not isinstance(value, list):
            raise self.error(key, f"expected a list in square brackets, not {_format_value(value)}")
        limits.ENTRY_VALUES.check(len(value), self.where(key))
        return [(f"{key}[{number}]", item) for number, item in enumerate(value)]

    def _nested(self, data: object, key: str) -> "Fields":
        return Fields(data, self.file, self.warnings, self._path_to(key))

    def _path_to(self, key: str) -> str:
        return ".".join(filter(None, (self._path, key)))


def _find_closest(word: str, choices: Iterable[str]) -> str:
    """Returns the choice that was probably meant, ignoring case, or "" if none is close."""
    spellings = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), spellings, n=1, cutoff=0.65)
    return spellings[close[0]] if close else ""


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else _format_value(value)


def _format_value(value: object) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be printed
    return text if len(text) <= 60 else f"{text[:57]}..."


def _has_content(value: object) -> bool:
    """Returns whether a field is in use.

    A compiled template lists every field, and most of them hold only nested empty values.
    """
    if isinstance(value, dict):
        return any(value.values())
    return bool(value)
