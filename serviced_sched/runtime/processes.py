"""Lists this machine's processes."""

from collections.abc import Iterator
from contextlib import suppress

import psutil


def all_processes() -> Iterator[psutil.Process]:
    """psutil's own list is cached by process id.

    Once an id has been reused, that list returns the earlier process, which claims to have ended.
    """
    for pid in psutil.pids():
        with suppress(psutil.NoSuchProcess):
            yield psutil.Process(pid)


def command_lines() -> Iterator[tuple[psutil.Process, list[str]]]:
    """Yields each process with its arguments, if those can be read."""
    for process in all_processes():
        try:
            words = process.cmdline()
        except psutil.Error:
            continue
        yield process, words
