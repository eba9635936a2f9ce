"""A worker's volumes: it mounts what the records say, reports differences, and deletes data."""

import logging
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import Executor, Future
from functools import partial

from msgspec.structs import replace

from serviced_sched.agent.transfers.interface import LocalVolume
from serviced_sched.agent.worker import mounts
from serviced_sched.agent.worker.lifecycle import is_in_future
from serviced_sched.agent.worker.transfers import NO_LINK, HostTransfers, TransferLink
from serviced_sched.agent.worker.volume_locks import VolumeLocks
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.placeholders import HOST_NAME, fill
from serviced_sched.model.storage import (
    FoundVolume,
    Removal,
    StorageReport,
    VolumeId,
    VolumeRecord,
)
from serviced_sched.model.task import Task
from serviced_sched.runtime.data_folders import mount_point_of
from serviced_sched.runtime.interface import Observed, Runtime, RuntimeFailure

log = logging.getLogger(__name__)

LIST_EVERY = 5.0  # so a volume that an operator creates is noticed within this time
_MAX_FOUND = 5000  # keeps a host's report within one request


class HostVolumes:
    """The threads that start containers call `with_mounts` and `record_mount_points`."""

    def __init__(
        self,
        host: str,
        runtimes: Mapping[str, Runtime],
        executor: Executor,
        wake: Callable[[], None],
        earlier: StorageReport | None,
        link: TransferLink = NO_LINK,
    ) -> None:
        self._locks = VolumeLocks()
        self.transfers = HostTransfers(host, runtimes, self._locks, executor, wake, link, earlier)
        self._host, self._runtimes, self._executor, self._wake = host, runtimes, executor, wake
        self._stored: tuple[VolumeRecord, ...] = ()
        self._records: mounts.Records = {}  # the stored records, and those not stored yet
        earlier_used = earlier.used if earlier else ()
        # Image volumes, which only this worker knows of until the leader has recorded them.
        self._unrecorded = {r.place: r for r in earlier_used if r.from_image}
        # The data that has been mounted here, until its stored record says that it exists.
        self._written = {record.place for record in earlier_used}
        self._used: tuple[VolumeRecord, ...] = ()
        self._mount_points: dict[str, str] = {}  # by folder, as each was at its last start
        self._found: list[FoundVolume] | None = None
        self._listing: Future[list[FoundVolume]] | None = None
        self._next_listing: float | None = None
        self._removals: dict[tuple[VolumeId, float], Future[None]] = {}
        self._retries: dict[tuple[VolumeId, float], float] = {}  # the earliest time for each

    def step(
        self,
        stored: tuple[VolumeRecord, ...],
        containers: Iterable[tuple[Assignment, Task, Observed]],
        now: float,
    ) -> set[str]:
        """Updates the records. Returns the apps whose volumes an operator has just adopted."""
        before, self._stored = self._records, stored
        self._run_removals(now)
        by_place = {record.place: record for record in stored}
        records = self._merge_records(by_place)
        used = [
            replace(record, mount_point=self._mount_point(assignment, record))
            for assignment, task, seen in containers
            if seen.state != "created" and (task.volumes or seen.image_volumes)
            for record in mounts.records_in_use(assignment, task, seen, records)
        ]
        self._written.update(record.place for record in used)
        self._written &= {record.place for record in stored if not record.exists}
        self._unrecorded |= {record.place: record for record in used if record.from_image}
        # Only this worker knows a name that Docker chose, and a leader in format 1 drops such
        # records.
        self._unrecorded = {
            place: record
            for place, record in self._unrecorded.items()
            if record.docker_name or place not in by_place
        }
        candidates = (r for r in used if not r.from_image or r.place not in self._unrecorded)
        changed = (r for r in candidates if not _is_recorded(r, by_place.get(r.place)))
        self._used = (*self._unrecorded.values(), *changed)
        self._records = self._merge_records(by_place)
        self._refresh_listing(now)
        return {r.id.app for r in stored if r.adopted and before.get(r.id) != r}

    def report(self) -> StorageReport | None:
        removals = tuple(
            Removal(*request, str(error) if (error := removal.exception()) else "")
            for request, removal in self._removals.items()
            if removal.done()
        )
        if self._found is None and not (self._used or removals or self.transfers.is_active):
            return None
        recorded = {(r.id.app, r.place[2]): r for r in self._stored if r.id.kind == "volume"}
        found = [
            each
            for each in self._found or ()
            if _is_news(each, recorded.get((each.app, each.name)))
        ]
        report = StorageReport(self._used, tuple(found[:_MAX_FOUND]), removals)
        return self.transfers.add_to(report)

    def has_user(self, service: str, index: int) -> bool:
        return any((service, index) in record.users for record in self._stored)

    def with_mounts(
        self, runtime: Runtime, assignment: Assignment, task: Task, *, has_run: bool
    ) -> Task:
        paths = () if has_run else runtime.image_volumes(task)
        volumes = mounts.mounts_of(assignment, task, paths, self._records, has_run=has_run)
        volumes = tuple(mounts.with_host_name(mount, self._host) for mount in volumes)
        app = split_key(assignment.service)[0]
        for mount in volumes:
            self._mount_points.pop(mount.source, None)
            if mounts.may_be_locked(mount):
                self._locks.open_for_use(LocalVolume(runtime.data, app, mount))
        return replace(task, volumes=volumes)

    def record_mount_points(self, task: Task) -> None:
        """Call this outside the worker's loop, which a network share that hangs would block."""
        for mount in task.volumes:
            if mount.type == "bind":
                self._mount_points[mount.source] = mount_point_of(mount.source)

    def _merge_records(self, by_place: Container[object]) -> mounts.Records:
        unrecorded = {r.id: r for place, r in self._unrecorded.items() if place not in by_place}
        stored = (replace(r, exists=True) if r.place in self._written else r for r in self._stored)
        return unrecorded | {r.id: r for r in stored if r.exists or r.id not in unrecorded}

    def _mount_point(self, assignment: Assignment, record: VolumeRecord) -> str:
        folder = fill(mounts.folder_of(assignment, record), 0, {HOST_NAME: self._host})
        return self._mount_points.get(folder, record.mount_point)

    def _refresh_listing(self, now: float) -> None:
        # The first listing is synchronous, so that placement knows the volumes.
        if self._next_listing is None:
            self._next_listing = now + LIST_EVERY
            try:
                self._found = self._list_all()
            except RuntimeFailure as error:
                log.debug("cannot list volumes: %s", error)
        elif not self._listing and not is_in_future(self._next_listing, now, LIST_EVERY):
            self._next_listing = now + LIST_EVERY
            self._listing = self._executor.submit(self._list_all)
        if self._listing and self._listing.done():
            listing, self._listing = self._listing, None
            if not listing.exception():
                self._found = listing.result()

    def _list_all(self) -> list[FoundVolume]:
        self.transfers.look_at_disk()
        found = {each for runtime in self._runtimes.values() for each in runtime.volumes()}
        return sorted(found, key=lambda each: (not each.app, each.app, each.name, each.cluster))

    def _run_removals(self, now: float) -> None:
        requested = {(r.id, r.remove_by): r for r in self._stored if r.remove_by}
        for request, record in requested.items():
            if request not in self._removals or self._is_retry_due(record, now):
                self._retries[request] = now + LIST_EVERY
                removal = self._executor.submit(self._delete, record, now)
                removal.add_done_callback(lambda _: self._wake())
                self._removals[request] = removal
            if (removal := self._removals[request]).done() and not removal.exception():
                self._forget(record)
        self._removals = {
            key: removal for key, removal in self._removals.items() if key in requested
        }
        self._retries = {key: self._retries[key] for key in self._removals}

    def _is_retry_due(self, record: VolumeRecord, now: float) -> bool:
        """No operator waits for the removal of an incomplete copy, so none would repeat it."""
        removal = self._removals[request := (record.id, record.remove_by)]
        has_failed = record.is_incomplete and removal.done() and removal.exception()
        return bool(has_failed) and not is_in_future(self._retries[request], now, LIST_EVERY)

    def _delete(self, record: VolumeRecord, now: float) -> None:
        # An incomplete copy is protected by its lock instead, as its host may have been away.
        if now > record.remove_by and not record.is_incomplete:
            raise RuntimeFailure(f"{self._host} heard of the removal too late; repeat it")
        app, mount = record.id.app, mounts.mount_for_record(record, self._host)
        for runtime in self._runtimes.values():
            self._locks.delete(
                LocalVolume(runtime.data, app, mount),
                partial(runtime.remove_volume, app, mount),
                only_with=record.id.move if record.is_incomplete else None,
            )

    def _forget(self, record: VolumeRecord) -> None:
        """Drops a deleted volume from the last listing, or the next instance would be sent here."""
        self._unrecorded.pop(record.place, None)
        self._written.discard(record.place)
        app = record.id.app if record.id.kind == "volume" else ""
        gone = app, record.place[2]
        self._found = [each for each in self._found or () if (each.app, each.name) != gone]
        self._listing = None


def _is_news(found: FoundVolume, record: VolumeRecord | None) -> bool:
    if found.cluster or not record:
        return True
    return not record.id.move and record.is_locked_by(found.lock)


def _is_recorded(seen: VolumeRecord, stored: VolumeRecord | None) -> bool:
    if not stored or not stored.exists:
        return False
    is_alike = (seen.mount_point, seen.from_image) == (stored.mount_point, stored.from_image)
    return is_alike and seen.users[0] in stored.users
