"""Serves one agent: runs one tool at a time, and carries that tool's input and output."""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from serviced_sched.runtime.helper import (
    blocks,
    confinement,
    imports,
    kernel,
    measuring,
    rsync_client,
    tree,
    wire,
)

_BUILT_IN: dict[str, Callable[..., None]] = {
    "list": tree.list_tree,
    "measure": measuring.measure,
    "room": tree.room,
    "remove": tree.remove,
    "delete-disk": tree.delete_disk,
    "digest": blocks.digest,
    "diff": blocks.diff,
    "patch": blocks.patch,
    "fingerprint": tree.fingerprint,
    "import-begin": imports.begin,
    "import-commit": imports.commit,
    "import-recover": imports.recover,
}
_ERROR_BYTES = 4096
_LAST_DESCRIPTOR = 1024
_WRITE_BACK_BYTES, _WRITE_BACK_SECONDS = 64 * 1024**2, 0.5


def main(action: str, *arguments: str) -> None:
    """The actions are `modules`, `container ACCESS SOCKET` and `folder ACCESS FOLDER FILE...`."""
    if action == "modules":
        for module in list(sys.modules.values()):
            for attribute in ("__file__", "__cached__"):
                if path := getattr(module, attribute, None):
                    wire.write_all(1, os.fsencode(path) + b"\0")
        return
    access, place, *files = arguments
    writable = access == "write"
    if action == "container":
        streams = _wait_for_agent(place)
    else:
        try:
            confinement.confine(place, files, writable)
        except OSError as error:
            sys.exit(_describe(error))
        streams = 0, 1
        _send(1, wire.READY)
    os.chdir(wire.FOLDER)
    with suppress(EOFError, ConnectionError):
        _Server(*streams, writable).serve()
    os._exit(0)  # The kernel ends every tool with the first process of their namespace.


def _wait_for_agent(path: str) -> tuple[int, int]:
    """Returns Docker's streams, unless the agent can reach this socket, which costs much less."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        _send(1, wire.READY)
        ready = select.select([0, listener.fileno()], [], [], wire.IDLE_SECONDS)[0]
        Path(path).unlink()
        if listener.fileno() not in ready:
            return 0, 1
        descriptor = listener.accept()[0].detach()
    return descriptor, descriptor


class _Server:
    def __init__(self, source: int, sink: int, writable: bool) -> None:
        self._source, self._sink, self._writable = source, sink, writable
        self._input: int | None = None
        self._pump: threading.Thread | None = None
        self._top, self._received = os.open(".", os.O_RDONLY), 0

    def serve(self) -> NoReturn:
        if self._writable:
            threading.Thread(target=self._write_back, daemon=True).start()
        while True:
            kind, size = wire.FRAME.unpack(self._read(wire.FRAME.size))
            if kind == wire.RUN:
                self._start([os.fsdecode(word) for word in self._read(size).split(b"\0")])
            elif kind == wire.END:
                self._close_input()
            elif kind == wire.DATA:
                self._pass_on(size)

    def _write_back(self) -> None:
        """Keeps the disk busy while data arrives, so that little is left to write afterwards."""
        # This descriptor must not be the one on which a tool learns of failed writes.
        folder, written = os.open(".", os.O_RDONLY), 0
        while True:
            time.sleep(_WRITE_BACK_SECONDS)
            if self._received - written >= _WRITE_BACK_BYTES:
                written = self._received
                with suppress(OSError):
                    kernel.sync_file_system(folder)

    def _read_some(self, size: int) -> bytes:
        is_ready = select.select([self._source], [], [], wire.IDLE_SECONDS)[0]
        if not (is_ready and (data := os.read(self._source, size))):
            raise EOFError
        return data

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self._read_some(size - len(data))
        return data

    def _pass_on(self, size: int) -> None:
        while size:
            data = self._read_some(min(size, wire.CHUNK_BYTES))
            size, self._received = size - len(data), self._received + len(data)
            if self._input is not None:
                try:
                    wire.write_all(self._input, data)
                except BrokenPipeError:
                    self._close_input()

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def _start(self, command: list[str]) -> None:
        self._close_input()
        if self._pump:
            self._pump.join()
        stdin, self._input = kernel.large_pipe()
        output, stdout = kernel.large_pipe()
        errors, stderr = os.pipe()
        if not (tool := os.fork()):
            for number, stream in enumerate((stdin, stdout, stderr)):
                os.dup2(stream, number)
            os.dup2(self._top, tree.TOP_DESCRIPTOR)
            os.closerange(tree.TOP_DESCRIPTOR + 1, _LAST_DESCRIPTOR)
            _become(command, self._writable)
        for stream in (stdin, stdout, stderr):
            os.close(stream)
        self._pump = threading.Thread(target=self._report, args=(tool, output, errors))
        self._pump.start()

    def _report(self, tool: int, output: int, errors: int) -> None:
        streams, message = [output, errors], b""
        try:
            while streams:
                for stream in select.select(streams, [], [])[0]:
                    if not (data := os.read(stream, wire.CHUNK_BYTES)):
                        streams.remove(stream)
                        os.close(stream)
                    elif stream == output:
                        _send(self._sink, wire.DATA, data)
                    else:
                        message = (message + data)[:_ERROR_BYTES]
            code = os.waitstatus_to_exitcode(os.waitpid(tool, 0)[1])
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:  # Its orphans have become this process's.
                    pass
            _send(self._sink, wire.EXIT, b"%d %s" % (code if code >= 0 else 128 - code, message))
        except OSError:  # The agent has gone.
            os._exit(1)


def _send(sink: int, kind: int, data: bytes = b"") -> None:
    wire.write_all(sink, wire.FRAME.pack(kind, len(data)))
    wire.write_all(sink, data)


def _become(command: list[str], writable: bool) -> NoReturn:
    try:
        if built_in := _BUILT_IN.get(command[0]):
            os.chroot(".")
            built_in(*command[1:])
            os._exit(0)
        os.close(tree.TOP_DESCRIPTOR)
        if command[0] == "rsync-client":
            command = rsync_client.prepare(command[1:])
        confinement.keep_only(confinement.program_capabilities(writable))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        if not (program := os.environ.get(f"PROGRAM_{command[0]}")):
            raise LookupError(f"{command[0]} is not installed on this host")
        os.execv(program, command)
    except Exception as error:
        wire.write_all(2, os.fsencode(f"{_describe(error)}\n"))
    finally:
        os._exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes):
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    return str(error) or type(error).__name__
