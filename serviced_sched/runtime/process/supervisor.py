"""Runs one process, keeps its log and records how it ended, whether or not an agent is running.

It is started as `python -I -S supervisor.py FOLDER` in a session of its own, so it may import only
the standard library. It takes requests from the named pipe on its stdin, and closes its stdout once
it has recorded the run.
"""

import ctypes
import json
import os
import select
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

LAUNCH_FILE = "launch.json"
RUN_FILE = "run.json"
PAUSE, RESUME, STOP = b"p", b"r", b"s"
TIME_RECORD = struct.Struct("=qq")  # an offset in a log file, and when it was reached, in ns

_NEXT_RUN_FILE, _FINAL_RUN_FILE = f"{RUN_FILE}.new", f"{RUN_FILE}.last"
_RUN_FILE_BYTES = 512
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_CHUNK_BYTES = 65536
_POLL_SECONDS = 0.02
_TIME_STEP = 10**6  # Output within this many nanoseconds shares one record.
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def log_path(folder: Path, number: int) -> Path:
    return folder / f"output.{number}.log"


def times_path(folder: Path, number: int) -> Path:
    return folder / f"output.{number}.times"


def log_numbers(folder: Path) -> list[int]:
    """Returns the log files' numbers, oldest first. A file keeps its number when logs rotate."""
    return sorted(int(path.name.split(".")[1]) for path in folder.glob("output.*.log"))


def shell_exit_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def spawn_failure(program: str, error: OSError) -> tuple[int, bytes]:
    """Returns the exit code and the message that a shell would give."""
    line = f"cannot run {error.filename or program}: {error.strerror}\n"
    return 127 if isinstance(error, FileNotFoundError) else 126, os.fsencode(line)


def signal_group(group: int, number: int) -> bool:
    """Returns False if the group has no process left. macOS denies permission for only zombies."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class _Log:
    def __init__(self, folder: Path, file_bytes: int, files: int) -> None:
        self._folder, self._file_bytes, self._files = folder, file_bytes, files
        self._number = max(log_numbers(folder), default=0)
        self._last_time = 0

    def write(self, chunk: bytes) -> None:
        with suppress(OSError):  # a full disk loses output, but must not stop the service
            with log_path(self._folder, self._number).open("ab") as file:
                if file.tell() < self._file_bytes and self._record_time(file.tell()):
                    file.write(chunk)
                    return
            self._number += 1
            self._last_time = 0
            for path_of in (log_path, times_path):
                path_of(self._folder, self._number - self._files).unlink(missing_ok=True)
            self._record_time(0)
            log_path(self._folder, self._number).write_bytes(chunk)

    def _record_time(self, offset: int) -> bool:
        """Returns False if the file of times is full. A time is written before its output."""
        if 0 <= (now := time.time_ns()) - self._last_time < _TIME_STEP:
            return True
        with times_path(self._folder, self._number).open("ab") as file:
            if file.tell() >= self._file_bytes:
                return False
            file.write(TIME_RECORD.pack(offset, now))
        self._last_time = now
        return True


class _Supervisor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._launch = json.loads((folder / LAUNCH_FILE).read_bytes())
        self._log = _Log(folder, self._launch["log_file_bytes"], self._launch["log_files"])
        self._run: dict[str, object] = {"session": os.getpid()}
        self._exit_code: int | None = None
        self._kill_at: float | None = None
        self._signals = _signal_pipe()
        # The supervisor keeps the writing end open too, so that reading never hits end of file.
        self._output, self._output_writer = os.pipe()
        os.set_blocking(self._output, False)

    def supervise(self) -> None:
        _adopt_orphans()
        umask = os.umask(0o077)
        # The space is reserved first, so that the run is recorded even if the disk fills up.
        for temporary in (_NEXT_RUN_FILE, _FINAL_RUN_FILE):
            (self._folder / temporary).write_bytes(bytes(_RUN_FILE_BYTES))
        try:
            process = self._spawn(umask)
        except OSError as error:
            self._exit_code, line = spawn_failure(self._launch["argv"][0], error)
            self._log.write(line)
            self._run["started_at"] = time.time()
        else:
            try:
                self._record(state="running", group=process.pid, started_at=time.time())
                _detach_output()
                self._serve(process.pid)
            finally:
                self._kill_all(process.pid)
        self._run["stopped"] = self._kill_at is not None
        self._record(
            _FINAL_RUN_FILE, state="exited", exit_code=self._exit_code, finished_at=time.time()
        )

    def _spawn(self, umask: int) -> "subprocess.Popen[bytes]":
        account = self._launch["account"] or {}
        return subprocess.Popen(
            self._launch["argv"],
            env=self._launch["environment"],
            cwd=self._launch["working_dir"],
            user=account.get("uid"),
            group=account.get("gid"),
            extra_groups=account.get("groups"),
            umask=umask,
            process_group=0,
            stdin=subprocess.DEVNULL,
            stdout=self._output_writer,
            stderr=subprocess.STDOUT,
        )

    def _serve(self, group: int) -> None:
        while not self._is_over(group):
            timeout = None if self._kill_at is None else _POLL_SECONDS
            ready, _, _ = select.select([self._output, self._signals, _STDIN], [], [], timeout)
            if self._output in ready:
                self._log.write(os.read(self._output, _CHUNK_BYTES))
            if _STDIN in ready:
                self._handle_request(os.read(_STDIN, 1), group)
            if self._signals in ready:
                if set(os.read(self._signals, _CHUNK_BYTES)).intersection(_STOP_SIGNALS):
                    self._handle_request(STOP, group)
                self._reap(group)

    def _is_over(self, group: int) -> bool:
        if self._kill_at is None:
            return self._exit_code is not None
        # The whole group gets the grace period, as a wrapping shell dies before the real server.
        ended = self._exit_code is not None and not signal_group(group, 0)
        return ended or time.monotonic() > self._kill_at

    def _handle_request(self, request: bytes, group: int) -> None:
        if self._kill_at is not None:
            return
        if request == STOP:
            self._kill_at = time.monotonic() + self._launch["stop_grace_period"]
            signal_group(group, self._launch["stop_signal"])
        signal_group(group, signal.SIGSTOP if request == PAUSE else signal.SIGCONT)
        with suppress(OSError):
            self._record(state="paused" if request == PAUSE else "running")

    def _reap(self, main: int) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == main:
                    self._exit_code = shell_exit_code(os.waitstatus_to_exitcode(child[1]))

    def _kill_all(self, group: int) -> None:
        signal_group(group, signal.SIGKILL)
        if self._exit_code is None:
            os.kill(group, signal.SIGKILL)  # in case it has left its own group
            self._exit_code = shell_exit_code(os.waitstatus_to_exitcode(os.waitpid(group, 0)[1]))
        while [child for child in _children() if _kill(child)]:
            os.wait()
        with suppress(BlockingIOError):
            for _ in range(16):  # the most that a pipe holds
                self._log.write(os.read(self._output, _CHUNK_BYTES))

    def _record(self, temporary_name: str = _NEXT_RUN_FILE, **changes: object) -> None:
        self._run.update(changes)
        temporary = self._folder / temporary_name
        temporary.touch()
        with temporary.open("r+") as file:  # truncating it would free its reserved space
            file.write(json.dumps(self._run).ljust(_RUN_FILE_BYTES))
        temporary.replace(self._folder / RUN_FILE)


def _signal_pipe() -> int:
    """Returns a pipe that receives signal numbers.

    Handling a signal also keeps the process from inheriting an agent's choice to ignore it.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _adopt_orphans() -> None:
    """Becomes the parent of orphaned descendants, so that all of them can be killed and reaped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> list[int]:
    """Returns the supervisor's child processes, or none on a system without /proc."""
    children = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            _state, parent, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(entry.name))
    return children


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # it now runs as another user
        return False
    return True


def _detach_output() -> None:
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, _STDOUT)
    os.dup2(devnull, _STDERR)


if __name__ == "__main__":
    _Supervisor(Path(sys.argv[1])).supervise()
