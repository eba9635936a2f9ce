"""Writes files that hold keys or tokens."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def write_private(path: Path, data: str | bytes) -> None:
    """Like `replace_private`, but it also makes the folder."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_private(path, data)


def write_private_if_changed(path: Path, data: bytes) -> None:
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    write_private(path, data)


def replace_private(path: Path, data: str | bytes) -> None:
    """Replaces a file atomically, with mode 0600. It is on the disk when this returns."""
    descriptor, name = tempfile.mkstemp(prefix=".new-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
