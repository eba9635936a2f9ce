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

# `hold` and `follow` both mean "fetch the image, but do not start". A copy that follows is on its
# predecessor's host and reserves nothing, since it will inherit that room.
# `overlap` is a successor that runs beside its predecessor until it has proved itself.
# A `standby` has its image, and takes over if the host that its claims name is lost.
Goal = Literal["run", "pause", "stop", "hold", "follow", "overlap", "standby"]
# `together`: a successor that starts with its service's others, once all old copies have stopped.
# `founder`: only store format 1 wrote it, and it has no effect.
# `displacing`: it holds room that other copies have yet to leave.
Mark = Literal["together", "founder", "displacing"]

UNKNOWN_REVISION = "unknown"  # of a container that was found running after a restore

RoomMethod = Literal["moving", "preempting"]
# An assignment's `why` starts with one of these if other instances had to make room for it. A new
# leader reads the method back from the store, so these words must never change.
ROOM_PREFIXES: dict[RoomMethod, str] = {
    "moving": "room is made by moving",
    "preempting": "it preempts",
}

_PRIMARY = "primary:"


class Assignment(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One incarnation of a slot. Stored as an array, so new fields go last, with a default."""

    service: str  # its key
    index: int
    host: str
    serial: int  # unique on its host, for ever
    revision: str
    restarts: int = 0  # the service's count when this copy was made
    goal: Goal = "run"
    since: int = 0  # when the goal was set
    claims: tuple[str, ...] | None = ()  # None, in a hand-written snapshot: what it would claim
    marks: tuple[Mark, ...] = ()
    why: str = ""  # its host won
    lease: float = 0.0  # if not 0, its worker is to have stopped it this long after losing contact
    # Hosts on which its slot would not start, until it has proved itself.
    tried: tuple[str, ...] = ()
    supervision: Supervision = NO_SUPERVISION
    permit: Permit | None = None
    completed: bool = False  # its work has been done, here or on an earlier host: never start it
    build: str = ""  # the image to run, if its task names no build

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
        """It is to have its image, but no container."""
        return self.goal in ("hold", "follow", "standby")

    @property
    def takes_room(self) -> bool:
        return self.goal not in ("follow", "standby")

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
    """What would not start on a host has then started on another."""

    service: str = ""  # the last that did so
    since: float = 0.0  # when
    strikes: int = 0  # how often the host has been avoided since anything started there
    until: float = 0.0  # if not 0, it is being avoided


class HostAssignments(Value, frozen=True):
    """One host's document."""

    generation: int = 0
    next_serial: int = 1
    assignments: tuple[Assignment, ...] = field(default=(), name="copies")
    homes: tuple[tuple[str, int], ...] = ()  # of store format 1; see `volumes_format_1`
    lost: bool = False  # unreachable past its grace
    cluster: str = ""
    disks: tuple[Disk, ...] = ()  # likewise
    pulse: int = 0  # of the last report before it was lost; a later one shows that it is not
    suspicion: HostBackoff | None = None
    adopted: int = 0  # the fingerprint of the last document that was taken over from its worker
    volumes: tuple[VolumeRecord, ...] = ()
    # None: the cluster network is not in use here, so its containers go on local bridges.
    subnets: tuple[Subnet, ...] | None = None

    @property
    def is_empty(self) -> bool:
        """As a removed host's is. It is kept, so that no serial is issued twice."""
        return not (self.assignments or self.volumes or self.homes or self.disks)

    @property
    def fingerprint(self) -> int:
        """By it a worker knows its own offer from one made in its name. JSON holds 53 bits."""
        return int.from_bytes(sha256(json.encode(self)).digest()[:7]) >> 3

    def addresses(self) -> dict[int, str]:
        """Its copies' cluster addresses, by serial."""
        return dict(pair for subnet in self.subnets or () for pair in subnet.addresses())

    def share_texts(self) -> None:
        """Decoding gives each copy texts of its own, which take memory and are slow to look up."""
        for assignment in self.assignments:
            force_setattr(assignment, "service", intern(assignment.service))
            force_setattr(assignment, "host", intern(assignment.host))
            force_setattr(assignment, "revision", intern(assignment.revision))
            force_setattr(assignment, "why", intern(assignment.why))
