"""Runs commands in containers, with a time limit that Docker itself does not offer."""

import queue
import secrets
import struct
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from docker import APIClient
from docker.errors import APIError, DockerException, NotFound
from docker.types.daemon import CancellableStream
from requests import Response

from serviced_sched.model.container_options import Hook
from serviced_sched.runtime.common import TIMED_OUT, CommandOutput

_FRAME_HEADER = struct.Struct(">4xL")
_CHUNKS_AHEAD = 64
_POLL_SECONDS = 0.05
MARK = "SERVICED_SCHED_EXEC"
_KILL_MARKED = 'for p in /proc/[0-9]*; do grep -qs "$1" $p/environ && kill -9 ${p#/proc/}; done'


class CommandRunner:
    """Runs a command, and kills it from inside the container if it times out.

    Docker cannot end an exec, so this needs `sh` and `grep` in the image. Without them, the same
    command is not run in that container again until the earlier one has ended.
    """

    def __init__(self) -> None:
        # By container id, and then by command.
        self._timed_out: dict[str, dict[tuple[str, ...], _TimedOutCommand]] = {}

    def run(
        self, api: APIClient, container: str, command: Sequence[str], timeout: float
    ) -> tuple[int, str]:
        deadline = time.monotonic() + timeout
        timed_out = self._timed_out.setdefault(container, {})
        if earlier := timed_out.get(tuple(command)):
            with suppress(NotFound):  # Docker forgets the execs of a run that has ended
                if _exit_code(api, earlier.exec_id, deadline) is None:
                    earlier.kill(api, container)
                    return TIMED_OUT, "not run: the previous attempt timed out and still hangs"
            timed_out.pop(tuple(command), None)

        mark = f"{MARK}={secrets.token_hex(8)}"
        exec_id = api.exec_create(container, list(command), environment=[mark])["Id"]
        output = _read_output(api, exec_id, deadline)
        if (code := _exit_code(api, exec_id, deadline)) is not None:
            return output.exited(code)

        timed_out[tuple(command)] = attempt = _TimedOutCommand(exec_id, mark)
        attempt.kill(api, container)
        return output.timed_out(timeout)

    def forget(self, container: str) -> None:
        self._timed_out.pop(container, None)


def run_hook(api: APIClient, container: str, hook: Hook, timeout: float) -> tuple[int, str]:
    """Runs a hook. It is not killed if it times out, since its container is stopped next."""
    deadline = time.monotonic() + timeout
    exec_id = api.exec_create(
        container,
        list(hook.command),
        privileged=hook.privileged,
        user=hook.user,
        environment=hook.environment,
        workdir=hook.working_dir or None,
    )["Id"]
    output = _read_output(api, exec_id, deadline)
    code = _exit_code(api, exec_id, deadline)
    return output.timed_out(round(timeout)) if code is None else output.exited(code)


def with_heartbeat(
    stream: "CancellableStream[bytes]", interval: float
) -> Generator[bytes, None, None]:
    """Yields the stream's chunks, and an empty chunk after each silent interval.

    So a silent stream does not block its reader. Closing the generator closes the stream.
    """
    chunks: queue.Queue[bytes | Exception | None] = queue.Queue(_CHUNKS_AHEAD)
    is_closed = threading.Event()

    def read() -> None:
        try:
            for chunk in stream:
                chunks.put(chunk)
                if is_closed.is_set():
                    return
            chunks.put(None)
        except Exception as error:
            chunks.put(error)

    threading.Thread(target=read, name="docker-stream", daemon=True).start()
    try:
        while True:
            try:
                item = chunks.get(timeout=interval)
            except queue.Empty:
                item = b""
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        is_closed.set()
        # The SDK raises AttributeError if the reading thread has just closed the socket.
        with suppress(OSError, AttributeError, DockerException):
            stream.close()
        while not chunks.empty():  # unblocks a thread that waits for room in the queue
            chunks.get()


@dataclass
class _TimedOutCommand:
    exec_id: str
    mark: str  # a variable in the environment of the command and of its child processes
    killer_id: str = ""

    def kill(self, api: APIClient, container: str) -> None:
        """Kills the marked processes. A busy host may start them late, so it can be repeated."""
        with suppress(APIError):
            if self.killer_id and api.exec_inspect(self.killer_id)["Running"]:
                return
            command = ["sh", "-c", _KILL_MARKED, "sh", self.mark]
            self.killer_id = api.exec_create(container, command)["Id"]
            api.exec_start(self.killer_id, detach=True)


def _read_output(api: APIClient, exec_id: str, deadline: float) -> CommandOutput:
    # The SDK's exec_start reads the bare socket, and loses output that came with the headers.
    url = f"{api.base_url}/v{api.api_version}/exec/{exec_id}/start"
    timeout = api.timeout + max(0, deadline - time.monotonic())
    response = api.post(url, json={"Detach": False, "Tty": False}, stream=True, timeout=timeout)
    if not response.ok:
        raise APIError("exec was refused", response, response.json().get("message"))
    output = CommandOutput()
    stream = CancellableStream(_read_frames(response), response)
    with closing(with_heartbeat(stream, _POLL_SECONDS)) as chunks:
        for chunk in chunks:
            output.add(chunk)
            if time.monotonic() > deadline:
                break
    return output


def _read_frames(response: Response) -> Iterator[bytes]:
    """Yields the payloads of a response that interleaves stdout and stderr."""
    while len(header := response.raw.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
        (size,) = _FRAME_HEADER.unpack(header)
        yield response.raw.read(size)


def _exit_code(api: APIClient, exec_id: str, deadline: float) -> int | None:
    """Waits for the exit code. Returns None if the command still runs at the deadline."""
    while True:
        code: int | None = api.exec_inspect(exec_id)["ExitCode"]
        if code is not None or time.monotonic() > deadline:
            return code
        time.sleep(_POLL_SECONDS)
