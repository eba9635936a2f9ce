"""The parts of a plan, and the proposals that a solver sends to the planner."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from serviced_sched.model.storage import VolumeId
from serviced_sched.model.units import parse_duration
from serviced_sched.model.value import Value

ActionKind = Literal[
    "start",
    "replace",  # Assign a successor. `retire` and `promote` complete the replacement.
    "stop",
    "standby",  # Have a second host keep the image and reserve room.
    "pause",
    "resume",
    "retire",  # Stop an instance so that its successor can take over.
    "inherit",  # Give a successor its predecessor's room, without starting it yet.
    "promote",  # Let a successor run.
    "forget",  # Drop an assignment that has stopped, never ran, or is on a lost host.
    "copy",  # Begin to move data. The slot is one of those that use it.
    "switch",  # Make the target's copy the data.
    "cancel-copy",  # Give up a move, and keep the data where it was.
]
# Operators are shown these actions. The others are only the steps that complete them.
VISIBLE_ACTIONS: frozenset[ActionKind] = frozenset(
    {"start", "replace", "stop", "standby", "pause", "resume"}
)
DATA_ACTIONS: frozenset[ActionKind] = frozenset({"copy", "switch", "cancel-copy"})

LIFETIME = 300.0  # A proposal is valid for this many seconds, so that it outlasts an election.
DEFAULT_TIME_LIMIT = 10  # The solver's time limits are in seconds.
MAX_TIME_LIMIT = 3600


class Action(Struct, frozen=True, gc=False):
    kind: ActionKind
    service: str
    index: int
    host: str
    reason: str
    previous_host: str | None = None  # The host of the assignment that this one replaces.
    job: str = ""  # The id of the job that asked for the move.
    warning: str = ""
    waivers: tuple[str, ...] = ()
    volumes: tuple[VolumeId, ...] = ()  # For the `DATA_ACTIONS`.


class Suggestion(Struct, frozen=True, array_like=True):
    """A solver's host for a vacant slot. The planner checks it against every rule."""

    service: str
    index: int
    host: str
    claims: tuple[str, ...] = ()  # The device claims to use, if it matters which device is chosen.


class Waiting(Value, frozen=True):
    """The slots of one service that wait for the same reason."""

    reason: str  # The text of a `Reason`. It is only for showing.
    spans: tuple[tuple[int, int], ...]  # Ranges of slot indexes, each without its end.
    since: float = 0.0

    @classmethod
    def of(cls, reason: str, indexes: Iterable[int]) -> "Waiting":
        runs = groupby(enumerate(sorted(indexes)), lambda pair: pair[1] - pair[0])
        members = ([index for _, index in run] for _, run in runs)
        return cls(reason, tuple((run[0], run[-1] + 1) for run in members))

    def indexes(self) -> Iterator[int]:
        for start, stop in self.spans:
            yield from range(start, stop)


class Proposal(Value, frozen=True):
    """A solver's answer. The planner tries each suggestion once, when its slot's turn comes."""

    suggestions: tuple[Suggestion, ...]
    expires: float


def parse_time_limit(value: str | float) -> float:
    seconds = parse_duration(value)
    if not 0 < seconds <= MAX_TIME_LIMIT:
        raise ValueError(f"{value!r} must be above 0 and at most an hour")
    return seconds
