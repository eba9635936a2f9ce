"""Keeps a lock as an empty Docker volume, since the agent may not see the daemon's file system.

A volume's labels cannot change. So a new lock is created before the old one is removed, and the
highest one counts.
"""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from docker import APIClient
from docker.errors import NotFound

from serviced_sched.runtime.data_folders import sync_folders
from serviced_sched.runtime.docker.container import PREFIX, Document

# These have no cluster id, so that a lock also holds against a cluster that adopts the data.
_PLACE_LABEL, _NUMBER_LABEL = f"{PREFIX}.lock", f"{PREFIX}.lock-number"


def read_lock(api: APIClient, place: str) -> int:
    """`place` is the name of a Docker volume, or the path of a disk."""
    return max(_locks(api, place), default=0)


def write_lock(api: APIClient, place: str, lock: int) -> None:
    if lock:
        labels = {_PLACE_LABEL: place, _NUMBER_LABEL: str(lock)}
        _sync(
            Path(api.create_volume(_lock_name(place, lock), "local", labels=labels)["Mountpoint"])
        )
    for old in sorted(_locks(api, place) - {lock}):  # The one that counted goes last.
        with suppress(NotFound):
            api.remove_volume(_lock_name(place, old))


def locks_by_place(volumes: Iterable[Document]) -> dict[str, int]:
    """Returns the locks that are among these volumes."""
    labels = (volume["Labels"] or {} for volume in volumes)
    locks = (
        (each[_PLACE_LABEL], int(each[_NUMBER_LABEL])) for each in labels if _PLACE_LABEL in each
    )
    return dict(sorted(locks))  # The highest comes last.


def _sync(folder: Path) -> None:
    """Docker does not wait for a new volume to be on disk. An agent in a pod cannot see it."""
    with suppress(FileNotFoundError, PermissionError):
        sync_folders(folder, *folder.parents[:2])


def _locks(api: APIClient, place: str) -> set[int]:
    # The driver is named so that Docker does not ask any volume plugin.
    found = api.volumes(filters={"driver": "local", "label": f"{_PLACE_LABEL}={place}"})
    return {int(volume["Labels"][_NUMBER_LABEL]) for volume in found["Volumes"] or ()}


def _lock_name(place: str, lock: int) -> str:
    return f"{PREFIX}-lock.{sha256(place.encode()).hexdigest()[:32]}.{lock}"
