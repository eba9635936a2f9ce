"""Long operations. A job says what was asked for; its status, how far the leader has come.

A job's priority, rate limits and dependencies, as operators write them.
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

JobKind = Literal["rollout", "restart", "rollback", "drain", "reschedule", "rebalance", "make-room"]
# A job that is `waiting` has one of the queue's slots, but not yet its locks.
JobState = Literal[
    "queued", "waiting", "running", "done", "failed", "cancelled", "superseded", "rejected"
]
OPEN_STATES: tuple[JobState, ...] = ("queued", "waiting", "running")
FilterAction = Literal["accept", "pause", "reject", "rate-limit"]

FIRST_PRIORITY, LAST_PRIORITY = -20, 19
PRIORITIES = {"high": -10, "normal": 0, "low": 10}

MAX_MOVES = 5000  # keeps a job and its status within one request each
_PLAN_LIFETIME = 30.0
AUTOMATIC = "a"  # starts the ids that the leader gives, so that it never races an API for one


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


JOB_TRAITS: dict[JobKind, JobTraits] = {
    "rollout": JobTraits("service", is_update=True, brings_new_version=True),
    "restart": JobTraits("service", is_update=True),
    "rollback": JobTraits("service", is_update=True, undoes_update=True),
    "drain": JobTraits("host", empties_host=True),
    "reschedule": JobTraits(follows_slots=True),
    "rebalance": JobTraits(rebalances=True),
    "make-room": JobTraits(makes_room=True),
}


class Move(Struct, frozen=True, array_like=True):
    """It names a copy rather than a slot, so it cannot be made twice."""

    service: str  # its key
    index: int
    source: str
    serial: int
    target: str = ""  # empty: wherever its strategy says

    @classmethod
    def of(cls, assignment: Assignment, target: str = "") -> "Move":
        return cls(assignment.service, assignment.index, assignment.host, assignment.serial, target)


class Dependency(Struct, frozen=True, array_like=True):
    job: str
    states: tuple[JobState, ...] = ()  # in which it may end; empty for done or failed


class JobOptions(Value, frozen=True):
    """What any command may say of the jobs that it makes."""

    priority: int = 0
    reason: str = ""
    after: tuple[Dependency, ...] = ()


NO_OPTIONS = JobOptions()


class Job(Value, frozen=True):
    kind: JobKind
    id: str = ""  # given as it is stored
    submitted: float = 0.0
    reason: str = ""
    cancelled: bool = False
    by: str = ""  # the name of the token that asked for it
    priority: int = 0  # the lowest goes first
    after: tuple[Dependency, ...] = ()
    # In an order in which each fits. For a drain they only suggest where its instances go.
    moves: tuple[Move, ...] = ()
    host: str = ""  # that is drained, or that room is made on
    ignore_soft: bool = False
    pool: str = ""  # that is rebalanced; empty for all
    max_moves: int | None = None
    consolidate: bool = False
    planned: float | None = None  # when a rebalance's moves were chosen
    service: str = ""  # the key of the one that is updated, or that room is made for
    revision: str = ""  # with `restarts`, what it is updated to
    restarts: int = 0
    previous: str = ""  # the last revision that was known to work

    def aims_at(self, service: Service) -> bool:
        return (self.revision, self.restarts) == (service.revision, service.restarts)

    def needs_plan(self, status: "JobStatus") -> bool:
        """A rebalance that has had to wait is planned afresh when its turn comes."""
        if not self.traits.rebalances or status.started is None:
            return False
        return self.planned is None or status.started - self.planned > _PLAN_LIFETIME

    @property
    def arrival(self) -> tuple[float, int]:
        return self.submitted, job_number(self.id)

    @property
    def traits(self) -> JobTraits:
        return JOB_TRAITS[self.kind]

    @property
    def is_update(self) -> bool:
        return JOB_TRAITS[self.kind].is_update


class Obstacle(Struct, frozen=True, array_like=True):
    service: str  # its key
    index: int
    reason: str


class JobStatus(Value, frozen=True):
    state: JobState = "queued"
    waits_for: str = ""  # until it runs
    admitted: float | None = None  # when it was given a slot
    started: float | None = None
    progressed: float | None = None
    ended: float | None = None
    done: int = 0
    total: int = 0
    message: str = ""
    stalled: bool = False  # a copy has failed or its deadline has passed, but it may yet go on
    idle: bool = False  # it can do nothing until something else changes
    blocked: tuple[Obstacle, ...] = ()  # the first few
    skipped: dict[int, str] = msgspec.field(default_factory=dict)  # by position in `moves`
    waivers: tuple[str, ...] = ()
    # For each service, the hosts on which a drain's successors have failed.
    shunned: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES


QUEUED = JobStatus()


class Filter(Value, frozen=True):
    """A rule over the jobs that have yet to run."""

    id: str  # a number
    action: FilterAction
    when: str = ""  # a requirement over a job's facts; empty for all jobs
    limit: int = 0  # for rate-limit
    priority: int = 0  # the lowest is tried first
    reason: str = ""
    watermark: tuple[int, int] = (0, 0)  # the last job of an API, and of a leader, before it


def last_ids(job_ids: Iterable[str]) -> dict[bool, str]:
    """The highest of each series, by whether it is the leader's."""
    return {name.startswith(AUTOMATIC): name for name in sorted(job_ids, key=job_number)}


def job_number(job_id: str) -> int:
    return int(job_id.removeprefix(AUTOMATIC))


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
