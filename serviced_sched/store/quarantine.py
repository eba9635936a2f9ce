"""What holds in place of an unreadable record, and how it is mended.

A reader that knew the record goes on by its last good value. One that did not uses a stand-in that
allows as little as possible, or does without the record where that lifts no restriction.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from serviced_sched.model.access import Grant
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.settings import Settings
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import MAX_SECONDS
from serviced_sched.store import layout
from serviced_sched.store.soundness import FILTER_ID, JOB_ID

CAUTIOUS_SETTINGS = Settings(max_running_jobs=1, brake_hosts=1, brake_share=0.0)

# Folders and keys whose unreadable records the sweep deletes, as that lifts no restriction.
_DISPOSABLE = (
    layout.HISTORY,
    layout.PROPOSALS,
    layout.VOLUME_REQUESTS,
    layout.EVENTS,
    layout.WAITING,
    layout.BACKENDS,
    *layout.NETWORK_FOLDERS,
    layout.AGENTS,
    layout.VERDICTS,
)

_NAMES = {layout.JOBS: JOB_ID, layout.PROGRESS: JOB_ID, layout.FILTERS: FILTER_ID}
_UNREADABLE = "its record is unreadable"
_FIRST = -(2**31)
_SWEPT = "the leader deletes it within five minutes"
_JOBS = "the leader rewrites it, or else cancels the job; then repeat its command"
_WORKERS = "its agent rewrites it; if that is gone for good, run `remove-host {name}`"
_REMEDIES = {
    layout.SERVICES: "apply {name} again",
    layout.REVISIONS: "apply the services that use it again; if none does, " + _SWEPT,
    layout.POOLS: "apply pool {name} again",
    layout.DATASTORES: "apply datastore {name} again",
    layout.CORDONS: "run `uncordon {name}`, and `cordon {name}` if it is to stay closed",
    layout.GRANTS: "run `grant remove '{name}'`, and `grant set` it again",
    layout.FILTERS: "run `jobs filters remove {name}`, and add the filter again",
    layout.SCHEDULES: "run `schedule remove {name}` if it is listed, and `schedule add` it again",
    layout.SECRETS: "run `secret set {name}`",
    layout.TOKENS: "run `token revoke {name}`, and create it again",
    layout.ADMIN_TOKEN: "restart a scheduler to rewrite it",
    layout.SETTINGS: "run `config set` for each setting that is not to have its default",
    layout.HOSTS: _WORKERS,
    layout.STATUS: _WORKERS,
    layout.ASSIGNMENTS: (
        "the leader rewrites it from what it or the host's agent knows; start that agent, or run "
        "`declare-dead {name}`"
    ),
    layout.STAGED: "repeat the last large command",
    "leader": "the schedulers elect a leader afresh",
    layout.JOBS: _JOBS,
    layout.PROGRESS: _JOBS,
}


def remedy(key: str) -> str:
    folder, _, name = key.partition("/")
    if folder in layout.NETWORK_FOLDERS:
        return "the leader rewrites it"
    if is_disposable(key):
        return _SWEPT
    return (_REMEDIES.get(key) or _REMEDIES[folder]).format(name=name)


def is_disposable(key: str) -> bool:
    """That includes one under a name that no command could give, or take away."""
    folder, _, name = key.partition("/")
    is_stray = folder in _NAMES and not _NAMES[folder].fullmatch(name)
    return is_stray or key in _DISPOSABLE or folder in _DISPOSABLE


def stand_in(key: str, snapshot: Snapshot, now: float) -> object | None:
    folder, _, name = key.partition("/")
    if is_disposable(key):
        return None
    match folder:
        case layout.GRANTS:
            return Grant(name, pools=(), hosts=(), datastores=())
        case layout.POOLS:
            return Pool(name, grace=MAX_SECONDS, max_instances_per_host=0)
        case layout.CORDONS:
            return Cordon(name)
        case layout.FILTERS:
            return Filter(name, "pause", priority=_FIRST, reason=_UNREADABLE)
        case layout.JOBS if name not in snapshot.jobs:
            return replace(_likely_job(snapshot), id=name, reason=_UNREADABLE, cancelled=True)
        case layout.PROGRESS:
            return JobStatus(
                "cancelled", message=_UNREADABLE, ended=_end_of(name, snapshot.jobs, now)
            )
    return None


def _likely_job(snapshot: Snapshot) -> Job:
    """An update that no job accounts for would begin again, though it may have been cancelled."""
    aims = {(job.service, job.revision, job.restarts) for job in snapshot.jobs.values()}
    for copy in snapshot.copies():
        if copy.is_active and (service := snapshot.services.get(copy.service)):
            aim = service.key, service.revision, service.restarts
            if (copy.service, copy.revision, copy.restarts) != aim and aim not in aims:
                return Job("rollout", service=aim[0], revision=aim[1], restarts=aim[2])
    return Job("reschedule")


def _end_of(name: str, jobs: Mapping[str, Job], now: float) -> float:
    """Only the update that ended last can keep a service from being updated."""
    if not (job := jobs.get(name)):
        return now
    others = (each for each in jobs.values() if each.is_update and each.service == job.service)
    return job.submitted if any(each.arrival > job.arrival for each in others) else now
