"""How a grant names things: by name, or by glob."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from serviced_sched.model.access import EVERY_APP
from serviced_sched.model.names import check_name

_PATTERN = re.compile(r"[A-Za-z0-9_.*?!\[\]-]{1,128}")


def check_app_or_every(name: str) -> str:
    return name if name == EVERY_APP else check_name(name)


def check_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not one name or glob; write it like web-1 or web-*")
    return text


def covers(patterns: Iterable[str] | None, name: str) -> bool:
    """None is no limit."""
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)
