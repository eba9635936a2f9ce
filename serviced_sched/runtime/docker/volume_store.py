"""The `VolumeStore` of the Docker runtime.

It works whether or not the agent is root, or sees the daemon's file system.
"""

import shutil
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from docker import APIClient
from msgspec.structs import replace

from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime import volume_access
from serviced_sched.runtime.common import failing_to, foreign_data, missing_data
from serviced_sched.runtime.data_folders import (
    check_cluster,
    check_mounted,
    create_disk,
    datastore_of,
    marker_file,
    missing_datastore,
    read_folder_lock,
    remove_folder,
    write_folder_lock,
)
from serviced_sched.runtime.docker import volume_locks
from serviced_sched.runtime.docker.container import Document, Owner
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.helper_image import ensure_image
from serviced_sched.runtime.docker.helpers import HELPER_LABEL, HelperContainers
from serviced_sched.runtime.docker.mounts import (
    ensure_volume,
    inspect_volume,
    path_exists,
    volume_name,
)
from serviced_sched.runtime.helper_files import rsync_problem
from serviced_sched.runtime.interface import RuntimeFailure, VolumeAccess


class DockerVolumeStore:
    def __init__(self, engine: Engine, owner: Owner, helpers: HelperContainers) -> None:
        self._engine, self._owner = engine, owner
        self._helpers = helpers
        self._docker_folder = ""

    def copy_problem(self) -> str:
        return rsync_problem()

    def free_space(self) -> int | None:
        with suppress(RuntimeFailure, OSError):
            if not self._docker_folder:
                with self._engine.session("find Docker's folder") as api:
                    self._docker_folder = api.info()["DockerRootDir"]
            with suppress(PermissionError):  # Only root may look inside Docker's folder.
                return shutil.disk_usage(Path(self._docker_folder, "volumes")).free
            return shutil.disk_usage(self._docker_folder).free
        return None

    def exists(self, app: str, volume: Volume) -> bool:
        with self._engine.session("look for the volume") as api:
            if volume.type == "bind":
                return _disk_exists(api, volume)
            return bool(inspect_volume(api, self._place(api, app, volume)))

    def create(self, app: str, volume: Volume) -> None:
        volume = replace(volume, must_exist=False, external=False)
        if volume.type == "bind":
            with failing_to("create the disk"), suppress(PermissionError):
                if datastore_of(volume).is_dir():
                    create_disk(volume, self._owner.cluster, 0o755, None)
                    return
        with self._engine.session("create the volume") as api:
            if volume.type == "volume":
                ensure_volume(api, self._owner, app, volume)
            elif _daemon_sees(api, str(datastore_of(volume))):
                self._helpers.open(api, volume.source, writable=True, create=True).close()
            else:
                raise missing_datastore(volume)

    def remove_disk(self, disk: Volume) -> None:
        """A helper deletes what the agent may not, such as the files of a container's user."""
        folder, cluster = Path(disk.source), self._owner.cluster
        with failing_to(f"delete {folder}"), suppress(PermissionError):
            if datastore_of(disk).is_dir():
                remove_folder(folder, cluster, adopted=disk.adopted)
                return
        with self._engine.session(f"delete {folder}") as api:
            if not _daemon_sees(api, str(datastore_of(disk))):
                raise missing_datastore(disk)
            if not _daemon_sees(api, disk.source):
                return
            access = self._helpers.open(api, str(folder.parent), writable=True)
        arguments = folder.name, marker_file(folder).name, "" if disk.adopted else cluster
        with closing(access):
            if owner := volume_access.output_of(access, "delete-disk", *arguments):
                raise foreign_data(disk.source, owner.decode(errors="replace"))

    def measure(self, app: str, volume: Volume) -> DataSize:
        return volume_access.measure(self.open(app, volume, writable=False))

    def room(self, app: str, volume: Volume) -> int:
        return volume_access.room(self.open(app, volume, writable=False))

    def running_users(self, app: str, volume: Volume) -> list[str]:
        with self._engine.session("find the volume's users") as api:
            place = self._place(api, app, volume)
            return sorted(
                (container["Names"] or [container["Id"]])[0].lstrip("/")
                for container in api.containers()
                if HELPER_LABEL not in (container["Labels"] or {})
                and any(_is_of(mount, place) for mount in container["Mounts"] or ())
            )

    def read_lock(self, app: str, volume: Volume) -> int:
        in_file = 0
        if volume.type == "bind":
            with failing_to("read the disk's lock"), suppress(PermissionError):
                in_file = read_folder_lock(Path(volume.source))
        with self._engine.session("read the volume's lock") as api:
            return max(in_file, volume_locks.read_lock(api, self._place(api, app, volume)))

    def write_lock(self, app: str, volume: Volume, lock: int) -> None:
        """A disk outlives Docker's folder, so its lock is a file if the agent can write one."""
        if volume.type == "bind":
            with failing_to("lock the disk"), suppress(PermissionError):
                if datastore_of(volume).is_dir():
                    write_folder_lock(Path(volume.source), lock)
                    lock = 0
        with self._engine.session("lock the volume") as api:
            volume_locks.write_lock(api, self._place(api, app, volume), lock)

    def open(self, app: str, volume: Volume, *, writable: bool) -> VolumeAccess:
        if volume.type == "bind":
            check_mounted(volume)
            with failing_to("open the disk"), suppress(PermissionError):
                check_cluster(Path(volume.source), self._owner.cluster, adopted=volume.adopted)
        with self._engine.session("open the volume") as api:
            if volume.type == "volume":
                place = ensure_volume(api, self._owner, app, replace(volume, must_exist=True))
            elif not _disk_exists(api, volume):
                raise missing_data(volume.source)
            else:
                place = volume.source
            return self._helpers.open(api, place, writable=writable)

    def end_access(self, app: str, volume: Volume) -> None:
        with self._engine.session("end the volume's helpers") as api:
            self._helpers.end(api, self._place(api, app, volume))

    def _place(self, api: APIClient, app: str, volume: Volume) -> str:
        """Returns a volume's name in Docker, or a disk's path."""
        if volume.type == "bind":
            return volume.source
        return volume_name(api, self._owner, app, volume)


def _disk_exists(api: APIClient, disk: Volume) -> bool:
    with failing_to("look for the disk"), suppress(PermissionError):
        if datastore_of(disk).is_dir():
            return Path(disk.source).is_symlink() or Path(disk.source).exists()
    return _daemon_sees(api, disk.source)


def _daemon_sees(api: APIClient, path: str) -> bool:
    return path_exists(api, lambda: ensure_image(api).name, path)


def _is_of(mount: Document, place: str) -> bool:
    if mount["Type"] == "volume":
        return bool(mount["Name"] == place)
    return PurePosixPath(mount.get("Source") or "").is_relative_to(place)
