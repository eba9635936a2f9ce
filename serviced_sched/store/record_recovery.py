"""Says which value to use for a record that is unreadable, or that differs from its backup.

`records.py` names these functions in each kind's `stand_in`, `repair` and `on_rollback`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, Literal, TypeVar

from msgspec.structs import replace

from serviced_sched.model.access import ADMIN, Grant, Token
from serviced_sched.model.host import Pool
from serviced_sched.model.identity import Authority, HostIdentity
from serviced_sched.model.job import QUEUED, Filter, Job, JobStatus
from serviced_sched.model.names import is_run_key, run_number
from serviced_sched.model.run import Run, RunStatus
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import MAX_SECONDS

T = TypeVar("T")

RollbackChoice = Literal["backup", "current", "delete"]

_UNREADABLE = "its record is unreadable"
_HIGHEST_PRIORITY = -(2**31)


@dataclass(frozen=True)
class Rollback(Generic[T]):
    """One record that differs between a cluster and the backup that it is rolled back to."""

    name: str
    backed_up: T | None  # None if the record is absent or unreadable
    current: T | None  # None if the record is absent or unreadable
    is_current_unreadable: bool
    backup_time: str  # ISO 8601


def empty_grant(app: str, _snapshot: Snapshot, _now: float) -> Grant:
    return Grant(app, pools=(), hosts=(), datastores=())


def closed_pool(name: str, _snapshot: Snapshot, _now: float) -> Pool:
    """Returns a pool that takes no new instance, and never marks a host as lost."""
    return Pool(name, grace=MAX_SECONDS, max_instances_per_host=0)


def pausing_filter(name: str, _snapshot: Snapshot, _now: float) -> Filter:
    return Filter(name, "pause", priority=_HIGHEST_PRIORITY, reason=_UNREADABLE)


def cancelled_job(name: str, snapshot: Snapshot, _now: float) -> Job:
    return replace(_guess_job(snapshot), id=name, reason=_UNREADABLE, cancelled=True)


def cancelled_status(name: str, snapshot: Snapshot, now: float) -> JobStatus:
    ended = _guess_end_time(name, snapshot.jobs, now)
    return JobStatus("cancelled", message=_UNREADABLE, ended=ended)


def repair_job_status(name: str, snapshot: Snapshot) -> JobStatus:
    """Returns the leader's status of the job. If there is no such job, it drops the stand-in.

    Otherwise the stand-in would cancel the job that is given this id later.
    """
    if name not in snapshot.jobs:
        snapshot.progress.pop(name, None)
    return snapshot.progress.get(name, QUEUED)


def failed_run(name: str, _snapshot: Snapshot, now: float) -> RunStatus:
    """Ends the run, because nothing says any more which of its tasks have finished.

    It has no time of creation, so it stands for whichever run has that number.
    """
    return RunStatus(Run(run_number(name), "manual", 0.0), 0, "failed", _UNREADABLE, ended=now)


def repair_run(name: str, snapshot: Snapshot) -> RunStatus:
    return snapshot.runs.get(name) or failed_run(name, snapshot, 0.0)


def choose_service(record: Rollback[Service]) -> RollbackChoice:
    """A run goes on only if it was under way at the time of the backup, and still is.

    One that has ended since would run again, and the backup may lack the task of a newer one.
    """
    if not is_run_key(record.name):
        return "backup"
    old, current = record.backed_up, record.current
    return "current" if old and current and old.revision == current.revision else "delete"


def choose_run(record: Rollback[RunStatus]) -> RollbackChoice:
    """A rollback undoes no work, so it keeps the record of what has been done."""
    return "current" if record.current else "backup"


def choose_grant(record: Rollback[Grant]) -> RollbackChoice:
    """A rollback must not give an app the access that it has lost since the backup."""
    return "backup" if record.is_current_unreadable else "current"


def choose_token(record: Rollback[Token]) -> RollbackChoice:
    """Keeps only the tokens that were created after the backup, and the administrator's.

    The store may itself come from an older backup, with tokens that were revoked before this one.
    """
    if record.name == ADMIN:
        return "current" if record.current else "backup"
    with suppress(ValueError):  # The backup's time is unreadable.
        taken = datetime.fromisoformat(record.backup_time).timestamp()
        if record.current and record.current.created >= taken:
            return "current"
    return "delete"


def choose_authority(record: Rollback[Authority]) -> RollbackChoice:
    """The later one wins, because that is the one that the hosts trust."""
    old, current = record.backed_up, record.current
    return "current" if current and (not old or current.progress >= old.progress) else "backup"


def choose_identity(record: Rollback[HostIdentity]) -> RollbackChoice:
    """Locks out no member. `restore.py` then drops the hosts that were removed."""
    old, current = record.backed_up, record.current
    return "current" if current and (not old or current.joined >= old.joined) else "backup"


def choose_secret(record: Rollback[SealedSecret]) -> RollbackChoice:
    """The later value wins. A removed secret returns, because restored services may need it."""
    old, current = record.backed_up, record.current
    return "current" if current and (not old or current.updated >= old.updated) else "backup"


def _guess_job(snapshot: Snapshot) -> Job:
    """Returns a rollout for an unfinished update that has no job, if there is one.

    Without a job, that update would begin again, although it may have been cancelled.
    """
    targets = {(job.service, job.revision, job.restarts) for job in snapshot.jobs.values()}
    for assignment in snapshot.assignments():
        if assignment.is_active and (service := snapshot.services.get(assignment.service)):
            target = service.key, service.revision, service.restarts
            running = assignment.service, assignment.revision, assignment.restarts
            if running != target and target not in targets:
                return Job("rollout", service=target[0], revision=target[1], restarts=target[2])
    return Job("reschedule")


def _guess_end_time(name: str, jobs: Mapping[str, Job], now: float) -> float:
    """Dates an older update early, because the update that ended last can block further updates."""
    if not (job := jobs.get(name)):
        return now
    updates = (each for each in jobs.values() if each.is_update and each.service == job.service)
    return job.submitted if any(each.arrival > job.arrival for each in updates) else now
