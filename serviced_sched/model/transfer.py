"""What the leader and two workers tell each other while data moves from one host to the other.

`planning/data_moves/steps.py` describes the stages, and why they are safe to interrupt.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Literal

from msgspec.structs import astuple

from serviced_sched.model.task import RuntimeName
from serviced_sched.model.value import Value

# `copy`: the source sends the data, while its instances run.
# `stop`: those instances have been told to stop.
# `final`: they have stopped, so the source locks the data and sends what has changed.
# `start`: the data is the target's, and the instances there have yet to become ready.
Stage = Literal["copy", "stop", "final", "start"]

# A lock on a volume is a number. Only a record whose generation is as high may mount the volume.
# The target locks its copy with the move's number, which the switch gives to its record. The
# source's locks are these amounts above that number.
SEALED = 1  # from the final copy on; a cancellation gives the source's record this generation
REPLACED = 2  # once the source knows of the switch; no step of the move lifts this
NUMBERS_PER_MOVE = 3
# An import's locks are below every move's. The second is for a volume that the import has created.
IMPORTING, IMPORTING_NEW = IMPORT_LOCKS = 1, 2

_SPARE_BYTES, _SPARE_SHARE = 64 * 1024**2, 0.1


def ticket_of(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def room_needed(size: int) -> int:
    """Returns the free space that a target needs, so that the data can grow while it is copied."""
    return size + int(size * _SPARE_SHARE) + _SPARE_BYTES


class Contact(Value, frozen=True):
    """What one side of a move must know about the other. The leader passes it on."""

    # The SHA-256 of the secret that the source will show, so the store never has the secret. The
    # target repeats it once it is ready for that caller.
    ticket: str = ""
    size: int = 0  # from the source: the bytes to make room for
    url: str = ""  # from the target
    has_identity: bool = False  # whether that URL has a certificate from the cluster's CA
    attempt: str = ""  # from the target; it changes whenever the target prepares its volumes anew


NO_CONTACT = Contact()


class Transfer(Value, frozen=True):
    """Marks a volume's record on either host of a move. Volumes that move together share it."""

    number: int  # It is unique, and higher than the generation of each of the volumes.
    source: str
    target: str
    job: str
    stage: Stage = "copy"  # On the target it stays `copy` until the switch.
    runtime: RuntimeName = "docker"
    bandwidth: int = 0  # in bytes a second; 0 for no limit
    peer: Contact = NO_CONTACT
    labels: tuple[tuple[str, str], ...] = ()  # for the target's Docker volume

    @property
    def is_pausing(self) -> bool:
        """Whether nothing may use the data."""
        return self.stage in ("stop", "final")


class DataSize(Value, frozen=True):
    size: int = 0  # the bytes that it takes on its disk
    files: int = 0
    # The bytes that a final copy would read: the files that were changed in the last minute, or all
    # of them if the file system does not tell.
    changing: int = 0
    read_ms: int = 0  # how long that would take, going by a sample; 0 if it was not measured

    @classmethod
    def total(cls, parts: Iterable["DataSize"]) -> "DataSize":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


# The source's states are `measuring`, `copying`, `copied` (a final copy would now be short) and
# `done` (the final copy is verified and on the target's disk). The target's are `preparing` and
# `ready`.
TransferState = Literal["measuring", "copying", "copied", "done", "preparing", "ready"]


class TransferReport(Value, frozen=True):
    """How far one host has come with its part of a move."""

    number: int
    state: TransferState
    contact: Contact = NO_CONTACT
    sent: int = 0  # how many of the data's bytes the target has
    stage: Stage = "copy"  # the stage in which the source counted its failures
    failures: int = 0  # in a row
    error: str = ""  # of the last failure
    taken: tuple[str, ...] = ()  # the locations that already hold other data on the target
