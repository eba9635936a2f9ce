"""What the leader asks of each host."""

from hashlib import sha256
from sys import intern
from typing import Literal

from msgspec import Struct, field, json
from msgspec.structs import force_setattr

from serviced_sched.model.network import Subnet
from serviced_sched.model.storage import Disk, VolumeRecord
from serviced_sched.model.supervision import NO_SUPERVISION, Permit, Supervision
from serviced_sched.model.value import Value

# A successor is an assignment that is to replace another in the same slot, its predecessor.
# `hold`: fetch the image, but do not start yet.
# `follow`: like `hold`, but on the predecessor's host. It reserves nothing, because it will
#     inherit the predecessor's room.
# `overlap`: run beside the predecessor, until this successor has been ready for long enough.
# `standby`: keep the image, and take over if the host that the claims name is lost.
Goal = Literal["run", "pause", "stop", "hold", "follow", "overlap", "standby"]
# `together`: the service's successors all start at once, after all old instances have stopped.
# `founder`: only store format 1 wrote this mark, and it has no effect.
# `displacing`: the assignment reserves room that other instances have yet to leave.
Mark = Literal["together", "founder", "displacing"]

UNKNOWN_REVISION = "unknown"  # For a container that was found running after a restore.
# The same on a joined worker, which cannot prove that it was given it. So it is sent no traffic.
UNPROVEN_REVISION = "unproven"
NO_REVISIONS = frozenset((UNKNOWN_REVISION, UNPROVEN_REVISION))  # No record has these names.

RoomMethod = Literal["moving", "preempting"]
# An assignment's `why` starts with one of these if other instances had to make room for it. A new
# leader reads the method back from the store, so these words must never change.
ROOM_PREFIXES: dict[RoomMethod, str] = {
    "moving": "room is made by moving",
    "preempting": "it preempts",
}

_PRIMARY = "primary:"


class Assignment(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The leader's record that one host is to run one slot at one revision.

    It is stored as an array, so a new field must go last and have a default.
    """

    service: str  # The service's key.
    index: int
    host: str
    serial: int  # A host never uses the same serial twice.
    revision: str
    restarts: int = 0  # The service's restart count when this assignment was made.
    goal: Goal = "run"
    since: int = 0  # When the goal was set.
    # A hand-written snapshot may have None, which stands for whatever the service would claim.
    claims: tuple[str, ...] | None = ()
    marks: tuple[Mark, ...] = ()
    why: str = ""  # Why this host was chosen. See also `room_made_by`.
    # If not 0, the worker must stop the instance within this many seconds of losing contact.
    lease: float = 0.0
    # The hosts on which this slot failed to start. They are cleared once the instance is ready.
    tried: tuple[str, ...] = ()
    supervision: Supervision = NO_SUPERVISION
    permit: Permit | None = None
    completed: bool = False  # Its work was done here or on an earlier host, so it must not start.
    build: str = ""  # The image to run, if the task names no build.
    is_freed: bool = False  # Its work has ended, so it reserves no CPU, memory, device or quota.

    @property
    def id(self) -> str:
        return f"{self.host}-{self.serial}"

    @property
    def is_active(self) -> bool:
        return self.goal in ("run", "pause")

    @property
    def is_held(self) -> bool:
        return self.goal in ("hold", "follow")

    @property
    def is_successor(self) -> bool:
        return self.goal in ("hold", "follow", "overlap")

    @property
    def is_dormant(self) -> bool:
        """Whether the host is to have the image, but no container."""
        return self.goal in ("hold", "follow", "standby")

    @property
    def is_present(self) -> bool:
        """Whether it counts as one of its service's instances on its host."""
        return self.goal not in ("follow", "standby")

    @property
    def takes_room(self) -> bool:
        return self.goal not in ("follow", "standby") and not self.is_freed

    @property
    def room_made_by(self) -> RoomMethod | None:
        """How other instances make room for this one, or None if it fitted without that."""
        for method, prefix in ROOM_PREFIXES.items():
            if self.why.startswith(prefix):
                return method
        return None


def primary_claim(host: str) -> str:
    return _PRIMARY + host


def primary_of(standby: Assignment) -> str:
    claims = (claim for claim in standby.claims or () if claim.startswith(_PRIMARY))
    return next(claims, "").removeprefix(_PRIMARY)


class HostBackoff(Value, frozen=True):
    """Evidence that a host is broken: an instance failed to start there, but started elsewhere."""

    service: str = ""  # The last service to which that happened.
    since: float = 0.0  # When it happened.
    strikes: int = 0  # How often the host has been avoided since anything last started there.
    until: float = 0.0  # If not 0, the planner avoids the host until this time.


class HostAssignments(Value, frozen=True):
    """The document in which the leader stores everything that it asks of one host."""

    generation: int = 0
    next_serial: int = 1
    assignments: tuple[Assignment, ...] = field(default=(), name="copies")
    homes: tuple[tuple[str, int], ...] = ()  # Only for store format 1; see `volumes_format_1`.
    lost: bool = False  # The host has been unreachable for longer than its grace period.
    cluster: str = ""
    disks: tuple[Disk, ...] = ()  # Only for store format 1.
    # The pulse of the host's last report before it was lost. A later pulse shows that it is back.
    pulse: int = 0
    suspicion: HostBackoff | None = None
    adopted: int = 0  # The fingerprint of the last document that the leader took from the worker.
    volumes: tuple[VolumeRecord, ...] = ()
    # None: the cluster network is not in use here, so its containers go on local bridges.
    subnets: tuple[Subnet, ...] | None = None
    receipts: tuple[str, ...] = ()  # Only a gateway adds them; see `receipts.py`.

    @property
    def is_empty(self) -> bool:
        """A removed host's document is empty. It is kept so that no serial is used twice."""
        return not (self.assignments or self.volumes or self.homes or self.disks)

    @property
    def fingerprint(self) -> int:
        """A hash by which a worker tells its own offer from one that was made in its name.

        It has 53 bits, because a JSON number holds no more.
        """
        return int.from_bytes(sha256(json.encode(self)).digest()[:7]) >> 3

    def addresses(self) -> dict[int, str]:
        """Returns the cluster address of each assignment, by serial."""
        return dict(pair for subnet in self.subnets or () for pair in subnet.addresses())

    def intern_strings(self) -> None:
        """Makes equal strings share one object, which saves memory and speeds up lookups."""
        for assignment in self.assignments:
            force_setattr(assignment, "service", intern(assignment.service))
            force_setattr(assignment, "host", intern(assignment.host))
            force_setattr(assignment, "revision", intern(assignment.revision))
            force_setattr(assignment, "why", intern(assignment.why))
