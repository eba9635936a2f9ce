"""A job's priority, rate limits and dependencies, as operators write them."""

import re
from typing import get_args

from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import (
    FIRST_PRIORITY,
    LAST_PRIORITY,
    PRIORITIES,
    Dependency,
    JobState,
    JobStatus,
)

MAX_REASON = 200
_RATE_LIMIT = re.compile(r"rate-limit:([1-9][0-9]{0,8}):.*")
_ENDS: dict[str, JobState] = {s: s for s in get_args(JobState) if not JobStatus(s).is_open}


def parse_priority(given: int | str) -> int:
    text = str(given).strip().lower()
    priority = int(text) if re.fullmatch("[-+]?[0-9]{1,2}", text) else PRIORITIES.get(text)
    if priority is None or not FIRST_PRIORITY <= priority <= LAST_PRIORITY:
        raise BadInput(
            f"{given!r} is not a priority; give {', '.join(PRIORITIES)}, or a number from "
            f"{FIRST_PRIORITY} (first) to {LAST_PRIORITY}"
        )
    return priority


def rate_limits(reason: str) -> set[tuple[str, int]]:
    """Each as written, with how many jobs it allows."""
    found = filter(None, map(_RATE_LIMIT.fullmatch, map(str.strip, reason.split(";"))))
    return {(match[0], int(match[1])) for match in found}


def check_reason(reason: str) -> None:
    """A mistyped limit would let every job run at once."""
    for part in map(str.strip, reason.split(";")):
        if part.startswith("rate-limit:") and not rate_limits(part):
            raise BadInput(
                f"{part!r} is not a rate limit; write it like rate-limit:2:NAME, with 1 or more"
            )


def parse_dependency(text: str) -> Dependency:
    """ID, or ID:STATE,STATE."""
    job, colon, listed = text.partition(":")
    states = [state.strip().lower() for state in listed.split(",")] if colon else []
    for state in (state for state in states if state not in _ENDS):
        raise BadInput(f"a job cannot end as {state!r}; it may be {', '.join(_ENDS)}")
    return Dependency(job.strip(), tuple(_ENDS[state] for state in dict.fromkeys(states)))
