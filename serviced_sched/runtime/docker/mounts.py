"""Finds, creates and deletes what containers mount: Docker volumes, bind folders and disks.

It refuses data that is missing or belongs to another cluster. It works whether or not the agent
sees the daemon's file system.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from http import HTTPStatus

import msgspec
from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound
from msgspec.structs import replace

from serviced_sched.model.mounts import is_network_storage
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.common import foreign_data, missing_data
from serviced_sched.runtime.data_folders import (
    check_mounted,
    create_disk,
    datastore_of,
    missing_datastore,
)
from serviced_sched.runtime.docker.container import (
    ANONYMOUS_VOLUME_NAME,
    PREFIX,
    Document,
    Owner,
    needs_short_syntax,
)
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.docker.volume_locks import locks_by_place
from serviced_sched.runtime.interface import RuntimeFailure

_CLUSTER_LABEL = f"{PREFIX}.cluster"
_DIGEST_LENGTH = 12


def ensure_volumes(api: APIClient, owner: Owner, app: str, task: Task) -> Task:
    """Creates the task's missing volumes. Returns the task with each volume's Docker name."""
    volumes = tuple(
        replace(volume, name=ensure_volume(api, owner, app, volume))
        if volume.type == "volume"
        else volume
        for volume in task.volumes
    )
    return replace(task, volumes=volumes)


def list_volumes(api: APIClient, owner: Owner) -> list[FoundVolume]:
    own_name = re.compile(rf"{PREFIX}(?:-[0-9a-f]{{16}})?\.{re.escape(owner.host)}\.([^.]+)\.(.+)")
    volumes, found = api.volumes()["Volumes"] or (), []
    locks = locks_by_place(volumes)
    for volume in volumes:
        name, labels = volume["Name"], volume["Labels"] or {}
        cluster = (
            "" if labels.get(_CLUSTER_LABEL) == owner.cluster else labels.get(_CLUSTER_LABEL, "")
        )
        if match := own_name.fullmatch(name):
            if _belongs_to(volume, owner, match[1]):
                found.append(FoundVolume(match[2], match[1], cluster, locks.get(name, 0)))
        elif not _is_unlisted(name, labels, owner):
            found.append(FoundVolume(name, "", cluster, locks.get(name, 0)))
    return found


def _is_unlisted(name: str, labels: dict[str, str], owner: Owner) -> bool:
    """Whether the volume is another host's, is anonymous, or holds a container's secret files."""
    if labels.get(_CLUSTER_LABEL) == owner.cluster and labels.get(f"{PREFIX}.host") != owner.host:
        return True  # the hosts of `up` share one daemon
    holds_files = _CLUSTER_LABEL not in labels and any(key.startswith(PREFIX) for key in labels)
    return holds_files or name.startswith(PREFIX) or bool(ANONYMOUS_VOLUME_NAME.fullmatch(name))


def remove_volume(api: APIClient, owner: Owner, app: str, volume: Volume) -> None:
    """Removes the volume. Docker refuses if any container uses it."""
    if found := inspect_volume(api, volume_name(api, owner, app, volume)):
        _check_owner(api, owner, volume, found)
        with suppress(NotFound):
            api.remove_volume(found["Name"])


def ensure_volume(api: APIClient, owner: Owner, app: str, volume: Volume) -> str:
    name = volume_name(api, owner, app, volume)
    if not (found := inspect_volume(api, name)):
        if volume.must_exist:
            raise missing_data(f"Docker volume {name}")
        if volume.external:
            raise RuntimeFailure(
                f"external volume {name} does not exist on this host; "
                f"create it with `docker volume create {name}`"
            )
        labels = (
            volume.labels
            | owner.volume(app, volume.source).labels
            | {_CLUSTER_LABEL: owner.cluster}
        )
        # If someone else has just created it, Docker returns that volume.
        found = api.create_volume(name, volume.driver or None, volume.driver_opts, labels)
        if not (volume.name or _belongs_to(found, owner, app)):
            return ensure_volume(api, owner, app, volume)
    if not volume.external:
        _check_driver(volume, found)
        if not (volume.shared or is_network_storage(volume)):
            _check_owner(api, owner, volume, found)
    return name


def volume_name(api: APIClient, owner: Owner, app: str, volume: Volume) -> str:
    """Returns the volume's name in Docker.

    A host's name may hold dots, and two hosts may share a daemon. So `a.b.c.0` is index 0's volume
    `c` of app `b` on host `a`, and also volume `0` of app `c` on host `a.b`. The first of them to
    be created gets that name, and the other gets its fallback name.
    """
    if volume.name:
        return volume.name
    if is_network_storage(volume):
        # Docker keeps a volume's first options, so a new server needs a new volume.
        options = sha256(msgspec.json.encode(volume.driver_opts, order="sorted")).hexdigest()
        return f"{PREFIX}-remote-{options[:_DIGEST_LENGTH]}.{owner.host}.{app}.{volume.source}"
    named = owner.volume(app, volume.source)
    if not named.name.rpartition(".")[2].isdecimal():
        return named.name
    if inspect_volume(api, named.fallback_name):
        return named.fallback_name
    usual = inspect_volume(api, named.name)
    return named.fallback_name if usual and not _belongs_to(usual, owner, app) else named.name


def _belongs_to(found: Document, owner: Owner, app: str) -> bool:
    """Whether the volume is this host's and app's. One that was created without labels counts."""
    labels, wanted = found["Labels"] or {}, owner.volume(app, "").labels
    return all(labels.get(key, value) == value for key, value in wanted.items())


def _check_driver(volume: Volume, found: Document) -> None:
    """Refuses a volume with another driver or options, which Docker would silently accept."""
    driver, options = volume.driver or "local", volume.driver_opts
    is_same_driver = found["Driver"].removesuffix(":latest") == driver.removesuffix(":latest")
    if (volume.driver or options) and not (is_same_driver and (found["Options"] or {}) == options):
        raise RuntimeFailure(
            f"Docker volume {found['Name']} exists with another driver or other options; "
            "give the volume another name, or set `external: true` to use it as it is"
        )


def _check_owner(api: APIClient, owner: Owner, volume: Volume, found: Document) -> None:
    creator, name = (found["Labels"] or {}).get(_CLUSTER_LABEL), found["Name"]
    if creator == owner.cluster:
        return
    if creator and not volume.adopted:
        raise foreign_data(f"Docker volume {name}", creator)
    # A volume's labels cannot change, so the cluster that created it may not know of the adoption.
    for container in api.containers(filters={"volume": name, "label": _CLUSTER_LABEL}):
        if (cluster := container["Labels"][_CLUSTER_LABEL]) != owner.cluster:
            raise RuntimeFailure(f"cluster {cluster} is using Docker volume {name}; stop it there")


def inspect_volume(api: APIClient, name: str) -> Document | None:
    try:
        found: Document = api.inspect_volume(name)
    except NotFound:
        return None
    return found


def prepare_folders(api: APIClient, cluster: str, task: Task) -> None:
    """Checks the bind mounts, and creates the disks.

    The daemon is left to create a folder that the agent cannot see or may not create.
    """
    for volume in task.volumes:
        if volume.type != "bind":
            continue
        check_mounted(volume)
        if volume.must_exist and not _task_sees(api, task, volume.source):
            raise missing_data(volume.source)
        if volume.size:
            _prepare_disk(api, cluster, task, volume)
        elif needs_short_syntax(volume) and not (
            volume.create or _task_sees(api, task, volume.source)
        ):
            raise RuntimeFailure(f"bind source {volume.source} does not exist on this host")


def _prepare_disk(api: APIClient, cluster: str, task: Task, disk: Volume) -> None:
    try:
        with suppress(PermissionError):
            if datastore_of(disk).is_dir():
                create_disk(disk, cluster, 0o755, _numeric_owner(task.user))
                return
    except OSError as error:
        raise RuntimeFailure(f"cannot make {disk.source}: {error.strerror}") from error
    if not _task_sees(api, task, str(datastore_of(disk))):
        raise missing_datastore(disk)


def _numeric_owner(user: str) -> tuple[int, int] | None:
    """Returns the uid and gid if they are numbers. A name has a meaning only within the image."""
    uid, _, gid = user.partition(":")
    return (int(uid), int(gid) if gid.isdecimal() else -1) if uid.isdecimal() else None


def _task_sees(api: APIClient, task: Task, path: str) -> bool:
    try:
        return path_exists(api, lambda: task.exact_image, path)
    except ImageNotFound as error:
        raise missing_image(task) from error


def path_exists(api: APIClient, any_image: Callable[[], str], path: str) -> bool:
    """Whether the agent or the daemon sees the path.

    Docker has no call for this, but it refuses to create a container with a missing bind source.
    """
    if os.path.exists(path):  # noqa: PTH110 (Path.exists can raise PermissionError)
        return True
    mounts = [{"Type": "bind", "Source": path, "Target": "/probe"}]
    config = {"Image": any_image(), "Entrypoint": ["never-run"]}
    try:
        probe = api.create_container_from_config(config | {"HostConfig": {"Mounts": mounts}})  # type: ignore[no-untyped-call, unused-ignore]
    except APIError as error:
        if error.status_code != HTTPStatus.BAD_REQUEST:
            raise
        return False
    api.remove_container(probe["Id"], v=True)
    return True
