"""Folders that hold data: disks on datastores, bind mounts, and the volumes of processes."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from serviced_sched.model.task import Volume
from serviced_sched.runtime.conventions import foreign_data, missing_data
from serviced_sched.runtime.interface import RuntimeFailure


def disk_folder(datastore_path: str, app: str, location: str) -> str:
    """With no host or cluster id in it, so that it is found from any host that shares it."""
    return str(Path(datastore_path, app, location))


def datastore_of(disk: Volume) -> Path:
    return Path(disk.source).parents[1]


def missing_datastore(disk: Volume) -> RuntimeFailure:
    return RuntimeFailure(
        f"the datastore's path {datastore_of(disk)} does not exist on this host; mount or create it"
    )


def make_disk(disk: Volume, cluster: str, mode: int, owner: tuple[int, int] | None) -> None:
    """Never makes the datastore's own path, or data meant for a share would land beneath it."""
    folder = Path(disk.source)
    if disk.must_exist and not folder.is_dir():
        raise missing_data(disk.source)
    if not datastore_of(disk).is_dir():
        raise missing_datastore(disk)
    _make(folder.parent, 0o711, None)
    claim_folder(folder, cluster, adopted=disk.adopted)
    _make(folder, mode, owner)


def remove_disk(disk: Volume, cluster: str) -> None:
    if not datastore_of(disk).is_dir():
        raise missing_datastore(disk)
    try:
        remove_folder(Path(disk.source), cluster, adopted=disk.adopted)
    except OSError as error:
        raise RuntimeFailure(f"cannot delete {disk.source}: {error.strerror}") from error


def claim_folder(folder: Path, cluster: str, *, adopted: bool) -> None:
    """A file beside the folder names its cluster, so that the folder holds only the user's data."""
    owner = cluster_of(folder)
    if owner not in ("", cluster) and folder.exists() and not adopted:
        raise foreign_data(str(folder), owner)
    if owner != cluster:
        _marker(folder).write_text(cluster, encoding="ascii")


def cluster_of(folder: Path) -> str:
    try:
        return _marker(folder).read_text(encoding="ascii", errors="replace").strip()
    except FileNotFoundError:
        return ""


def remove_folder(folder: Path, cluster: str, *, adopted: bool) -> None:
    if folder.exists():
        claim_folder(folder, cluster, adopted=adopted)
        delete_tree(folder)
    _marker(folder).unlink(missing_ok=True)


def delete_tree(top: Path) -> None:
    """Follows no link, and is not put off by folders that a process has made read-only."""
    if top.is_symlink():
        top.unlink()
    if not top.exists():
        return
    top.chmod(0o700)
    for parent, folders, _ in os.walk(top):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o700)
    shutil.rmtree(top)


def mount_point_of(path: str) -> str:
    """Empty for the root file system, and for a path that the agent cannot see."""
    with suppress(OSError):
        real = Path(path).resolve(strict=True)
        mounts = (str(folder) for folder in (real, *real.parents)[:-1] if folder.is_mount())
        return next(mounts, "")
    return ""


def check_mounted(volume: Volume) -> None:
    """A share that is not mounted leaves an empty folder, which would pass for the data."""
    if volume.mount_point and not mount_point_of(volume.source):
        raise missing_data(volume.source, f"{volume.mount_point} is not mounted")


def _marker(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.cluster")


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
