"""Parses and formats sizes, CPU amounts, durations, counts and lists for people.

Inside the product, memory is in bytes, CPU is in millicores and time is in seconds. The parsers
raise ValueError with a message that says how to fix the value.
"""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import ceil

MILLICORES = 1000
MAX_CORES = 1_000_000
MAX_BYTES = 1024**5
MAX_SECONDS = 366 * 86400

# An exponent is allowed, since programs print very large and very small numbers with one.
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:[eE][+-]?[0-9]{1,2})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?ai:(?:([KMGT])I?)?B?)")
_CPU = re.compile(rf"({_NUMBER})\s*(m?)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h|d)\s*")
_PREFIXES = "KMGT"
_MAX_DURATION_LENGTH = 200  # characters
_MAX_CACHED_LENGTH = 32


def _cache_short_values(parse: Callable[[str | float], int]) -> Callable[[str | float], int]:
    """Caches a parser's results for short values, since fractions are slow and values repeat."""
    cached = lru_cache(maxsize=256, typed=True)(parse)
    return lambda value: (cached if len(str(value)) <= _MAX_CACHED_LENGTH else parse)(value)


@_cache_short_values
def parse_size(value: str | float) -> int:
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 512M or 1.5G")
    amount = Fraction(match[1])
    if match[2]:
        amount *= 1024 ** (_PREFIXES.index(match[2].upper()) + 1)
    elif amount % 1:
        raise ValueError(f"{value!r} has no unit, so it counts bytes; did you mean {match[1]}G?")
    if amount > MAX_BYTES:
        raise ValueError(f"{value!r} is more than the limit of {format_size(MAX_BYTES)}")
    return ceil(amount)


@_cache_short_values
def parse_cpu(value: str | float) -> int:
    match = _CPU.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a number of cores; write it like 0.5 or 500m")
    # Rounding first keeps 0.30000000000000004, as a program prints it, at 300.
    millicores = ceil(round(Fraction(match[1]) * (1 if match[2] else MILLICORES), 6))
    if millicores > MAX_CORES * MILLICORES:
        raise ValueError(f"{value!r} is more than the limit of {MAX_CORES} cores")
    return millicores


def parse_duration(value: str | float) -> float:
    text = str(value).strip()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    if not 0 < len(text) <= _MAX_DURATION_LENGTH or _DURATION_PART.sub("", text):
        raise ValueError(f"{value!r} is not a duration; write it like 30s, 500ms or 1m30s")
    seconds = sum(float(n) * _SECONDS_IN[unit] for n, unit in _DURATION_PART.findall(text))
    if seconds > MAX_SECONDS:
        raise ValueError(f"{value!r} is more than the limit of a year")
    return round(seconds, 6)


def to_cores(millicores: int) -> float:
    """Converts millicores to cores. Whole amounts stay integers, so files say 2 and not 2.0."""
    whole, rest = divmod(millicores, MILLICORES)
    return millicores / MILLICORES if rest else whole


def format_size(size: int) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{round(size / 1024**power, 2):g}{_PREFIXES[power - 1]}"
    return f"{size}B" if size else "0"


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= 2 * _SECONDS_IN[unit]:
            return f"{int(seconds // _SECONDS_IN[unit])}{unit}"
    return f"{max(0, round(seconds))}s"


def counted(number: int, noun: str) -> str:
    """Returns the number with its noun, like "1 host" or "2 hosts"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def format_list(items: Sequence[str], limit: int = 3) -> str:
    """Joins up to `limit` items and counts the rest, like "a, b, c and 2 more"."""
    shown = ", ".join(items[:limit])
    return f"{shown} and {len(items) - limit} more" if len(items) > limit else shown
