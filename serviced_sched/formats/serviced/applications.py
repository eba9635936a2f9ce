"""Finds the applications that an import's regular expression names."""

import re
import warnings
from collections.abc import Collection
from math import comb

from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.model import limits

_PLAIN = re.compile(r"[\w -]*")
_MAX_PATTERN = 1000
# Go matches in linear time. Python can take for ever on a repeated group that holds a choice.
_REPEATED_CHOICE = re.compile(r"[*+?|}].*\)[*+{]", re.DOTALL)


def matching(pattern: str, applications: Collection[str], endpoint: Fields) -> list[str] | None:
    """None if the pattern cannot be used."""
    if _PLAIN.fullmatch(pattern):
        return [pattern] if pattern in applications else []
    if not (compiled := _compiled(pattern)):
        return None
    repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "?|"))
    repeats += "|" in pattern  # a branch after the first may start anywhere
    ways = sum(comb(len(name) + repeats, repeats) for name in applications)
    branches = 2**choices if "(" in pattern or "?" in pattern else 1 + choices
    # Even a match that fails at once costs a call.
    endpoint.spend(limits.MATCH_STEPS, ways * branches + 20 * len(applications))
    return [name for name in applications if compiled.search(name)]


def _compiled(pattern: str) -> re.Pattern[str] | None:
    if len(pattern) > _MAX_PATTERN or _REPEATED_CHOICE.search(pattern.replace("(?", "(")):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Python warns of [[:digit:]], which it would misread
        try:
            # As in serviced there are no brackets, so `a|b` has one anchor on each branch.
            return re.compile(f"^{pattern}$", re.ASCII)
        except (re.error, Warning, OverflowError, RecursionError):
            return None
