"""Checks each commit: only the leader writes, no serial is reused, and no host is overfilled."""

from contextlib import suppress

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.store import election, layout
from tests.simulation.machine import MEMORY

_DEFINITIONS = f"{layout.SERVICES}/", f"{layout.REVISIONS}/"
_ANY_AGENT_MAY_WRITE = (
    layout.AGENTS,
    layout.SESSIONS,
    layout.HOSTS,
    layout.STATUS,
    layout.TOKENS,
    layout.CLUSTER,
    "leader/",
)


def documents_in(changes):
    for key, record in changes.items():
        folder, _, host = key.partition("/")
        if folder == layout.ASSIGNMENTS and not record:
            yield host, HostAssignments()
        elif folder == layout.ASSIGNMENTS:
            with suppress(layout.CorruptRecord):
                # A document of generation 0 only asks the worker for the one that it has.
                if (document := layout.decode(record.data, HostAssignments)).generation:
                    yield host, document


class Documents:
    def __init__(self, world):
        self.by_host = {}
        self.writes = 0
        self.planned_after_restore = (
            set()
        )  # hosts that a leader planned for before it learnt of a restore
        self.issued_after_restore = (
            set()
        )  # what that leader assigned, as host, service, slot and serial
        self._world, self._fail = world, world.kernel.fail
        self._lock_holder = None
        # Keys of unreadable definitions, whose assignments are not counted.
        self._unreadable = set()
        self._overfilled = set()  # hosts that were overfilled while a definition was unreadable

    def assignments(self):
        return [
            assignment for document in self.by_host.values() for assignment in document.assignments
        ]

    def on_commit(self, changes, sender):
        is_restored = self._world.damage in ("restore", "wipe")
        if changes.get(layout.RESTORED) and not is_restored:
            self._fail("only a restore is taken for one", "the leader has set the brake")
        if self._world.damage == "corrupt record" and not sender:  # the damage, or its repair
            self._unreadable ^= {key for key in changes if key.startswith(_DEFINITIONS)}
        if election.LOCK in changes:
            self._lock_holder = sender.link if sender and changes[election.LOCK] else None
        is_agent = sender and sender.link.name in self._world.machines
        # Any scheduler that notices a restore may set the brake, and revoke tokens again.
        is_repair = changes.keys() == {layout.RESTORED} or any(
            key.startswith(layout.TOKENS) and not record for key, record in changes.items()
        )
        if (
            is_agent
            and not is_repair
            and not all(key.startswith(_ANY_AGENT_MAY_WRITE) for key in changes)
        ):
            self._check_leads(sender, changes)
        for host, new in documents_in(changes):
            old = self.by_host.get(host, HostAssignments())
            if sender and new.adopted == old.adopted and new != old:
                self._check_serials(host, old, new)
            self._check_room(host, new)
            if new.suspicion and new.suspicion.until and not self._world.machines[host].has_failed:
                self._fail("no host is blamed for an image", f"{host} is avoided")
            if sender and is_restored and layout.RESTORED not in self._world.database.records:
                self.planned_after_restore.add(host)
                fresh = (c for c in new.assignments if c.serial >= old.next_serial)
                self.issued_after_restore.update(
                    (host, c.service, c.index, c.serial) for c in fresh
                )
            self.by_host[host] = new
            self.writes += 1

    def _check_leads(self, sender, changes):
        epoch = self._world.database.records[election.EPOCH].data
        if sender.link is not self._lock_holder or sender.epoch != epoch:
            self._fail(
                "a deposed leader changes nothing",
                f"{sender.link.name}, of epoch {int(sender.epoch)}, wrote {', '.join(changes)}",
            )

    def _check_serials(self, host, old, new):
        if new.generation <= old.generation or new.next_serial < old.next_serial:
            self._fail("serials are never reused", f"the document of {host} went back")
        known = {assignment.serial: _identity(assignment) for assignment in old.assignments}
        for assignment in new.assignments:
            is_new = old.next_serial <= assignment.serial < new.next_serial
            if not is_new and known.get(assignment.serial) != _identity(assignment):
                self._fail("serials are never reused", f"{assignment.id} was issued before")

    def _check_room(self, host, document):
        assignments = [assignment for assignment in document.assignments if assignment.takes_room]
        used = sum(self._world.operator.memory_of(assignment.service) for assignment in assignments)
        if used > MEMORY and self._unreadable:
            self._overfilled.add(host)
        if used > MEMORY and host not in self._overfilled:
            self._fail("capacity is kept", f"{host} is assigned {used / 1024**3:g}G")
        ports = [
            c
            for assignment in assignments
            for c in assignment.claims or ()
            if c.startswith("port:")
        ]
        if len(set(ports)) < len(ports):
            self._fail("capacity is kept", f"{host} is assigned a port twice: {ports}")


def _identity(assignment):
    return assignment.service, assignment.index, assignment.revision, assignment.restarts
