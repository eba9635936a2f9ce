"""The controller that keeps each service's history of use, and deletes it with the service."""

from collections.abc import Iterator

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.agent.leader.rounds import Rounds, read_samples
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.names import parent_key
from serviced_sched.model.report import NOT_REPORTED, AssignmentReport
from serviced_sched.model.samples import READING_INTERVAL
from serviced_sched.model.use_history import UseHistory
from serviced_sched.planning.use_recorder import UseRecorder
from serviced_sched.store import records
from serviced_sched.store.changes import Changes

# A large cluster is read in parts, a second apart, so that no cycle takes long.
_PAUSE, _READ_AT_ONCE, _STORED_AT_ONCE = 1.0, 2000, 100


class UseHistorian(Controller):
    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        stored = leader.cache.table(records.USE)
        self._recorders = {key: UseRecorder(history) for key, history in stored.items()}
        self._gone = {key for key in stored if self._is_gone(key)}
        self._rounds = Rounds(READING_INTERVAL, self._find_services, leader.now)
        self._last_read = leader.now

    def notice(self, changes: Changes) -> None:
        changed = changes.of(records.SERVICES)
        self._gone.update(key for key in changed if key in self._recorders and self._is_gone(key))
        for host, old, new in self.leader.view.changed_reports(changes):
            for serial, report in new.assignments.items():
                if report.oom_killed and _is_new_kill(old.assignments.get(serial), report):
                    self._note_kill(host, serial)

    def step(self, now: float) -> None:
        if self.leader.view.snapshot.format < FORMAT_VERSION:
            return
        writes: dict[str, UseHistory | None] = dict.fromkeys(sorted(self._gone))
        while self._gone:
            del self._recorders[self._gone.pop()]
        if self._rounds.due(now) and not 0 <= now - self._last_read < _PAUSE:
            self._last_read = now
            writes |= self._read_some(now)
        if writes:
            self.leader.writer.queue_records({records.USE.key(k): v for k, v in writes.items()})
            self.leader.writer.commit()

    def _find_services(self) -> Iterator[str]:
        return (key for key, each in self.leader.view.snapshot.services.items() if not each.run)

    def _is_gone(self, key: str) -> bool:
        cache = self.leader.cache
        return key not in cache.snapshot.services and records.SERVICES.key(key) not in cache.corrupt

    def _read_some(self, now: float) -> dict[str, UseHistory]:
        """Reads the next services' samples, and returns the histories to store."""
        unread, latest = self._rounds.left, self.leader.background.samples
        due: dict[str, UseHistory] = {}
        for key, found in read_samples(unread, self._find_running, latest, _READ_AT_ONCE).items():
            samples = {each.index: sample for each, sample in found}
            if samples or key in self._recorders:
                recorder = self._recorder(key)
                recorder.read(samples, now)
                if recorder.is_due and len(due) < _STORED_AT_ONCE:
                    due[key] = recorder.history
                    recorder.mark_stored()
        return due

    def _find_running(self, key: str) -> Iterator[Assignment]:
        """The tasks of a service's runs count for it, but a one-off command is other work."""
        state = self.leader.view.state
        snapshot = state.snapshot
        if not (service := snapshot.services.get(key)):  # It has gone since the round began.
            return
        runs = state.runs.live(key) if service.batch else ()
        for name in (key, *(run.key for run in runs if not run.is_one_off)):
            for assignment in state.ledger.unordered_assignments(name):
                if snapshot.report(assignment).phase == "running":
                    yield assignment

    def _note_kill(self, host: str, serial: int) -> None:
        snapshot = self.leader.view.snapshot
        document = snapshot.host_assignments.get(host)
        for assignment in document.assignments if document else ():
            if assignment.serial != serial:
                continue
            key, service = parent_key(assignment.service), snapshot.services.get(assignment.service)
            if service and not service.is_one_off and not self._is_gone(key):
                task = snapshot.tasks.get(assignment.revision)
                limit = task.limits.memory if task and task.limits else 0
                # A host that runs out kills instances that are far below their own limits.
                if host in snapshot.hosts and "memory" in snapshot.hosts[host].pressure:
                    limit = 0
                self._recorder(key).note_kill(limit, self.leader.now)

    def _recorder(self, key: str) -> UseRecorder:
        if key not in self._recorders:
            self._recorders[key] = UseRecorder()
        return self._recorders[key]


def _is_new_kill(old: AssignmentReport | None, new: AssignmentReport) -> bool:
    """A report names the cause of the last exit for as long as the next run lasts."""
    old = old or NOT_REPORTED
    return not old.oom_killed or (new.phase != "failed" and new.has_failed_since(old))
