"""The limits, helpers and errors that both runtimes use, so that a service behaves alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from serviced_sched.model.devices import Device
from serviced_sched.model.task import Port, Task
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

LOG_FILE_BYTES = 10 * 1024**2
LOG_FILES = 3
HEARTBEAT_SECONDS = 0.5
HANG_UP_SECONDS = 5.0  # between SIGHUP and SIGKILL, for a command whose client has gone
ALL_IPV4_ADDRESSES = "0.0.0.0"
TIMED_OUT = 124  # the exit code that timeout(1) uses
KILLED = 137  # the exit code after SIGKILL
# The network daemon writes this mark in a container's network namespace once its imports work. The
# kernel setting is free for any use. The mark has one digit, since some shells can read only the
# first byte of a kernel setting.
IMPORTS_MARK_FILE, IMPORTS_MARK = "/proc/sys/net/ipv4/conf/lo/tag", 7

_OUTPUT_BYTES = 4096


class CommandOutput:
    """Keeps the end of a command's output, and builds the result of `Runtime.execute`."""

    def __init__(self) -> None:
        self._tail = b""

    def add(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-_OUTPUT_BYTES:]

    def exited(self, code: int) -> tuple[int, str]:
        return code, self._tail.decode(errors="replace")

    def timed_out(self, timeout: float) -> tuple[int, str]:
        if self._tail and not self._tail.endswith(b"\n"):
            self.add(b"\n")
        self.add(f"timed out after {timeout:g}s".encode())
        return self.exited(TIMED_OUT)


class TaskFile(NamedTuple):
    target: str
    content: bytes
    mode: int
    uid: int
    gid: int


def files_of(task: Task) -> list[TaskFile]:
    """Returns the task's config files and secret files."""
    configs = [TaskFile(c.target, c.content.encode(), c.mode, c.uid, c.gid) for c in task.configs]
    uses = (use for use in task.secrets if use.target)
    return configs + [
        TaskFile(u.target, _secret_value(task, u.source), u.mode, u.uid, u.gid) for u in uses
    ]


def secret_variables(task: Task) -> dict[str, str]:
    variables = {}
    for use in task.secrets:
        if not use.environment:
            continue
        value = _secret_value(task, use.source)
        variables[use.environment] = text = value.decode(errors="replace")
        if "\0" in text or text.encode() != value:
            raise RuntimeFailure(
                f"secret {use.source} is not UTF-8 text, so {use.environment} cannot hold it; "
                "deliver it as a file, or set it again"
            )
    return variables


def _secret_value(task: Task, name: str) -> bytes:
    if name not in task.revealed:
        raise RuntimeFailure(f"the instance has lost secret {name}; restart the service")
    return task.revealed[name]


def is_forwarded(task: Task, port: Port) -> bool:
    """Whether the cluster network forwards the port, so that the runtime must not publish it."""
    return bool(task.attachment and port.ingress and port.published)


def local_address_for(bound: str) -> str:
    """Returns the address at which this host reaches a server that listens on `bound`."""
    return {ALL_IPV4_ADDRESSES: "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(bound, bound)


def driver_id(device: Device) -> str:
    """Returns the id that the device's driver uses: "1" for gpu1. Other ids are unchanged."""
    number = device.id.removeprefix(device.kind)
    return number if number.isdecimal() else device.id


@contextmanager
def failing_to(action: str, kind: type[RuntimeFailure] = RuntimeFailure) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise kind(f"cannot {action}: {error.strerror or error}{where}") from error
    except (ValueError, OverflowError) as error:
        raise kind(f"cannot {action}: {error}") from error


def no_such_copy(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} does not exist on this host")


def not_running(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} is not running")


# The next two messages put their advice first, because the end of a long message is cut off.
def missing_data(what: str, cause: str = "") -> RuntimeFailure:
    why = f", as {cause}" if cause else ""
    return RuntimeFailure(
        f"its data is missing; restore it, or see `volume adopt` and `volume remove`: {what}{why}"
    )


def foreign_data(what: str, cluster: str) -> RuntimeFailure:
    return RuntimeFailure(
        f"its data belongs to another cluster ({cluster}); to use it, run `volume adopt`: {what}"
    )
