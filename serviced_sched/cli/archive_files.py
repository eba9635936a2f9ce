"""Opens the file of `volume export` or `volume import`. The name `-` means a standard stream."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import typer

from serviced_sched.client.compression import looks_like_archive, write_compressed
from serviced_sched.model.errors import BadInput
from serviced_sched.model.tar_stream import BLOCK
from serviced_sched.model.units import format_size

STREAM = "-"
_CLEAR_LINE = "\r\x1b[2K"
_PROGRESS_INTERVAL = 0.5


@contextmanager
def open_to_read(name: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        with _explaining(name, "read"):
            file = sys.stdin.buffer if name == STREAM else stack.enter_context(_open(name, "rb"))
        if file.isatty():
            raise BadInput("name the archive to import, or pipe it in")
        # A thread that waits in a buffered read would keep Python from exiting after an error.
        yield getattr(file, "raw", file)


@contextmanager
def open_to_write(name: str) -> Iterator[IO[bytes]]:
    """A regular file appears, or replaces an earlier archive, only once it is whole and on disk."""
    if name == STREAM or _is_special(name):
        with ExitStack() as stack:
            with _explaining(name, "written"):
                file = (
                    sys.stdout.buffer if name == STREAM else stack.enter_context(_open(name, "ab"))
                )
            if file.isatty():
                raise BadInput("an archive cannot go to a terminal; name a file, or pipe it on")
            yield getattr(file, "raw", file)
        return
    with _explaining(name, "written"):
        path = check_replaceable(name)
        descriptor, draft = tempfile.mkstemp(".partial", f".{path.name[:50]}.", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with write_compressed(file, name) as compressing:
                    yield compressing
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


def check_replaceable(name: str) -> Path:
    """Returns the file that the name stands for, unless it holds something else than an archive."""
    path = Path(os.path.realpath(name))
    if path.is_file():
        with _explaining(name, "read"), path.open("rb") as file:
            if (start := file.read(BLOCK)) and not looks_like_archive(start):
                raise BadInput(f"{name}: exists, and is not an archive; name another file")
    return path


@contextmanager
def show_progress() -> Iterator[Callable[[int], None]]:
    """Provides a function that shows the bytes so far, if standard error is a terminal."""
    is_shown, next_time = sys.stderr.isatty(), time.monotonic() + _PROGRESS_INTERVAL

    def show(size: int) -> None:
        nonlocal next_time
        if is_shown and time.monotonic() >= next_time:
            next_time = time.monotonic() + _PROGRESS_INTERVAL
            typer.echo(f"{_CLEAR_LINE}{format_size(size)} so far", err=True, nl=False)

    try:
        yield show
    finally:
        if is_shown:
            typer.echo(_CLEAR_LINE, err=True, nl=False)


def is_standard_output(name: str) -> bool:
    return name in (STREAM, "/dev/stdout")


def _is_special(name: str) -> bool:
    return is_standard_output(name) or (os.path.exists(name) and not os.path.isfile(name))  # noqa: PTH110, PTH113 (Path can raise PermissionError)


def _open(name: str, mode: str) -> IO[bytes]:
    return Path(name).open(mode, buffering=0)


@contextmanager
def _explaining(name: str, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{name}: cannot be {verb}: {error.strerror}") from None
