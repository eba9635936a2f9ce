"""Keeps an old or incomplete copy of a volume from being mounted, whatever the store says.

A lock is a number beside the volume; `model/transfer.py` says which numbers a move uses. It is on
the host, so it holds even after the store has been restored to a time before the move. An import
locks its volume too, so that whoever uses it next first cleans up after an interruption.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from serviced_sched.agent.transfers.interface import LocalVolume
from serviced_sched.model.transfer import IMPORT_LOCKS, IMPORTING, IMPORTING_NEW
from serviced_sched.runtime.data_folders import check_mounted
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.volume_access import output_of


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
        mount = volume.mount
        with self._turn(volume) as lock:
            if lock in (0, except_for):
                return
            if lock not in IMPORT_LOCKS:
                _check_is_current(volume, lock)
                self._lift(volume)
            elif not self._recover(volume, lock):
                raise RuntimeFailure(
                    f"the import that created {mount.name or mount.source} did not finish; repeat "
                    "it, or run `volume remove` to start with no data"
                )

    def lift_if_allowed(self, volume: LocalVolume) -> None:
        with self._turn(volume) as lock:
            if max(IMPORT_LOCKS) < lock <= volume.mount.generation:
                self._lift(volume)

    def raise_to(self, volume: LocalVolume, number: int, is_wanted: Callable[[], bool]) -> None:
        """Locks the volume, if it exists. The reason may have gone while the thread waited."""
        store, app, mount = volume
        with self._turn(volume) as lock:
            if lock < number and store.exists(app, mount) and is_wanted():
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

    def lock_for_import(self, volume: LocalVolume) -> bool:
        """Creates the volume if it is missing. Returns whether this or an earlier import did."""
        store, app, mount = volume
        with self._turn(volume) as lock:
            if lock not in IMPORT_LOCKS:
                _check_is_current(volume, lock)
            store.end_access(app, mount)
            if is_missing := not store.exists(app, mount):
                check_mounted(mount)
            is_new = is_missing or lock == IMPORTING_NEW
            store.write_lock(app, mount, IMPORTING_NEW if is_new else IMPORTING)
            if is_missing:
                store.create(app, mount)
            return is_new

    def unlock_after_import(self, volume: LocalVolume) -> None:
        with self._turn(volume) as lock:
            if lock in IMPORT_LOCKS:
                self._lift(volume)

    def recover_from_import(self, volume: LocalVolume) -> None:
        with self._turn(volume) as lock:
            if lock <= max(IMPORT_LOCKS):  # Another host may have unlocked a shared disk.
                self._recover(volume, lock)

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

    def _recover(self, volume: LocalVolume, lock: int) -> bool:
        """Leaves the whole of either the old files or the new ones. Returns whether it unlocked.

        A volume that the import has created stays locked while it is empty, or a database would
        start on it as if there had never been any data.
        """
        store, app, mount = volume
        if store.exists(app, mount):
            store.end_access(app, mount)
            with closing(store.open(app, mount, writable=True)) as access:
                if not int(output_of(access, "import-recover")) and lock == IMPORTING_NEW:
                    return False
        self._lift(volume)
        return True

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


def _check_is_current(volume: LocalVolume, lock: int) -> None:
    store, app, mount = volume
    if lock > mount.generation and store.exists(app, mount):
        raise RuntimeFailure(
            f"{mount.name or mount.source} on this host is an old or incomplete copy "
            "from a move; see `volume list`, and choose the data with `volume adopt`"
        )
