"""Long operations. A job says what was asked for; its status, how far the leader has come."""

from typing import Literal

import msgspec
from msgspec import Struct

from serviced_sched.model.assignment import Copy
from serviced_sched.model.value import Value

JobKind = Literal["rollout", "restart", "drain", "reschedule", "rebalance", "make-room"]
JobState = Literal["queued", "running", "done", "failed", "cancelled", "superseded"]

MAX_MOVES = 5000  # keeps a job and its status within one request each
AUTOMATIC = "a"  # starts the ids that the leader gives, so that it never races an API for one


class Move(Struct, frozen=True, array_like=True):
    """It names a copy rather than a slot, so it cannot be made twice."""

    service: str  # its key
    index: int
    source: str
    serial: int
    target: str = ""  # empty: wherever its strategy says

    @classmethod
    def of(cls, copy: Copy, target: str = "") -> "Move":
        return cls(copy.service, copy.index, copy.host, copy.serial, target)


class Job(Value, frozen=True):
    kind: JobKind
    id: str = ""  # given as it is stored
    submitted: float = 0.0
    reason: str = ""
    cancelled: bool = False
    # In an order in which each fits. For a drain they only suggest where its instances go.
    moves: tuple[Move, ...] = ()
    host: str = ""  # that is drained, or that room is made on
    ignore_soft: bool = False
    service: str = ""  # the key of the one that is updated, or that room is made for
    revision: str = ""  # with `restarts`, what it is updated to
    restarts: int = 0
    previous: str = ""  # the last revision that was known to work

    @property
    def is_update(self) -> bool:
        return self.kind in ("rollout", "restart")


class Obstacle(Struct, frozen=True, array_like=True):
    service: str  # its key
    index: int
    reason: str


class JobStatus(Value, frozen=True):
    state: JobState = "queued"
    started: float | None = None
    progressed: float | None = None
    ended: float | None = None
    done: int = 0
    total: int = 0
    message: str = ""
    stalled: bool = False  # a copy has failed or its deadline has passed, but it may yet go on
    blocked: tuple[Obstacle, ...] = ()  # the first few
    skipped: dict[int, str] = msgspec.field(default_factory=dict)  # by position in `moves`
    waivers: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")


QUEUED = JobStatus()


def job_number(job_id: str) -> int:
    return int(job_id.removeprefix(AUTOMATIC))
