"""Gets a container's folders ready, whether or not the agent sees the daemon's file system."""

import os
from contextlib import suppress
from http import HTTPStatus

from docker import APIClient
from docker.errors import APIError, ImageNotFound

from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.conventions import missing_data
from serviced_sched.runtime.datastores import (
    check_mounted,
    datastore_of,
    make_disk,
    missing_datastore,
)
from serviced_sched.runtime.docker.container import needs_short_syntax
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.interface import RuntimeFailure


def prepare_folders(api: APIClient, cluster: str, task: Task) -> None:
    """What the agent cannot see or may not make is left for the daemon to make."""
    for volume in (volume for volume in task.volumes if volume.type == "bind"):
        check_mounted(volume)
        if volume.must_exist and not _exists(api, task, volume.source):
            raise missing_data(volume.source)
        if volume.size:
            _prepare_disk(api, cluster, task, volume)
        elif needs_short_syntax(volume) and not (
            volume.create or _exists(api, task, volume.source)
        ):
            raise RuntimeFailure(f"bind source {volume.source} does not exist on this host")


def _prepare_disk(api: APIClient, cluster: str, task: Task, disk: Volume) -> None:
    try:
        with suppress(PermissionError):
            if datastore_of(disk).is_dir():
                make_disk(disk, cluster, 0o755, _numeric_owner(task.user))
                return
    except OSError as error:
        raise RuntimeFailure(f"cannot make {disk.source}: {error.strerror}") from error
    if not _exists(api, task, str(datastore_of(disk))):
        raise missing_datastore(disk)


def _numeric_owner(user: str) -> tuple[int, int] | None:
    """A name means something only within the image."""
    uid, _, gid = user.partition(":")
    return (int(uid), int(gid) if gid.isdecimal() else -1) if uid.isdecimal() else None


def _exists(api: APIClient, task: Task, path: str) -> bool:
    """Docker has no call for this, but it refuses to create a container with a missing bind."""
    if os.path.exists(path):  # noqa: PTH110 (Path's raises where it may not look)
        return True
    mounts = [{"Type": "bind", "Source": path, "Target": "/probe"}]
    config = {"Image": task.exact_image, "Entrypoint": ["never-run"]}
    try:
        probe = api.create_container_from_config(config | {"HostConfig": {"Mounts": mounts}})  # type: ignore[no-untyped-call, unused-ignore]
    except ImageNotFound as error:
        raise missing_image(task) from error
    except APIError as error:
        if error.status_code != HTTPStatus.BAD_REQUEST:
            raise
        return False
    api.remove_container(probe["Id"], v=True)
    return True
