"""The folders that sized volumes have on their datastores."""

import os
from pathlib import Path

from serviced_sched.model.names import split_key
from serviced_sched.model.task import Volume
from serviced_sched.runtime.interface import RuntimeFailure


def disk_folder(datastore_path: str, service: str, index: int, volume: str) -> str:
    """With no host or cluster id in it, so that it is found from any host that shares it."""
    app, name = split_key(service)
    return str(Path(datastore_path, app, f"{name}.{index}.{volume}"))


def datastore_of(disk: Volume) -> Path:
    return Path(disk.source).parents[1]


def missing_datastore(disk: Volume) -> RuntimeFailure:
    return RuntimeFailure(
        f"the datastore's path {datastore_of(disk)} does not exist on this host; mount or create it"
    )


def make_disk(disk: Volume, mode: int, owner: tuple[int, int] | None) -> None:
    """Never makes the datastore's own path, or data meant for a share would land beneath it."""
    if not datastore_of(disk).is_dir():
        raise missing_datastore(disk)
    folder = Path(disk.source)
    _make(folder.parent, 0o711, None)
    _make(folder, mode, owner)


def _make(folder: Path, mode: int, owner: tuple[int, int] | None) -> None:
    try:
        folder.mkdir(mode)
    except FileExistsError:
        return
    try:
        folder.chmod(mode)  # whatever the umask
        if owner:
            os.chown(folder, *owner)
    except OSError:
        folder.rmdir()  # or the next try would take it as it is
        raise
