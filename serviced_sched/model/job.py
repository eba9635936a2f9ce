"""Jobs: long operations, such as a rollout or a drain, that wait their turn in a queue.

A `Job` says what was asked for, and its `JobStatus` says how far the leader has come. The functions
parse a job's priority, rate limits and dependencies as operators write them.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import BadInput
from serviced_sched.model.service import Service
from serviced_sched.model.value import Value

JobKind = Literal[
    "rollout", "restart", "rollback", "drain", "reschedule", "rebalance", "make-room", "relieve"
]
# A job that is `waiting` has one of the queue's slots, but not yet its locks.
JobState = Literal[
    "queued", "waiting", "running", "done", "failed", "cancelled", "superseded", "rejected"
]
OPEN_STATES: tuple[JobState, ...] = ("queued", "waiting", "running")
FilterAction = Literal["accept", "pause", "reject", "rate-limit"]

FIRST_PRIORITY, LAST_PRIORITY = -20, 19
PRIORITIES = {"high": -10, "normal": 0, "low": 10}

MAX_MOVES = 5000  # With this many, a job and its status still fit in one store request each.
MAX_REASON = 200
# The ids of the leader's own jobs start with this, so it never races an API server for an id.
AUTOMATIC = "a"

_PLAN_LIFETIME = 30.0  # A rebalance's moves are out of date after this many seconds.
_RATE_LIMIT = re.compile(r"rate-limit:([1-9][0-9]{0,8}):.*")
_END_STATES: dict[str, JobState] = {s: s for s in get_args(JobState) if s not in OPEN_STATES}


class JobTraits(NamedTuple):
    """What every layer may know about a kind of job. `planning/jobs/` has what the job does."""

    subject: Literal["service", "host"] | None = None  # The field of `Job` that must be set.
    is_update: bool = False  # It replaces the outdated instances of its service.
    brings_new_version: bool = False  # Its version is not yet known to work.
    undoes_update: bool = False  # It follows `rollback_config`, and waits for no other update.
    empties_host: bool = False  # Every instance is to leave its host.
    follows_slots: bool = False  # Its moves apply even if an assignment has since been replaced.
    rebalances: bool = False  # The rebalancer chooses its moves.
    makes_room: bool = False  # Its moves free room for a waiting instance of its service.
    relieves: bool = False  # Its moves free memory on its host, which is short of it.


JOB_TRAITS: dict[JobKind, JobTraits] = {
    "rollout": JobTraits("service", is_update=True, brings_new_version=True),
    "restart": JobTraits("service", is_update=True),
    "rollback": JobTraits("service", is_update=True, undoes_update=True),
    "drain": JobTraits("host", empties_host=True),
    "reschedule": JobTraits(follows_slots=True),
    "rebalance": JobTraits(rebalances=True),
    "make-room": JobTraits(makes_room=True),
    "relieve": JobTraits("host", relieves=True),
}


class Move(Struct, frozen=True, array_like=True):
    """A move names an assignment rather than a slot, so that it cannot be made twice."""

    service: str  # The service's key.
    index: int
    source: str
    serial: int
    target: str = ""  # If empty, the service's strategy chooses the host.

    @classmethod
    def of(cls, assignment: Assignment, target: str = "") -> "Move":
        return cls(assignment.service, assignment.index, assignment.host, assignment.serial, target)


class Dependency(Struct, frozen=True, array_like=True):
    job: str
    states: tuple[JobState, ...] = ()  # The states in which it may end. Empty means done or failed.


class JobOptions(Value, frozen=True):
    """The options that every command accepts for the jobs that it creates."""

    priority: int = 0
    reason: str = ""
    after: tuple[Dependency, ...] = ()


NO_OPTIONS = JobOptions()


class Job(Value, frozen=True):
    kind: JobKind
    id: str = ""  # It is set when the job is stored.
    submitted: float = 0.0
    reason: str = ""
    cancelled: bool = False
    by: str = ""  # The name of the token that asked for the job.
    priority: int = 0  # The lowest number goes first.
    after: tuple[Dependency, ...] = ()
    # The moves are ordered so that each one fits. A drain takes them only as suggestions.
    moves: tuple[Move, ...] = ()
    host: str = ""  # The host to drain, to relieve, or to make room on.
    ignore_soft: bool = False
    pool: str = ""  # The pool to rebalance. Empty means all pools.
    max_moves: int | None = None
    consolidate: bool = False
    planned: float | None = None  # When a rebalance's moves were chosen.
    service: str = ""  # The key of the service to update, or to make room for.
    revision: str = ""  # This and `restarts` are what the service is updated to.
    restarts: int = 0
    previous: str = ""  # The last revision that was known to work.
    has_fixed_moves: bool = False  # A rebalance was given its moves, and never chooses others.
    move_data: bool = False  # Instances take their local data with them.
    bandwidth: int = 0  # The most bytes of data to copy in a second. 0 means no limit.
    data_size: int = 0  # The bytes that its preview expected to move.
    repeated: float = 0.0  # When the job was last asked for again, which forgives its failures.

    def aims_at(self, service: Service) -> bool:
        return (self.revision, self.restarts) == (service.revision, service.restarts)

    def needs_plan(self, status: "JobStatus") -> bool:
        """Whether this is a rebalance that needs new moves, having none or having waited."""
        if not self.traits.rebalances or self.has_fixed_moves or status.started is None:
            return False
        return self.planned is None or status.started - self.planned > _PLAN_LIFETIME

    @property
    def arrival(self) -> tuple[float, int]:
        return self.submitted, job_number(self.id)

    @property
    def traits(self) -> JobTraits:
        return JOB_TRAITS[self.kind]

    @property
    def follows_slots(self) -> bool:
        """A cancelled move of data gives its instance a new assignment, which must still move."""
        return self.traits.follows_slots or (self.move_data and not self.traits.empties_host)

    @property
    def is_update(self) -> bool:
        return JOB_TRAITS[self.kind].is_update


class Obstacle(Struct, frozen=True, array_like=True):
    """An instance that a job cannot move, and why."""

    service: str  # The service's key.
    index: int
    reason: str


class CopyFailure(Struct, frozen=True, array_like=True):
    """A move of data that was cancelled because it could not go on."""

    target: str
    time: float
    reason: str


class JobStatus(Value, frozen=True):
    state: JobState = "queued"
    waits_for: str = ""  # What the job waits for. It is empty once the job runs.
    admitted: float | None = None  # When the job got one of the queue's slots.
    started: float | None = None
    progressed: float | None = None
    ended: float | None = None
    done: int = 0
    total: int = 0
    message: str = ""
    stalled: bool = False  # An instance failed or the deadline passed, but the job may go on.
    idle: bool = False  # The job can do nothing until something else changes.
    blocked: tuple[Obstacle, ...] = ()  # Only the first few are stored.
    skipped: dict[int, str] = msgspec.field(default_factory=dict)  # By position in `moves`.
    waivers: tuple[str, ...] = ()
    # For each service, the hosts on which a drain's successors have failed.
    shunned: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    moved_bytes: int = 0  # The size of the data whose moves are complete.
    copied_bytes: int = 0  # This adds what has arrived of the moves that are under way.
    total_bytes: int = 0  # This adds all that is known to be left.
    data_message: str = ""  # What its move of data is doing or waiting for.
    copy_failures: tuple[CopyFailure, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES


QUEUED = JobStatus()


class Filter(Value, frozen=True):
    """A rule that accepts, pauses, rejects or limits the jobs that have yet to run."""

    id: str  # A number, as text.
    action: FilterAction
    when: str = ""  # A requirement on a job's facts. Empty matches every job.
    limit: int = 0  # For `rate-limit`: how many matching jobs may run at once.
    priority: int = 0  # The lowest number is tried first.
    reason: str = ""
    # The numbers of the last API job and the last leader's job before this filter was added.
    watermark: tuple[int, int] = (0, 0)


def last_ids(job_ids: Iterable[str]) -> dict[bool, str]:
    """Returns the highest id of the leader's jobs (key True) and of the others (key False)."""
    return {name.startswith(AUTOMATIC): name for name in sorted(job_ids, key=job_number)}


def job_number(job_id: str) -> int:
    return int(job_id.removeprefix(AUTOMATIC))


def parse_priority(value: int | str) -> int:
    text = str(value).strip().lower()
    priority = int(text) if re.fullmatch("[-+]?[0-9]{1,2}", text) else PRIORITIES.get(text)
    if priority is None or not FIRST_PRIORITY <= priority <= LAST_PRIORITY:
        raise BadInput(
            f"{value!r} is not a priority; give {', '.join(PRIORITIES)}, or a number from "
            f"{FIRST_PRIORITY} (first) to {LAST_PRIORITY}"
        )
    return priority


def rate_limits(reason: str) -> set[tuple[str, int]]:
    """Returns each rate limit in a job's reason, as written, with how many jobs it allows."""
    found = filter(None, map(_RATE_LIMIT.fullmatch, map(str.strip, reason.split(";"))))
    return {(match[0], int(match[1])) for match in found}


def check_reason(reason: str) -> None:
    """Refuses a mistyped rate limit, which would otherwise let every job run at once."""
    for part in map(str.strip, reason.split(";")):
        if part.startswith("rate-limit:") and not rate_limits(part):
            raise BadInput(
                f"{part!r} is not a rate limit; write it like rate-limit:2:NAME, with 1 or more"
            )


def parse_dependency(text: str) -> Dependency:
    """Parses `ID` or `ID:STATE,STATE`."""
    job, colon, listed = text.partition(":")
    states = [state.strip().lower() for state in listed.split(",")] if colon else []
    for state in states:
        if state not in _END_STATES:
            raise BadInput(f"a job cannot end as {state!r}; it may be {', '.join(_END_STATES)}")
    return Dependency(job.strip(), tuple(_END_STATES[state] for state in dict.fromkeys(states)))
