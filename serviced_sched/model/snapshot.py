"""The snapshot of a cluster, which holds everything that a decision may depend on."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from serviced_sched.model.access import EVERY_APP, Grant
from serviced_sched.model.action import Proposal, Waiting
from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.autoscale import AutoscaleStatus
from serviced_sched.model.cluster import DEFAULT_SETTINGS, FORMAT_VERSION, Settings
from serviced_sched.model.host import Host, Pool, Size
from serviced_sched.model.job import QUEUED, Filter, Job, JobStatus
from serviced_sched.model.network import NETWORK_FORMAT, NetworkKind
from serviced_sched.model.network_records import Peer, ServiceEndpoints
from serviced_sched.model.report import NOT_REPORTED, AssignmentReport, HostReport
from serviced_sched.model.run import RunStatus
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import KEPT_VERSIONS, Service
from serviced_sched.model.storage import Datastore, VolumeId, VolumeRequest
from serviced_sched.model.task import Task
from serviced_sched.model.transfer import DataSize
from serviced_sched.model.usage import Usage

_MIN_LEASE = 1.0  # a lease of 0 would mean no lease
_default_pool = lru_cache(maxsize=256)(Pool)


def version_key(service: str, version: int) -> str:
    return f"{service}.{version}"


def first_status(service: Service) -> RunStatus:
    """Returns the status of a run that the leader has not seen yet."""
    run, batch = service.run, service.batch
    assert run
    assert batch
    tasks = batch.completions if isinstance(batch.completions, int) else len(run.hosts)
    return RunStatus(replace(run, hosts=(), done=()), tasks, finished=run.done)


class ServiceTotals(NamedTuple):
    """Upper bounds that are updated as services change, so that a command need not scan them."""

    instances: int = 0  # of the services that have a fixed count
    per_host: int = 0  # how many `per-host` services there are
    last_order: int = -1

    def revised(self, old: Service | None, new: Service | None) -> "ServiceTotals":
        instances, per_host, last_order = self
        for service, sign in ((old, -1), (new, 1)):
            if service and isinstance(count := service.counted_instances, int):
                instances += sign * count
            elif service:
                per_host += sign
        return ServiceTotals(instances, per_host, max(last_order, new.order) if new else last_order)


@dataclass
class Snapshot:
    pools: dict[str, Pool] = field(default_factory=dict)
    hosts: dict[str, Host] = field(default_factory=dict)
    services: dict[str, Service] = field(default_factory=dict)  # by key
    # These two are by host, and a host may have no entry.
    host_assignments: dict[str, HostAssignments] = field(default_factory=dict)
    reports: dict[str, HostReport] = field(default_factory=dict)
    datastores: dict[str, Datastore] = field(default_factory=dict)
    # The leader's latest reasons, for display. No decision reads them and no file holds them.
    waiting: dict[str, tuple[Waiting, ...]] = field(default_factory=dict)
    autoscaling: dict[str, AutoscaleStatus] = field(default_factory=dict)  # likewise
    proposals: dict[str, Proposal] = field(default_factory=dict)  # by id; no file holds them
    # By id; no file holds them.
    volume_requests: dict[str, VolumeRequest] = field(default_factory=dict)
    history: dict[str, Service] = field(default_factory=dict)  # earlier versions, by `version_key`
    # By app; no file holds them.
    applies: dict[str, AppHistory] = field(default_factory=dict, compare=False)
    jobs: dict[str, Job] = field(default_factory=dict)  # by id
    progress: dict[str, JobStatus] = field(default_factory=dict)  # by job id; may be absent
    settings: Settings = DEFAULT_SETTINGS
    filters: dict[str, Filter] = field(default_factory=dict)  # by id
    grants: dict[str, Grant] = field(default_factory=dict)  # by app
    schedules: dict[str, Schedule] = field(default_factory=dict)  # by name
    runs: dict[str, RunStatus] = field(default_factory=dict)  # by the key of the run's service
    # What an instance was measured to use, by the key of its service; 0 if that is not known.
    # Runs have none of their own. `estimates.py` says how it is used.
    estimates: dict[str, Size] = field(default_factory=dict)
    # The leader's records of the cluster network. Decisions read only the addresses in them.
    endpoints: dict[str, ServiceEndpoints] = field(default_factory=dict)  # by service
    peers: dict[str, Peer] = field(default_factory=dict)  # by host
    # Tasks by revision. A revision never changes, so forks share the store cache's own table.
    tasks: Mapping[str, Task] = field(default_factory=dict, compare=False)
    # The store has gone back in time, so nothing changes until `brake release`.
    restored: bool = False
    # The store's format, which stays lower while older agents may read it.
    format: int = FORMAT_VERSION
    # When this agent's last outage ended; deadlines do not count earlier time.
    watched_since: float = 0.0
    # These two summarise the services. A fork has neither, because its services may be edited.
    totals: ServiceTotals | None = field(default=None, compare=False)
    cached_usage: Usage | None = field(default=None, compare=False)  # use `usage()` to read it

    def fork(self, sharing: Container[str] = ()) -> "Snapshot":
        """Returns an independent snapshot. Values are immutable, so only the tables are copied.

        `sharing` names large tables that nobody changes while the fork is in use.
        """
        parts: dict[str, Any] = {
            name: part.copy() if isinstance(part, dict) and name not in sharing else part
            for name, part in vars(self).items()
        }
        parts["totals"] = parts["cached_usage"] = None
        return Snapshot(**parts)

    def fork_intents(self) -> "Snapshot":
        """Returns a cheaper fork, in which only the records that commands write may change.

        Change its services with `set_service`, which keeps the totals up to date.
        """
        of_hosts = "hosts", "host_assignments", "reports", "peers"
        fork = self.fork(sharing=(*of_hosts, "endpoints", "runs", "estimates"))
        fork.totals = self.totals
        fork.cached_usage = self.cached_usage and self.cached_usage.copy()
        return fork

    def usage(self) -> Usage:
        return self.cached_usage or Usage(self.services.values())

    def next_order(self) -> int:
        orders = (
            [self.totals.last_order] if self.totals else (s.order for s in self.services.values())
        )
        return 1 + max(orders, default=-1)

    def set_service(self, service: Service) -> None:
        """Adds or replaces a service. An older version that it replaces goes into the history."""
        if (old := self.services.get(service.key)) and old.version < service.version:
            self.history[version_key(old.key, old.version)] = old
        self.services[service.key] = service
        self.totals = self.totals and self.totals.revised(old, service)
        if self.cached_usage:
            self.cached_usage.revise(old, service)

    def pool(self, name: str) -> Pool:
        """Returns the pool. A pool that has no record has the default settings."""
        return self.pools.get(name) or _default_pool(name)

    def grant(self, app: str) -> Grant | None:
        return self.grants.get(app) or self.grants.get(EVERY_APP)

    def assignments(self) -> Iterator[Assignment]:
        for document in self.host_assignments.values():
            yield from document.assignments

    def report(self, assignment: Assignment) -> AssignmentReport:
        report = self.reports.get(assignment.host)
        return report.assignments.get(assignment.serial, NOT_REPORTED) if report else NOT_REPORTED

    def measured_sizes(self, host: str) -> dict[VolumeId, DataSize]:
        report = self.reports.get(host)
        sizes = report.storage.sizes if report and report.storage else ()
        return {each.id: each.data for each in sizes}

    def status(self, job: Job) -> JobStatus:
        return self.progress.get(job.id, QUEUED)

    def run_status(self, service: Service) -> RunStatus:
        """Returns the status of a run. After a restore, an earlier run may have had its number."""
        status = self.runs.get(service.key)
        is_own = status and service.run and status.run.created in (service.run.created, 0)
        return status if status and is_own else first_status(service)

    def open_jobs(self) -> list[Job]:
        return [job for job in self.jobs.values() if self.status(job).is_open]

    def blocks_updates(self, job: Job) -> bool:
        """Returns whether the job blocks further updates of its service.

        An update that was cancelled, was rejected or has failed does so until the service is
        changed or restarted again.
        """
        service, ended = self.services.get(job.service), self.status(job).state
        is_target = service is not None and job.aims_at(service)
        return job.is_update and is_target and ended in ("cancelled", "rejected", "failed")

    def versions(self, service: Service) -> list[Service]:
        """Returns the service's versions, oldest first and ending with the present one."""
        numbers = range(max(1, service.version - KEPT_VERSIONS), service.version)
        earlier = (self.history.get(version_key(service.key, number)) for number in numbers)
        return [*filter(None, earlier), service]

    def version_with(self, service: Service, revision: str) -> Service | None:
        """Returns the service's latest version that has this revision.

        The search goes beyond the last ten, because the version that an unfinished update started
        from is kept too.
        """
        if service.revision == revision:
            return service
        numbers = range(service.version - 1, 0, -1)
        earlier = (self.history.get(version_key(service.key, number)) for number in numbers)
        return next((each for each in earlier if each and each.revision == revision), None)

    def is_completed(self, assignment: Assignment) -> bool:
        """Returns whether the assignment has completed.

        A removed host has no report, so the record of its removal says what had completed.
        """
        if assignment.completed or self.report(assignment).phase == "completed":
            return True
        host = self.hosts.get(assignment.host)
        return bool(host and host.cordon and assignment.serial in host.cordon.completed)

    def task_of(self, assignment: Assignment) -> Task | None:
        """Returns the task of the assignment's own revision, or None if it cannot be read."""
        service = self.services.get(assignment.service)
        if service and service.revision == assignment.revision:
            return service.task
        if task := self.tasks.get(assignment.revision):
            return task
        version = service and self.version_with(service, assignment.revision)
        return version.task if version else None

    def network_kind(self, host: Host) -> NetworkKind:
        """Returns the kind of network that the host's containers are on now.

        During an upgrade that is `local`, even if the host offers a tunnel.
        """
        return host.network.kind if host.network and self.format >= NETWORK_FORMAT else "local"

    def single_addresses(self) -> Iterator[str]:
        """Yields the hosts' tunnel addresses and the services' stable addresses."""
        yield from (peer.tunnel_address for peer in self.peers.values())
        yield from (record.address for record in self.endpoints.values() if record.address)

    def is_lost(self, host: str) -> bool:
        """Returns whether the host was marked as lost, and has not reported since."""
        document = self.host_assignments.get(host)
        if document is None or not document.lost or self.hosts[host].reachable:
            return False
        return document.pulse == self.pulse(host)

    def pulse(self, host: str) -> int:
        """Returns how many reports the host has written."""
        return report.pulse if (report := self.reports.get(host)) else 0

    def lease(self, service: Service, host: str) -> float:
        """Returns the lease that an assignment of the service should have on this host."""
        if service.on_disconnect != "stop":
            return 0.0
        return max(self.pool(self.hosts[host].pool).grace, _MIN_LEASE)

    def avoided_until(self, host: str) -> float | None:
        document = self.host_assignments.get(host)
        return (document.suspicion.until or None) if document and document.suspicion else None
