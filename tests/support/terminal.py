"""Runs a command in this process, with a real terminal or a real pipe behind both its streams."""

import os
import pty
import re
import tty
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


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
