"""Guarantees 3 and 4: a host is given up only after a full grace, and never under the brake.

The leader acts on what it last heard, which may be a session and a feed's lag out of date.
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
class Spell:
    start: float
    end: float = inf


class Losses:
    def __init__(self, world):
        self.given_up = set()  # hosts, ever
        self._dead = set()  # as an operator has declared
        self._ruled = set()  # by an operator, and without a report since
        self._world, self._kernel = world, world.kernel
        self._absences = defaultdict(list)  # by host
        self._outages = []
        self._excused = defaultdict(lambda: -inf)  # by host: when it last had no say in the brake

    def on_outage(self, is_down):
        if is_down:
            self._outages.append(Spell(self._kernel.now))
        else:
            self._outages[-1].end = self._kernel.now

    def on_commit(self, changes, sender):
        now = self._kernel.now
        for key, record in changes.items():
            folder, _, name = key.partition("/")
            if folder == layout.AGENTS and not record:
                self._absences[name].append(Spell(now))
            elif folder == layout.AGENTS and self._absences[name]:
                self._absences[name][-1].end = now
            elif folder == layout.CORDONS:
                self._excused[name] = inf if record else now
            elif folder == layout.HOSTS and sender and not record:  # by `remove-host`
                self._dead.add(name)
            elif folder == layout.STATUS:
                self._ruled.discard(name)
            elif key == layout.VERDICTS and sender:
                for host, verdict in layout.decode(record.data, HostRulings).hosts.items():
                    self._excused[host] = max(self._excused[host], now)
                    self._dead |= {host} if verdict.ruling == "dead" else set()
                    self._ruled |= {host} if verdict.pulse == self._pulse(host) else set()
        for host in sorted(self._abandoned_by(changes, sender) - self._dead) if sender else ():
            self._check_grace(host, sender.step_began)
            self._check_brake(host, sender.step_began)
            self.given_up.add(host)
            self._excused[host] = max(self._excused[host], now)

    def _pulse(self, host):
        record = self._world.database.records.get(layout.key(layout.STATUS, host))
        with suppress(layout.CorruptRecord):
            return layout.decode(record.data, HostReport).pulse if record else 0
        return None

    def _abandoned_by(self, changes, sender):
        """Hosts that are marked lost, have an instance dropped, or have one replaced while away."""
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
        """Hosts whose absence the leader cannot have missed, with when it began."""
        latest = {name: absences[-1] for name, absences in self._absences.items() if absences}
        since = self._blind_from(decided)
        return {name: a.start for name, a in latest.items() if a.start < since and a.end == inf}

    def _blind_from(self, decided):
        return decided - self._world.session_timeout - MAX_LAG

    def _check_grace(self, host, decided):
        grace, now = self._world.grace - _CLOCK_SLACK, self._kernel.now
        blindness = decided - self._blind_from(decided)
        resumed = max((o.end for o in self._outages if o.end <= decided), default=-inf)
        for absence in self._absences[host]:
            start = max(absence.start, resumed)
            if (
                min(now, absence.end + blindness) - start >= grace
                and absence.end >= decided - blindness
            ):
                return
        self._kernel.fail("a full grace", f"{host} was given up; away {self._absences[host][-1:]}")

    def _check_brake(self, host, decided):
        vanished = [
            name
            for name, since in self._known_away(decided).items()
            if layout.key(layout.HOSTS, name) in self._world.database.records
            if self._excused[name] < since - MAX_LAG and name not in self._ruled
        ]
        share = len(vanished) / len(self._world.hosts)
        is_many = len(vanished) >= DEFAULT_SETTINGS.brake_hosts
        if host in vanished and is_many and share >= DEFAULT_SETTINGS.brake_share:
            self._kernel.fail("the brake holds", f"{host} was given up, with {vanished} away")
