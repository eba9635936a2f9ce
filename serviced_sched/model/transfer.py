"""What the leader and two workers tell each other while data moves from one host to the other.

`planning/data_moves/steps.py` describes the stages, and why they are safe to interrupt.
"""

from typing import Literal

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


class Contact(Value, frozen=True):
    """What one side of a move must know about the other. The leader passes it on."""

    # From the source: the SHA-256 of the secret that it will show. The store never has the secret.
    ticket: str = ""
    url: str = ""  # from the target, once it is ready to receive
    has_identity: bool = False  # whether that URL has a certificate from the cluster's CA


NO_CONTACT = Contact()


class Transfer(Value, frozen=True):
    """Marks a volume's record on either host of a move. Volumes that move together share it."""

    number: int  # It is unique, and higher than the generation of each of the volumes.
    source: str
    target: str
    job: str
    stage: Stage = "copy"
    since: float = 0.0  # when the stage began
    runtime: RuntimeName = "docker"
    bandwidth: int = 0  # in bytes a second; 0 for no limit
    peer: Contact = NO_CONTACT
    labels: tuple[tuple[str, str], ...] = ()  # for the target's Docker volume


class DataSize(Value, frozen=True):
    size: int = 0  # the bytes that it takes on its disk
    files: int = 0
    changing: int = 0  # the bytes of the files that were changed in the last minute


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
    failures: int = 0  # in a row
    error: str = ""  # of the last failure
    taken: tuple[str, ...] = ()  # the locations that already hold other data on the target
