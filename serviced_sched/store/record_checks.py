"""Checks what a record must meet beyond its types. `records.py` says which check each kind has.

Each check takes the record's name and its value, and raises ValueError if the value is invalid.
The checks of the cluster network's records are in `network_checks.py`.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from serviced_sched.model.access import EVERY_APP, Grant
from serviced_sched.model.action import Waiting
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.autoscale import Autoscale, parse_prometheus_url
from serviced_sched.model.cluster import MIN_CERTIFICATE_LIFE, Settings
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.errors import BadInput
from serviced_sched.model.expressions.ranking import parse_ranking
from serviced_sched.model.expressions.requirement import parse_requirement
from serviced_sched.model.host import Host, Pool, Size
from serviced_sched.model.identity import Authority
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.named_resources import MAX_AMOUNT, MAX_NAMES, check_resource_name
from serviced_sched.model.names import (
    check_host_name,
    check_name,
    check_stored_name,
    is_run_key,
    parent_name,
    run_name,
    run_number,
    service_key,
)
from serviced_sched.model.run import MAX_COMPLETIONS, MAX_PARALLELISM, RunStatus
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import MAX_INSTANCES, Service
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task
from serviced_sched.model.units import MAX_BYTES, MAX_CORES, MILLICORES
from serviced_sched.model.use_history import MAX_SPANS, UseHistory
from serviced_sched.store import network_checks

JOB_ID = re.compile(r"a?[0-9]{1,15}")
RUN_KEY = re.compile(r"[^.]+\.[^.]+\.run-[1-9][0-9]{0,14}")
FILTER_ID = re.compile(r"[0-9]{1,15}")

WRONG_NAME = "its content does not match its name"

_SIGNED_FIELDS = ("priority", "exit_code")
# With these limits, sums of integers fit in 64 bits, and times are dates that Python can show.
_MAX_NUMBER = {int: 2**53, float: 2.5e11}
# This matches a negative or very large number in JSON. Few records have one.
_SUSPECT_NUMBER = re.compile(rb"[:,\[]\s*(?:-[0-9]|[0-9]{12}|[0-9.]+[eE]\+?[0-9]+[\s,\]}])")
_MAX_OVERCOMMIT = 1000
_PERCENTAGE = re.compile(r"[0-9]{1,3}%")


def check_numbers(data: bytes, value: object) -> None:
    """Checks the range of each number in a record of any kind. `data` is the value, encoded."""
    if _SUSPECT_NUMBER.search(data):
        _check_number_ranges(value, "")


def check_service(_name: str, service: Service) -> None:
    check_name(service.app)
    check_stored_name(service.name)
    if service.batch or service.schedule or service.run or is_run_key(service.key):
        _check_runs(service)
    count, minimum = service.instances, service.min_available
    _require(isinstance(count, str) or count <= MAX_INSTANCES, "it has too many instances")
    _require(
        isinstance(minimum, int) or _PERCENTAGE.fullmatch(minimum),
        "its min_available is neither a number nor a percentage",
    )
    _check_resources(service.resources, 1)
    if service.requires:
        parse_requirement(service.requires)
    if service.autoscale:
        _require(isinstance(count, int) and not service.batch, "it has no count to autoscale")
        _check_autoscale(service.autoscale)


def _check_autoscale(policy: Autoscale) -> None:
    _require(
        all(isinstance(t, int) or _PERCENTAGE.fullmatch(t) for t in (policy.cpu, policy.memory)),
        "a target of its autoscale is neither a number nor a percentage",
    )
    _require(policy.per_instance or not policy.query, "its query has no target")


def check_app_history(name: str, history: AppHistory) -> None:
    numbers = [each.number for each in history.applies]
    _require(numbers and all(b == a + 1 for a, b in pairwise(numbers)), "its numbers have a gap")
    for apply in history.applies:
        _require((apply.restores or 0) < apply.number, "a rollback in it does not go back")
        for change in apply.changes:
            key = service_key(check_name(name), check_name(change.name))
            if change.before:
                _require(change.before.key == key, WRONG_NAME)
                check_service(key, change.before)


def check_use_history(_name: str, history: UseHistory) -> None:
    _require(len(history.spans) <= MAX_SPANS, "it has too many spans")
    _require(all(a.start < b.start for a, b in pairwise(history.spans)), "it is out of order")


def _check_runs(service: Service) -> None:
    name, run, batch = parent_name(service.name), service.run, service.batch
    _require(service.name == (run_name(name, run.number) if run else name), WRONG_NAME)
    if not batch:
        raise ValueError("it has no batch settings")
    _require(0 < batch.parallelism <= MAX_PARALLELISM, "its parallelism is out of range")
    count = batch.completions
    _require(isinstance(count, str) or count <= MAX_COMPLETIONS, "it has too many tasks")
    _require(run or service.instances == 0, "it has both batch settings and instances")
    if service.schedule:
        _check_cron(service.schedule.cron, service.schedule.timezone, service.cursor.handled)


def check_run_status(name: str, status: RunStatus) -> None:
    _require(RUN_KEY.fullmatch(name) and run_number(name) == status.run.number, WRONG_NAME)
    _require(status.tasks <= MAX_COMPLETIONS, "it has too many tasks")
    bounds = [bound for span in status.finished for bound in span]
    _require(bounds == sorted(set(bounds)), "its finished tasks are out of order")


def check_task(_name: str, task: Task) -> None:
    for volume in task.volumes:
        parse_requirement(volume.requires)
        if volume.rank:
            parse_ranking(volume.rank)


def check_artifact(_name: str, artifact: Artifact) -> None:
    try:
        for blob in artifact.blobs:
            blob.checked()
    except BadInput as error:
        raise ValueError(str(error)) from None
    for host in artifact.hosts:
        check_host_name(host)


def check_host(name: str, host: Host) -> None:
    check_host_name(name)
    _require(
        host.reachable and not (host.cordon or host.ruling), "it has fields that are never stored"
    )
    _check_resources(host.resources, 0)
    if host.network:
        network_checks.check_host_network(host.network)


def _check_resources(amounts: dict[str, int], least: int) -> None:
    _require(len(amounts) <= MAX_NAMES, "it has too many named resources")
    for name, amount in amounts.items():
        check_resource_name(name)
        _require(least <= amount <= MAX_AMOUNT, f"its amount of {name} is out of range")


def check_pool(_name: str, pool: Pool) -> None:
    ratios = pool.cpu_overcommit, pool.memory_overcommit
    _require(all(0 < each <= _MAX_OVERCOMMIT for each in ratios), "its overcommit is out of range")


def check_estimate(_name: str, size: Size) -> None:
    _require(size.cpu <= MAX_CORES * MILLICORES and size.memory <= MAX_BYTES, "it is too large")


def check_datastore(_name: str, datastore: Datastore) -> None:
    parse_requirement(datastore.hosts)


def check_host_assignments(host: str, document: HostAssignments) -> None:
    assignments = document.assignments
    serials = {assignment.serial for assignment in assignments}
    _require(document.cluster, "it names no cluster")
    _require(all(each.host == host for each in assignments), "it holds another host's instance")
    _require(len(serials) == len(assignments), "it holds a serial number twice")
    _require(
        max(serials, default=0) < document.next_serial, "it holds a serial that it never issued"
    )
    for service in {assignment.service for assignment in assignments}:
        network_checks.check_service_key(service)
    if document.subnets:
        network_checks.check_subnets(document.subnets)


def check_job(name: str, job: Job) -> None:
    _require(JOB_ID.fullmatch(name), "its id is not a number")
    if subject := job.traits.subject:
        _require(getattr(job, subject), f"it names no {subject}")


def check_job_status(name: str, status: JobStatus) -> None:
    _require(JOB_ID.fullmatch(name), "its id is not a number")
    _require(status.started is not None or status.state != "running", "it runs, but never started")
    _require(status.ended is None or not status.is_open, "it is open, but has ended")


def check_filter(name: str, job_filter: Filter) -> None:
    _require(FILTER_ID.fullmatch(name), "its id is not a number")
    parse_requirement(job_filter.when)


def check_grant(app: str, _grant: Grant) -> None:
    if app != EVERY_APP:
        check_name(app)


def check_schedule(name: str, schedule: Schedule) -> None:
    _require(schedule.app == name.rpartition(".")[0], "it is for another app than its name says")
    _require((schedule.at is None) != (not schedule.cron), "it needs either a time or a cron text")
    _check_cron(schedule.cron, schedule.timezone, schedule.handled)


def _check_cron(cron: str, zone: str, since: float) -> None:
    try:
        start = datetime.fromtimestamp(since, ZoneInfo(zone))
        if cron:
            CronSim(cron, start)
    except (CronSimError, LookupError, OSError) as error:
        raise ValueError(f"its cron text or its time zone is invalid: {error}") from error


def check_settings(_name: str, settings: Settings) -> None:
    _require(settings.max_running_jobs, "it lets no job run")
    parse_range(settings.network_range)
    parse_prometheus_url(settings.prometheus_url)
    _require(settings.certificate_life >= MIN_CERTIFICATE_LIFE, "its certificates last too briefly")


def check_authority(_name: str, authority: Authority) -> None:
    _require(authority.signing in authority.ids, "it lacks the CA that signs")


def check_backends(_name: str, backends: tuple[Backend, ...]) -> None:
    _require(all(backend.port < 2**16 for backend in backends), "a port in it is out of range")


def check_waiting(_name: str, entries: tuple[Waiting, ...]) -> None:
    slots = sum(max(0, stop - start) for entry in entries for start, stop in entry.spans)
    _require(slots <= 10 * MAX_INSTANCES, "it holds more slots than a service has")


def check_staged(name: str, data: bytes) -> None:
    _require(is_staged_intact(name, data), WRONG_NAME)


def is_staged_intact(name_or_key: str, data: bytes) -> bool:
    """A chunk's name ends in its hash. A commit record has no dot, and only has to exist."""
    return "." not in name_or_key or name_or_key.endswith(f".{short_hash(data)}")


def short_hash(data: bytes) -> str:
    """Returns the hash that is used in the names of records."""
    return sha256(data).hexdigest()[:16]


def _check_number_ranges(value: Any, field: str) -> None:
    if most := _MAX_NUMBER.get(type(value)):
        least = -most if field in _SIGNED_FIELDS else 0
        _require(least <= value <= most, f"its {field} is out of range")
    for name, part in _nested_values(value, field):
        _check_number_ranges(part, name)


def _nested_values(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    """Yields the values directly inside this one, each with the name of the field that holds it."""
    if isinstance(value, Struct):
        yield from ((name, getattr(value, name)) for name in value.__struct_fields__)
    elif isinstance(value, dict):
        yield from ((field, part) for part in value.values())
    elif isinstance(value, tuple):
        yield from ((field, part) for part in value)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
