"""The types of single values, such as sizes and names. Each accepts text or a JSON value."""

import re
from collections.abc import Callable
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from serviced_sched.formats.native.source import quote
from serviced_sched.model import limits
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.names import check_host_name, check_name, check_stored_name
from serviced_sched.model.units import parse_cpu, parse_duration, parse_size

MAX_WHOLE = 2**53
MAX_TIME = 10**11  # the year 5138; a time in milliseconds is beyond it

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_WHOLE = re.compile(r"([+-]?[0-9]{1,20})(?:\.0*)?")
_REAL = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_STRATEGY_SPELLINGS = {
    "balance": "balance",
    "leastcommitted": "balance",
    "pack": "pack",
    "preferseparate": "prefer-separate",
    "requireseparate": "require-separate",
}


def describe_type(value: object) -> str:
    if isinstance(value, dict):
        return "a map"
    if isinstance(value, list | tuple):
        return "a list"
    return "empty" if value is None else "a single value"


def as_text(value: object) -> str:
    if isinstance(value, str):
        if len(value) > limits.TEXT_LENGTH.most:
            raise ValueError(limits.TEXT_LENGTH.refusal)
        if found := _UNSTORABLE.search(value):
            what = "a NUL character" if found[0] == "\0" else "half of a surrogate pair"
            raise ValueError(f"holds {what} ({found[0]!r}); remove it")
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    if value is None:
        raise ValueError('has no value; give one (as text, "", "null" and "~" need their quotes)')
    raise ValueError(f"must be a single value, not {describe_type(value)}; put text in quotes")


def as_command(value: object) -> str | tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return as_text(value)
    words: list[str] = []
    try:
        for word in value:
            words.append(as_text(word))
    except ValueError as error:
        raise ValueError(f"word {len(words) + 1} {error}") from None
    return tuple(words)


def scalar(parse: Callable[[str], object]) -> PlainValidator:
    """Returns a validator that passes a single value, as text, to a parser."""
    return PlainValidator(lambda value: parse(as_text(value)))


def json_type(*json_types: str) -> WithJsonSchema:
    """Returns the annotation that gives a key these types in the JSON schema."""
    return WithJsonSchema({"type": list(json_types) if json_types[1:] else json_types[0]})


def parse_whole(text: str, low: int, high: int) -> int:
    found = _WHOLE.fullmatch(text.strip())
    if not found or not low <= (number := int(found[1])) <= high:
        bounds = f"of at least {low}" if high == MAX_WHOLE else f"from {low} to {high}"
        raise ValueError(f"{quote(text)} is not a whole number {bounds}")
    return number


def whole_number(low: int = 0, high: int = MAX_WHOLE) -> BeforeValidator:
    return BeforeValidator(lambda value: parse_whole(as_text(value), low, high))


def one_of(literal: Any, **synonyms: str) -> BeforeValidator:
    """Returns a validator for the members of a Literal type. It ignores case."""
    choices = get_args(literal)
    by_spelling = {choice.lower(): choice for choice in choices} | synonyms

    def parse(value: object) -> object:
        text = as_text(value)
        if (choice := by_spelling.get(text.strip().lower())) is None:
            hint = did_you_mean(text, choices)
            raise ValueError(f"{quote(text)} is not one of {', '.join(choices)}{hint}")
        return choice

    return BeforeValidator(parse)


def parse_flag(text: str) -> bool:
    if (flag := _FLAGS.get(text.strip().lower())) is None:
        raise ValueError(f"{quote(text)} is neither true nor false; write one of them")
    return flag


def parse_strategy(text: str) -> str:
    """Returns a built-in strategy's standard name, ignoring case and separators.

    Any other text is returned unchanged.
    """
    return _STRATEGY_SPELLINGS.get(re.sub(r"[-_\s]", "", text).lower(), text)


def _parse_time(text: str) -> float:
    if not _REAL.fullmatch(text.strip()) or not 0 <= float(text) <= MAX_TIME:
        raise ValueError(f"{quote(text)} is not a time; give seconds since 1970, like 1767225600")
    return float(text)


def parse_ratio(text: str) -> float:
    if not _REAL.fullmatch(text.strip()) or not 0 < float(text) <= 1000:
        raise ValueError(f"{quote(text)} is not a ratio above 0 and up to 1000, like 1.5")
    return float(text)


def _parse_number(text: str) -> float:
    if not _REAL.fullmatch(text.strip()) or not 0 <= float(text) <= MAX_WHOLE:
        raise ValueError(f"{quote(text)} is not a number of at least 0, like 0.25")
    return float(text)


def _parse_fraction(text: str) -> float:
    if not _REAL.fullmatch(text.strip()) or not 0 <= float(text) <= 1:
        raise ValueError(f"{quote(text)} is not a number from 0 to 1, like 0.25")
    return float(text)


def _parse_period(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("must be longer than zero, like 5s")
    return seconds


def parse_absolute_path(text: str) -> str:
    if not text.startswith("/") or not text.strip("/.") or ".." in text.split("/"):
        raise ValueError(f"{quote(text)} must be an absolute path below / with no .., like /data")
    return text


def _parse_variable_name(text: str) -> str:
    if not text or "=" in text:
        raise ValueError(f"{quote(text)} cannot be a name; write NAME: value, or - NAME=value")
    return text


def _parse_label_name(text: str) -> str:
    if not text.strip():
        raise ValueError("a label needs a name; write name: value")
    return text


def _pairs_as_map(value: object) -> object:
    if not isinstance(value, list):
        return value
    pairs: dict[str, str] = {}
    for item in value:
        if isinstance(item, dict):
            raise ValueError("write either `NAME: value` without the dash, or `- NAME=value`")
        name, equals, text = as_text(item).partition("=")
        if not equals:
            raise ValueError(f"{quote(name)} has no value; write it as NAME=value")
        if name in pairs:
            raise ValueError(f"{quote(name)} is given twice; keep one")
        pairs[name] = text
    return pairs


_ANY_SCALAR = ["string", "number", "boolean"]
# A map of text, which may also be written as a list of NAME=value.
PAIRS = BeforeValidator(_pairs_as_map)
_PAIRS_SCHEMA = WithJsonSchema(
    {
        "type": ["object", "array"],
        "additionalProperties": {"type": _ANY_SCALAR},
        "items": {"type": "string"},
    }
)
COMMAND_SCHEMA = WithJsonSchema({"type": [*_ANY_SCALAR, "array"], "items": {"type": _ANY_SCALAR}})
# Editors read YAML 1.2, in which `yes` and `off` are text.
_FLAG_SCHEMA = WithJsonSchema({"anyOf": [{"type": "boolean"}, {"enum": list(_FLAGS)}]})
_STRATEGIES = ["balance", "pack", "prefer-separate", "require-separate"]
_STRATEGY_SCHEMA = WithJsonSchema({"type": "string", "examples": _STRATEGIES})

Text = Annotated[str, PlainValidator(as_text), json_type(*_ANY_SCALAR)]
Flag = Annotated[bool, scalar(parse_flag), _FLAG_SCHEMA]
Whole = Annotated[int, whole_number()]
Name = Annotated[str, scalar(check_name), json_type("string", "integer")]
StoredName = Annotated[str, scalar(check_stored_name), json_type("string", "integer")]  # or a run's
HostName = Annotated[str, scalar(check_host_name), json_type("string", "number")]
Strategy = Annotated[str, scalar(parse_strategy), _STRATEGY_SCHEMA]
Size = Annotated[int, scalar(parse_size), json_type("string", "integer")]
Cpu = Annotated[int, scalar(parse_cpu), json_type("string", "number")]
Duration = Annotated[float, scalar(parse_duration), json_type("string", "number")]
Period = Annotated[float, scalar(_parse_period), json_type("string", "number")]
Time = Annotated[float, scalar(_parse_time), json_type("number")]
Ratio = Annotated[float, scalar(parse_ratio), json_type("number")]
Number = Annotated[float, scalar(_parse_number), json_type("number")]
Fraction = Annotated[float, scalar(_parse_fraction), json_type("number")]
PortNumber = Annotated[int, whole_number(1, 65535)]
AbsolutePath = Annotated[str, scalar(parse_absolute_path), json_type("string")]
VariableName = Annotated[str, scalar(_parse_variable_name), json_type("string")]
Environment = Annotated[
    dict[Annotated[str, scalar(_parse_variable_name)], Text], PAIRS, _PAIRS_SCHEMA
]
Options = Environment
LabelName = Annotated[str, scalar(_parse_label_name), json_type("string", "integer")]
Labels = Annotated[dict[LabelName, Text], PAIRS, _PAIRS_SCHEMA]
