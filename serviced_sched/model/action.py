"""What a plan consists of.

A solver's answer, on its way to the planner.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from serviced_sched.model.units import parse_duration
from serviced_sched.model.value import Value

ActionKind = Literal[
    "start",
    "replace",  # a successor is assigned; `retire` and `promote` complete it
    "stop",
    "standby",  # a second host is to hold its image and its room
    "pause",
    "resume",
    "retire",  # stop a copy for its successor
    "inherit",  # a successor takes over its predecessor's room, but waits on
    "promote",  # let a successor run
    "forget",  # drop a copy that has stopped, never ran, or is on a lost host
]
# The steps that an operator asked for, as opposed to those that carry them through.
VISIBLE_ACTIONS: frozenset[ActionKind] = frozenset(
    {"start", "replace", "stop", "standby", "pause", "resume"}
)


class Action(Struct, frozen=True, gc=False):
    kind: ActionKind
    service: str
    index: int
    host: str
    reason: str
    previous_host: str | None = None  # of the copy that this one replaces
    job: str = ""  # the id of the one that it moves for
    warning: str = ""
    waivers: tuple[str, ...] = ()


class Suggestion(Struct, frozen=True, array_like=True):
    """A solver's host for a vacant slot. The planner checks it against every rule."""

    service: str
    index: int
    host: str
    claims: tuple[str, ...] = ()  # device claims to use, where the choice of card matters


class Waiting(Value, frozen=True):
    """Slots of one service that cannot move on, for one reason."""

    reason: str
    spans: tuple[tuple[int, int], ...]  # half-open ranges of indexes
    since: float = 0.0

    @classmethod
    def of(cls, reason: str, indexes: Iterable[int]) -> "Waiting":
        runs = groupby(enumerate(sorted(indexes)), lambda pair: pair[1] - pair[0])
        members = ([index for _, index in run] for _, run in runs)
        return cls(reason, tuple((run[0], run[-1] + 1) for run in members))

    def indexes(self) -> Iterator[int]:
        for start, stop in self.spans:
            yield from range(start, stop)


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
