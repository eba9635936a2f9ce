"""The boundary between a worker's decisions about a move, and the code that carries the bytes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from serviced_sched.model.storage import VolumeId
from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import Contact
from serviced_sched.runtime.interface import VolumeStore


class LocalVolume(NamedTuple):
    """A volume or a disk of this host."""

    store: VolumeStore
    app: str
    mount: Volume


class Destination(NamedTuple):
    host: str
    contact: Contact
    number: int  # of the move
    volume: VolumeId  # the id of the volume itself, which both hosts know
    secret: str  # The target admits only the caller that shows it.


class Incoming(NamedTuple):
    """A volume that a caller has been allowed to fill."""

    volume: LocalVolume
    source: str  # the only host that may fill it
    is_allowed: Callable[[], bool]  # turns false when the move ends, or another caller is admitted


class Sender(Protocol):
    """Sends one volume, round after round. It remembers what earlier rounds have sent."""

    def send(
        self,
        destination: Destination,
        bandwidth: int,
        on_progress: Callable[[int], None],
        *,
        final: bool,
    ) -> None:
        """Makes the target's copy like the volume. Raises RuntimeFailure.

        Files may change during a round that is not `final`, and a later round makes up for that. If
        a final round returns, the two are the same, and the target has written its copy to disk.
        `bandwidth` is in bytes a second, or 0. `on_progress` is given the bytes that this round has
        dealt with so far.
        """

    def limit(self, bandwidth: int) -> None:
        """Changes the bandwidth of a running `send`. Any thread may call it."""

    def close(self) -> None:
        """Frees what the sender holds, and makes a running `send` fail. Any thread may call it."""
