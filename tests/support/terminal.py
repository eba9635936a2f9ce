"""Runs a command with a real terminal or a real pipe behind its streams."""

import fcntl
import os
import pty
import re
import subprocess
import termios
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support.waiting import until


def shown(machine, device, *arguments):
    """Returns a command's exit status and its output. `device` is "terminal" or "pipe"."""
    ours, theirs = pty.openpty() if device == "terminal" else os.pipe()
    if device == "terminal":
        tty.setraw(theirs)  # so that it adds no carriage return
    with ThreadPoolExecutor(1) as pool:
        arrived = pool.submit(_read_all, ours)
        with (
            os.fdopen(theirs, "w", encoding="utf-8", buffering=1) as out,
            os.fdopen(os.dup(theirs), "w", 1, "utf-8", "backslashreplace") as err,
        ):
            status = machine.run_into(out, err, *arguments, TERM="xterm", COLUMNS=2000)
        return status, arrived.result().decode()


class Window:
    """A terminal window in which a command runs, as a process of its own."""

    def __init__(self, command, rows=24, columns=80, **options):
        self._master, self._device = pty.openpty()
        os.set_blocking(self._master, False)
        self.resize(rows, columns)
        self.usual_mode, self._screen = self.mode, b""
        self.process = subprocess.Popen(
            command,
            preexec_fn=self._become_foreground,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._device) | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._device)

    @property
    def mode(self):
        return termios.tcgetattr(self._device)

    @property
    def screen(self):
        with suppress(BlockingIOError):
            while True:
                self._screen += os.read(self._master, 65536)
        return self._screen.decode(errors="replace")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def expect(self, text):
        def is_shown():
            assert text in self.screen
            return True

        until(is_shown, what=f"{text!r} on the screen")

    def wait(self):
        """Returns the exit status."""
        until(lambda: (self.screen, self.process.poll())[1] is not None, what="the command to end")
        return self.process.returncode

    def _become_foreground(self):
        os.setsid()
        fcntl.ioctl(self._device, termios.TIOCSCTTY, 0)


def without_own_codes(screen):
    """Removes the codes for colours and for redrawing progress, which no awkward sample uses."""
    return re.sub(r"\x1b\[([0-9;]*m|\?25[hl]|1A)|\r?\x1b\[2K", "", screen)


def _read_all(descriptor):
    data = b""
    with (
        os.fdopen(descriptor, "rb", buffering=0) as source,
        suppress(OSError),
    ):  # a closed terminal raises it
        while chunk := source.read(65536):
            data += chunk
    return data
