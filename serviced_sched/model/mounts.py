"""Decides which of a task's mounts hold data, and the id under which each is recorded."""

import re
from posixpath import normpath

from serviced_sched.model.names import parent_name, split_key, volume_name
from serviced_sched.model.placeholders import fill
from serviced_sched.model.storage import VolumeId, VolumeKind
from serviced_sched.model.task import Task, Volume

# A container mounts these to work with its host, not to keep its own data there.
_SYSTEM_PATH = re.compile(
    r"""
    /(dev|proc|sys|boot|bin|sbin|lib|lib64|usr/(bin|sbin|lib|lib64|share/zoneinfo))(/.*)?
    | /usr/src(/(linux|kernels)[^/]*(/.*)?)?
    | (/var)?/run(/(?!media/).*)?
    | /(etc|tmp|usr|var|var/log|var/log/journal|var/lib/docker(/containers|/volumes)?)?
    | /etc/(localtime|timezone|hostname|hosts|resolv\.conf|machine-id|os-release|passwd|group)
    | /etc/ssl/certs | /tmp/\.X11-unix | .*\.sock(et)?
    """,
    re.VERBOSE,
)
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "glusterfs", "lustre")


def is_system_path(path: str) -> bool:
    return _SYSTEM_PATH.fullmatch(normpath(path)) is not None


def is_network_storage(volume: Volume) -> bool:
    return volume.driver_opts.get("type") in _NETWORK_FILE_SYSTEMS


def kind_of_mount(volume: Volume) -> VolumeKind | None:
    """Returns the kind of data in a mount, or None if it holds no data or is marked `shared`."""
    if volume.size:
        return "disk"
    if volume.shared:
        return "remote" if volume.per_instance else None
    if volume.type == "bind":
        return None if is_system_path(volume.source) else "bind"
    if is_network_storage(volume):
        return "remote"
    return "docker" if volume.name else "volume"


def is_per_instance(volume: Volume) -> bool:
    """Returns whether each instance has its own volume or path for this mount."""
    has_own_path = "@{" in volume.source and fill(volume.source, 0) != fill(volume.source, 1)
    return volume.per_instance or bool(volume.size) or has_own_path


def is_data(volume: Volume) -> bool:
    """Returns whether the mount holds the instance's data.

    A host path or network storage that the instance only reads does not count.
    """
    kind = kind_of_mount(volume)
    return kind is not None and not (volume.read_only and kind in ("bind", "remote"))


def volume_id(service: str, index: int, volume: Volume) -> VolumeId | None:
    """Returns the id of the volume that this instance mounts, or None if it is not recorded."""
    if (kind := kind_of_mount(volume)) is None:
        return None
    app, name = split_key(service)
    if kind == "disk":
        return VolumeId(app, kind, volume.source, True, index, parent_name(name))
    if kind == "bind":
        return VolumeId(app, kind, normpath(fill(volume.source, index)))
    if kind == "docker":
        return VolumeId(app, kind, docker_name(volume, index))
    if volume.per_instance:
        return VolumeId(app, kind, volume.source, True, index)
    return VolumeId(app, kind, volume.source)


def docker_name(volume: Volume, index: int) -> str:
    """Returns the volume's own name in Docker, or an empty string if the cluster names it."""
    name = fill(volume.name, index)
    return f"{name}.{index}" if name and volume.per_instance and name == volume.name else name


def anonymous_volume(service_name: str, target: str) -> Volume:
    """Returns the volume for a mount that has no source.

    An anonymous volume and one that the image declares get the same name, so either can become the
    other.
    """
    source = volume_name(f"{parent_name(service_name)}{target}")
    return Volume("volume", source, target, per_instance=True)


def is_anonymous(service_name: str, volume: Volume) -> bool:
    usual = anonymous_volume(service_name, volume.target)
    return volume.per_instance and volume.source == usual.source


def mounted_paths(task: Task) -> set[str]:
    """Returns the paths at which the definition itself mounts something."""
    return {
        normpath(mount.target)
        for mounts in (task.volumes, task.tmpfs, task.project_files)
        for mount in mounts
    }
