"""What a record must meet, beyond its types, to be believed.

What holds in place of an unreadable record, and how it is mended.

A reader that knew the record goes on by its last good value. One that did not uses a stand-in that
allows as little as possible, or does without the record where that lifts no restriction.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.model.access import EVERY_APP, Grant, Token
from serviced_sched.model.action import Waiting
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import Settings
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.expressions.ranking import parse_ranking
from serviced_sched.model.expressions.requirement import parse_requirement
from serviced_sched.model.host import Cordon, Host, Pool
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.names import check_host_name, check_name, split_key
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.report import HostReport
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import MAX_INSTANCES, Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, revision_of
from serviced_sched.model.units import MAX_SECONDS
from serviced_sched.store import layout, network_checks

T = TypeVar("T")

JOB_ID = re.compile(r"a?[0-9]{1,15}")
FILTER_ID = re.compile(r"[0-9]{1,15}")

_SIGNED = ("priority", "exit_code")
_MOST = {int: 2**53, float: 2.5e11}  # sums fit 64 bits, and times a calendar
# Few records match, and only those that do are searched for the number.
_ODD_NUMBER = re.compile(rb"[:,\[]\s*(?:-[0-9]|[0-9]{12}|[0-9.]+[eE]\+?[0-9]+[\s,\]}])")
_MAX_RATIO = 1000
_SHARE = re.compile(r"[0-9]{1,3}%")


def decode(key: str, data: bytes, kind: type[T]) -> T:
    """Raises CorruptRecord."""
    value = layout.decode(data, kind)
    check(key, data, value)
    if isinstance(value, Task) and layout.key(layout.REVISIONS, revision_of(value)) != key:
        raise layout.CorruptRecord("its content does not match its name")
    return value


def check(key: str, data: bytes, value: object) -> None:
    """Raises CorruptRecord. `data` is the value, encoded."""
    try:
        if _ODD_NUMBER.search(data):
            _check_numbers(value, "")
        if rule := _RULES.get(type(value)):
            rule(key, value)
    except ValueError as error:
        raise layout.CorruptRecord(str(error).partition("\n")[0]) from error


def _check_numbers(value: Any, field: str) -> None:
    if most := _MOST.get(type(value)):
        _need(-most * (field in _SIGNED) <= value <= most, f"its {field} is out of range")
    for name, part in _parts(value, field):
        _check_numbers(part, name)


def _parts(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Struct):
        yield from ((name, getattr(value, name)) for name in value.__struct_fields__)
    elif isinstance(value, dict | tuple):
        yield from (
            (field, part) for part in (value.values() if isinstance(value, dict) else value)
        )


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _named(key: str, name: str) -> str:
    _need(key.partition("/")[2] == name, "the name in it is not the one that it is stored under")
    return name


def _service(key: str, service: Service) -> None:
    check_name(service.app)
    check_name(service.name)
    is_past = key.startswith(layout.HISTORY)
    _named(key, version_key(service.key, service.version) if is_past else service.key)
    count, least = service.instances, service.min_available
    _need(isinstance(count, str) or count <= MAX_INSTANCES, "it has too many instances")
    _need(isinstance(least, int) or _SHARE.fullmatch(least), "its min_available is no share")
    _need(not service.disks, "it holds disks, which are never stored")
    if service.requires:
        parse_requirement(service.requires)


def _task(_key: str, task: Task) -> None:
    for volume in task.volumes:
        parse_requirement(volume.requires)
        if volume.rank:
            parse_ranking(volume.rank)


def _host(key: str, host: Host) -> None:
    check_host_name(_named(key, host.name))
    _need(host.reachable and not (host.cordon or host.ruling), "it holds what is never stored")
    if host.network:
        network_checks.check_host_network(host.network)


def _pool(key: str, pool: Pool) -> None:
    _named(key, pool.name)
    ratios = pool.cpu_overcommit, pool.memory_overcommit
    _need(all(0 < ratio <= _MAX_RATIO for ratio in ratios), "its overcommit is out of range")


def _datastore(key: str, datastore: Datastore) -> None:
    _named(key, datastore.name)
    parse_requirement(datastore.hosts)


def _host_assignments(key: str, document: HostAssignments) -> None:
    host, assignments = key.partition("/")[2], document.assignments
    serials = {assignment.serial for assignment in assignments}
    _need(document.cluster, "it names no cluster")
    _need(
        all(assignment.host == host for assignment in assignments), "it holds another host's copy"
    )
    _need(len(serials) == len(assignments), "it holds a serial number twice")
    _need(max(serials, default=0) < document.next_serial, "it holds a serial that it never issued")
    for service in {assignment.service for assignment in assignments}:
        for name in split_key(service):
            check_name(name)
    if document.subnets:
        network_checks.check_subnets(document.subnets)


def _job(key: str, job: Job) -> None:
    _need(JOB_ID.fullmatch(_named(key, job.id)), "its id is no number")
    if subject := job.traits.subject:
        _need(getattr(job, subject), f"it names no {subject}")


def _progress(key: str, status: JobStatus) -> None:
    _need(JOB_ID.fullmatch(key.partition("/")[2]), "its id is no number")
    _need(status.started is not None or status.state != "running", "it runs, but never started")
    _need(status.ended is None or not status.is_open, "it is open, but has ended")


def _filter(key: str, rule: Filter) -> None:
    _need(FILTER_ID.fullmatch(_named(key, rule.id)), "its id is no number")
    parse_requirement(rule.when)


def _grant(key: str, grant: Grant) -> None:
    if _named(key, grant.app) != EVERY_APP:
        check_name(grant.app)


def _schedule(key: str, schedule: Schedule) -> None:
    app = _named(key, schedule.name).rpartition(".")[0]
    _need(schedule.app == app, "it is for another app than its name says")
    _need((schedule.at is None) != (not schedule.cron), "it needs either a time or a cron text")
    try:
        start = datetime.fromtimestamp(schedule.handled, ZoneInfo(schedule.timezone))
        if schedule.cron:
            CronSim(schedule.cron, start)
    except (CronSimError, LookupError, OSError) as error:
        raise ValueError(f"its cron text or its time zone is invalid: {error}") from error


def _settings(_key: str, settings: Settings) -> None:
    _need(settings.max_running_jobs, "it lets no job run")
    parse_range(settings.network_range)


def _listing(_key: str, entries: tuple[Waiting, ...] | tuple[Backend, ...]) -> None:
    ports = (entry.port for entry in entries if isinstance(entry, Backend))
    _need(all(port < 2**16 for port in ports), "a port in it is out of range")
    spans = (span for entry in entries if isinstance(entry, Waiting) for span in entry.spans)
    slots = sum(max(0, stop - start) for start, stop in spans)
    _need(slots <= 10 * MAX_INSTANCES, "it holds more slots than a service has")


_RULES: dict[type, Callable[[str, Any], object]] = {
    Service: _service,
    Task: _task,
    Pool: _pool,
    Datastore: _datastore,
    Host: _host,
    Cordon: lambda key, cordon: _named(key, cordon.host),
    HostAssignments: _host_assignments,
    Job: _job,
    JobStatus: _progress,
    Filter: _filter,
    Grant: _grant,
    Schedule: _schedule,
    Token: lambda key, token: _named(key, token.name),
    SealedSecret: lambda key, secret: _named(key, secret.key),
    Settings: _settings,
    ServiceEndpoints: network_checks.check_endpoints,
    NetworkRecord: network_checks.check_network,
    Peer: network_checks.check_peer,
    HostReport: network_checks.check_report,
    Ingress: network_checks.check_ingress,
    tuple: _listing,
}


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
    for assignment in snapshot.assignments():
        if assignment.is_active and (service := snapshot.services.get(assignment.service)):
            aim = service.key, service.revision, service.restarts
            if (
                assignment.service,
                assignment.revision,
                assignment.restarts,
            ) != aim and aim not in aims:
                return Job("rollout", service=aim[0], revision=aim[1], restarts=aim[2])
    return Job("reschedule")


def _end_of(name: str, jobs: Mapping[str, Job], now: float) -> float:
    """Only the update that ended last can keep a service from being updated."""
    if not (job := jobs.get(name)):
        return now
    others = (each for each in jobs.values() if each.is_update and each.service == job.service)
    return job.submitted if any(each.arrival > job.arrival for each in others) else now
