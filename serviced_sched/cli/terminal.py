"""Connects this process's standard streams, terminal and signals to a remote command."""

import asyncio
import fcntl
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import FileIO
from typing import Any, BinaryIO, TextIO

from serviced_sched.cli.output import print_message
from serviced_sched.client import Client
from serviced_sched.client.debug import Session, Streams, open_session
from serviced_sched.client.debug_link import CHUNK_BYTES, first_of
from serviced_sched.model import debug
from serviced_sched.model.task import Terminal

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_USUAL_SIZE = Terminal(24, 80)


def has_terminal() -> bool:
    """A terminal merges stdout and stderr and rewrites line ends, so a redirection rules it out."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream and stream.isatty() for stream in streams) and not _is_in_background()


def terminal_size() -> Terminal:
    for stream in filter(None, (sys.stdout, sys.stdin, sys.stderr)):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(stream.fileno())
            if rows and columns:
                return Terminal(rows, columns)
    return _USUAL_SIZE


def run_attached(client: Client, request: debug.Exec | debug.Run, *, takes_input: bool) -> int:
    """Runs the command on this process's streams, and returns the status to exit with."""
    takes_input = takes_input and sys.stdin is not None and not _is_in_background()
    streams = Streams(
        partial(_read, _unbuffered(sys.stdin)) if takes_input else lambda _: b"",
        partial(_write, _unbuffered(sys.stdout)),
        partial(_write, _unbuffered(sys.stderr)),
    )
    for stream in (sys.stdin, sys.stdout) if takes_input else (sys.stdout,):
        _enlarge_pipe(stream)
    is_raw = bool(request.terminal) and takes_input and sys.stdin.isatty()

    async def run() -> int:
        session: Session | None = None

        async def attach() -> int:
            nonlocal session
            async with open_session(client, request, _note_wait) as session:
                with _raw_mode() if is_raw else ExitStack():
                    return await session.run_command(streams, has_terminal=bool(request.terminal))

        async def follow_signals() -> int:
            """Passes on one Ctrl-C. Any further one, like other signals, ends the session."""
            was_interrupted = False
            while True:
                number = await signals.get()
                if number == signal.SIGWINCH:
                    if session and request.terminal:
                        await session.link.send(debug.Resize(terminal_size()))
                elif number == signal.SIGINT and session and not was_interrupted:
                    was_interrupted = True
                    await session.link.send(debug.Signal("SIGINT"))
                else:
                    return 128 + number

        signals = _catch(*_ENDING_SIGNALS, signal.SIGWINCH)
        return await first_of(attach(), follow_signals())

    return asyncio.run(run())


def _note_wait(reason: str) -> None:
    print_message("note", f"waiting: {reason}")


async def wait_for_ending_signal() -> None:
    await _catch(*_ENDING_SIGNALS).get()


def _catch(*numbers: int) -> asyncio.Queue[int]:
    """Leaves alone the signals that are ignored, as under `nohup`."""
    caught: asyncio.Queue[int] = asyncio.Queue()
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, caught.put_nowait, number)
    return caught


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Leaves echo, line editing and Ctrl-C to the remote terminal. What was typed ahead is kept."""
    usual = termios.tcgetattr(sys.stdin)
    try:
        tty.setraw(sys.stdin, termios.TCSANOW)
        yield
    finally:
        with suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _is_in_background() -> bool:
    """Returns whether reading standard input would make the shell suspend this process."""
    with suppress(OSError):
        return sys.stdin is not None and os.tcgetpgrp(sys.stdin.fileno()) != os.getpgrp()
    return False


def _enlarge_pipe(stream: TextIO | Any) -> None:
    """A pipe usually holds 64 KiB, and each piece that is read from it costs a message."""
    with suppress(OSError, AttributeError):  # It may be no pipe, and only Linux can do this.
        fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, 2 * CHUNK_BYTES)


def _unbuffered(stream: TextIO | Any) -> BinaryIO:
    """A thread that waits in a buffered file holds its lock, and the exit would then fail."""
    if stream is None:
        return FileIO(os.devnull, "w")
    file: BinaryIO = getattr(stream.buffer, "raw", stream.buffer)
    return file


# Another program may have left a stream in non-blocking mode, where None means "not yet".
def _read(file: BinaryIO, size: int) -> bytes:
    while (data := file.read(size)) is None:
        select.select([file], [], [])
    return data


def _write(file: BinaryIO, data: bytes) -> None:
    while data := data[file.write(data) or 0 :]:
        select.select([], [file], [])
