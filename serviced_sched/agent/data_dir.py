"""An agent's directory, which one process holds at a time."""

import fcntl
import secrets
import uuid
from pathlib import Path

from serviced_sched.model.errors import BadInput


class AgentRuns(BadInput):
    """Another process holds the directory."""


class DataDir:
    def __init__(self, path: Path, name: str) -> None:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = (path / f"{name}.lock").open("a+", encoding="utf-8")
        except OSError as error:
            raise BadInput(f"data-dir: cannot use {path}: {error.strerror}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise AgentRuns(
                f"an agent named {name} is already running from {path}; choose another --name"
            ) from None
        self._file.seek(0)
        if not (mark := self._file.read()):
            self._file.write(mark := secrets.token_hex(8))
            self._file.flush()
        # With the lock held, a presence that bears this is a dead predecessor's. The hardware
        # address tells apart machines cloned from one disk.
        self.installation = f"{mark}-{uuid.getnode():x}"

    def close(self) -> None:
        self._file.close()
