"""Checks runs: a task runs again only after a recorded attempt, and an occurrence starts once."""

from collections import defaultdict

from serviced_sched.model.names import is_run_key
from serviced_sched.model.run import RunStatus
from serviced_sched.store import layout
from serviced_sched.store.records import RUNS
from tests.simulation.invariants.documents import documents_in

ONCE = "a task runs once, apart from recorded retries"


class Tasks:
    """A task is a run's key and an index. An attempt is a host and a serial."""

    def __init__(self, world):
        self._world, self._fail = world, world.kernel.fail
        self.statuses = {}  # by key; it keeps those that the store has deleted
        self.started = defaultdict(set)  # these three hold attempts by task
        self.retried = defaultdict(set)  # those that a status has recorded as not successful
        self._succeeded = defaultdict(set)
        self._issued = set()
        self._occurrences = {}

    def on_commit(self, changes, _sender):
        for key, record in changes.items():
            folder, _, name = key.partition("/")
            if folder == RUNS.folder and record:
                self._note_status(name, layout.decode(record.data, RunStatus))
        for host, document in documents_in(changes):
            for each in (a for a in document.assignments if is_run_key(a.service)):
                is_new = (host, each.serial) not in self._issued
                self._issued.add((host, each.serial))
                if is_new and self._succeeded[each.service, each.index]:
                    self._fail(ONCE, f"{each.service}/{each.index} is assigned after its success")

    def on_start(self, machine, ref):
        task, attempt = ref[:2], (machine.name, ref.serial)
        if not is_run_key(ref.service):
            return
        if attempt in self.started[task]:
            self._fail(ONCE, f"the container of {ref.service}/{ref.slot} starts again")
        self.started[task].add(attempt)
        if len(self.started[task] - self.retried[task]) > 1:
            self._fail(ONCE, f"{ref.service}/{ref.slot} starts again, and no retry is recorded")

    def completions(self):
        """Returns the attempts that really exited with 0, by task."""
        found = defaultdict(set)
        for machine in self._world.hosts:
            for ref in machine.daemon.succeeded():
                found[ref[:2]].add((machine.name, ref.serial))
        return found

    def _note_status(self, key, status):
        earlier = self.statuses.get(key)
        self.statuses[key] = status
        if (time := status.run.occurrence) and self._occurrences.setdefault(time, key) != key:
            self._fail("an occurrence starts once", f"{key} repeats {self._occurrences[time]}")
        for each in set(status.attempts).difference(earlier.attempts if earlier else ()):
            task, attempt = (key, each.index), (each.host, each.serial)
            if each.result != "succeeded":
                self.retried[task].add(attempt)
            elif (*task, each.serial) in self._world.machines[each.host].daemon.succeeded():
                self._succeeded[task].add(attempt)
            else:
                self._fail("only completed work counts", f"{key}/{each.index} never completed")
