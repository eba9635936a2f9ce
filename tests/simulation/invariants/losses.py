"""Checks that a host is marked as lost only after a full grace period, and never under the brake.

The leader acts on what it last heard, which may be out of date by a session plus a feed's lag.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.model.report import HostReport
from serviced_sched.store import layout
from tests.simulation.invariants.documents import documents_in
from tests.simulation.network import MAX_LAG

_CLOCK_SLACK = 1.0  # a smaller jump of the leader's clock goes unnoticed


@dataclass
class Period:
    start: float
    end: float = inf


class Losses:
    def __init__(self, world):
        self.ever_lost = set()  # every host that was ever marked as lost
        self._dead = set()  # hosts that an operator has declared dead
        self._ruled = set()  # hosts that have an operator's ruling, and no report since
        self._world, self._kernel = world, world.kernel
        self._absences = defaultdict(list)  # by host
        self._outages = []
        # For each host, when it last did not count towards the brake.
        self._uncounted_until = defaultdict(lambda: -inf)

    def on_outage(self, is_down):
        if is_down:
            self._outages.append(Period(self._kernel.now))
        else:
            self._outages[-1].end = self._kernel.now

    def on_commit(self, changes, sender):
        now = self._kernel.now
        for key, record in changes.items():
            folder, _, name = key.partition("/")
            if folder == layout.AGENTS and not record:
                self._absences[name].append(Period(now))
            elif folder == layout.AGENTS and self._absences[name]:
                self._absences[name][-1].end = now
            elif folder == layout.CORDONS:
                self._uncounted_until[name] = inf if record else now
            elif folder == layout.HOSTS and sender and not record:  # by `remove-host`
                self._dead.add(name)
            elif folder == layout.STATUS:
                self._ruled.discard(name)
            elif key == layout.VERDICTS and sender:
                for host, entry in layout.decode(record.data, HostRulings).hosts.items():
                    self._uncounted_until[host] = max(self._uncounted_until[host], now)
                    self._dead |= {host} if entry.ruling == "dead" else set()
                    self._ruled |= {host} if entry.pulse == self._pulse(host) else set()
        if not sender:
            return
        for host in sorted(self._treated_as_lost(changes, sender) - self._dead):
            self._check_grace(host, sender.step_began)
            self._check_brake(host, sender.step_began)
            self.ever_lost.add(host)
            self._uncounted_until[host] = max(self._uncounted_until[host], now)

    def _pulse(self, host):
        record = self._world.database.records.get(layout.key(layout.STATUS, host))
        with suppress(layout.CorruptRecord):
            return layout.decode(record.data, HostReport).pulse if record else 0
        return None

    def _treated_as_lost(self, changes, sender):
        """Returns the hosts that the commit treats as lost.

        They are marked as lost, have an instance dropped, or have one replaced while they are away.
        """
        documents, hosts = self._world.documents, set()
        for host, new in documents_in(changes):
            old = documents.by_host.get(host, HostAssignments())
            if new.adopted != old.adopted:
                continue
            kept = {assignment.serial for assignment in new.assignments}
            if new.lost or any(
                assignment.is_active and assignment.serial not in kept
                for assignment in old.assignments
            ):
                hosts.add(host)
            added = (c for c in new.assignments if c.serial >= old.next_serial and c.is_active)
            if slots := {(assignment.service, assignment.index) for assignment in added}:
                rivals = (c for c in documents.assignments() if (c.service, c.index) in slots)
                away = self._known_away(sender.step_began)
                hosts.update(
                    assignment.host
                    for assignment in rivals
                    if assignment.is_active and assignment.host in away
                )
        return {host for host in hosts if not documents.by_host.get(host, HostAssignments()).lost}

    def _known_away(self, decided):
        """Returns when each absence began that the leader cannot have missed, by host."""
        latest = {name: absences[-1] for name, absences in self._absences.items() if absences}
        since = self._unaware_since(decided)
        return {name: a.start for name, a in latest.items() if a.start < since and a.end == inf}

    def _unaware_since(self, decided):
        return decided - self._world.session_timeout - MAX_LAG

    def _check_grace(self, host, decided):
        grace, now = self._world.grace - _CLOCK_SLACK, self._kernel.now
        lag = decided - self._unaware_since(decided)
        resumed = max((o.end for o in self._outages if o.end <= decided), default=-inf)
        for absence in self._absences[host]:
            start = max(absence.start, resumed)
            if min(now, absence.end + lag) - start >= grace and absence.end >= decided - lag:
                return
        self._kernel.fail(
            "a full grace", f"{host} was marked as lost; away {self._absences[host][-1:]}"
        )

    def _check_brake(self, host, decided):
        vanished = [
            name
            for name, since in self._known_away(decided).items()
            if layout.key(layout.HOSTS, name) in self._world.database.records
            if self._uncounted_until[name] < since - MAX_LAG and name not in self._ruled
        ]
        share = len(vanished) / len(self._world.hosts)
        is_many = len(vanished) >= DEFAULT_SETTINGS.brake_hosts
        if host in vanished and is_many and share >= DEFAULT_SETTINGS.brake_share:
            self._kernel.fail("the brake holds", f"{host} was marked as lost, with {vanished} away")
