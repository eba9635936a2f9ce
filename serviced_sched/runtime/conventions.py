"""What the runtimes do alike, so that a service behaves the same under either."""

from serviced_sched.model.devices import Device
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

LOG_FILE_BYTES = 10 * 1024**2
LOG_FILES = 3
HEARTBEAT_SECONDS = 0.5
ALL_IPV4_ADDRESSES = "0.0.0.0"
TIMED_OUT = 124  # as timeout(1) has it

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


def driver_id(device: Device) -> str:
    """What the card's driver calls it: gpu1 is "1", and any other id is as it was given."""
    number = device.id.removeprefix(device.kind)
    return number if number.isdecimal() else device.id


def no_such_copy(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} does not exist on this host")


def not_running(ref: CopyRef) -> RuntimeFailure:
    return RuntimeFailure(f"{ref.service}/{ref.slot} is not running")
