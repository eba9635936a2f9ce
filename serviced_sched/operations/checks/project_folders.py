"""Keeps the data of a project's writable path, such as ./backups, where the cluster created it.

The path is absolute on the host, and follows from where the project was when it was first applied.
An `apply` from another checkout would otherwise start the service with a new, empty folder.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Volume, revision_of


def keep_created_folders(snapshot: Snapshot, services: Sequence[Service]) -> Iterator[Service]:
    apps = {service.app for service in services if _has_project_paths(service)}
    created: dict[str, dict[str, str]] = {app: {} for app in apps}
    for stored in snapshot.services.values() if apps else ():
        if stored.app in apps:
            volumes = (v for version in snapshot.versions(stored) for v in version.task.volumes)
            created[stored.app] |= {v.project_path: v.source for v in volumes if v.project_path}
    for service in services:
        if _has_project_paths(service):
            known = created[service.app]
            located = (_locate(volume, known, snapshot.format) for volume in service.task.volumes)
            task = replace(service.task, volumes=tuple(located))
            service = replace(service, task=task, revision=revision_of(task))
        yield service


def _has_project_paths(service: Service) -> bool:
    return any(volume.project_path for volume in service.task.volumes)


def _locate(volume: Volume, created: dict[str, str], store_format: int) -> Volume:
    if not (relative := volume.project_path):
        return volume
    if relative in created:
        return replace(volume, source=created[relative], create=True)
    # A path that the hosts had already is an ordinary bind mount. Format 1 knows no other kind.
    if not volume.create or store_format == 1:
        return replace(volume, project_path="")
    # A new folder goes beside the others, so that one that is inside another stays inside it.
    for other, source in sorted(created.items()):
        if source.endswith(f"/{other}"):
            return replace(volume, source=source.removesuffix(other) + relative)
    return volume
