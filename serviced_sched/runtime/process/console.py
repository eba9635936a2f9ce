"""Runs a command beside a process, with its input and output open to the caller."""

import os
import select
import signal
import subprocess
import termios
import threading
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from serviced_sched.model.debug import Exec
from serviced_sched.model.task import Terminal
from serviced_sched.runtime.common import HANG_UP_SECONDS
from serviced_sched.runtime.interface import Output
from serviced_sched.runtime.process.launch import Launch, account_for
from serviced_sched.runtime.process.supervisor import shell_exit_code, signal_group

_CHUNK_BYTES = 64 * 1024
_POLL_MILLISECONDS = 50
_MOST_IN_PIPES = 2 * 1024**2
# The shell gives the usual message and status for a command that cannot start.
_ON_PIPES = 'exec "$@"'
# The first terminal that a session's leader opens becomes its controlling terminal.
_ON_TERMINAL = 'terminal=$1; shift; exec "$@" <>"$terminal" >&0 2>&0'


class ProcessConsole:
    def __init__(self, launch: Launch, request: Exec) -> None:
        account = account_for(request.user) if request.user else launch.account
        home = {"HOME": account.home} if account and request.user else {}
        # A file is closed only under its lock, so that no thread uses a number that was given away.
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._is_closed, self._left_to_read = False, _MOST_IN_PIPES
        with ExitStack() as ours, ExitStack() as theirs:
            if request.terminal:
                master, device = map(ours.enter_context, _files(os.openpty(), "r+", "r+"))
                os.fchown(device.fileno(), account.uid if account else -1, -1)
                self._input, self._outputs = master, [master]
                self.resize(request.terminal)
                script = [_ON_TERMINAL, "sh", os.ttyname(device.fileno())]
                streams = [device] * 3
            else:
                stdin, stdout, stderr = (_files(os.pipe(), "r", "w") for _ in range(3))
                self._input, *self._outputs = map(
                    ours.enter_context, (stdin[1], stdout[0], stderr[0])
                )
                script = [_ON_PIPES, "sh"]
                streams = list(map(theirs.enter_context, (stdin[0], stdout[1], stderr[1])))
            for file in (self._input, *self._outputs):
                os.set_blocking(file.fileno(), False)
            self._process = subprocess.Popen(
                ("/bin/sh", "-c", *script, *request.command),
                env=launch.environment | home | request.environment,
                cwd=Path(launch.working_dir, request.working_dir),
                user=account.uid if account else None,
                group=account.gid if account else None,
                extra_groups=account.groups if account else None,
                start_new_session=True,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
            )
            self._files = ours.pop_all()
        self._stderr = None if request.terminal else self._outputs[1]

    def read(self) -> Output | None:
        """The output ends with the command, since a child that it left may hold the pipes open."""
        with self._reading:
            while not self._is_closed and self._left_to_read > 0 and self._outputs:
                has_ended = self._process.poll() is not None
                for file in list(self._outputs):
                    data = file.read(_CHUNK_BYTES)
                    if data is None:
                        continue
                    self._outputs.remove(file)
                    if data:
                        self._outputs.append(file)  # The other one goes first next time.
                        self._left_to_read -= len(data) if has_ended else 0
                        return Output(data, file is self._stderr)
                if has_ended:
                    break
                _wait_for(self._outputs, select.POLLIN)
        return None

    def write(self, data: bytes) -> None:
        with self._writing, suppress(OSError):
            while data and not self._is_closed:
                data = data[self._input.write(data) or 0 :]
                if data:
                    _wait_for([self._input], select.POLLOUT)

    def close_input(self) -> None:
        with self._writing:
            self._input.close()

    def resize(self, terminal: Terminal) -> None:
        with suppress(termios.error, ValueError):
            termios.tcsetwinsize(self._input, (terminal.rows, terminal.columns))

    def signal(self, number: int) -> None:
        if self._process.poll() is None:
            signal_group(self._process.pid, number)

    def wait(self) -> int:
        return shell_exit_code(self._process.wait())

    def close(self) -> None:
        self._is_closed = True
        self.signal(signal.SIGHUP)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(HANG_UP_SECONDS)
        self.signal(signal.SIGKILL)
        self._process.wait()
        with self._reading, self._writing:
            self._files.close()


def _files(descriptors: tuple[int, int], *modes: str) -> list[FileIO]:
    return [FileIO(each, mode) for each, mode in zip(descriptors, modes, strict=True)]


def _wait_for(files: list[FileIO], event: int) -> None:
    poll = select.poll()
    for file in files:
        poll.register(file, event)
    poll.poll(_POLL_MILLISECONDS)
