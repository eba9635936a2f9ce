"""Reads a process's log, and runs a command beside the process to collect its output."""

import os
import select
import signal
import subprocess
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

from serviced_sched.runtime.common import HEARTBEAT_SECONDS, CommandOutput
from serviced_sched.runtime.interface import TimedOutput
from serviced_sched.runtime.process.launch import Launch
from serviced_sched.runtime.process.supervisor import (
    TIME_RECORD,
    log_numbers,
    log_path,
    shell_exit_code,
    signal_group,
    spawn_failure,
    times_path,
)

_CHUNK_BYTES = 65536
_FOLLOW_SECONDS = HEARTBEAT_SECONDS / 5
_POLL_SECONDS = 0.01


def read_log(
    folder: Path, tail: int | None, more_may_come: Callable[[], bool]
) -> Generator[bytes, None, None]:
    with closing(_read_chunks(folder, tail, more_may_come)) as chunks:
        yield from (chunk for _, _, chunk in chunks)


def read_timed_log(
    folder: Path, tail: int | None, more_may_come: Callable[[], bool]
) -> Generator[list[TimedOutput], None, None]:
    times = _Times(folder, -1)
    with closing(_read_chunks(folder, tail, more_may_come)) as chunks:
        for number, offset, chunk in chunks:
            if number != times.number:
                times = _Times(folder, number)
            yield times.split(offset, chunk) if chunk else []


class _Times:
    """The times at which the parts of one log file were written."""

    def __init__(self, folder: Path, number: int) -> None:
        self._folder, self.number = folder, number
        self._offsets, self._times = array("q"), array("q")

    def split(self, offset: int, chunk: bytes) -> list[TimedOutput]:
        self._read_new_records()
        offsets, end = self._offsets, offset + len(chunk)
        first, last = bisect_right(offsets, offset), bisect_left(offsets, end)
        bounds = [0, *(each - offset for each in offsets[first:last]), len(chunk)]
        times = [self._time_before(first), *self._times[first:last]]
        return [
            TimedOutput(time, chunk[start:stop])
            for time, (start, stop) in zip(times, pairwise(bounds), strict=True)
        ]

    def _time_before(self, record: int) -> int:
        """A supervisor of version 0.1.0 records no times. Its output gets the latest possible."""
        if self._times:
            return self._times[max(0, record - 1)]
        with suppress(FileNotFoundError):
            return log_path(self._folder, self.number).stat().st_mtime_ns
        return time.time_ns()

    def _read_new_records(self) -> None:
        with suppress(FileNotFoundError), times_path(self._folder, self.number).open("rb") as file:
            file.seek(len(self._offsets) * TIME_RECORD.size)
            data = file.read()
            values = array("q", data[: len(data) - len(data) % TIME_RECORD.size])
            self._offsets += values[::2]
            self._times += values[1::2]


def _read_chunks(
    folder: Path, tail: int | None, more_may_come: Callable[[], bool]
) -> Generator[tuple[int, int, bytes], None, None]:
    """Yields each chunk with the number of its file, and its offset there."""
    number, offset = (0, 0) if tail is None else _start_of_last_lines(folder, tail)
    while True:
        # Both are checked before reading, so that what is written meanwhile is not skipped.
        waiting = more_may_come()
        newer = [other for other in log_numbers(folder) if other > number]
        with suppress(FileNotFoundError), log_path(folder, number).open("rb") as file:
            file.seek(offset)
            while chunk := file.read(_CHUNK_BYTES):
                yield number, offset, chunk
                offset += len(chunk)
        if newer:
            number, offset = newer[0], 0
        elif waiting:
            yield number, offset, b""
            time.sleep(_FOLLOW_SECONDS)
        else:
            return


def _start_of_last_lines(folder: Path, lines: int) -> tuple[int, int]:
    """Returns the number of the log file, and the offset in it, where the last lines begin."""
    at_the_end = True
    for number in reversed(log_numbers(folder)):
        try:
            content = log_path(folder, number).read_bytes()
        except FileNotFoundError:  # rotated away
            break
        if lines == 0:
            return number, len(content)
        position = len(content)
        if at_the_end and content:
            position -= 1  # a final newline starts no line
            at_the_end = False
        while (position := content.rfind(b"\n", 0, position)) >= 0:
            lines -= 1
            if lines == 0:
                return number, position + 1
    return 0, 0


def run_beside(launch: Launch, command: Sequence[str], timeout: float) -> tuple[int, str]:
    """Runs a command with a copy's environment, folder and user, and then kills its children."""
    deadline = time.monotonic() + timeout
    output = CommandOutput()
    account = launch.account
    try:
        process = subprocess.Popen(
            command,
            env=launch.environment,
            cwd=launch.working_dir,
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        code, line = spawn_failure(command[0], error)
        output.add(line)
        return output.exited(code)

    assert process.stdout
    pipe = process.stdout.fileno()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    with process:
        try:
            # The wait ends when the command exits, since a child may keep its output open.
            while time.monotonic() < deadline:
                returncode = process.poll()
                chunk = os.read(pipe, _CHUNK_BYTES) if readable.poll(0) else b""
                output.add(chunk)
                if returncode is not None:
                    return output.exited(shell_exit_code(returncode))
                if not chunk:
                    time.sleep(_POLL_SECONDS)
            return output.timed_out(timeout)
        finally:
            signal_group(process.pid, signal.SIGKILL)
