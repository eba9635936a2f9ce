"""Carries projects' mounted files from a scheduler's folder into a backup, and back.

They are part of a definition, and are mostly small. Built images are too large for a backup.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from serviced_sched.model.artifacts import Artifact, Blob
from serviced_sched.model.errors import NotFound, SchedulerError
from serviced_sched.model.service import Service
from serviced_sched.model.task import Task
from serviced_sched.model.units import format_list, format_size
from serviced_sched.store import layout, records
from serviced_sched.store.backup import Backup
from serviced_sched.store.interface import Record, folder_of
from serviced_sched.store.staging import Overlay

if TYPE_CHECKING:
    from serviced_sched.runtime.blob_folder import BlobFolder

T = TypeVar("T")

MAX_BYTES = 128 * 1024**2  # A backup is made in memory.


def with_files(backup: Backup, folder: BlobFolder) -> Backup:
    """Adds the bundles that the folder has. Those of present versions come first."""
    stored = _StoredRecords(backup)
    sizes, files, room = {}, {}, MAX_BYTES
    with suppress(OSError):  # `warnings_of_backup` reports whatever is left out.
        sizes = dict(zip(stored.bundles, folder.sizes(stored.bundles), strict=True))
    in_use = stored.bundles_in_use() if sum(sizes.values()) > room else set()
    for blob in sorted(sizes, key=lambda each: (each not in in_use, sizes[each])):
        with suppress(OSError, NotFound):
            if sizes[blob] <= room and folder.verify(blob):
                with folder.open_compressed(blob) as file:
                    files[blob] = file.read()
                room -= sizes[blob]
    return backup._replace(files=files)


def warnings_of_backup(backup: Backup) -> list[str]:
    stored = _StoredRecords(backup)
    left_out = set(stored.bundles).difference(backup.files)
    needed = left_out & stored.bundles_in_use() if left_out else set()
    if not (apps := {blob.app for blob in needed}):
        return []
    return [
        f"the backup lacks mounted files of {format_list(sorted(apps))}, as it holds them only if "
        f"it is taken on or through a scheduler, and only up to {format_size(MAX_BYTES)}"
    ]


def restore_files(backup: Backup, folder: BlobFolder) -> list[str]:
    """Returns warnings, since a full disk must not stop the recovery of the cluster."""
    problems = {}
    for blob, data in backup.files.items():
        try:
            with folder.receiving(blob, is_urgent=True) as incoming:
                incoming.write(data)
                incoming.store()
        except SchedulerError as error:
            problems[blob.app] = error
    return [f"mounted files of {app} were not restored: {why}" for app, why in problems.items()]


class _StoredRecords:
    def __init__(self, backup: Backup) -> None:
        self._visible: Mapping[str, bytes | None] = Overlay().update(
            {key: Record(data, 0) for key, data in backup.records.items()}
        )
        artifacts = self._read_all(records.ARTIFACTS.folder, Artifact)
        self.bundles = [each.ref.blob for _, each in artifacts if each.kind == "files"]

    def bundles_in_use(self) -> set[Blob]:
        """Returns the bundles of the services' present versions."""
        tasks = dict(self._read_all(layout.REVISIONS, Task))
        return {
            Blob(service.app, files.digest)
            for _, service in self._read_all(layout.SERVICES, Service)
            if service.state != "removed" and (task := tasks.get(service.revision))
            for files in task.project_files
        }

    def _read_all(self, folder: str, kind: type[T]) -> Iterator[tuple[str, T]]:
        for key, data in self._visible.items():
            if data and folder_of(key) == folder:
                with suppress(layout.CorruptRecord):
                    yield key.partition("/")[2], layout.decode(data, kind)
