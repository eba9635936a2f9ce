"""Checks that a move of data loses no write, and leaves one location authoritative.

The checks use the rows and the locks that the machines really store. They read the store to learn
what an instance could be told to mount, and what an operator has asked for.
"""

from contextlib import suppress

from serviced_sched.model.errors import Denied
from serviced_sched.model.storage import VolumeRequest
from serviced_sched.store import layout
from tests.simulation.invariants.documents import documents_in

NO_LOST_WRITE = "no acknowledged write is lost"
ONE_LOCATION = "one location is authoritative"
NO_OLD_COPY = "no old or incomplete copy is mounted"
TWO_HOSTS = "only a move's two hosts touch its data"
AVAILABLE = "a move keeps `min_available`"


class Moves:
    def __init__(self, world):
        self._world, self._fail = world, world.kernel.fail
        self.adopted = set()  # the families that an operator has taken back to an old copy
        self._assigned = set()  # the number, source and target of each move that was ever stored
        self._stages = set()
        self._adoptable = set()  # the data that an operator has asked to adopt
        self._paused = {}  # by host and serial: the service when a move stopped the instance

    def on_commit(self, changes, sender):
        for key, record in changes.items() if sender else ():
            if key.startswith(layout.VOLUME_REQUESTS) and record:
                self._note_request(layout.decode(record.data, VolumeRequest))
        documents = list(documents_in(changes))
        for host, document in documents:
            for record in document.volumes:
                self._note_record(host, document, record)
        if documents and self._adoptable:
            self._world.reach("adoption")
        if self._assigned and (documents or any(map(_is_request, changes))):
            self._check_locations()

    def on_start(self, machine, ref):
        for data in machine.daemon.mounted[ref].values():
            family, who = data.family, f"{ref.service}/{ref.slot}"
            if data is family.previous:
                self.undo_forgotten_switch(family)
            if data is not family.current or data.is_unfinished:
                self._fail(NO_OLD_COPY, f"{who} mounts {data}, but the data is {family.current}")
            elif data.rows != family.acknowledged:
                self._fail(NO_LOST_WRITE, f"{who} starts on {data}, which lacks rows")

    def undo_forgotten_switch(self, family):
        """A restore may undo a switch that the target never acted on, since that loses nothing."""
        if self._is_switch_unused(family):
            family.current.is_unfinished = True
            family.current, family.previous = family.previous, None

    def on_stop(self, machine, ref):
        """Other instances may have failed unseen, or an operator may have asked for fewer."""
        world = self._world
        service = self._paused.pop((machine.name, ref.serial), None)
        if not service or service is not world.intents.services.get(ref.service):
            return
        is_leased = service.on_disconnect == "stop"
        if world.damage or any(
            m.has_failed or (is_leased and m.has_had_faults) for m in world.hosts
        ):
            return
        up = sum(each.service == ref.service for m in world.hosts for each in m.daemon.running())
        if up < (minimum := service.min_available_of(service.instances)):
            self._fail(AVAILABLE, f"{ref.service} has {up} running, and must keep {minimum}")
        elif minimum:
            world.count_case("pause above a minimum")

    def on_send(self, destination, data, copy):
        if (destination.number, data.host, copy.host) not in self._assigned:
            self._fail(TWO_HOSTS, f"no move was assigned from {data} to {copy}")
        if copy.family is not data.family and (copy.rows or not copy.is_unfinished):
            self._fail(TWO_HOSTS, f"{data} is copied over {copy}, which is other data")
        copy.family = data.family
        # Any other agent can read the ticket in the store, but not the secret.
        transfers = self._world.machines[copy.host].agent.worker.transfers
        with suppress(Denied):
            transfers.admit(destination.number, destination.volume, destination.contact.ticket)
            self._fail(TWO_HOSTS, f"{copy} admits a caller that lacks the source's secret")

    def on_fill(self, copy):
        self.undo_forgotten_switch(copy.family)
        if not copy.is_unfinished:
            self._fail(NO_LOST_WRITE, f"a move writes to {copy}, which has become the data")

    def unsettled(self):
        """Returns the first thing that a move has left unfinished, or an empty string."""
        world = self._world
        for machine in (each for each in world.hosts if not each.is_dead):
            storage, document = machine.daemon.storage, world.documents.by_host.get(machine.name)
            records = {storage.find_record(r): r for r in (document.volumes if document else ())}
            for record in document.volumes if document else ():
                if record.transfer:
                    return f"{record.id} on {machine.name} is still moving"
                if record.is_incomplete and not self._is_last_copy(storage.find_record(record)):
                    return f"the incomplete {record.id} on {machine.name} is still on record"
            # A damaged store forgets copies, and a removed host takes its records with it.
            if world.damage:
                continue
            for data in (each for each in storage.local.values() if each.exists):
                is_current = data is data.family.current and not data.is_unfinished
                if self.adopted and data in records and records[data].moved_to:
                    is_current = False  # An adoption also replaces data that began after a removal.
                if data.is_unfinished and data not in records:
                    return f"the incomplete {data} is left"
                if (data.name in storage.locks) == is_current:
                    return f"{data} is {'still' if is_current else 'not'} locked"
            for name in storage.locks:
                if (
                    not (name in storage.local and storage.local[name].exists)
                    and not machine.has_lost_data
                ):
                    return f"the lock of {name} on {machine.name} is left"
        return ""

    def find_forgotten(self):
        """Returns the host and id of each record that a restore has left locked, and the data."""
        world, forgotten = self._world, []
        for host, document in world.documents.by_host.items() if world.damage else ():
            storage = world.machines[host].daemon.storage
            for record in (each for each in document.volumes if each.users):
                data = storage.find_record(record)
                if data and storage.locks.get(data.name, 0) > record.generation:
                    forgotten.append((host, record.id, data.family.current))
        return forgotten

    def _is_last_copy(self, copy):
        """An incomplete copy is kept if its source is gone. An empty one has no known source."""
        machines = self._world.machines
        if not copy or copy.family.current is copy:
            return any(each.is_dead for each in machines.values())
        return machines[copy.family.current.host].is_dead

    def _note_request(self, request):
        for host, volume, location in request.places() if request.action == "adopt" else ():
            storage = self._world.machines[host].daemon.storage
            document = self._world.documents.by_host.get(host)
            for record in document.volumes if document else ():
                if record.id == volume and location in ("", record.place[2]):
                    self._adoptable.add(storage.find_record(record))

    def _note_record(self, host, document, record):
        world, transfer = self._world, record.transfer
        if transfer:
            self._assigned.add((transfer.number, transfer.source, transfer.target))
        if transfer and transfer.is_pausing:
            for each in document.assignments:
                is_user = (each.service, each.index) in record.users
                if (
                    is_user
                    and each.goal == "stop"
                    and (transfer.number, "stop") not in self._stages
                ):
                    service = world.intents.services.get(each.service)
                    is_wanted = service and service.state == "running" and not service.run
                    self._paused[host, each.serial] = service if is_wanted else None
        if transfer or record.moved_to:
            number = transfer.number if transfer else record.id.move
            stage = transfer.stage if transfer else "start"
            if (number, stage) not in self._stages:
                self._stages.add((number, stage))
                world.reach({"copy": "begin", "start": "switch"}.get(stage, stage))

    def _check_locations(self):
        """Looks at all the data that the records and the locks would let an instance mount."""
        world = self._world
        # The leader adopts a copy in two documents, and starts nothing until it has written both.
        is_adopting = any(map(_is_request, world.database.records))
        for host, document in world.documents.by_host.items():
            storage = world.machines[host].daemon.storage
            for record in (each for each in document.volumes if not each.id.move):
                data = storage.find_record(record)
                if not data or storage.locks.get(data.name, 0) > record.generation:
                    continue
                if data is data.family.current and not data.is_unfinished:
                    continue
                if data in self._adoptable and record.adopted:
                    self._adoptable.discard(data)
                    data.family.acknowledged = data.rows
                    self.adopted.add(data.family)
                    world.count_case("adopted copy")
                elif data.is_unfinished:
                    self._check_switch(data)
                elif is_adopting or (
                    data is data.family.previous and self._is_switch_unused(data.family)
                ):
                    continue
                else:
                    self._fail(ONE_LOCATION, f"{data} can be mounted beside {data.family.current}")
                data.family.previous, data.family.current = data.family.current, data
                data.is_unfinished = False

    def _is_switch_unused(self, family):
        earlier = family.previous
        is_whole = earlier and earlier.exists and earlier.rows == family.acknowledged
        return self._world.damage and is_whole

    def _check_switch(self, copy):
        family, source = copy.family, copy.family.current
        daemon = self._world.machines[source.host].daemon
        if source is copy or copy.synced != family.acknowledged:
            self._fail(NO_LOST_WRITE, f"{copy} becomes the data, but lacks rows on its disk")
        elif source.exists and (
            daemon.writers_of(source) or source.name not in daemon.storage.locks
        ):
            self._fail(ONE_LOCATION, f"{copy} becomes the data, while {source} can be written")
        self._world.count_case("switch to a copy")


def _is_request(key):
    return key.startswith(layout.VOLUME_REQUESTS)
