"""The agent's end of a connection to a helper, which both runtimes use as their `VolumeAccess`."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime.helper import wire
from serviced_sched.runtime.interface import RuntimeFailure, ToolResult, VolumeAccess

START_SECONDS = 60


class HelperAccess:
    def __init__(
        self, connection: socket.socket, read: Callable[[int], bytes], end: Callable[[], None]
    ) -> None:
        """`read` returns less than it is asked for only at the end. `end` ends the helper."""
        self._connection, self._read, self._end = connection, read, end
        self._sending, self._closing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._tool: _HelperTool | None = None
        connection.settimeout(None)
        self.send(wire.PING)
        threading.Thread(target=self._ping, name="helper-ping", daemon=True).start()

    def run(self, command: Sequence[str]) -> "_HelperTool":
        if self._tool and not self._tool.result:
            raise RuntimeFailure("the volume's last tool has not ended")
        self._tool = _HelperTool(self)
        self.send(wire.RUN, b"\0".join(map(os.fsencode, command)))
        return self._tool

    def close(self) -> None:
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            with suppress(OSError):
                # The method of a TLS socket would take its state away from the reading thread.
                socket.socket.shutdown(self._connection, socket.SHUT_RDWR)
            self._end()

    def send(self, kind: int, data: bytes = b"", tool: "_HelperTool | None" = None) -> None:
        """A failure shows in the next `receive`."""
        with self._sending, suppress(OSError):
            if not (tool and tool.result):  # Its input must not reach the next tool.
                self._connection.sendall(wire.FRAME.pack(kind, len(data)))
                self._connection.sendall(data)

    def receive(self) -> tuple[int, bytes]:
        with suppress(OSError, ValueError):  # Another thread may have closed the stream.
            if len(header := self._read(wire.FRAME.size)) == wire.FRAME.size:
                kind, size = wire.FRAME.unpack(header)
                if len(data := self._read(size)) == size:
                    return kind, data
        raise RuntimeFailure("the helper that had the volume open was ended")

    def _ping(self) -> None:
        while not self._closed.wait(wire.PING_SECONDS):
            self.send(wire.PING)


class _HelperTool:
    def __init__(self, access: HelperAccess) -> None:
        self._access = access
        self.result: ToolResult | None = None

    def read(self) -> bytes:
        if self.result:
            return b""
        kind, data = self._access.receive()
        if kind == wire.DATA:
            return data
        code, _, errors = data.partition(b" ")
        self.result = ToolResult(int(code), errors.decode(errors="replace").strip())
        return b""

    def write(self, data: bytes) -> None:
        if data:
            self._access.send(wire.DATA, data, self)

    def close_input(self) -> None:
        self._access.send(wire.END, tool=self)

    def wait(self) -> ToolResult:
        while not self.result:
            self.read()
        return self.result


def is_ready(read: Callable[[int], bytes]) -> bool:
    """Waits for a new helper's first frame. Returns False if the helper ends instead."""
    with suppress(OSError):
        return read(wire.FRAME.size) == wire.FRAME.pack(wire.READY, 0)
    return False


def measure(access: VolumeAccess) -> DataSize:
    """Closes the access."""
    return DataSize(*_numbers_from(access, "measure"))


def room(access: VolumeAccess) -> int:
    """Closes the access."""
    return _numbers_from(access, "room")[0]


def output_of(access: VolumeAccess, *command: str) -> bytes:
    """Runs a built-in tool that reads no input. Raises RuntimeFailure if it fails."""
    tool = access.run(command)
    output = b"".join(iter(tool.read, b""))
    if (result := tool.wait()).code:
        raise RuntimeFailure(result.errors or f"{command[0]} exited with code {result.code}")
    return output


def _numbers_from(access: VolumeAccess, name: str) -> list[int]:
    with closing(access):
        tool = access.run([name])
        output = b"".join(iter(tool.read, b""))
        if (result := tool.wait()).code:
            raise RuntimeFailure(f"cannot measure the volume: {result.errors}")
        return [int(word) for word in output.split()]
