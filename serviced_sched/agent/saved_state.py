"""Keeps some state on the agent's disk, so that it notices a wiped or rolled-back store."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import Authority
from serviced_sched.model.value import Value

log = logging.getLogger(__name__)


class State(Value, frozen=True):
    cluster: str = ""  # the id of the cluster that the agent last joined
    pulse: int = 0  # of its worker's last report
    # The rest is what its scheduler last saw.
    epoch: int = 0
    writes: int = 0  # see `StoreCache.writes`
    tokens: tuple[str, ...] = ()  # the hashes of the tokens and join tokens in the store
    revoked: tuple[str, ...] = ()  # the hashes of those deleted from it, oldest first
    authority: Authority | None = None  # of the hosts; its keys are encrypted


class SavedState:
    """Saves a `State` in the background. Without a path, it keeps it only in memory.

    Any thread may update it.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.state = self._saved = _load(path) if path else State()
        self._path, self._lock = path, threading.Lock()
        self._is_failing = False
        # It writes on its own thread, so that a slow disk delays no loop.
        self._writer = ThreadPoolExecutor(1, "saved-state") if path else None
        self._is_queued = False

    def join(self, cluster: str) -> None:
        """Remembers this cluster, and forgets everything about any other."""
        with self._lock:
            if cluster != self.state.cluster:
                self.state = State(cluster)
            self._save_soon()

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.state = replace(self.state, **changes)
            self._save_soon()

    def close(self) -> None:
        """Waits for the last update to reach the disk."""
        with self._lock:
            writer, self._writer = self._writer, None
        if writer:
            writer.shutdown()

    def _save_soon(self) -> None:
        if self._writer and self._path and not self._is_queued and self.state != self._saved:
            self._is_queued = True
            self._writer.submit(self._save, self._path)

    def _save(self, path: Path) -> None:
        """A failure stops nothing. With an older file, the agent may only miss a rollback."""
        with self._lock:
            state, self._is_queued = self.state, False
        try:
            replace_file(path, msgspec.json.encode(state))
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write %s, and will try again: %s", path, error.strerror)
            self._is_failing = True
        else:
            self._saved, self._is_failing = state, False


def _load(path: Path) -> State:
    try:
        return msgspec.json.decode(path.read_bytes(), type=State)
    except FileNotFoundError:
        return State()
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInput(
            f"data-dir: cannot read {path} ({error}); check that the store holds this host's "
            "cluster, then delete the file"
        ) from None


def replace_file(path: Path, data: bytes) -> None:
    """Writes a file atomically. After a power cut it holds all of the old or the new content."""
    temporary = path.with_name(f"{path.name}.new")
    with temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
