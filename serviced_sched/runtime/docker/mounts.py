"""Docker's volumes: finding, creating and deleting them, and refusing the wrong one.

Gets a container's folders ready, whether or not the agent sees the daemon's file system.

Reading back the secrets that a container was given.
"""

import io
import os
import re
import tarfile
from contextlib import closing, suppress
from hashlib import sha256
from http import HTTPStatus

import msgspec
from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound
from msgspec.structs import replace

from serviced_sched.model.mounts import is_network_storage
from serviced_sched.model.secret import MAX_SECRET_BYTES
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.conventions import foreign_data, missing_data
from serviced_sched.runtime.datastores import (
    check_mounted,
    datastore_of,
    make_disk,
    missing_datastore,
)
from serviced_sched.runtime.docker.container import (
    DOCKERS_NAME,
    PREFIX,
    Document,
    Owner,
    needs_short_syntax,
    secret_uses,
)
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.interface import RuntimeFailure

_CLUSTER = f"{PREFIX}.cluster"
_DIGEST_LENGTH = 12


def with_volumes(api: APIClient, owner: Owner, app: str, task: Task) -> Task:
    """The task with the Docker name of each of its volumes, all of which then exist."""
    volumes = tuple(
        replace(volume, name=_prepare(api, owner, app, volume))
        if volume.type == "volume"
        else volume
        for volume in task.volumes
    )
    return replace(task, volumes=volumes)


def list_volumes(api: APIClient, owner: Owner) -> list[FoundVolume]:
    own = re.compile(rf"{PREFIX}(?:-[0-9a-f]{{16}})?\.{re.escape(owner.host)}\.([^.]+)\.(.+)")
    found = []
    for volume in api.volumes()["Volumes"] or ():
        name, labels = volume["Name"], volume["Labels"] or {}
        cluster = "" if labels.get(_CLUSTER) == owner.cluster else labels.get(_CLUSTER, "")
        if match := own.fullmatch(name):
            if _is_for(volume, owner, match[1]):
                found.append(FoundVolume(match[2], match[1], cluster))
        elif not _is_unlisted(name, labels, owner):
            found.append(FoundVolume(name, "", cluster))
    return found


def _is_unlisted(name: str, labels: dict[str, str], owner: Owner) -> bool:
    """Other hosts' volumes, anonymous ones, and those that hold a container's secret files."""
    if labels.get(_CLUSTER) == owner.cluster and labels.get(f"{PREFIX}.host") != owner.host:
        return True  # as under `up`, whose hosts share a daemon
    holds_files = _CLUSTER not in labels and any(key.startswith(PREFIX) for key in labels)
    return holds_files or name.startswith(PREFIX) or bool(DOCKERS_NAME.fullmatch(name))


def remove_volume(api: APIClient, owner: Owner, app: str, volume: Volume) -> None:
    """Docker refuses if any container has it."""
    if found := _inspect(api, _name_of(api, owner, app, volume)):
        _check_owner(api, owner, volume, found)
        with suppress(NotFound):
            api.remove_volume(found["Name"])


def _prepare(api: APIClient, owner: Owner, app: str, volume: Volume) -> str:
    name = _name_of(api, owner, app, volume)
    if not (found := _inspect(api, name)):
        if volume.must_exist:
            raise missing_data(f"Docker volume {name}")
        if volume.external:
            raise RuntimeFailure(
                f"external volume {name} does not exist on this host; "
                f"create it with `docker volume create {name}`"
            )
        labels = volume.labels | owner.volume(app, volume.source).labels | {_CLUSTER: owner.cluster}
        # If another has just created it, Docker answers with that one.
        found = api.create_volume(name, volume.driver or None, volume.driver_opts, labels)
        if not (volume.name or _is_for(found, owner, app)):
            return _prepare(api, owner, app, volume)
    if not volume.external:
        _check_driver(volume, found)
        if not (volume.shared or is_network_storage(volume)):
            _check_owner(api, owner, volume, found)
    return name


def _name_of(api: APIClient, owner: Owner, app: str, volume: Volume) -> str:
    """A host's name may hold dots, and two hosts may share a daemon.

    So `a.b.c.0` is index 0's volume `c` of app `b` on host `a`, and also volume `0` of app `c` on
    host `a.b`. The first to ask keeps that name, and the other gets a spare one.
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
    if _inspect(api, named.spare_name):
        return named.spare_name
    usual = _inspect(api, named.name)
    return named.spare_name if usual and not _is_for(usual, owner, app) else named.name


def _is_for(found: Document, owner: Owner, app: str) -> bool:
    """A volume that was made by hand, without labels, is taken by its name."""
    labels, wanted = found["Labels"] or {}, owner.volume(app, "").labels
    return all(labels.get(key, value) == value for key, value in wanted.items())


def _check_driver(volume: Volume, found: Document) -> None:
    """Docker would use it as it is, and ignore what the definition asks for."""
    driver, options = volume.driver or "local", volume.driver_opts
    is_same_driver = found["Driver"].removesuffix(":latest") == driver.removesuffix(":latest")
    if (volume.driver or options) and not (is_same_driver and (found["Options"] or {}) == options):
        raise RuntimeFailure(
            f"Docker volume {found['Name']} exists with another driver or other options; "
            "give the volume another name, or set `external: true` to use it as it is"
        )


def _check_owner(api: APIClient, owner: Owner, volume: Volume, found: Document) -> None:
    creator, name = (found["Labels"] or {}).get(_CLUSTER), found["Name"]
    if creator == owner.cluster:
        return
    if creator and not volume.adopted:
        raise foreign_data(f"Docker volume {name}", creator)
    # A volume's labels cannot change, so its first cluster may not know that it has lost it.
    for container in api.containers(filters={"volume": name, "label": _CLUSTER}):
        if (cluster := container["Labels"][_CLUSTER]) != owner.cluster:
            raise RuntimeFailure(f"cluster {cluster} is using Docker volume {name}; stop it there")


def _inspect(api: APIClient, name: str) -> Document | None:
    try:
        found: Document = api.inspect_volume(name)
    except NotFound:
        return None
    return found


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


def given_secrets(api: APIClient, container: Document) -> list[bytes]:
    variables = dict(entry.partition("=")[::2] for entry in container["Config"]["Env"] or ())
    values = [
        _file(api, container["Id"], use.target)
        if use.target
        else variables.get(use.environment, "").encode()
        for use in secret_uses(container)
    ]
    return [value for value in values if value]


def _file(api: APIClient, container: str, path: str) -> bytes:
    """Empty if the container has deleted it, or put something else there."""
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
