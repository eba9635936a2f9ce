"""Gives a container its config and secret files.

A file is copied into the container's own layer where that works. In a read-only container it does
not, and within a mount the copy would be hidden, replace data or outlive the container. Such a file
is kept in a volume that belongs to this one container, and is bind-mounted at its target. All of it
goes through Docker's API, as the agent may not see the daemon's file system.
"""

import io
import posixpath
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import PurePosixPath

from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound
from docker.utils import decode_json_header

from serviced_sched.model.task import Task
from serviced_sched.runtime.conventions import File, files_of
from serviced_sched.runtime.docker.container import PREFIX, Document, Owner
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.interface import CopyRef

_LABEL = f"{PREFIX}.files"
# The container mounts the volume itself too, so that `docker volume prune` leaves it alone.
_VOLUME_TARGET = f"/.{PREFIX}-files"


class Files:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._labels = {_LABEL: f"{owner.cluster}.{owner.host}"}
        self._has_swept = False

    @contextmanager
    def mounted(
        self, api: APIClient, ref: CopyRef, task: Task, config: Document
    ) -> Iterator[Document]:
        """Around a container's creation: its request, with the files that must be mounts."""
        if not (files := files_of(task)):
            yield config
            return
        try:
            mounts = self._prepare(api, self._name(ref), task, files, config["Image"])
            host_config = config["HostConfig"]
            yield config | {"HostConfig": host_config | {"Mounts": host_config["Mounts"] + mounts}}
        except Exception:
            with suppress(APIError):  # in use, so the container was created after all
                self.remove(api, ref)
            raise

    def remove(self, api: APIClient, ref: CopyRef) -> None:
        with suppress(NotFound):
            api.remove_volume(self._name(ref))

    def sweep(self, api: APIClient) -> None:
        """Once, before anything is started: remove what an agent left behind when it died."""
        if self._has_swept:
            return
        label = f"{_LABEL}={self._labels[_LABEL]}"
        with suppress(APIError):  # it is tried again, and containers must be seen meanwhile
            for volume in api.volumes(filters={"label": label})["Volumes"] or ():
                _remove_helper(api, volume["Name"])
                if not api.containers(all=True, filters={"volume": volume["Name"]}):
                    api.remove_volume(volume["Name"])
            self._has_swept = True

    def _name(self, ref: CopyRef) -> str:
        return f"{self._owner.container_name(ref)}.files"

    def _prepare(
        self, api: APIClient, name: str, task: Task, files: list[File], image: str
    ) -> list[Document]:
        try:
            inspected = api.inspect_image(image)  # type: ignore[no-untyped-call, unused-ignore]
        except ImageNotFound as error:
            raise missing_image(task) from error
        declared = (inspected["Config"] or {}).get("Volumes") or ()
        folders = [*declared, *(v.target for v in task.volumes), *(m.target for m in task.tmpfs)]
        if not (folders or task.read_only):
            return []
        source = api.create_volume(name, "local", labels=self._labels)["Mountpoint"]
        volume = {"Type": "volume", "Source": name, "Target": _VOLUME_TARGET}
        with _helper(api, name, image, volume) as helper:
            if not task.read_only:
                files = _within(folders, files, _resolver(api, helper))
            numbered = [file._replace(target=str(n)) for n, file in enumerate(files)]
            api.put_archive(helper, _VOLUME_TARGET, file_archive(numbered))
        if not files:
            api.remove_volume(name)
            return []
        binds = [
            {
                "Type": "bind",
                "Source": f"{source}/{n}",
                "Target": _normal(file.target),
                "ReadOnly": task.read_only,
            }
            for n, file in enumerate(files)
        ]
        return [volume | {"ReadOnly": True}, *binds]


def files_to_copy(task: Task, container: Document) -> list[File]:
    mounted = {mount["Destination"] for mount in container["Mounts"] or ()}
    if _VOLUME_TARGET not in mounted:
        return files_of(task)
    return [file for file in files_of(task) if _normal(file.target) not in mounted]


def file_archive(files: list[File]) -> bytes:
    """Holds no folders: Docker makes the missing ones, and would reset the mode of any listed."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for file in files:
            entry = tarfile.TarInfo(_normal(file.target).lstrip("/"))
            entry.size, entry.mtime = len(file.content), int(time.time())
            entry.mode, entry.uid, entry.gid = file.mode, file.uid, file.gid
            archive.addfile(entry, io.BytesIO(file.content))
    return buffer.getvalue()


@contextmanager
def _helper(api: APIClient, name: str, image: str, volume: Document) -> Iterator[str]:
    """Docker reads an image and writes a volume only through a container. This one never runs."""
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


def _within(
    folders: list[str], files: list[File], resolve: Callable[[PurePosixPath], PurePosixPath]
) -> list[File]:
    def readings(path: PurePosixPath) -> set[PurePosixPath]:
        return {path, resolve(path)}

    mounts = {each for folder in folders for each in readings(PurePosixPath(_normal(folder)))}
    return [
        file
        for file in files
        if any(
            path.is_relative_to(mount)
            for path in readings(PurePosixPath(_normal(file.target)))
            for mount in mounts
        )
    ]


def _resolver(api: APIClient, container: str) -> Callable[[PurePosixPath], PurePosixPath]:
    """Follows the image's symbolic links, such as /var/run to /run."""
    url = f"{api.base_url}/v{api.api_version}/containers/{container}/archive"

    @cache
    def look_up(path: PurePosixPath) -> tuple[PurePosixPath, bool]:
        """Where it leads, and whether the image has it."""
        if path == path.parent:
            return path, True
        parent, exists = look_up(path.parent)
        path = parent / path.name
        if not exists or not (answer := api.head(url, params={"path": str(path)})).ok:
            return path, False
        stat = decode_json_header(answer.headers["X-Docker-Container-Path-Stat"])
        return PurePosixPath(stat["linkTarget"] or path), True

    return lambda path: look_up(path)[0]


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
