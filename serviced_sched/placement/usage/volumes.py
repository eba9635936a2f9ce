"""Where each piece of data is, and which instances use it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.mounts import (
    is_anonymous,
    is_data,
    is_per_instance,
    mounted_paths,
    volume_id,
)
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import OnDisconnect, Service
from serviced_sched.model.storage import (
    DiskPlace,
    FoundVolume,
    Instance,
    VolumeId,
    VolumeKind,
    VolumeRecord,
    claimed_disks,
    free_location,
)
from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import DataSize, Transfer
from serviced_sched.placement.usage.disks import DiskUsage
from serviced_sched.placement.usage.interface import AssignmentView


class StoredVolume(NamedTuple):
    """A volume record, with the host that holds it."""

    host: str
    record: VolumeRecord


class VolumeChange(NamedTuple):
    """A change to a volume record, with what is needed to undo it."""

    host: str
    volume: VolumeId
    before: VolumeRecord | None


class VolumeIndex:
    """The volume records of all hosts. Every decision about data is derived from them."""

    def __init__(self, ledger: AssignmentView, disks: DiskUsage) -> None:
        self._ledger, self._disks = ledger, disks
        # These are the changes since the last `take_changes`. `undo` reverts them.
        self.changes: list[VolumeChange] = []
        self._by_id: dict[VolumeId, dict[str, VolumeRecord]] = {}
        self._by_host: dict[str, dict[VolumeId, VolumeRecord]] = defaultdict(dict)
        self._by_user: dict[str, dict[int, set[tuple[str, VolumeId]]]] = {}
        self._by_path: dict[str, set[VolumeId]] = defaultdict(set)  # bind mounts, of any app
        # Counts the records at each place that is not a volume's default location.
        self._custom_locations: dict[tuple[str, VolumeKind, str], int] = {}
        # The hosts and ids of the records that are part of a move, by the move's number.
        self.moving: dict[int, set[tuple[str, VolumeId]]] = {}
        self.copies_to_review: set[tuple[str, VolumeId]] = set()  # the records with `review_with`
        self._found: dict[tuple[str, str], dict[str, FoundVolume]] = {}
        self._found_on: dict[str, tuple[FoundVolume, ...]] = {}

    def count_disks_in(self, disks: DiskUsage) -> None:
        """Counts the recorded disks in a new, empty `DiskUsage`, and keeps that one up to date."""
        self._disks = disks
        for volume, records in self._by_id.items():
            if volume.kind == "disk":
                for host, record in records.items():
                    disks.hold(record.disk, host, 1)

    # Reading and changing the records.

    def on_host(self, host: str) -> tuple[VolumeRecord, ...]:
        records = self._by_host.get(host)
        return tuple(records[volume] for volume in sorted(records)) if records else ()

    def locations(self, volume: VolumeId) -> dict[str, VolumeRecord]:
        """Returns the volume's records by host. Do not change the result."""
        return self._by_id.get(volume, {})

    def all(self) -> Iterator[StoredVolume]:
        for volume in sorted(self._by_id):
            yield from (StoredVolume(*pair) for pair in sorted(self._by_id[volume].items()))

    def used_by(self, service: str, index: int) -> list[StoredVolume]:
        places = self._by_user.get(service, {}).get(index, ())
        return [StoredVolume(host, self._by_id[volume][host]) for host, volume in sorted(places)]

    def hosts_with_leftover_data(self, path: str) -> set[str]:
        """Returns the hosts where only removed services, of any app, have written to this path."""
        services = self._ledger.snapshot.services
        return {
            host
            for volume in self._by_path.get(path, ())
            for host, record in self.locations(volume).items()
            if record.exists
            and all(
                key not in services or services[key].state == "removed" for key, _ in record.users
            )
        }

    def indexes_of(self, service: str) -> list[int]:
        """Returns the indexes of the service's instances that have used any data."""
        return sorted(self._by_user.get(service, ()))

    def put(self, host: str, record: VolumeRecord) -> None:
        before = self.locations(record.id).get(host)
        if before != record:
            self.changes.append(VolumeChange(host, record.id, before))
            self.set_quietly(host, record.id, record)

    def erase(self, host: str, volume: VolumeId) -> None:
        if before := self.locations(volume).get(host):
            self.changes.append(VolumeChange(host, volume, before))
            self.set_quietly(host, volume, None)

    def take_changes(self) -> list[VolumeChange]:
        changes, self.changes = self.changes, []
        return changes

    def undo(self, changes: Iterable[VolumeChange]) -> None:
        for host, volume, before in reversed(list(changes)):
            self.set_quietly(host, volume, before)

    def set_quietly(self, host: str, volume: VolumeId, record: VolumeRecord | None) -> None:
        """Changes a record without adding to `changes`, so that nothing is stored."""
        if before := self._by_host[host].pop(volume, None):
            self._index(host, before, -1)
            del self._by_id[volume][host]
            if not self._by_id[volume]:
                del self._by_id[volume]
                self._by_path.get(volume.name, set()).discard(volume)
        if record:
            self._by_host[host][volume] = record
            self._by_id.setdefault(volume, {})[host] = record
            self._index(host, record, 1)
            if volume.kind == "bind":
                self._by_path[volume.name].add(volume)

    def _index(self, host: str, record: VolumeRecord, sign: int) -> None:
        for service, index in record.users:
            slots = self._by_user.setdefault(service, {})
            places = slots.setdefault(index, set())
            (places.add if sign > 0 else places.discard)((host, record.id))
            if not places:
                del slots[index]
            if not slots:
                del self._by_user[service]
        if record.location:
            self._custom_locations[record.place] = (
                self._custom_locations.get(record.place, 0) + sign
            )
            if not self._custom_locations[record.place]:
                del self._custom_locations[record.place]
        if record.id.kind == "disk":
            self._disks.hold(record.disk, host, sign)
        if record.review_with:
            (self.copies_to_review.add if sign > 0 else self.copies_to_review.discard)(
                (host, record.id)
            )
        if record.transfer:
            places = self.moving.setdefault(record.transfer.number, set())
            (places.add if sign > 0 else places.discard)((host, record.id))
            if not places:
                del self.moving[record.transfer.number]

    # Data that is moving.

    def in_move(self, number: int) -> list[StoredVolume]:
        places = sorted(self.moving.get(number, ()))
        return [StoredVolume(host, self._by_id[volume][host]) for host, volume in places]

    def transfer_of(self, service: str, index: int) -> Transfer | None:
        """Returns the move that this instance's data is part of, if any."""
        used = self.used_by(service, index) if self.moving else ()
        return next((record.transfer for _, record in used if record.transfer), None)

    def transfers(self) -> list[Transfer]:
        """Returns each move once, as its source has it if possible, since that has the stage."""
        chosen = (
            min(self.in_move(number), key=lambda each: each.record.id.move).record.transfer
            for number in sorted(self.moving)
        )
        return list(filter(None, chosen))

    def size_of(self, host: str, volumes: Collection[VolumeId]) -> DataSize:
        """Returns the total size as last measured. Data that was never measured counts as empty."""
        report = self._ledger.snapshot.reports.get(host)
        sizes = report.storage.sizes if report and report.storage else ()
        return DataSize.total(each.data for each in sizes if each.id in volumes)

    # Volumes that the workers have found on their hosts, which may have no record.

    def set_report(self, host: str, report: HostReport) -> None:
        found = report.storage.found if report.storage else ()
        if found == self._found_on.get(host, ()):
            return
        for volume in self._found_on.pop(host, ()):
            self._found.get((volume.app, volume.name), {}).pop(host, None)
        self._found_on[host] = found
        for volume in found:
            self._found.setdefault((volume.app, volume.name), {})[host] = volume

    def reported_locations(self, volume: VolumeId) -> dict[str, FoundVolume]:
        """Returns what workers have found of this volume, by host. Do not change the result."""
        if not self._found or volume.kind not in ("volume", "docker"):
            return {}
        app = volume.app if volume.kind == "volume" else ""
        if (app, volume.kind, volume.default_location) in self._custom_locations:
            return {}
        return self._found.get((app, volume.default_location), {})

    def reported_at(self, host: str, place: tuple[str, VolumeKind, str]) -> FoundVolume | None:
        """Returns what this host's worker has found in a record's place."""
        app, kind, name = place
        if kind not in ("volume", "docker"):
            return None
        return self._found.get((app if kind == "volume" else "", name), {}).get(host)

    # Questions about a service's data.

    def is_local(self, record: VolumeRecord) -> bool:
        """Returns whether only the record's own host can reach the data."""
        if record.id.kind == "disk":
            store = self._ledger.snapshot.datastores.get(record.datastore)
            return not (store and store.shared)
        return record.id.kind != "remote"

    def may_have_data(self, service: Service) -> bool:
        """Returns False if the service certainly has no data. This is fast, and rules out most."""
        return bool(service.task.volumes) or service.key in self._by_user

    def has_data(self, service: Service) -> bool:
        return service.declares_data or self.has_image_volumes(service)

    def stays_with_data(self, service: Service) -> bool:
        return not service.disposable_data and self.has_data(service)

    def on_disconnect(self, assignment: Assignment) -> OnDisconnect:
        """Returns the assignment's `on_disconnect` policy, with `auto` resolved.

        The only writer of data on shared storage waits, because it must not be started twice.
        """
        service, stores = self._ledger.service(assignment.service), self._ledger.snapshot.datastores
        if service.on_disconnect != "auto":
            return service.on_disconnect
        read_only = {volume.source for volume in service.sized_volumes if volume.read_only}
        disks = claimed_disks(assignment.claims).items()
        used = (stores.get(claim.datastore) for name, claim in disks if name not in read_only)
        is_shared = any(store and store.shared for store in used)
        return "wait" if is_shared or service.is_only_remote_writer else "replace"

    def has_image_volumes(self, service: Service) -> bool:
        places = (
            place
            for places_of_slot in self._by_user.get(service.key, {}).values()
            for place in places_of_slot
        )
        return any(self._is_image_volume(service, self._by_id[v][host]) for host, v in places)

    def mounted_by(self, service: Service, index: int) -> list[StoredVolume]:
        """Returns the records that this instance has used, and that its definition still mounts."""
        if not (used := self.used_by(service.key, index)):
            return []
        declared = {volume_id(service.key, index, volume) for volume in service.task.volumes}
        paths = mounted_paths(service.task)
        # An anonymous volume that the definition has dropped may still be declared by the image.
        kept = {r.id for _, r in used if r.target and r.target not in paths}
        return [stored for stored in used if stored.record.id in declared | kept]

    def last_host(self, service: Service, index: int) -> str | None:
        """Returns the host that holds an instance's local data, if there is one."""
        for host, record in self.mounted_by(service, index):
            if self.is_local(record):
                return host
        for volume in filter(is_per_instance, service.task.volumes):
            if wanted := volume_id(service.key, index, volume):
                known = self.locations(wanted)
                hosts = [host for host, record in known.items() if self.is_local(record)]
                in_use = [host for host in hosts if known[host].users]
                if (
                    hosts := in_use
                    or hosts
                    or ([] if known else list(self.reported_locations(wanted)))
                ):
                    return min(hosts)
        return None

    def disks_of_slot(self, service: str, index: int) -> dict[str, DiskPlace]:
        """Returns an instance's disks by volume. Of a volume's two disks, the last used wins."""
        places = {}
        for volume in self._ledger.service(service).task.volumes:
            wanted = volume_id(service, index, volume) if volume.size else None
            if wanted and (known := self.locations(wanted)):
                host = min(known, key=lambda name: (not known[name].users, name))
                places[volume.source] = DiskPlace(known[host].datastore, host)
        return places

    def left_behind(self, service: Service, index: int, host: str) -> list[StoredVolume]:
        """Returns the data that an instance could not reach if it started on this host."""
        mounted = self.mounted_by(service, index)
        return [s for s in mounted if s.host != host and self.is_local(s.record)]

    def _is_image_volume(self, service: Service, record: VolumeRecord) -> bool:
        return record.from_image and record.target not in mounted_paths(service.task)

    # Keeping the records in step with the assignments.

    def reserve(self, service: Service, assignment: Assignment) -> None:
        """Records a new volume before its first instance runs.

        That fixes the volume's host for all instances that will share it.
        """
        for volume, wanted in self._data_volumes(service, assignment):
            if wanted.kind not in ("disk", "remote") and not self.locations(wanted):
                self.put(
                    assignment.host, self._new_record(service, volume, wanted, assignment.host)
                )

    def use(self, service: Service, assignment: Assignment) -> None:
        """Records that the assignment's instance mounts its data on the assignment's host."""
        instance, claims = (assignment.service, assignment.index), claimed_disks(assignment.claims)
        kept = set()
        for volume, wanted in self._data_volumes(service, assignment):
            claim = claims.get(volume.source) if volume.size else None
            if volume.size and not claim:
                continue
            datastore = claim.datastore if claim else ""
            record = self._take_record(wanted, assignment.host, datastore) or replace(
                self._new_record(service, volume, wanted, assignment.host), datastore=datastore
            )
            users = self._with_user(record, instance)
            project = record.project or service.project
            self.put(
                assignment.host, replace(record, users=users, from_image=False, project=project)
            )
            kept.add(wanted)
        for host, record in self.used_by(*instance):
            is_mounted = record.id in kept or self._is_image_volume(service, record)
            if host != assignment.host or not is_mounted:
                self.release(host, record, instance)

    def confirm(self, service: Service, assignment: Assignment) -> None:
        """Records that the assignment's data exists, because its instance has run."""
        for _, wanted in self._data_volumes(service, assignment):
            if record := self.locations(wanted).get(assignment.host):
                self.put(assignment.host, replace(record, exists=True))

    def abandon(self, service: Service, assignment: Assignment) -> None:
        """Handles an assignment that was removed before it ran.

        The record of a volume that was never created is erased with its last user.
        """
        removed = None if assignment.is_dormant else assignment
        for _, wanted in self._data_volumes(service, assignment):
            record = self.locations(wanted).get(assignment.host)
            if (
                record
                and not record.exists
                and not self._has_other_users(record, assignment.host, removed)
            ):
                self.erase(assignment.host, wanted)

    def _has_other_users(self, record: VolumeRecord, host: str, removed: Assignment | None) -> bool:
        """Returns whether another instance may have written to the volume, or is about to."""
        if set(record.users) - ({(removed.service, removed.index)} if removed else set()):
            return True
        return any(
            wanted == record.id
            for assignment in self._ledger.assignments_on(host)
            for _, wanted in self._data_volumes(
                self._ledger.service(assignment.service), assignment
            )
        )

    def is_unwritten(self, service: Service, index: int) -> bool:
        """Returns whether an instance's data is not created yet, and has no other user."""
        return not any(
            record.exists
            or record.users != ((service.key, index),)
            or self.reported_locations(record.id).get(host, FoundVolume("")).cluster
            for host, record in self.mounted_by(service, index)
        )

    def release(self, host: str, record: VolumeRecord, instance: Instance) -> None:
        """Removes an instance from a volume's users. The record stays even with no user left."""
        users = tuple(user for user in record.users if user != instance)
        self.put(host, replace(record, users=users))

    def release_task(self, service: Service, assignment: Assignment) -> None:
        """Removes a run's task from its volumes' users, which would otherwise grow with each task.

        A batch service takes its place, so that the data stays the service's between its runs.
        """
        task = service.key, assignment.index
        for host, record in self.used_by(*task):
            users = set(record.users) - {task}
            if not service.is_one_off:
                users.add((service.parent, record.id.slot))
            self.put(host, replace(record, users=tuple(sorted(users))))

    def _data_volumes(
        self, service: Service, assignment: Assignment
    ) -> Iterator[tuple[Volume, VolumeId]]:
        for volume in filter(is_data, service.task.volumes):
            if wanted := volume_id(service.key, assignment.index, volume):
                yield volume, wanted

    def _take_record(self, wanted: VolumeId, host: str, datastore: str) -> VolumeRecord | None:
        """Returns the volume's record for this host, if there is one.

        The record of shared storage moves to the host of its latest user, so it is erased from
        other hosts.
        """
        known = self.locations(wanted)
        record = known[host] if host in known and known[host].datastore == datastore else None
        if wanted.kind in ("disk", "remote"):
            # A volume briefly has two records if a leader wrote only one of a move's two documents.
            for holder, other in list(known.items()):
                if holder != host and other.datastore == datastore and not self.is_local(other):
                    self.erase(holder, wanted)
                    record = record or replace(other, mount_point="")
        return record

    def _new_record(
        self, service: Service, volume: Volume, wanted: VolumeId, host: str
    ) -> VolumeRecord:
        return VolumeRecord(
            wanted,
            target=volume.target if is_anonymous(service.name, volume) else "",
            location=free_location(wanted, self._custom_locations),
            external=volume.external,
            exists=host in self.reported_locations(wanted),
        )

    def _with_user(self, record: VolumeRecord, instance: Instance) -> tuple[Instance, ...]:
        if instance in record.users:
            return record.users
        # A removed service stops being a user when another service takes the volume.
        services = map(self._ledger.snapshot.services.get, {key for key, _ in record.users})
        live = {service.key for service in services if service and service.state != "removed"}
        return tuple(sorted({instance, *(user for user in record.users if user[0] in live)}))
