"""Which services mount the same local data, and so belong on one host."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from serviced_sched.model.mounts import is_per_instance, kind_of_mount, volume_id
from serviced_sched.model.service import Service
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.task import Volume


def common_mounts(service: Service) -> Iterator[tuple[Volume, VolumeId]]:
    """Yields the local mounts that are the same for all instances of the service."""
    for volume in service.task.volumes:
        is_local = kind_of_mount(volume) in ("volume", "docker", "bind")
        if (
            is_local
            and not is_per_instance(volume)
            and (mounted := volume_id(service.key, 0, volume))
        ):
            yield volume, mounted


class SharedMounts:
    """An index of the services that mount each local volume or path.

    It is updated as definitions are added and removed. A removed service shares nothing.
    """

    def __init__(self) -> None:
        # For each volume, this says of each service that mounts it whether it writes to it.
        self._mounted_by: dict[VolumeId, dict[str, bool]] = {}
        self._below: dict[VolumeId, set[VolumeId]] = defaultdict(set)  # mounted paths, by parent

    def count_service(self, service: Service, sign: int) -> None:
        if service.state == "removed":
            return
        for volume, mounted in common_mounts(service):
            services = self._mounted_by.setdefault(mounted, {})
            if sign > 0:
                services[service.key] = services.get(service.key, False) or not volume.read_only
            else:
                services.pop(service.key, None)
            if not services:
                del self._mounted_by[mounted]
            for parent in _parents(mounted):
                (self._below[parent].add if services else self._below[parent].discard)(mounted)

    def overlapping(self, volume: VolumeId) -> list[VolumeId]:
        """Returns the volume itself and, for a path, the mounted paths above and below it."""
        if volume.kind != "bind":
            return [volume]
        above = (parent for parent in _parents(volume) if parent in self._mounted_by)
        return [volume, *above, *sorted(self._below.get(volume, ()))]

    def is_written(self, volume: VolumeId) -> bool:
        return any(any(self._mounted_by.get(v, {}).values()) for v in self.overlapping(volume))

    def partners(self, service: str, volume: VolumeId) -> Iterator[str]:
        """Yields the other services that mount the volume, if any service writes to it.

        A service may be yielded more than once.
        """
        if self.is_written(volume):
            for each in self.overlapping(volume):
                yield from (key for key in self._mounted_by.get(each, ()) if key != service)


def _parents(volume: VolumeId) -> list[VolumeId]:
    paths = PurePosixPath(volume.name).parents if volume.kind == "bind" else ()
    return [volume._replace(name=str(path)) for path in paths]
