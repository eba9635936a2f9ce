"""Checks that data has one writer, is never replaced by empty storage, and is not deleted unasked.

The checks use what the machines really store and run. They read the store only to learn what is on
record, and what an operator has asked to remove.
"""

from posixpath import basename

from serviced_sched.model.names import is_run_key
from serviced_sched.model.storage import VolumeRequest
from serviced_sched.store import layout
from tests.simulation.invariants.documents import documents_in
from tests.simulation.kinds import COMMON_TARGETS, HOST_TARGETS, OWN_TARGETS, kind_of

_REMOVAL_TIME = 720.0  # from the request until a worker may no longer act on it


class DataSafety:
    def __init__(self, world):
        self._world, self._fail = world, world.kernel.fail
        # For each owner, the data that it last wrote and the service that wrote it.
        self._latest = {}
        self._on_record = set()
        self._known_to_exist = set()
        # Data that an operator has removed, with `volume remove` or `remove-host`.
        self._removed = set()
        self._requests = {}  # by host and name: when its removal was last asked for

    def on_commit(self, changes, sender):
        for host, document in documents_in(changes):
            self._note_records(host, document)
        if not sender:
            return
        for key, record in changes.items():
            folder, _, name = key.partition("/")
            if folder == layout.VOLUME_REQUESTS and record:
                for host, volume in layout.decode(record.data, VolumeRequest).volumes:
                    self._note_request(host, volume)
            elif folder == layout.HOSTS and not record:
                self._removed.update(self._world.machines[name].daemon.storage.local.values())

    def on_start(self, machine, ref):
        mounts = machine.daemon.mounted[ref]
        if mounts and (document := self._world.documents.by_host.get(machine.name)):
            self._note_records(machine.name, document, is_news=False)
        for target, data in mounts.items():
            if owner := _owner(machine, ref, target):
                self._check_is_only_writer(machine, ref, target, data)
                self._check_is_same_data(machine, ref, owner, data)
            elif self._is_recorded_as_existing(machine.name, data):
                # Disposable data that was lost is created again, under the record that it had.
                self._known_to_exist.add(data)

    def on_delete(self, machine, data):
        asked = self._requests.get(_place(machine.name, data.name))
        if data is data.family.current:
            self._world.moves.undo_forgotten_switch(data.family)
        if not data.is_unfinished and (asked is None or self._world.now - asked > _REMOVAL_TIME):
            self._fail("only `volume remove` deletes data", f"{data} was deleted unasked")
        for other, ref in self._world.users_of(data):
            if ref in other.daemon.running():
                self._fail("only `volume remove` deletes data", f"{data} was deleted in use")
        self._removed.add(data)
        self._world.count_case(
            "deleted incomplete copy" if data.is_unfinished else "deleted volume"
        )

    def is_on_record(self, data):
        return data in self._known_to_exist

    def _is_recorded_as_existing(self, host, data):
        document = self._world.documents.by_host.get(host)
        existing = (record for record in (document.volumes if document else ()) if record.exists)
        return any(data in self._named(host, basename(record.place[2])) for record in existing)

    def _note_records(self, host, document, *, is_news=True):
        for record in document.volumes:
            for data in self._named(host, basename(record.place[2])):
                self._on_record.add(data)
                if record.exists and is_news:
                    self._known_to_exist.add(data)

    def _note_request(self, host, volume):
        document = self._world.documents.by_host.get(host)
        recorded = [r.place[2] for r in (document.volumes if document else ()) if r.id == volume]
        for name in map(basename, recorded or [volume.default_location]):
            self._requests[_place(host, name)] = self._world.now
            for machine in self._world.hosts:
                if _place(machine.name, name) == _place(host, name):
                    self._removed.update(self._named(machine.name, name))

    def _named(self, host, name):
        storage = self._world.machines[host].daemon.storage
        return [place[name] for place in (storage.local, storage.shared) if name in place]

    def _check_is_only_writer(self, machine, ref, target, data):
        """Other instances and services may share a common mount, but no instance may overlap
        itself.
        """
        world = self._world
        for other, rival in world.users_of(data):
            if (other, rival) == (machine, ref) or rival not in other.daemon.running():
                continue
            is_renamed = rival.service != ref.service
            is_itself = kind_of(rival.service) == kind_of(ref.service) and (
                is_renamed or rival.slot == ref.slot
            )
            if is_renamed and is_run_key(ref.service):  # Two runs are not one renamed service.
                is_itself = False
            if not (is_itself or target in OWN_TARGETS or not data.host):
                world.count_case("shared mount")
            elif not world.containers.may_overlap(machine, ref, other):
                self._fail(
                    "no two writers",
                    f"{data} is written by {rival.service}/{rival.slot} on {other.name} and by "
                    f"{ref.service}/{ref.slot} on {machine.name}",
                )

    def _check_is_same_data(self, machine, ref, owner, data):
        world = self._world
        before, writer, host = self._latest.get(owner, (None, None, None))
        has_moved = before and before.family.previous
        if (machine.name, *ref) in world.documents.issued_after_restore and not has_moved:
            # A documented limit: after a restore without the `restore` command, data may seem not
            # to exist. Data that has moved has left an old copy, which shows that it does.
            self._removed.update((before, data))
        self._latest[owner] = data, ref.service, machine.name
        if before and before is not data and before.family is data.family:
            world.count_case("start on moved data")  # `Moves` checks that it is the right copy.
            world.reach("start")
            return
        before = before and before.family.current
        if before is data:
            world.count_case("start on earlier data")
            if writer != ref.service and kind_of(writer) == kind_of(ref.service):
                world.count_case("data under a new name")
            if host != machine.name:
                world.count_case("shared storage on a new host")
        elif data.family in world.moves.adopted:
            pass  # The operator has chosen a copy from before a removal over the data since then.
        elif before and before in self._removed:
            world.count_case("fresh start after a removal")
        elif before and before in (self._on_record if before.exists else self._known_to_exist):
            self._fail(
                "no start on empty storage",
                f"{ref.service}/{ref.slot} starts on {machine.name} with a new {data}, "
                f"but had written {before}",
            )


def _place(host, name):
    """Returns a key for the data. A disk on the share has the same key on every host."""
    return "" if name.endswith(".san") else host, name


def _owner(machine, ref, target):
    """Returns who must always find the same data at this target, or None if it is disposable."""
    if target in OWN_TARGETS:
        return target, ref.slot
    if target in HOST_TARGETS:
        return target, machine.name
    return (target,) if target in COMMON_TARGETS else None
