"""Typed access to a JSON object as Go reads it: keys in any case, and null for absent."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import TypeVar

from serviced_sched.formats.native.source import MAX_SOUGHT
from serviced_sched.formats.serviced.notes import Notes, Topic
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

T = TypeVar("T")
S = TypeVar("S", bound=str)

# JSON can spell NUL and half a surrogate pair, but no command line or stored record can hold them.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class JsonObject(dict[str, object]):
    """For `object_pairs_hook`: remembers every key as written, and keeps the last one last."""

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        self.written = [key for key, _ in pairs]
        for key, value in pairs:
            self.pop(key, None)
            self[key] = value


class Fields:
    def __init__(self, data: object, file: str, notes: Notes, path: str = "") -> None:
        self.file = file
        self.notes = notes
        self._path = path
        if not isinstance(data, dict):
            raise self.error("", f"expected an object in braces, not {_shown(data)}")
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
        self.notes.allowance.spend(limit, amount, self.file)

    def has_only(self, keys: Iterable[str]) -> bool:
        return self._values.keys() <= {key.lower() for key in keys}

    def get(self, key: str) -> object:
        return self._values.get(key.lower())

    def text(self, key: str) -> str:
        value = self.get(key)
        return "" if value is None else self.checked_text(key, value)

    def checked_text(self, key: str, value: object) -> str:
        if not isinstance(value, str):
            raise self.error(key, f"expected text in quotes, not {_shown(value)}")
        if len(value) > limits.TEXT_LENGTH.most:
            raise self.error(key, limits.TEXT_LENGTH.refusal)
        if found := _NOT_TEXT.search(value):
            raise self.error(key, f"{_shown(found[0])} is not a character of text; remove it")
        return value

    def whole_number(self, key: str, most: int, hint: str = "") -> int:
        value = self.get(key)
        if value is None:
            return 0
        digits = re.fullmatch(r"\s*([0-9]{1,20})(?:\.0*)?\s*", _scalar(value))
        if not digits or int(digits[1]) > most:
            message = f"expected a whole number from 0 to {most}, not {_shown(value)}"
            raise self.error(key, f"{message}; {hint}" if hint else message)
        return int(digits[1])

    def parsed(self, key: str, parse: Callable[[str], T], default: T) -> T:
        """Text or a number, through a parser that raises ValueError with the fix."""
        value = self.get(key)
        if value is None or value == "":
            return default
        try:
            return parse(_scalar(value))
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def choice(self, key: str, choices: Sequence[S], text: str | None = None) -> S | None:
        """The field's text, or `text` in its place, as one of the choices in any case."""
        text = (self.text(key) if text is None else text).strip()
        chosen = next((choice for choice in choices if choice.lower() == text.lower()), None)
        if text and not chosen:
            meant = _closest(text, choices)
            fix = f"did you mean {meant}?" if meant else f"use {' or '.join(choices)}"
            raise self.error(key, f"{_shown(text)} is not known; {fix}")
        return chosen

    def section(self, key: str) -> "Fields":
        value = self.get(key)
        return self._nested({} if value is None else value, key)

    def mapping(self, key: str) -> dict[str, object]:
        """An object whose keys are the user's own, and so keep their case."""
        nested = self.section(key)
        nested._note_repeats(nested._written)
        return nested._data

    def named_objects(self, key: str) -> Iterator[tuple[str, "Fields"]]:
        for name, value in sorted(self.mapping(key).items()):
            yield self.checked_text(key, name), self._nested(value, f'{key}["{name}"]')

    def objects(self, key: str) -> list["Fields"]:
        return [self._nested(value, place) for place, value in self._items(key)]

    def texts(self, key: str) -> list[tuple[str, str]]:
        """Each with its own key, such as `Environment[2]`."""
        return [(place, self.checked_text(place, value)) for place, value in self._items(key)]

    def expect(self, known: Iterable[str], inert: Iterable[str] = (), within: str = "") -> None:
        """Note the keys that serviced does not know, and those `inert` ones that are in use."""
        spellings = {key.lower(): key for key in (*known, *inert)}
        # JSON has no comments, so serviced's users write them as keys.
        written = [key for key in self._written if not key.startswith(("#", "//"))]
        self._note_repeats(spellings.get(key.lower(), key) for key in written)
        for key in written:
            if key.lower() not in spellings:
                self._note_unknown(key, spellings)
        self.note_inert(inert, within)

    def note_inert(self, keys: Iterable[str], within: str = "") -> None:
        for key in keys:
            if _says_something(self.get(key)):
                self.notes.add(Topic.NO_EFFECT, f"{within}.{key}" if within else key)

    def _note_unknown(self, key: str, spellings: dict[str, str]) -> None:
        self.notes.unknown_keys += 1
        if self.notes.unknown_keys > MAX_SOUGHT:  # a hint is slow to find, and few are shown
            return
        if meant := _closest(key, spellings.values()):
            self.notes.add(Topic.MISSPELT, f"{_shown(key)} (did you mean {meant}?)", self.where())
        else:
            self.notes.add(Topic.UNKNOWN, _shown(key), self.where())

    def _note_repeats(self, keys: Iterable[str]) -> None:
        for key, count in Counter(keys).items():
            if count > 1:
                self.notes.add(Topic.REPEATED, _shown(key), self.where())

    def _items(self, key: str) -> list[tuple[str, object]]:
        value = self.get(key)
        if value is None:
            return []
        if not isinstance(value, list):
            raise self.error(key, f"expected a list in square brackets, not {_shown(value)}")
        limits.ENTRY_VALUES.check(len(value), self.where(key))
        return [(f"{key}[{number}]", item) for number, item in enumerate(value)]

    def _nested(self, data: object, key: str) -> "Fields":
        return Fields(data, self.file, self.notes, self._path_to(key))

    def _path_to(self, key: str) -> str:
        return ".".join(filter(None, (self._path, key)))


def _closest(word: str, choices: Iterable[str]) -> str:
    """The choice that was probably meant, whatever the case; empty if none is close."""
    spellings = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), spellings, n=1, cutoff=0.65)
    return spellings[close[0]] if close else ""


def _scalar(value: object) -> str:
    return value if isinstance(value, str) else _shown(value)


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = text.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be printed
    return text if len(text) <= 60 else f"{text[:57]}..."


def _says_something(value: object) -> bool:
    """A compiled template spells out every field, most of them as nests of empty values."""
    if isinstance(value, dict):
        return any(value.values())
    return bool(value)
