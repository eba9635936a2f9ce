"""A solver's answer, on its way to the planner."""

from serviced_sched.model.action import Suggestion
from serviced_sched.model.units import parse_duration
from serviced_sched.model.value import Value

LIFETIME = 300.0  # long enough to outlast an election
DEFAULT_TIME_LIMIT = 10
MAX_TIME_LIMIT = 3600


class Proposal(Value, frozen=True):
    """Each suggestion is tried once, when its slot's turn comes."""

    suggestions: tuple[Suggestion, ...]
    expires: float


def parse_time_limit(value: str | float) -> float:
    seconds = parse_duration(value)
    if not 0 < seconds <= MAX_TIME_LIMIT:
        raise ValueError(f"{value!r} must be above 0 and at most an hour")
    return seconds
