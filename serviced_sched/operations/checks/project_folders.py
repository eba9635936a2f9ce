"""Chooses the place on the hosts for a project's writable path, such as ./backups, and keeps it.

The place follows from where the project was when it was first applied. An `apply` from another
checkout would otherwise start the service with a new, empty folder.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Volume, revision_of


def keep_created_folders(snapshot: Snapshot, services: Sequence[Service]) -> Iterator[Service]:
    folders = None
    for service in services:
        if any(volume.project_path for volume in service.task.volumes):
            folders = folders or _HostFolders(snapshot)
            located = (folders.locate(service, volume) for volume in service.task.volumes)
            task = replace(service.task, volumes=tuple(located))
            service = replace(service, task=task, revision=revision_of(task))
        yield service


class _HostFolders:
    def __init__(self, snapshot: Snapshot) -> None:
        self._format = snapshot.format
        # By app: the place of each relative path that the cluster creates, and all paths with data.
        self._created: dict[str, dict[str, str]] = defaultdict(dict)
        self._written: dict[str, set[str]] = defaultdict(set)
        for service in (*snapshot.history.values(), *snapshot.services.values()):
            for volume in service.task.volumes:
                self._note(service.app, volume)
        for document in snapshot.host_assignments.values():
            for record in document.volumes:
                if record.id.kind == "bind":
                    self._written[record.id.app].add(record.id.name)

    def locate(self, service: Service, volume: Volume) -> Volume:
        if not (relative := volume.project_path):
            return volume
        if source := self._created[service.app].get(relative):
            return replace(volume, source=source, create=True)
        if not volume.create:
            self._check_not_created(service, volume)
        # A path that the hosts had already is an ordinary bind mount. Format 1 knows no other kind.
        if not volume.create or self._format == 1:
            return replace(volume, project_path="")
        volume = replace(volume, source=self._choose_source(service.app, volume))
        self._note(service.app, volume)
        return volume

    def _note(self, app: str, volume: Volume) -> None:
        if volume.project_path:
            self._created[app][volume.project_path] = volume.source
        if volume.type == "bind" and not volume.read_only:
            self._written[app].add(volume.source)

    def _choose_source(self, app: str, volume: Volume) -> str:
        if volume.source in self._written[app]:
            return volume.source
        # A new folder goes beside the others, so that one that is inside another stays inside it.
        relative = volume.project_path
        known = next(iter(sorted(self._created[app].items())), (relative, volume.source))
        root = known[1].removesuffix(f"/{known[0]}")
        # Many projects can have one path, such as /workspace in CI jobs. They must not share data.
        usual, apart = f"{root}/{relative}", f"{root or '/project'}-{app}/{relative}"
        others = (path for other, paths in self._written.items() if other != app for path in paths)
        is_taken = any(_is_within(path, root or "/") and _overlap(path, usual) for path in others)
        return apart if is_taken or apart in self._written[app] else usual

    def _check_not_created(self, service: Service, volume: Volume) -> None:
        """Refuses a folder with files that a host has only as the parent of a created one."""
        for source in sorted(self._created[service.app].values()):
            if _is_within(source, volume.source):
                message = (
                    f"service {service.name}: a host has created {source}, so {volume.source} "
                    "would be there without your files; mount it read-only to send them, or copy "
                    "them there and write the absolute path"
                )
                raise BadInput(Problem(message, service=service.key))


def _is_within(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def _overlap(one: str, other: str) -> bool:
    return _is_within(one, other) or _is_within(other, one)
