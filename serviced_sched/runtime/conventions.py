"""What the runtimes do alike, so that a service behaves the same under either."""

from typing import NamedTuple

from serviced_sched.model.devices import Device
from serviced_sched.model.task import Port, Task
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

LOG_FILE_BYTES = 10 * 1024**2
LOG_FILES = 3
HEARTBEAT_SECONDS = 0.5
ALL_IPV4_ADDRESSES = "0.0.0.0"
TIMED_OUT = 124  # as timeout(1) has it
KILLED = 137  # the exit code after SIGKILL
# Set in a container's network namespace once its imports work. The kernel keeps this number for
# anyone's use. It has one digit, since some shells can read only a kernel setting's first byte.
IMPORTS_MARK_FILE, IMPORTS_MARK = "/proc/sys/net/ipv4/conf/lo/tag", 7

_OUTPUT_BYTES = 4096


class CommandOutput:
    """The end of what a command printed, and the result that `execute` makes of it."""

    def __init__(self) -> None:
        self._end = b""

    def add(self, chunk: bytes) -> None:
        self._end = (self._end + chunk)[-_OUTPUT_BYTES:]

    def exited(self, code: int) -> tuple[int, str]:
        return code, self._end.decode(errors="replace")

    def timed_out(self, timeout: float) -> tuple[int, str]:
        if self._end and not self._end.endswith(b"\n"):
            self.add(b"\n")
        self.add(f"timed out after {timeout:g}s".encode())
        return self.exited(TIMED_OUT)


class File(NamedTuple):
    target: str
    content: bytes
    mode: int
    uid: int
    gid: int


def files_of(task: Task) -> list[File]:
    """Its config files and its secrets' files."""
    configs = [File(c.target, c.content.encode(), c.mode, c.uid, c.gid) for c in task.configs]
    uses = (use for use in task.secrets if use.target)
    return configs + [File(u.target, _revealed(task, u.source), u.mode, u.uid, u.gid) for u in uses]


def secret_variables(task: Task) -> dict[str, str]:
    variables = {}
    for use in (use for use in task.secrets if use.environment):
        value = _revealed(task, use.source)
        variables[use.environment] = text = value.decode(errors="replace")
        if "\0" in text or text.encode() != value:
            raise RuntimeFailure(
                f"secret {use.source} is not UTF-8 text, so {use.environment} cannot hold it; "
                "deliver it as a file, or set it again"
            )
    return variables


def _revealed(task: Task, name: str) -> bytes:
    if name not in task.revealed:
        raise RuntimeFailure(f"the copy has lost secret {name}; restart the service")
    return task.revealed[name]


def is_forwarded(task: Task, port: Port) -> bool:
    """Whether the cluster network brings the port's traffic, so that no runtime publishes it."""
    return bool(task.attachment and port.ingress and port.published)


def reachable(bound: str) -> str:
    """Where this host reaches what listens on that address."""
    return {ALL_IPV4_ADDRESSES: "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(bound, bound)


def driver_id(device: Device) -> str:
    """What the card's driver calls it: gpu1 is "1", and any other id is as it was given."""
    number = device.id.removeprefix(device.kind)
    return number if number.isdecimal() else device.id


def no_such_copy(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} does not exist on this host")


def not_running(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} is not running")


# The advice comes first in these, as a long name at the end may be cut off.
def missing_data(what: str, cause: str = "") -> RuntimeFailure:
    why = f", as {cause}" if cause else ""
    return RuntimeFailure(
        f"its data is missing; restore it, or see `volume adopt` and `volume remove`: {what}{why}"
    )


def foreign_data(what: str, cluster: str) -> RuntimeFailure:
    return RuntimeFailure(
        f"its data belongs to another cluster ({cluster}); to use it, run `volume adopt`: {what}"
    )
