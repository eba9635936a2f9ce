"""Describes a disk that both hosts of a standby pair have, as with Ganeti's DRBD.

Nothing here mirrors a disk, so only a service that has no image, and so cannot run, may have one.
Its `hosts` are the two that have the disk.
"""

from functools import lru_cache

from serviced_sched.model.service import Service
from serviced_sched.model.task import Task, Volume

_DRIVER = "ganeti-drbd"


@lru_cache(maxsize=1024)
def task_with_mirror(size: int) -> Task:
    """The mount is `shared`, so that the instance may restart on either of its hosts."""
    options = {"size": str(size)}
    mount = Volume("volume", "disk", "/disk", shared=True, driver=_DRIVER, driver_opts=options)
    return Task(volumes=(mount,))


def mirrored_size(service: Service) -> int:
    """Returns the bytes of the service's mirrored disk, or 0 if it has none."""
    if not (service.standby and len(service.hosts) == 2 and service.task.volumes):
        return 0
    size = service.task.volumes[0].driver_opts.get("size", "")
    is_mirror = size.isdecimal() and service.task == task_with_mirror(int(size))
    return int(size) if is_mirror else 0
