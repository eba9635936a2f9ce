"""What a record must meet, beyond its types, to be believed."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from serviced_sched.model.access import EVERY_APP, Grant, Token
from serviced_sched.model.action import Waiting
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.assignment import Assignments
from serviced_sched.model.discovery import Backend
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
from serviced_sched.model.settings import Settings
from serviced_sched.model.snapshot import version_key
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, revision_of
from serviced_sched.store import layout, network_soundness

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
        network_soundness.check_host_network(host.network)


def _pool(key: str, pool: Pool) -> None:
    _named(key, pool.name)
    ratios = pool.cpu_overcommit, pool.memory_overcommit
    _need(all(0 < ratio <= _MAX_RATIO for ratio in ratios), "its overcommit is out of range")


def _datastore(key: str, datastore: Datastore) -> None:
    _named(key, datastore.name)
    parse_requirement(datastore.hosts)


def _assignments(key: str, document: Assignments) -> None:
    host, copies = key.partition("/")[2], document.copies
    serials = {copy.serial for copy in copies}
    _need(document.cluster, "it names no cluster")
    _need(all(copy.host == host for copy in copies), "it holds another host's copy")
    _need(len(serials) == len(copies), "it holds a serial number twice")
    _need(max(serials, default=0) < document.next_serial, "it holds a serial that it never issued")
    for service in {copy.service for copy in copies}:
        for name in split_key(service):
            check_name(name)
    if document.subnets:
        network_soundness.check_subnets(document.subnets)


def _job(key: str, job: Job) -> None:
    _need(JOB_ID.fullmatch(_named(key, job.id)), "its id is no number")
    _need(job.service or not job.is_update, "it names no service")
    _need(job.host or job.kind != "drain", "it names no host")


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
    Assignments: _assignments,
    Job: _job,
    JobStatus: _progress,
    Filter: _filter,
    Grant: _grant,
    Schedule: _schedule,
    Token: lambda key, token: _named(key, token.name),
    SealedSecret: lambda key, secret: _named(key, secret.key),
    Settings: _settings,
    ServiceEndpoints: network_soundness.check_endpoints,
    NetworkRecord: network_soundness.check_network,
    Peer: network_soundness.check_peer,
    HostReport: network_soundness.check_report,
    Ingress: network_soundness.check_ingress,
    tuple: _listing,
}
