"""Gives a container its config, secret and project files, and reads its secrets back.

A file is copied into the container's own layer where possible. That fails in a read-only container,
and within a mount the file would be hidden, replace data or outlive the container. Such a file is
kept in a volume that belongs to this one container, and is bind-mounted at its target. So is every
file or folder of the project, which must be read-only and must hide what the image has there.
Everything goes through Docker's API, as the agent may not see the daemon's file system.
"""

import io
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from os.path import isfile
from pathlib import PurePosixPath
from typing import IO, cast

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.utils import decode_json_header

from serviced_sched.model import errors
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.mounts import mounted_paths
from serviced_sched.model.names import split_key
from serviced_sched.model.secret import MAX_SECRET_BYTES
from serviced_sched.model.task import ProjectFiles, Task
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.runtime.common import TaskFile, files_of
from serviced_sched.runtime.docker.container import (
    PREFIX,
    Document,
    Owner,
    declared_volumes,
    environment_of,
    normalize_path,
    secret_uses,
)
from serviced_sched.runtime.docker.images import inspect_task_image
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from serviced_sched.runtime.project_archive import MountPoint, holds_folder, stream_for_docker

_LABEL = f"{PREFIX}.files"
# The container mounts the volume itself too, so that `docker volume prune` leaves it alone.
_VOLUME_TARGET = f"/.{PREFIX}-files"
_PROJECT_PREFIX = "project-"


class FileVolumes:
    """Manages the volumes that hold the files which cannot be copied into a container."""

    def __init__(self, owner: Owner, blobs: BlobFolder | None) -> None:
        self._owner, self._blobs = owner, blobs
        self._labels = {_LABEL: f"{owner.cluster}.{owner.host}"}
        self._has_swept = False

    @contextmanager
    def mounted(
        self, api: APIClient, ref: CopyRef, task: Task, config: Document
    ) -> Iterator[Document]:
        """Wraps a container's creation. Yields its request, with mounts added for its files."""
        if not ((files := files_of(task)) or task.project_files):
            yield config
            return
        try:
            mounts = self._prepare(api, ref, task, files)
            host_config = config["HostConfig"]
            yield config | {"HostConfig": host_config | {"Mounts": host_config["Mounts"] + mounts}}
        except Exception:
            with suppress(APIError):  # the volume is in use if the container was created after all
                self.remove(api, ref)
            raise

    def remove(self, api: APIClient, ref: CopyRef) -> None:
        with suppress(NotFound):
            api.remove_volume(self._volume_name(ref))

    def sweep(self, api: APIClient) -> None:
        """Removes what a crashed agent left behind. It runs once, before anything is started."""
        if self._has_swept:
            return
        label = f"{_LABEL}={self._labels[_LABEL]}"
        with suppress(APIError):  # the next call tries again; listing containers must go on
            for volume in api.volumes(filters={"label": label})["Volumes"] or ():
                _remove_helper(api, volume["Name"])
                if not api.containers(all=True, filters={"volume": volume["Name"]}):
                    api.remove_volume(volume["Name"])
            self._has_swept = True

    def _volume_name(self, ref: CopyRef) -> str:
        return f"{self._owner.container_name(ref)}.files"

    def _prepare(
        self, api: APIClient, ref: CopyRef, task: Task, files: list[TaskFile]
    ) -> list[Document]:
        name = self._volume_name(ref)
        folders = [*declared_volumes(inspect_task_image(api, task)), *mounted_paths(task)]
        if not (folders or task.read_only):
            return []
        source = api.create_volume(name, "local", labels=self._labels)["Mountpoint"]
        volume = {"Type": "volume", "Source": name, "Target": _VOLUME_TARGET}
        with _helper_container(api, name, task.exact_image, volume) as helper:
            if not task.read_only:
                files = _files_within(folders, files, _link_resolver(api, helper))
            numbered = [file._replace(target=str(n)) for n, file in enumerate(files)]
            api.put_archive(helper, _VOLUME_TARGET, file_archive(numbered))
            self._unpack_project_files(api, helper, split_key(ref.service)[0], task, folders)
        binds = [
            *(_bind(f"{source}/{n}", f.target, task.read_only) for n, f in enumerate(files)),
            *(
                _bind(f"{source}/{_PROJECT_PREFIX}{n}", each.target, True)
                for n, each in enumerate(task.project_files)
            ),
        ]
        if not binds:
            api.remove_volume(name)
            return []
        return [volume | {"ReadOnly": True}, *binds]

    def _unpack_project_files(
        self, api: APIClient, helper: str, app: str, task: Task, folders: list[str]
    ) -> None:
        if not task.project_files:
            return
        # The mount point of a folder is a folder, and that of a file is a file.
        is_folder = dict.fromkeys(folders, True) | {f.target: False for f in files_of(task)}
        for volume in task.volumes:
            is_file = volume.type == "bind" and isfile(volume.source)  # noqa: PTH113 (never raises)
            is_folder[volume.target] = not is_file
        for each in task.project_files:
            with self._open(app, each) as archive:
                is_folder[each.target] = holds_folder(archive)
        targets = {PurePosixPath(normalize_path(path)): kind for path, kind in is_folder.items()}
        for n, each in enumerate(task.project_files):
            root = PurePosixPath(normalize_path(each.target))
            inside = [
                MountPoint(path.relative_to(root), kind)
                for path, kind in targets.items()
                if root in path.parents
            ]
            # Docker refuses a link that leads above the folder it unpacks in, so that is the root.
            name = f"{_VOLUME_TARGET.lstrip('/')}/{_PROJECT_PREFIX}{n}"
            with self._open(app, each) as archive:
                api.put_archive(helper, "/", stream_for_docker(archive, name, inside))

    @contextmanager
    def _open(self, app: str, files: ProjectFiles) -> Iterator[IO[bytes]]:
        assert self._blobs, "an agent's runtime always has them"
        try:
            with self._blobs.open(Blob(app, files.digest)) as archive:
                yield cast(IO[bytes], archive)
        except errors.NotFound as error:
            raise RuntimeFailure(f"the files for {files.target} are not on this host") from error


def _bind(source: str, target: str, read_only: bool) -> Document:
    return {
        "Type": "bind",
        "Source": source,
        "Target": normalize_path(target),
        "ReadOnly": read_only,
    }


def files_to_copy(task: Task, container: Document) -> list[TaskFile]:
    """Returns the task's files that are not mounted into the container."""
    mounted = {mount["Destination"] for mount in container["Mounts"] or ()}
    if _VOLUME_TARGET not in mounted:
        return files_of(task)
    return [file for file in files_of(task) if normalize_path(file.target) not in mounted]


def file_archive(files: list[TaskFile]) -> bytes:
    """Returns a tar archive of the files.

    It lists no folders: Docker creates the missing ones, and would reset the mode of a listed one.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for file in files:
            entry = tarfile.TarInfo(normalize_path(file.target).lstrip("/"))
            entry.size, entry.mtime = len(file.content), int(time.time())
            entry.mode, entry.uid, entry.gid = file.mode, file.uid, file.gid
            archive.addfile(entry, io.BytesIO(file.content))
    return buffer.getvalue()


def read_secrets(api: APIClient, container: Document) -> list[bytes]:
    """Returns the secret values that the container still has in its files and variables."""
    variables = environment_of(container["Config"]["Env"] or ())
    values = [
        _read_secret_file(api, container["Id"], use.target)
        if use.target
        else variables.get(use.environment, "").encode()
        for use in secret_uses(container)
    ]
    return [value for value in values if value]


@contextmanager
def _helper_container(api: APIClient, name: str, image: str, volume: Document) -> Iterator[str]:
    """Creates a container that never runs. Docker reads images and writes volumes through one."""
    config = {"Image": image, "Entrypoint": ["never-run"], "HostConfig": {"Mounts": [volume]}}
    _remove_helper(api, name)
    api.create_container_from_config(config, name)  # type: ignore[no-untyped-call, unused-ignore]
    try:
        yield name
    finally:
        _remove_helper(api, name)


def _remove_helper(api: APIClient, name: str) -> None:
    with suppress(NotFound):
        api.remove_container(name, v=True)


def _files_within(
    folders: list[str], files: list[TaskFile], resolve: Callable[[PurePosixPath], PurePosixPath]
) -> list[TaskFile]:
    def spellings(path: PurePosixPath) -> set[PurePosixPath]:
        return {path, resolve(path)}

    mounts = {
        each for folder in folders for each in spellings(PurePosixPath(normalize_path(folder)))
    }
    return [
        file
        for file in files
        if any(
            path.is_relative_to(mount)
            for path in spellings(PurePosixPath(normalize_path(file.target)))
            for mount in mounts
        )
    ]


def _link_resolver(api: APIClient, container: str) -> Callable[[PurePosixPath], PurePosixPath]:
    """Returns a function that follows the image's symbolic links, such as /var/run to /run."""
    url = f"{api.base_url}/v{api.api_version}/containers/{container}/archive"

    @cache
    def look_up(path: PurePosixPath) -> tuple[PurePosixPath, bool]:
        """Returns the resolved path, and whether the image has it."""
        if path == path.parent:
            return path, True
        parent, exists = look_up(path.parent)
        path = parent / path.name
        if not exists or not (answer := api.head(url, params={"path": str(path)})).ok:
            return path, False
        stat = decode_json_header(answer.headers["X-Docker-Container-Path-Stat"])
        return PurePosixPath(stat["linkTarget"] or path), True

    return lambda path: look_up(path)[0]


def _read_secret_file(api: APIClient, container: str, path: str) -> bytes:
    """Returns nothing if the container has deleted the file, or put something else there."""
    with suppress(NotFound):
        chunks, _ = api.get_archive(container, path, MAX_SECRET_BYTES)
        archive = b""
        with closing(chunks):  # type: ignore[type-var, unused-ignore]
            for chunk in chunks:
                archive += chunk
                if len(archive) > 2 * MAX_SECRET_BYTES:
                    return b""
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            entry = files.next()
            if entry and entry.isfile() and (content := files.extractfile(entry)):
                return content.read()
    return b""
