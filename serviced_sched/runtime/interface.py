"""The interfaces that every runtime implements.

A runtime object belongs to one host of one cluster, and sees and changes only what it created for
them. What it starts outlives the agent, and a new runtime object finds it again. Methods may block
and are called from several threads, but two calls never change one copy at the same time.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, Protocol

from serviced_sched.model.builds import Names, RegistryAnswer
from serviced_sched.model.debug import Exec
from serviced_sched.model.network import Group
from serviced_sched.model.report import Endpoint
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import HealthCheck, Task, Terminal, Volume

# What ended a run. `signal` means that someone else stopped the copy. `host` means that the host or
# the runtime went down. `unknown` means that the runtime no longer remembers.
EndedBy = Literal["itself", "signal", "host", "unknown"]
LOOKUP_SECONDS = 5  # the longest that a command waits for one answer about an image


class RuntimeFailure(Exception):
    """One operation failed. The message is shown to the operator."""


class RuntimeDown(RuntimeFailure):
    """The whole runtime does not answer, so the state of every copy is unknown."""


class CopyRef(NamedTuple):
    """Identifies a copy: the container or process that carries out one assignment."""

    service: str  # the service's key
    slot: int  # the instance's index
    serial: int


class ContainerLink(NamedTuple):
    """A container's address on the cluster network, or else on its bridge to the outside."""

    address: str
    gateway: str
    pid: int  # of its first process, as seen from the runtime's host
    is_local: bool = False  # it is on a local bridge, so the address is not a cluster address


class Observed(NamedTuple):
    """The state of a copy, as its runtime reports it."""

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
    # The target of each volume that the image declares, with its name if the volume is anonymous.
    image_volumes: tuple[tuple[str, str], ...] = ()
    link: ContainerLink | None = None  # while running or paused, if it is on a bridge
    name_server: str = ""  # the first DNS server that it was given, if any


class Reading(NamedTuple):
    """What a copy has used, at one moment."""

    time: float  # by a clock that never jumps
    cpu_seconds: float  # of its latest run
    memory: int | None  # its working set in bytes, if the host counts that
    cost: float = 0.0  # the CPU seconds that reading it took outside the calling thread


class TimedOutput(NamedTuple):
    """Some of a copy's output. It may hold several lines, or a part of one."""

    time: int  # when it was written, in nanoseconds since 1970
    data: bytes


class DnsClient(NamedTuple):
    """What the agent's DNS server knows about a container on a local bridge."""

    group: Group
    # It has its own DNS servers, so the agent answers only for services.
    has_own_servers: bool = False


class NameService(Protocol):
    def serve(
        self, network: str, gateway: str, subnet: str, find_client: Callable[[str], DnsClient]
    ) -> tuple[str, ...]:
        """Answers DNS on a local bridge. `find_client` takes an IP address, and may block.

        Returns the DNS servers that the bridge's containers should use. If there are none, they use
        the Docker daemon's.
        """

    def withdraw(self, network: str) -> None: ...


class Output(NamedTuple):
    data: bytes
    is_stderr: bool = False


class Console(Protocol):
    """A command that is running, with its streams open.

    One thread may read, one may write, and others may call the remaining methods meanwhile.
    """

    def read(self) -> Output | None:
        """Returns None after the last output. The command waits while nobody reads."""

    def write(self, data: bytes) -> None:
        """Blocks while the command does not read, and drops what it will never read."""

    def close_input(self) -> None:
        """Ends the input of a command that has no terminal."""

    def resize(self, terminal: Terminal) -> None: ...

    def signal(self, number: int) -> None: ...

    def wait(self) -> int:
        """Returns the exit code, after the last output. Raises RuntimeFailure if it is unknown."""

    def close(self) -> None:
        """Ends the command if it still runs, and unblocks the other threads.

        Its input is closed last, so that the command never takes a part of it for the whole.
        """


class Runtime(Protocol):
    def observe(self) -> list[Observed]:
        """Returns every copy that exists. It is cheap enough to call each second."""

    def measure(self, copies: Sequence[Observed]) -> dict[CopyRef, Reading]:
        """Reads these running or paused copies, and leaves out any that it cannot read.

        Only one thread calls it, and always with all such copies.
        """

    def prepare(self, task: Task) -> Names:
        """Fetches the task's image as its pull policy says. Returns the build's names, if any."""

    def start(self, ref: CopyRef, task: Task) -> None:
        """Creates the copy if needed, and runs it unless it is running or paused. Never pulls.

        A failure may leave the copy in the state `created`. A copy keeps its secrets after its
        first run, so the task needs their values only for that run. A volume that must exist is
        never created, and one that another cluster created is refused unless it is adopted.
        """

    def image_volumes(self, task: Task) -> list[str]:
        """Returns the normalised paths of the volumes that a prepared task's image declares."""

    def volumes(self) -> list[FoundVolume]:
        """Returns this host's volumes, of any cluster, and the volumes that users have named."""

    def remove_volume(self, app: str, volume: Volume) -> None:
        """Deletes a volume or a disk with its data. It succeeds if there is none."""

    def pause(self, ref: CopyRef) -> None:
        """Pauses the copy. Does nothing if it is not running."""

    def resume(self, ref: CopyRef) -> None:
        """Resumes the copy. Does nothing if it is not paused."""

    def stop(self, ref: CopyRef) -> None:
        """Stops the copy with its own signal and grace period, even if it is paused.

        It succeeds if the copy does not exist.
        """

    def remove(self, ref: CopyRef) -> None:
        """Does what `stop` does, and then deletes everything but the copy's volumes."""

    def execute(self, ref: CopyRef, command: Sequence[str], timeout: float) -> tuple[int, str]:
        """Runs a command in the copy. Returns the exit code and the end of the output.

        A timeout gives the code 124. Raises RuntimeFailure if the copy is not running.
        """

    def open_console(self, ref: CopyRef, request: Exec) -> Console:
        """Starts a command in the copy, by default with the copy's user, folder and variables.

        Raises RuntimeFailure if the copy is not running.
        """

    def take_console(self, ref: CopyRef) -> Console:
        """Returns, only once, the streams of a copy whose task is `attached`, from their start."""

    def address(self, ref: CopyRef, target: int) -> tuple[str, int]:
        """Returns the address and port at which the agent reaches the TCP port `target`."""

    def secrets(self, ref: CopyRef) -> list[bytes]:
        """Returns the secret values that the copy still has, or none if it does not exist."""

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        """Yields the copy's stdout and stderr, over all runs. Following ends when the run ends.

        While following, an empty chunk comes at least every second, so that the reader can stop.
        Failures are raised while iterating, not by the call.
        """

    def timed_logs(
        self, ref: CopyRef, tail: int | None, follow: bool, since: float | None
    ) -> Generator[list[TimedOutput], None, None]:
        """Like `logs`, in batches and with times. It may leave out lines from before `since`."""


class ImageSource(Protocol):
    """Looks up which builds image names stand for. No method changes anything."""

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        """Returns each image's names, which are empty if the host lacks it.

        Raises RuntimeFailure.
        """

    def has(self, images: Sequence[str]) -> dict[str, bool]:
        """Returns whether the host has each image. Unlike `on_host`, it sees apps' built images.

        Raises RuntimeFailure.
        """

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        """Asks each image's registry, using the host's own logins."""
