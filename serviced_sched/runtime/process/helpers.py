"""Runs a helper in namespaces of its own, with one folder as its volume."""

import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from serviced_sched.runtime.helper_files import COMMAND, helper_files
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.processes import command_lines
from serviced_sched.runtime.volume_access import START_SECONDS, HelperAccess, is_ready

_END_SECONDS = 20
_POLL_SECONDS = 0.01


def open_folder(folder: Path, *, writable: bool) -> HelperAccess:
    files, access = helper_files(), "write" if writable else "read"
    connection, theirs = socket.socketpair()
    with theirs, tempfile.TemporaryFile() as errors:
        helper = subprocess.Popen(
            [*COMMAND, "folder", access, folder, *files.paths],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=errors,
            env=files.environment,
            cwd="/",
            start_new_session=True,
        )
        theirs.close()
        stream = connection.makefile("rb")

        def end() -> None:
            helper.terminate()
            with suppress(subprocess.TimeoutExpired):
                helper.wait(_END_SECONDS)
            stream.close()
            connection.close()

        connection.settimeout(START_SECONDS)
        if is_ready(stream.read):
            return HelperAccess(connection, stream.read, end)
        end()
        errors.seek(0)
        reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise RuntimeFailure(
        f"cannot confine a helper to {folder} ({reason}); that needs Linux 5.8, and root or "
        "permission to create user namespaces"
    )


def end_helpers(folder: Path) -> None:
    """Returns once no helper, of this agent or an earlier one, has the folder open."""
    wanted = [[COMMAND[-1], "folder", access, str(folder)] for access in ("read", "write")]
    start = len(COMMAND) - 1
    helpers = [each for each, words in command_lines() if words[start : start + 4] in wanted]
    # A helper's outer process kills the inner one on SIGTERM, and exits after the last tool.
    for process in helpers:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _END_SECONDS
    while any(map(_is_alive, helpers)):
        if time.monotonic() > deadline:
            raise RuntimeFailure("a tool that has the volume open does not end; check the disk")
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
