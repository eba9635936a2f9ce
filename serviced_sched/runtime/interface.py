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
from serviced_sched.model.pressure import Supply
from serviced_sched.model.report import Endpoint
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import HealthCheck, Task, Terminal, Volume
from serviced_sched.model.transfer import DataSize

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
    cache: int = 0  # the part of `memory` that is cached files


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


class ToolResult(NamedTuple):
    code: int
    errors: str  # the start of what it wrote to stderr


class Tool(Protocol):
    """A program that is running in a volume. One thread may read while another writes."""

    def read(self) -> bytes:
        """Returns some output, or b"" after the last. Raises RuntimeFailure if the access ends."""

    def write(self, data: bytes) -> None:
        """Blocks while the tool does not read, and drops what it will never read."""

    def close_input(self) -> None: ...

    def wait(self) -> ToolResult:
        """Drops any output that is still to come. Only the reading thread may call it."""


class VolumeAccess(Protocol):
    """Runs tools, one at a time, which can reach the files of one volume and no others."""

    def run(self, command: Sequence[str]) -> Tool:
        """Starts `rsync`, `tar` or one of the helper's built-in tools, in the top folder."""

    def close(self) -> None:
        """Kills a tool that still runs, and unblocks the other threads. Any thread may call it."""


class VolumeStore(Protocol):
    """A runtime's local volumes and disks, as places whose contents can be copied.

    Each `volume` is a mount as `locate_mount` returns it. A failure raises RuntimeFailure.
    """

    def copy_problem(self) -> str:
        """Returns why this host can neither send nor receive data, or "". It is cheap."""

    def free_space(self) -> int | None:
        """Returns the bytes left for new volumes, or None if that is not cheap to find out."""

    def exists(self, app: str, volume: Volume) -> bool:
        """Returns whether anything is there, whoever created it."""

    def create(self, app: str, volume: Volume) -> None:
        """Creates an empty volume or disk of this cluster, unless it exists."""

    def measure(self, app: str, volume: Volume) -> DataSize:
        """Looks at every file, so it may take minutes."""

    def room(self, app: str, volume: Volume) -> int:
        """Returns the bytes left on the file system of an existing volume."""

    def running_users(self, app: str, volume: Volume) -> list[str]:
        """Returns the names of the running or paused containers that mount it, whoever owns them.

        Those of `open` are left out.
        """

    def read_lock(self, app: str, volume: Volume) -> int:
        """Returns the volume's lock, or 0. It is cheap, since each start asks."""

    def write_lock(self, app: str, volume: Volume, lock: int) -> None:
        """Stores a number beside the volume, which need not exist. 0 deletes the number.

        It outlives the agent, its data folder and a power cut, and is never part of the contents.
        A change is atomic: after a crash `read_lock` gives the old number or the new one.
        """

    def open(self, app: str, volume: Volume, *, writable: bool) -> VolumeAccess:
        """Gives access to an existing volume, whatever its lock. The access ends with the agent."""

    def end_access(self, app: str, volume: Volume) -> None:
        """Ends each copying tool that has the volume open, even one of an earlier agent."""


class Runtime(Protocol):
    @property
    def data(self) -> VolumeStore: ...

    def observe(self) -> list[Observed]:
        """Returns every copy that exists. It is cheap enough to call each second."""

    def measure(self, copies: Sequence[Observed]) -> dict[CopyRef, Reading]:
        """Reads these running or paused copies, and leaves out any that it cannot read.

        Only one thread calls it, and always with all such copies.
        """

    def supplies(self) -> list[Supply]:
        """Returns the memory and disks that all its copies share, as far as the agent sees them.

        It never fails, and is cheap enough to call each second. It is not called during `measure`.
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
