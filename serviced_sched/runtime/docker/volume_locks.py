"""Keeps a lock as an empty Docker volume, since the agent may not see the daemon's file system.

A volume's labels cannot change. So a new lock is created before the old one is removed, and the
highest one counts.
"""

from contextlib import suppress
from hashlib import sha256

from docker import APIClient
from docker.errors import NotFound

from serviced_sched.runtime.docker.container import PREFIX

# These have no cluster id, so that a lock also holds against a cluster that adopts the data.
_PLACE_LABEL, _NUMBER_LABEL = f"{PREFIX}.lock", f"{PREFIX}.lock-number"


def read_lock(api: APIClient, place: str) -> int:
    """`place` is the name of a Docker volume, or the path of a disk."""
    return max(_locks(api, place), default=0)


def write_lock(api: APIClient, place: str, lock: int) -> None:
    if lock:
        labels = {_PLACE_LABEL: place, _NUMBER_LABEL: str(lock)}
        api.create_volume(_lock_name(place, lock), "local", labels=labels)
    for old in sorted(_locks(api, place) - {lock}):  # The one that counted goes last.
        with suppress(NotFound):
            api.remove_volume(_lock_name(place, old))


def _locks(api: APIClient, place: str) -> set[int]:
    # The driver is named so that Docker does not ask any volume plugin.
    found = api.volumes(filters={"driver": "local", "label": f"{_PLACE_LABEL}={place}"})
    return {int(volume["Labels"][_NUMBER_LABEL]) for volume in found["Volumes"] or ()}


def _lock_name(place: str, lock: int) -> str:
    return f"{PREFIX}-lock.{sha256(place.encode()).hexdigest()[:32]}.{lock}"
