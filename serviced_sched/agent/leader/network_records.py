"""The controller that keeps the records of the cluster network up to date."""

import logging
from collections.abc import Collection, Iterable
from math import inf
from typing import Any

from msgspec.structs import replace

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.agent.leader.network_index import NetworkIndex, Record, Writes
from serviced_sched.model.network import NETWORK_FORMAT
from serviced_sched.model.network_records import Ingress, NetworkRecord, ServiceEndpoints
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.network import endpoints
from serviced_sched.planning.planner import Plan
from serviced_sched.store import layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.interface import folder_of

log = logging.getLogger(__name__)


class NetworkPublisher(Controller):
    """Queues a write for each record of the cluster network that has changed."""

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._records = NetworkRecords(leader.cache, leader.view.unknown_hosts)

    @property
    def awaits_reports(self) -> bool:
        return self._records.awaits_reports

    def max_sleep(self, now: float) -> float:
        return max(self._records.next_write_time - now, 0)

    def notice(self, changes: Changes) -> None:
        cache, view = self.leader.cache, self.leader.view
        if view.snapshot.settings.network_range != cache.snapshot.settings.network_range:
            self._records.start_over()
        self._records.notice(changes, cache)
        for host, old, new in view.changed_reports(changes):
            self._records.notice_report(host, old, new)

    def step(self, now: float) -> None:
        leader = self.leader
        if leader.adopted:
            self._records.notice_adoptions(leader.adopted)
        if leader.plan:
            self._records.notice_plan(leader.plan)
        leader.writer.queue_records(self._records.take_writes(leader.view.state.ledger, now))


class NetworkRecords:
    """Works out which records must change, during one term. Make it while the cache is locked.

    It keeps the endpoints and peers in the leader's snapshot as they were last written, so that
    the planner puts no subnet over their addresses.
    """

    def __init__(self, cache: StoreCache, unknown_hosts: Collection[str]) -> None:
        """The assignments of `unknown_hosts` are unreadable, so their entries stay as they are."""
        self._stored: dict[str, dict[str, Any]] = {
            layout.NETWORKS: dict(cache.table(records.NETWORKS)),
            layout.INGRESS: dict(cache.table(records.INGRESS)),
        }
        self._unknown_hosts = unknown_hosts
        self._adopted_hosts: set[str] = set()
        self._corrupt: set[str] = set()
        self._unreadable_services: set[str] = set()
        self._index: NetworkIndex | None = None
        self._was_in_use: bool | None = None
        self.notice(Changes({}, cache.corrupt), cache)

    @property
    def awaits_reports(self) -> bool:
        return bool(self._index and self._index.starting_services)

    @property
    def next_write_time(self) -> float:
        return self._index.next_write_time if self._index else inf

    def notice(self, changes: Changes, cache: StoreCache) -> None:
        self._corrupt.update(
            k for k in changes.unreadable if folder_of(k) in layout.NETWORK_FOLDERS
        )
        self._unreadable_services = cache.unreadable_names(records.SERVICES)
        if index := self._index:
            index.due_services.update(changes.of(records.SERVICES))
            index.due_hosts.update(changes.of(records.HOSTS))
            index.are_ports_due |= records.GRANTS in changes.kinds

    def notice_plan(self, plan: Plan) -> None:
        if index := self._index:
            index.due_services.update(action.service for action in plan.actions)
            index.due_subnets.update(plan.documents)
            index.due_hosts.update(plan.lost)

    def notice_report(self, host: str, before: HostReport, after: HostReport) -> None:
        if self._index and self._was_in_use:  # Otherwise no record depends on reports.
            old, new = before.assignments, after.assignments
            self._index.due_assignments.update(
                (host, serial)
                for serial in old.keys() | new.keys()
                if _published_fields(old.get(serial)) != _published_fields(new.get(serial))
            )

    def notice_adoptions(self, hosts: Iterable[str]) -> None:
        self._adopted_hosts.update(hosts)
        self.start_over()

    def start_over(self) -> None:
        """Call this after a change that may affect any record, such as a new address range."""
        self._index = None

    def take_writes(self, ledger: Ledger, now: float) -> Writes:
        """Returns the records that must change. Each comes after those that it refers to."""
        tables: dict[str, dict[str, Any]] = {
            **self._stored,
            layout.ENDPOINTS: ledger.snapshot.endpoints,
            layout.PEERS: ledger.snapshot.peers,
        }
        corrupt, self._corrupt = self._corrupt, set()
        wanted = self._compute_due_records(ledger, tables, now)
        for key in sorted(corrupt - wanted.keys()):
            wanted[key] = tables[folder_of(key)].get(key.partition("/")[2])
        written: Writes = {}
        deleted: Writes = {}
        for key, record in wanted.items():
            folder, _, name = key.partition("/")
            table = tables[folder]
            if record is not None and record != table.get(name):
                record = _shrink_to_fit(key, record)
            if record == table.get(name) and key not in corrupt:
                continue
            if record is None:
                table.pop(name, None)
                deleted[key] = None
            else:
                table[name] = written[key] = record
        return written | dict(reversed(deleted.items()))

    def _compute_due_records(
        self, ledger: Ledger, tables: dict[str, dict[str, Any]], now: float
    ) -> Writes:
        """Returns the value that each record should have, if it may have changed."""
        snapshot, is_in_use = ledger.snapshot, ledger.subnets.is_in_use
        wanted: Writes = {}
        if self._was_in_use != is_in_use:
            self._index, self._was_in_use = None, is_in_use
            if not is_in_use:
                for folder, table in tables.items():
                    wanted |= dict.fromkeys(layout.key(folder, name) for name in table)
        if snapshot.format < NETWORK_FORMAT:
            return wanted
        if not self._index or self._index.is_restored != bool(snapshot.restored):
            self._index = NetworkIndex(
                snapshot, self._stored, self._unknown_hosts, self._adopted_hosts
            )
        if is_in_use:
            return wanted | self._index.update(ledger, self._unreadable_services)
        return wanted | self._index.update_names(ledger, self._unreadable_services, now)


def _published_fields(report: AssignmentReport | None) -> object:
    """Returns the part of a report that the records depend on."""
    if report is None:
        return None
    readiness = report.phase, report.ready, report.ready_at is None
    return readiness, report.on_network, report.container, report.endpoints


def _shrink_to_fit(key: str, record: Record) -> Record:
    """Leaves out part of a record that no commit could hold, since that would stop the leader."""
    whole = record
    while not layout.fits(record):
        record = _halve(record)
    if record is not whole:
        log.error("the record %s is too large for the store, so a part of it is left out", key)
    return record


def _halve(record: Record) -> Record:
    if isinstance(record, ServiceEndpoints):
        members = endpoints.limit_members(record.members, len(record.members) // 2)
        return replace(record, members=members, ports=record.ports if record.members else ())
    if isinstance(record, NetworkRecord):
        part = max(("subnets", "services"), key=lambda n: len(layout.encode(getattr(record, n))))
        entries = list(getattr(record, part).items())
        return replace(record, **{part: dict(entries[: len(entries) // 2])})
    assert isinstance(record, Ingress), "a peer is always small"
    return Ingress(record.ports[: len(record.ports) // 2], record.hosts[: len(record.hosts) // 2])
