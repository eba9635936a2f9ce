"""Connects to the input and output of a command in a container."""

import os
import secrets
import signal
import socket
import struct
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound
from requests import Response

from serviced_sched.model.debug import Exec
from serviced_sched.model.task import Task, Terminal
from serviced_sched.runtime.common import HANG_UP_SECONDS
from serviced_sched.runtime.docker.container import Document, console_size
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.exec import MARK
from serviced_sched.runtime.interface import CopyRef, Output, RuntimeFailure

FRAME_HEADER = struct.Struct(">B3xL")
STDERR = 2
_READ_AHEAD = 256 * 1024
_HELD_BY_DOCKER = 4 * 1024**2  # more than the daemon's and the kernel's buffers together
_MAX_READ_AHEAD = 128 * 1024**2
_EXIT_CHECK_INTERVAL = 0.2
_EXIT_CHECK_TIMEOUT = 0.5
_POLL_SECONDS = 0.02
_STATUS_WAIT = 30
UPGRADE = {"Connection": "Upgrade", "Upgrade": "tcp"}
# An exec leads a process group, and the signal goes to all of that group.
_SIGNAL_MARKED = (
    'for p in /proc/[0-9]*; do grep -qs "$1" $p/environ && kill -$2 -${p#/proc/} && break; done'
)


class AttachedConsole(ABC):
    """The streams of one connection that Docker has taken over from HTTP.

    Docker waits only two seconds for the last output of a command that has ended, and then drops
    it with no error. So a thread reads ahead: a little while the command runs, which slows it to
    its reader's pace, and all the rest as soon as it ends.
    """

    def __init__(self, engine: Engine, response: Response, has_terminal: bool) -> None:
        self._engine, self._response, self._has_terminal = engine, response, has_terminal
        # The SDK gives only the bare socket, which lacks the output that came with the headers.
        raw: Any = response.raw
        self._source: BufferedReader = raw._fp.fp
        self._socket: socket.socket = raw._fp.fp.raw._sock
        self._socket.settimeout(None)
        self._changed = threading.Condition()
        self._output: deque[Output] = deque()
        self._unread, self._read_ahead, self._next_check = 0, _READ_AHEAD, 0.0
        self._has_ended = self._is_closed = False
        self._failure: RuntimeFailure | None = None
        self._reader = threading.Thread(target=self._read_all, name="docker-console", daemon=True)

    @abstractmethod
    def _is_running(self, api: APIClient) -> bool: ...

    @abstractmethod
    def _hang_up(self) -> None:
        """Ends the command, if it still runs."""

    def read(self) -> Output | None:
        with self._changed:
            self._changed.wait_for(lambda: self._output or self._has_ended)
            if not self._output:
                if self._failure:
                    raise self._failure
                return None
            is_stderr, pieces, size = self._output[0].is_stderr, list[bytes](), 0
            while self._output and self._output[0].is_stderr == is_stderr:
                if size and size + len(self._output[0].data) > _READ_AHEAD:
                    break
                pieces.append(self._output.popleft().data)
                size += len(pieces[-1])
            self._unread -= size
            self._read_ahead = max(_READ_AHEAD, self._read_ahead - size)
            self._changed.notify_all()
        return Output(b"".join(pieces), is_stderr)

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(data)

    def close_input(self) -> None:
        self._shut_down(socket.SHUT_WR)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        with suppress(RuntimeFailure):
            self._hang_up()
        self._shut_down(socket.SHUT_RDWR)
        self._reader.join()
        self._response.close()

    def _shut_down(self, how: int) -> None:
        with suppress(OSError):
            # The method of a TLS socket would take its state away from the reading thread.
            socket.socket.shutdown(self._socket, how)

    def _read_all(self) -> None:
        try:
            for batch in self._read_batches():
                with self._changed:
                    if not self._is_closed:
                        self._output += batch
                        self._unread += sum(len(output.data) for output in batch)
                        self._changed.notify_all()
                self._wait_for_room()
        except ConnectionResetError:
            pass  # The command has left some of its input unread. All its output came first.
        except (OSError, EOFError):
            self._failure = RuntimeFailure("Docker broke off the command's output")
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _read_batches(self) -> Iterator[list[Output]]:
        """Yields all that has arrived at once, since each read lets another thread take over."""
        pending = bytearray()
        while data := self._source.read1(_READ_AHEAD):
            if self._has_terminal:
                yield [Output(data)]
            else:
                pending += data
                yield _take_frames(pending)
        if pending:
            raise EOFError

    def _wait_for_room(self) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(
                    lambda: self._is_closed or self._unread < self._read_ahead,
                    self._next_check - time.monotonic(),
                ):
                    return
            if self._may_have_ended():
                with self._changed:
                    self._read_ahead = min(self._unread + _HELD_BY_DOCKER, _MAX_READ_AHEAD)
            self._next_check = time.monotonic() + _EXIT_CHECK_INTERVAL

    def _may_have_ended(self) -> bool:
        """Docker does not answer about a command while it waits for that command's last output."""
        try:
            with self._engine.session("inspect the command", _EXIT_CHECK_TIMEOUT) as api:
                return not self._is_running(api)
        except RuntimeFailure:
            return True


class ExecConsole(AttachedConsole):
    """A further command in a container that is running."""

    def __init__(self, engine: Engine, api: APIClient, container: str, request: Exec) -> None:
        self._container, self._user = container, request.user
        self._mark = f"{MARK}={secrets.token_hex(8)}"
        self._id: str = api.exec_create(
            container,
            list(request.command),
            stdin=True,
            tty=bool(request.terminal),
            user=request.user,
            environment=[*map("=".join, request.environment.items()), self._mark],
            workdir=request.working_dir or None,
        )["Id"]
        body = {"Tty": bool(request.terminal)} | console_size(request.terminal)
        response = post_stream(api, f"/exec/{self._id}/start", json=body, headers=UPGRADE)
        super().__init__(engine, response, bool(request.terminal))
        self._reader.start()
        try:
            self._pid = self._wait_until_started(api)
        except BaseException:
            self._shut_down(socket.SHUT_RDWR)
            raise
        if request.terminal:  # Docker before version 23 takes no size at the start.
            self.resize(request.terminal)

    def read(self) -> Output | None:
        """Docker writes why it could not start a command to stdout, which may be a data file."""
        output = super().read()
        return output._replace(is_stderr=True) if output and not self._pid else output

    def resize(self, terminal: Terminal) -> None:
        with suppress(RuntimeFailure), self._engine.session("resize the terminal") as api:
            api.exec_resize(self._id, terminal.rows, terminal.columns)

    def signal(self, number: int) -> None:
        """Docker cannot signal an exec.

        An agent that is root on the host does it itself. Any other needs `sh` and `grep` in the
        image.
        """
        with suppress(RuntimeFailure), self._engine.session("signal the command") as api:
            if not (self._pid and self._is_running(api)):
                return
            with suppress(OSError):
                # The id is another process's if the agent does not see the host's processes.
                if self._container in Path(f"/proc/{self._pid}/cgroup").read_text():
                    os.killpg(self._pid, number)
                    return
            command = ["sh", "-c", _SIGNAL_MARKED, "sh", self._mark, str(int(number))]
            sender = api.exec_create(self._container, command, user=self._user)
            api.exec_start(sender["Id"], detach=True)

    def wait(self) -> int:
        with self._engine.session("find out how the command ended") as api, suppress(NotFound):
            if (code := self._exit_code(api, _STATUS_WAIT)) is not None:
                return code
        raise RuntimeFailure(
            "Docker does not know how the command ended; its container may be gone"
        )

    def _is_running(self, api: APIClient) -> bool:
        return api.exec_inspect(self._id)["ExitCode"] is None

    def _hang_up(self) -> None:
        for number in (signal.SIGHUP, signal.SIGKILL):
            self.signal(number)
            with self._engine.session("end the command") as api:
                if self._exit_code(api, HANG_UP_SECONDS) is not None:
                    return

    def _wait_until_started(self, api: APIClient) -> int:
        """Returns the id of the command's process on the host, or 0 if it could not start."""
        deadline = time.monotonic() + api.timeout
        while time.monotonic() < deadline:
            state = api.exec_inspect(self._id)
            if state["Pid"] or state["ExitCode"] is not None:
                return int(state["Pid"])
            time.sleep(_POLL_SECONDS)
        raise RuntimeFailure("Docker did not start the command in time")

    def _exit_code(self, api: APIClient, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (code := api.exec_inspect(self._id)["ExitCode"]) is None:
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return int(code)


class ContainerConsole(AttachedConsole):
    """A container's own command. It is attached before the container starts, so nothing is lost."""

    def __init__(self, engine: Engine, api: APIClient, container: Document) -> None:
        self._id: str = container["Id"]
        streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1)
        path = f"/containers/{self._id}/attach"
        response = post_stream(api, path, params=streams, headers=UPGRADE)
        super().__init__(engine, response, container["Config"]["Tty"])
        self._reader.start()

    def resize(self, terminal: Terminal) -> None:
        with suppress(RuntimeFailure), self._engine.session("resize the terminal") as api:
            api.resize(self._id, terminal.rows, terminal.columns)

    def signal(self, number: int) -> None:
        with suppress(RuntimeFailure), self._engine.session("signal the container") as api:
            api.kill(self._id, int(number))

    def wait(self) -> int:
        with self._engine.session("find out how the container ended") as api:
            return int(api.wait(self._id, timeout=_STATUS_WAIT)["StatusCode"])

    def _is_running(self, api: APIClient) -> bool:
        return bool(api.inspect_container(self._id)["State"]["Running"])

    def _hang_up(self) -> None:
        with self._engine.session("stop the container") as api:
            container = api.inspect_container(self._id)
            if container["State"]["Running"]:
                api.stop(self._id, timeout=container["Config"].get("StopTimeout"))


class WaitingConsoles:
    """Keeps the streams of each one-off container from its start until its session takes them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._consoles: dict[CopyRef, ContainerConsole] = {}

    def start(self, api: APIClient, ref: CopyRef, task: Task, container: Document) -> None:
        """Starts any container, and first attaches to it if its task asks for that."""
        if not task.attached:
            api.start(container["Id"])
            return
        console = self._consoles[ref] = ContainerConsole(self._engine, api, container)
        try:
            api.start(container["Id"])
        except BaseException:
            self.forget(ref)
            raise
        if task.terminal:
            console.resize(task.terminal)

    def take(self, ref: CopyRef) -> ContainerConsole:
        if not (console := self._consoles.pop(ref, None)):
            raise RuntimeFailure(
                f"the output of {ref.service} was lost, as the agent has restarted"
            )
        return console

    def forget(self, ref: CopyRef) -> None:
        if console := self._consoles.pop(ref, None):
            console.close()


def _take_frames(pending: bytearray) -> list[Output]:
    """Removes the whole frames from the start of `pending`, and returns their data."""
    frames = []
    while len(pending) >= FRAME_HEADER.size:
        kind, size = FRAME_HEADER.unpack_from(pending)
        if len(pending) < (end := FRAME_HEADER.size + size):
            break
        frames.append(Output(bytes(pending[FRAME_HEADER.size : end]), kind == STDERR))
        del pending[:end]
    return frames


def post_stream(api: APIClient, path: str, **options: Any) -> Response:
    """Returns Docker's answer, with its body unread."""
    response = api.post(f"{api.base_url}/v{api.api_version}{path}", stream=True, **options)
    if not response.ok:
        raise APIError("the request was refused", response, response.text.strip())
    return response
