"""Makes the snapshot on which a viewer's operations run. It holds none of the hidden values.

So no answer can depend on those values: not a listing, and not a plan that tries a guess.
"""

import hmac
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from serviced_sched.model.app_history import AppHistory, AppliedChange
from serviced_sched.model.assignment import UNKNOWN_REVISION, HostAssignments
from serviced_sched.model.hidden_values import placeholder, substitute_values
from serviced_sched.model.job import Job
from serviced_sched.model.names import split_key
from serviced_sched.model.report import HostReport
from serviced_sched.model.run import Run, RunStatus
from serviced_sched.model.service import NO_TASK, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Command, Task, revision_of
from serviced_sched.operations.listings.views import ViewsFactory

T = TypeVar("T")


class ValueHider:
    """Replaces each value with a keyed digest, and each revision with that of the resulting task.

    So equal versions stay equal, and different ones stay different. Agents that have the same key
    give the same answers. Only the records that have changed since the last call are worked on.
    """

    def __init__(self, key: str = "") -> None:
        self._key = hmac.digest(key.encode() or secrets.token_bytes(), b"viewers", "sha256")
        self.views_factory = ViewsFactory()  # Sharing one would rebuild its index for each caller.
        self._lock = threading.Lock()
        self._tables: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}  # stored, and hidden
        self._stored_tasks: Mapping[str, Task] = {}
        self._revisions: dict[tuple[str, str], str] = {}  # by app and stored revision
        self._tasks: dict[str, Task] = {}
        self._limit = 0  # how many revisions it may know before it looks for unused ones

    def hide(self, snapshot: Snapshot) -> Snapshot:
        hidden = snapshot.fork()
        with self._lock:
            self._stored_tasks = snapshot.tasks
            self._forget_unused_tasks()
            hidden.services = self._table("services", snapshot.services, self._service)
            hidden.history = self._table("history", snapshot.history, self._service)
            hidden.applies = self._table("applies", snapshot.applies, self._applies)
            hidden.jobs = self._table("jobs", snapshot.jobs, self._job)
            hidden.host_assignments = self._table("work", snapshot.host_assignments, self._document)
            hidden.reports = self._table("reports", snapshot.reports, self._report)
            hidden.runs = self._keyed_table("runs", snapshot.runs, self._run_status)
            hidden.tasks = self._tasks
        return hidden

    def _table(self, name: str, stored: dict[str, T], hide: Callable[[T], T]) -> dict[str, T]:
        return self._keyed_table(name, stored, lambda _, record: hide(record))

    def _keyed_table(
        self, name: str, stored: dict[str, T], hide: Callable[[str, T], T]
    ) -> dict[str, T]:
        before, hidden = self._tables.get(name, ({}, {}))
        if stored != before:  # Records are shared between snapshots, so this is mostly by identity.
            hidden = {
                key: hidden[key] if before.get(key) is record else hide(key, record)
                for key, record in stored.items()
            }
        self._tables[name] = stored.copy(), hidden
        return hidden.copy()

    def _service(self, service: Service) -> Service:
        revision = self._revision(service.key, service.revision, service.task)
        actions: dict[str, Command] = {
            name: placeholder(self._digest(service.app, f"action {name}", repr(command)))
            for name, command in service.actions.items()
        }
        task = self._tasks.get(revision, NO_TASK)
        run = service.run and self._run(service.key, service.run)
        return replace(service, task=task, revision=revision, actions=actions, run=run)

    def _run_status(self, key: str, status: RunStatus) -> RunStatus:
        return replace(status, run=self._run(key, status.run))

    def _run(self, key: str, run: Run) -> Run:
        return replace(run, revision=self._revision(key, run.revision))

    def _applies(self, history: AppHistory) -> AppHistory:
        def hide(change: AppliedChange) -> AppliedChange:
            if not (before := change.before):
                return change
            revision = self._revision(before.key, before.revision)
            return replace(change, before=replace(before, revision=revision))

        applies = (
            replace(each, changes=tuple(map(hide, each.changes))) for each in history.applies
        )
        return replace(history, applies=tuple(applies))

    def _job(self, job: Job) -> Job:
        revision, previous = (self._revision(job.service, r) for r in (job.revision, job.previous))
        return replace(job, revision=revision, previous=previous)

    def _document(self, document: HostAssignments) -> HostAssignments:
        assignments = (
            replace(each, revision=self._revision(each.service, each.revision))
            for each in document.assignments
        )
        return replace(document, assignments=tuple(assignments))

    def _report(self, report: HostReport) -> HostReport:
        return replace(report, ahead=self._document(report.ahead)) if report.ahead else report

    def _revision(self, service: str, stored: str, task: Task | None = None) -> str:
        """Digests differ between apps, or one app's operator could test guesses about another."""
        if stored in ("", UNKNOWN_REVISION):
            return stored
        app = split_key(service)[0]
        revision = self._revisions.get((app, stored))
        if revision not in self._tasks and (task := task or self._stored_tasks.get(stored)):
            task = substitute_values(task, lambda *value: placeholder(self._digest(app, *value)))
            self._tasks[revision := revision or revision_of(task)] = task
        elif revision is None:
            revision = self._digest(app, stored)[:16]
        self._revisions[app, stored] = revision
        return revision

    def _digest(self, *texts: str) -> str:
        return hmac.digest(self._key, ascii(texts).encode(), "sha256").hex()

    def _forget_unused_tasks(self) -> None:
        if len(self._revisions) > self._limit:
            known = self._revisions.items()
            self._revisions = {key: new for key, new in known if key[1] in self._stored_tasks}
            kept = self._tasks.keys() & self._revisions.values()
            self._tasks = {revision: self._tasks[revision] for revision in kept}
            self._limit = 2 * len(self._revisions)
