"""The `VolumeStore` of the process runtime, whose volumes and disks are folders."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.model.names import check_name
from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime import volume_access
from serviced_sched.runtime.common import failing_to, missing_data
from serviced_sched.runtime.data_folders import (
    check_cluster,
    check_mounted,
    claim_folder,
    create_disk,
    datastore_of,
    missing_datastore,
    read_folder_lock,
    write_folder_lock,
)
from serviced_sched.runtime.helper_files import rsync_problem
from serviced_sched.runtime.interface import VolumeAccess
from serviced_sched.runtime.process.helpers import end_helpers, open_folder
from serviced_sched.runtime.process.root_folder import make_enterable, source_of


class ProcessVolumeStore:
    def __init__(
        self, cluster: str, volumes: Path, live_roots: Callable[[], dict[str, Path]]
    ) -> None:
        self._cluster, self._volumes, self._live_roots = cluster, volumes, live_roots

    def copy_problem(self) -> str:
        return rsync_problem()

    def free_space(self) -> int | None:
        with suppress(OSError):
            nearest = next(filter(Path.exists, (self._volumes, *self._volumes.parents)))
            return shutil.disk_usage(nearest).free
        return None

    def exists(self, app: str, volume: Volume) -> bool:
        with failing_to("look for the volume"):
            folder = self._folder(app, volume)
            return folder.is_symlink() or folder.exists()

    def create(self, app: str, volume: Volume) -> None:
        with failing_to("create the volume"):
            if volume.type == "bind":
                create_disk(replace(volume, must_exist=False), self._cluster, 0o700, None)
                return
            folder = self._folder(app, volume)
            make_enterable(folder.parent)
            claim_folder(folder, self._cluster, adopted=volume.adopted)
            folder.mkdir(0o700, exist_ok=True)

    def measure(self, app: str, volume: Volume) -> DataSize:
        return volume_access.measure(self.open(app, volume, writable=False))

    def room(self, app: str, volume: Volume) -> int:
        with failing_to("measure the free space"):
            return shutil.disk_usage(self._folder(app, volume)).free

    def running_users(self, app: str, volume: Volume) -> list[str]:
        with failing_to("find the volume's users"):
            folder = self._folder(app, volume)
            return [name for name, root in self._live_roots().items() if _links_to(root, folder)]

    def read_lock(self, app: str, volume: Volume) -> int:
        with failing_to("read the volume's lock"):
            return read_folder_lock(self._folder(app, volume))

    def write_lock(self, app: str, volume: Volume, lock: int) -> None:
        with failing_to("lock the volume"):
            folder = self._folder(app, volume)
            if lock and volume.type == "volume":
                make_enterable(folder.parent)
            elif lock and not datastore_of(volume).is_dir():
                raise missing_datastore(volume)
            write_folder_lock(folder, lock)

    def open(self, app: str, volume: Volume, *, writable: bool) -> VolumeAccess:
        with failing_to("open the volume"):
            folder = self._folder(app, volume)
            check_mounted(volume)
            if not folder.is_dir():
                raise missing_data(str(folder))
            check_cluster(folder, self._cluster, adopted=volume.adopted)
            return open_folder(folder, writable=writable)

    def end_access(self, app: str, volume: Volume) -> None:
        end_helpers(self._folder(app, volume))

    def _folder(self, app: str, volume: Volume) -> Path:
        return source_of(volume, self._volumes / check_name(app))


def _links_to(root: Path, folder: Path) -> bool:
    """Whether a process's root folder has a link to the folder, or to a part of it."""
    paths = (Path(top, name) for top, folders, files in os.walk(root) for name in folders + files)
    return any(path.is_symlink() and path.readlink().is_relative_to(folder) for path in paths)
