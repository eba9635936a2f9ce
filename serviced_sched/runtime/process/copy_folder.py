"""The folder that holds one process's state, through which the agent controls its supervisor.

The supervisor holds a named pipe open for as long as it lives, and only it signals the process. So
a process id that was reused, or that dates from before a reboot, causes no mistake.
"""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from serviced_sched.model.quoted_output import QuotedAction
from serviced_sched.runtime.data_folders import delete_tree
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.process import supervisor
from serviced_sched.runtime.process.launch import Launch, base_environment

_SECRETS_FILE = "secrets.json"
_ANSWER_SECONDS = 30
_CLOCK_SLACK_SECONDS = 2  # the system gives its boot time in whole seconds


class Run(msgspec.Struct, frozen=True):
    """The latest run, as the supervisor recorded it."""

    state: Literal["running", "paused", "exited"]
    session: int = 0
    group: int = 0
    started_at: float | None = None
    finished_at: float | None = None
    exit_code: int | None = None
    stopped: bool = False  # its supervisor was told to stop, as it is when the host shuts down


class CopyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = path / "root"
        self._control = path / "control"

    def read_launch(self) -> Launch | None:
        try:
            content = (self.path / supervisor.LAUNCH_FILE).read_bytes()
            return msgspec.json.decode(content, type=Launch)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def save_launch(self, launch: Launch) -> None:
        self._save_privately(supervisor.LAUNCH_FILE, launch)  # it holds the task's environment

    def read_secrets(self) -> dict[str, bytes]:
        try:
            content = (self.path / _SECRETS_FILE).read_bytes()
            return msgspec.json.decode(content, type=dict[str, bytes])
        except (FileNotFoundError, msgspec.DecodeError):
            return {}

    def save_secrets(self, values: dict[str, bytes]) -> None:
        self._save_privately(_SECRETS_FILE, values)

    def latest_run(self) -> Run | None:
        """Returns None if the process never ran. Kills a process that has lost its supervisor."""
        run = self._recorded_run()
        if run is None or run.state == "exited" or self._is_supervised():
            return run
        if (latest := self._recorded_run()) != run:  # it ended while we looked
            return latest
        _kill_unsupervised(run)
        return Run("exited", started_at=run.started_at)

    def is_live(self) -> bool:
        """Whether the process runs or is paused.

        It first waits for a supervisor to start or exit.
        """
        _wait(lambda: not self._is_supervised() or self._state() != "exited", "answer")
        return self._state() != "exited"

    def spawn_supervisor(self) -> None:
        run = self.latest_run()
        if run != self._recorded_run():
            # The run's end was not recorded, so it would look alive again once the pipe is open.
            (self.path / supervisor.RUN_FILE).write_bytes(msgspec.json.encode(run))
        with suppress(FileExistsError):
            os.mkfifo(self._control, 0o600)
        # The pipe is opened here, so that the copy counts as supervised from the very start.
        with self._control.open("r+b", buffering=0) as control:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", supervisor.__file__, self.path],
                env=base_environment(),
                cwd="/",
                start_new_session=True,
                stdin=control,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        threading.Thread(target=process.wait, name="reap-supervisor", daemon=True).start()
        assert process.stdout
        with process.stdout:
            output = process.stdout.read().decode(errors="replace").strip()
        if self._recorded_run() == run:
            reason = output.rpartition("\n")[2] or "its supervisor died"
            raise RuntimeFailure(f"cannot {QuotedAction.START_PROCESS}: {reason}")

    def pause(self) -> None:
        self._request(supervisor.PAUSE)
        _wait(lambda: self._state() != "running", "pause it")

    def resume(self) -> None:
        self._request(supervisor.RESUME)
        _wait(lambda: self._state() != "paused", "resume it")

    def stop(self) -> None:
        launch = self.read_launch()
        grace = launch.stop_grace_period if launch else 0
        self._request(supervisor.STOP)
        _wait(lambda: not self._is_supervised() and self._state() == "exited", "stop it", grace)

    def delete(self) -> None:
        delete_tree(self.root)  # first, so that the copy keeps its record if this fails
        delete_tree(self.path)

    def _save_privately(self, name: str, value: object) -> None:
        temporary = self.path / f"{name}.new"
        temporary.touch(0o600)
        temporary.write_bytes(msgspec.json.encode(value))
        temporary.replace(self.path / name)

    def _state(self) -> str:
        run = self.latest_run()
        return run.state if run else "exited"

    def _recorded_run(self) -> Run | None:
        try:
            return msgspec.json.decode((self.path / supervisor.RUN_FILE).read_bytes(), type=Run)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:  # cut short by a power failure
            return Run("exited")

    def _is_supervised(self) -> bool:
        return self._request(b"")

    def _request(self, request: bytes) -> bool:
        """Sends a request to the supervisor. Returns False if there is none."""
        try:
            with os.fdopen(os.open(self._control, os.O_WRONLY | os.O_NONBLOCK), "wb") as control:
                control.write(request)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENXIO, errno.EPIPE):
                return False
            raise
        return True


def _wait(condition: Callable[[], bool], action: str, extra_seconds: float = 0) -> None:
    deadline = time.monotonic() + _ANSWER_SECONDS + extra_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeFailure(f"the process's supervisor did not {action} in time")
        time.sleep(0.01)


def _kill_unsupervised(run: Run) -> None:
    """Kills a process whose supervisor has died.

    Nothing reads its output any more, and it would otherwise run beside its replacement.
    """
    if not (run.group and run.started_at and supervisor.signal_group(run.group, 0)):
        return
    if run.started_at < psutil.boot_time():
        return
    with suppress(psutil.NoSuchProcess):  # the group may outlive its leader
        if psutil.Process(run.group).create_time() > run.started_at + _CLOCK_SLACK_SECONDS:
            return
    if any(_is_member(pid, run) for pid in psutil.pids()):
        supervisor.signal_group(run.group, signal.SIGKILL)


def _is_member(pid: int, run: Run) -> bool:
    try:
        return os.getpgid(pid) == run.group and os.getsid(pid) == run.session
    except OSError:
        return False
