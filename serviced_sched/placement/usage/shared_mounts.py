"""Which services mount the same local data, and so belong on one host."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from serviced_sched.model.mounts import is_per_instance, kind_of_mount, volume_id
from serviced_sched.model.service import Service
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.task import Volume


def common_mounts(service: Service) -> Iterator[tuple[Volume, VolumeId]]:
    """The local mounts that are the same for all its instances."""
    for volume in service.task.volumes:
        is_local = kind_of_mount(volume) in ("volume", "docker", "bind")
        if (
            is_local
            and not is_per_instance(volume)
            and (wanted := volume_id(service.key, 0, volume))
        ):
            yield volume, wanted


class Sharing:
    """Kept up to date as definitions come and go. A removed service shares nothing."""

    def __init__(self) -> None:
        self._mounting: dict[VolumeId, dict[str, bool]] = {}  # by service: whether it writes
        self._below: dict[VolumeId, set[VolumeId]] = defaultdict(set)  # paths within a path

    def define(self, service: Service, sign: int) -> None:
        if service.state == "removed":
            return
        for volume, wanted in common_mounts(service):
            services = self._mounting.setdefault(wanted, {})
            if sign > 0:
                services[service.key] = services.get(service.key, False) or not volume.read_only
            else:
                services.pop(service.key, None)
            if not services:
                del self._mounting[wanted]
            for parent in _parents(wanted):
                (self._below[parent].add if services else self._below[parent].discard)(wanted)

    def overlapping(self, volume: VolumeId) -> list[VolumeId]:
        """The volume itself and, for a path, the mounted paths above and below it."""
        if volume.kind != "bind":
            return [volume]
        above = (parent for parent in _parents(volume) if parent in self._mounting)
        return [volume, *above, *sorted(self._below.get(volume, ()))]

    def is_written(self, volume: VolumeId) -> bool:
        return any(any(self._mounting.get(v, {}).values()) for v in self.overlapping(volume))

    def partners(self, service: str, volume: VolumeId) -> Iterator[str]:
        """The other services that mount it, if anything writes to it. One may come twice."""
        if self.is_written(volume):
            for each in self.overlapping(volume):
                yield from (key for key in self._mounting.get(each, ()) if key != service)


def _parents(volume: VolumeId) -> list[VolumeId]:
    paths = PurePosixPath(volume.name).parents if volume.kind == "bind" else ()
    return [volume._replace(name=str(path)) for path in paths]
