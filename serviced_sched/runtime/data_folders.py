"""Manages folders that hold data: disks on datastores, bind mounts, and processes' volumes."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from serviced_sched.model.task import Volume
from serviced_sched.runtime.common import foreign_data, missing_data
from serviced_sched.runtime.interface import RuntimeFailure


def disk_folder(datastore_path: str, app: str, location: str) -> str:
    """Returns a path with no host or cluster id, so that all hosts of the datastore agree on it."""
    return str(Path(datastore_path, app, location))


def datastore_of(disk: Volume) -> Path:
    return Path(disk.source).parents[1]


def missing_datastore(disk: Volume) -> RuntimeFailure:
    return RuntimeFailure(
        f"the datastore's path {datastore_of(disk)} does not exist on this host; mount or create it"
    )


def create_disk(disk: Volume, cluster: str, mode: int, owner: tuple[int, int] | None) -> None:
    """Creates the disk's folder, unless it exists.

    The datastore's own path is never created. If a network share is not mounted there, the data
    would otherwise go to the local disk.
    """
    folder = Path(disk.source)
    if disk.must_exist and not folder.is_dir():
        raise missing_data(disk.source)
    if not datastore_of(disk).is_dir():
        raise missing_datastore(disk)
    _make_folder(folder.parent, 0o711, None)
    claim_folder(folder, cluster, adopted=disk.adopted)
    _make_folder(folder, mode, owner)


def remove_disk(disk: Volume, cluster: str) -> None:
    if not datastore_of(disk).is_dir():
        raise missing_datastore(disk)
    try:
        remove_folder(Path(disk.source), cluster, adopted=disk.adopted)
    except OSError as error:
        raise RuntimeFailure(f"cannot delete {disk.source}: {error.strerror}") from error


def claim_folder(folder: Path, cluster: str, *, adopted: bool) -> None:
    """Marks the folder as this cluster's, and refuses another cluster's unless it is adopted.

    The marker file is beside the folder, so that the folder holds only the user's data.
    """
    check_cluster(folder, cluster, adopted=adopted)
    if cluster_of(folder) != cluster:
        marker_file(folder).write_text(cluster, encoding="ascii")


def check_cluster(folder: Path, cluster: str, *, adopted: bool) -> None:
    owner = cluster_of(folder)
    if owner not in ("", cluster) and folder.exists() and not adopted:
        raise foreign_data(str(folder), owner)


def cluster_of(folder: Path) -> str:
    try:
        return marker_file(folder).read_text(encoding="ascii", errors="replace").strip()
    except FileNotFoundError:
        return ""


def remove_folder(folder: Path, cluster: str, *, adopted: bool) -> None:
    if folder.exists():
        claim_folder(folder, cluster, adopted=adopted)
        delete_tree(folder)
    marker_file(folder).unlink(missing_ok=True)


def read_folder_lock(folder: Path) -> int:
    try:
        text = _lock_file(folder).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return 0
    if not text.strip().isdigit():
        raise RuntimeFailure(f"{_lock_file(folder)} is damaged: it should hold only a number")
    return int(text)


def write_folder_lock(folder: Path, lock: int) -> None:
    """Replaces the lock file beside the folder in one step, and waits until that is on disk."""
    path = _lock_file(folder)
    if lock:
        _make_folder(folder.parent, 0o711, None)
        draft = path.with_name(f"{path.name}.new")
        with draft.open("w", encoding="ascii") as file:
            os.fchmod(file.fileno(), 0o644)
            print(lock, file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    elif path.exists():
        path.unlink()
    else:
        return
    sync_folders(*folder.parents[:2])  # The folder's own parent may be new too.


def sync_folders(*folders: Path) -> None:
    """Waits until the names in these folders are on disk."""
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def delete_tree(top: Path) -> None:
    """Deletes a folder, including read-only subfolders, without following symbolic links."""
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
    """Returns the path's mount point, or "" if that is / or the agent cannot see the path."""
    with suppress(OSError):
        real = Path(path).resolve(strict=True)
        mounts = (str(folder) for folder in (real, *real.parents)[:-1] if folder.is_mount())
        return next(mounts, "")
    return ""


def check_mounted(volume: Volume) -> None:
    """Refuses a share that is not mounted, since its empty folder would be taken for the data."""
    if volume.mount_point and not mount_point_of(volume.source):
        raise missing_data(volume.source, f"{volume.mount_point} is not mounted")


def marker_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.cluster")


def _lock_file(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.move-lock"


def _make_folder(folder: Path, mode: int, owner: tuple[int, int] | None) -> None:
    try:
        folder.mkdir(mode)
    except FileExistsError:
        return
    try:
        folder.chmod(mode)  # the umask may have reduced the mode
        if owner:
            os.chown(folder, *owner)
    except OSError:
        folder.rmdir()  # otherwise the next attempt would keep the wrong mode or owner
        raise
