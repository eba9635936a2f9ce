"""The contract that every runtime keeps.

A runtime is made for one host of one cluster, and sees and touches only what it made for that
pair. What it starts outlives the agent, and a new runtime object finds it again. Methods may block
and are called from several threads, but never two changing calls at once for one copy.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, Protocol

from serviced_sched.model.builds import Names
from serviced_sched.model.network import Group
from serviced_sched.model.report import Endpoint
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import HealthCheck, Task, Volume

# `signal`: someone else stopped it. `host`: it ended when the host or the runtime went down.
EndedBy = Literal["itself", "signal", "host"]


class RuntimeFailure(Exception):
    """One operation failed. The message is shown to the operator."""


class RuntimeDown(RuntimeFailure):
    """The runtime as a whole does not answer, so nothing is known of any copy."""


class CopyRef(NamedTuple):
    service: str  # its key
    slot: int  # its index
    serial: int


class ContainerLink(NamedTuple):
    """On the cluster network if it is there, and otherwise on the bridge that leads outside."""

    address: str
    gateway: str
    pid: int  # of its first process, as the runtime's host counts
    is_local: bool = False  # the bridge is a local one, so the address is no cluster address


class Observed(NamedTuple):
    ref: CopyRef
    id: str  # the same through every run of this copy
    state: Literal["created", "running", "paused", "exited"]
    started_at: float | None = None  # of the latest run
    finished_at: float | None = None  # when exited, if known
    exit_code: int | None = None  # when exited, if known; 128 + n for signal n
    oom_killed: bool = False
    endpoints: tuple[Endpoint, ...] = ()  # while running or paused
    ended_by: EndedBy = "itself"  # when exited
    build: Names = ()  # of its image
    image_check: HealthCheck | None = None  # while running or paused: its image's HEALTHCHECK
    # The target of each volume that its image declares, with its name if Docker chose that.
    image_volumes: tuple[tuple[str, str], ...] = ()
    link: ContainerLink | None = None  # while running or paused, if it is on a bridge
    name_server: str = ""  # the first that it was given, if any


class Asker(NamedTuple):
    """A container on a local bridge, as the agent's DNS needs to know it."""

    group: Group
    has_own_servers: bool = False  # it is answered only about services


class NameService(Protocol):
    def serve(
        self, network: str, gateway: str, subnet: str, asker_at: Callable[[str], Asker]
    ) -> tuple[str, ...]:
        """Answer DNS on a local bridge. `asker_at` takes an IP address, and may block.

        Returns the servers that its containers are to use. With none, they use the daemon's.
        """

    def withdraw(self, network: str) -> None: ...


class Runtime(Protocol):
    def observe(self) -> list[Observed]:
        """Every copy that exists. Cheap enough to call each second."""

    def prepare(self, task: Task) -> Names:
        """Fetch what the task needs, as its pull policy says. Returns its build, if any."""

    def start(self, ref: CopyRef, task: Task) -> None:
        """Create the copy if need be, then run it unless it runs or is paused. Never pulls.

        A failure may leave the copy in the state `created`. One that has run keeps its secrets,
        so only until then does the task need their values. A volume that must exist is never
        created, and one that another cluster created is refused unless it is adopted.
        """

    def image_volumes(self, task: Task) -> list[str]:
        """The paths at which a prepared task's image declares volumes."""

    def volumes(self) -> list[FoundVolume]:
        """This host's volumes of any cluster, and those that go by their own names."""

    def remove_volume(self, app: str, volume: Volume) -> None:
        """Delete a volume or a disk with its data. Removing what does not exist succeeds."""

    def pause(self, ref: CopyRef) -> None:
        """Does nothing to a copy that is not running."""

    def resume(self, ref: CopyRef) -> None:
        """Does nothing to a copy that is not paused."""

    def remove(self, ref: CopyRef) -> None:
        """Stop it with its own signal and grace, even if paused, and delete all but its volumes.

        Removing what does not exist succeeds.
        """

    def execute(self, ref: CopyRef, command: Sequence[str], timeout: float) -> tuple[int, str]:
        """Run a command as the copy would; its exit code and the end of its output.

        Running out of time gives the code 124. A copy that is not running is a failure.
        """

    def address(self, ref: CopyRef, target: int) -> tuple[str, int]:
        """Where the agent reaches the TCP port that the task calls `target`."""

    def secrets(self, ref: CopyRef) -> list[bytes]:
        """The values that it was given and still has; none if it does not exist."""

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        """Its output, both streams, over all runs. Following ends when the run does.

        While following, an empty chunk comes at least every second, so the reader can leave.
        Failures are raised by iterating, not by the call.
        """
