"""Keeps an old or incomplete copy of a volume from being mounted, whatever the store says.

A lock is a number beside the volume; `model/transfer.py` says which numbers a move uses. It is on
the host, so it holds even after the store has been restored to a time before the move.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from serviced_sched.agent.transfers.interface import LocalVolume
from serviced_sched.runtime.interface import RuntimeFailure


class NameTaken(RuntimeFailure):
    """A volume that is not this move's already has the name."""


class VolumeLocks:
    """Any thread may call these methods. They block, and raise RuntimeFailure."""

    def __init__(self) -> None:
        self._turns: dict[tuple[str, str], threading.Lock] = {}

    def open_for_use(self, volume: LocalVolume, *, except_for: int = 0) -> None:
        """Lifts the lock if the mount's generation allows that, and otherwise refuses the volume.

        A lock of the number `except_for` is neither lifted nor a reason to refuse.
        """
        store, app, mount = volume
        with self._turn(volume) as lock:
            if lock in (0, except_for):
                return
            if lock > mount.generation and store.exists(app, mount):
                raise RuntimeFailure(
                    f"{mount.name or mount.source} on this host is an old or incomplete copy "
                    "from a move; see `volume list`, and choose the data with `volume adopt`"
                )
            self._lift(volume)

    def lift_if_allowed(self, volume: LocalVolume) -> None:
        with self._turn(volume) as lock:
            if 0 < lock <= volume.mount.generation:
                self._lift(volume)

    def raise_to(self, volume: LocalVolume, number: int) -> None:
        """Locks the volume, if it exists."""
        store, app, mount = volume
        with self._turn(volume) as lock:
            if lock < number and store.exists(app, mount):
                store.write_lock(app, mount, number)

    def create_locked(
        self, volume: LocalVolume, number: int, is_wanted: Callable[[], bool]
    ) -> None:
        """Creates a volume to be filled. The lock comes first, so it never looks like data."""
        store, app, mount = volume
        with self._turn(volume) as lock:
            if not is_wanted():  # Its removal may have had its turn already.
                return
            if lock != number:
                if store.exists(app, mount):
                    raise NameTaken(f"{mount.name or mount.source} exists already")
                store.write_lock(app, mount, number)
            store.create(app, mount)

    def delete(
        self, volume: LocalVolume, remove: Callable[[], None], *, only_with: int | None
    ) -> None:
        """Removes the volume, and then its lock. `only_with` is a lock that it must have."""
        store, app, mount = volume
        with self._turn(volume) as lock:
            if only_with not in (None, lock):
                return
            store.end_access(app, mount)
            remove()
            if lock:
                store.write_lock(app, mount, 0)

    def _lift(self, volume: LocalVolume) -> None:
        store, app, mount = volume
        store.end_access(app, mount)  # A tool of the move must not write beside the instance.
        store.write_lock(app, mount, 0)

    @contextmanager
    def _turn(self, volume: LocalVolume) -> Iterator[int]:
        """Provides the lock's number, which no other thread changes meanwhile."""
        store, app, mount = volume
        with self._turns.setdefault((app, mount.name or mount.source), threading.Lock()):
            yield store.read_lock(app, mount)
