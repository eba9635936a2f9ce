"""Gets a container's disks ready, whether or not the agent sees the daemon's file system."""

from contextlib import suppress

from docker import APIClient
from docker.errors import APIError, ImageNotFound

from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.datastores import datastore_of, make_disk, missing_datastore
from serviced_sched.runtime.docker.images import missing_image
from serviced_sched.runtime.interface import RuntimeFailure


def prepare_disks(api: APIClient, task: Task) -> None:
    """What the agent cannot see or may not make is left for the daemon to make."""
    for disk in (volume for volume in task.volumes if volume.create):
        try:
            with suppress(PermissionError):
                if datastore_of(disk).is_dir():
                    make_disk(disk, 0o755, _numeric_owner(task.user))
                    continue
        except OSError as error:
            raise RuntimeFailure(f"cannot make {disk.source}: {error.strerror}") from error
        _ask_daemon_for_datastore(api, task, disk)


def _numeric_owner(user: str) -> tuple[int, int] | None:
    """A name means something only within the image."""
    uid, _, gid = user.partition(":")
    return (int(uid), int(gid) if gid.isdecimal() else -1) if uid.isdecimal() else None


def _ask_daemon_for_datastore(api: APIClient, task: Task, disk: Volume) -> None:
    """Docker has no call for this, but it refuses to create a container with a missing bind."""
    mount = {"Type": "bind", "Source": str(datastore_of(disk)), "Target": disk.target}
    config = {"Image": task.image, "Entrypoint": ["never-run"], "HostConfig": {"Mounts": [mount]}}
    try:
        probe = api.create_container_from_config(config)  # type: ignore[no-untyped-call, unused-ignore]
    except ImageNotFound as error:
        raise missing_image(task) from error
    except APIError as error:
        if "does not exist" in str(error.explanation):
            raise missing_datastore(disk) from error
        raise
    api.remove_container(probe["Id"], v=True)
