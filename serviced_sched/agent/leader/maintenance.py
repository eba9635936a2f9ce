"""The controllers that keep the store itself in order: they upgrade, repair and clean it."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from serviced_sched.agent.leader import events
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.job import last_ids
from serviced_sched.model.names import parent_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.planning.store_rewind import adopt_offered_documents
from serviced_sched.store import layout, records, upgrade
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict, folder_of
from serviced_sched.store.staging import to_operations

log = logging.getLogger(__name__)

OFFER_TIMEOUT = 15.0  # seconds to wait for a live worker; one that runs nothing may never offer
KEPT_JOBS = 200  # of those that have ended

_SWEEP_INTERVAL = 300.0
_KEEP_REMOVED_APP = 7 * 86400.0  # for so long after its last apply, that apply can be undone


class FormatUpgrade(Controller):
    """Raises the store's format, once every agent is known to read the current one."""

    runs_while_paused = True

    def step(self, now: float) -> None:
        if self.leader.view.snapshot.format < FORMAT_VERSION:
            self._try_upgrade(now)
            self.leader.catch_up()

    def _try_upgrade(self, now: float) -> None:
        for fresh in (False, True):  # The cheap read is enough to tell that it is too early.
            with self.leader.cache.current(fresh=fresh) as latest:
                if hosts_to_upgrade(latest.snapshot, latest.agents):
                    return
                batches = upgrade.commits(latest, now) if fresh else []
        with suppress(Conflict):  # An operator's command came first. The next step tries again.
            for batch in batches:
                self.leader.term.commit(batch)


class RecordRepair(Controller):
    """Rewrites the unreadable records whose kind has a `repair`, since no command would do so.

    If the leader has never seen a host's assignments, only that host's worker knows them. The
    leader asks for them by storing a document of generation 0. The worker answers as it does after
    a restore: its report offers the assignments that it holds.
    """

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._unknown_hosts = leader.view.unknown_hosts
        self._asked = set(map(records.ASSIGNMENTS.key, self._unknown_hosts))
        self._due = set(leader.cache.corrupt)
        self._live_since: dict[str, float] = {}  # for each unknown host whose agent is connected

    @property
    def awaits_reports(self) -> bool:
        return self.leader.awaits_offer

    def notice(self, changes: Changes) -> None:
        self._due.update(key for key in changes.unreadable if key not in self._asked)
        if self._unknown_hosts:
            live, now = self._unknown_hosts & self.leader.cache.agents.keys(), self.leader.now
            self._live_since = {host: self._live_since.get(host, now) for host in live}
            # Until the offer comes, the slots on that host would look vacant.
            self.leader.awaits_offer = bool(live)

    def step(self, now: float) -> None:
        if self._due and (values := dict(self._take_repairs())):
            self.leader.writer.commit_repairs(values, now)
        if self._unknown_hosts and (values := self._recovered_documents(now)):
            self.leader.writer.commit_repairs(values, now)
            raise Conflict(min(values))  # This ends the term, and the next one plans with them.

    def _take_repairs(self) -> Iterator[tuple[str, object]]:
        """Yields each due key once, with the value that the leader holds for it."""
        due, self._due = self._due, set()
        for key in sorted(due):
            kind, name = records.kind_of(key), key.partition("/")[2]
            if not (kind and kind.repair) or records.is_disposable(key):
                continue
            value = kind.repair(name, self.leader.view.snapshot)
            if kind is records.ASSIGNMENTS:
                document = HostAssignments() if name in self._unknown_hosts else value
                value = replace(document, cluster=self.leader.cluster)
            with suppress(layout.CorruptRecord):  # An invalid value would be rewritten for ever.
                layout.check(name, layout.encode(value), value, kind)
                yield key, value

    def _recovered_documents(self, now: float) -> dict[str, object]:
        """Returns, by key, what workers offer, and an empty document where no offer will come."""
        snapshot = self.leader.view.snapshot
        documents = {
            host: HostAssignments(1)
            for host in sorted(self._unknown_hosts)
            if host not in snapshot.hosts
            or snapshot.hosts[host].is_dead
            or now - self._live_since.get(host, now) > OFFER_TIMEOUT
        }
        documents |= _adopt(self.leader, self._unknown_hosts)
        return {
            records.ASSIGNMENTS.key(host): replace(document, cluster=self.leader.cluster)
            for host, document in documents.items()
        }


class HostAdoption(Controller):
    """Notices that the store has gone back in time, because a host has newer assignments.

    It then sets the brake, and stores the host's assignments, so that its containers keep running.
    """

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._hosts_to_check = set(leader.cache.snapshot.reports)

    def notice(self, changes: Changes) -> None:
        reports = changes.of(records.STATUS).items()
        self._hosts_to_check.update(host for host, report in reports if report and report.ahead)

    def step(self, now: float) -> None:
        leader, snapshot = self.leader, self.leader.view.snapshot
        hosts, self._hosts_to_check = self._hosts_to_check, set()
        if not (hosts and (documents := _adopt(leader, hosts))):
            return
        log.warning("the store has gone back in time; nothing changes until `brake release`")
        leader.writer.events += events.of_adoptions(documents, now)
        with leader.cache.current() as cache:
            brake_version = cache.versions.get(layout.RESTORED)
        leader.writer.commit_adoptions(documents, brake_version)
        for host, new in documents.items():
            old = snapshot.host_assignments.get(host) or HostAssignments()
            leader.adopted[host] = {each.service for each in (*old.assignments, *new.assignments)}
        snapshot.host_assignments |= documents
        leader.view.reset_planner()
        leader.catch_up(fresh=True)


def _adopt(leader: LeaderContext, hosts: Collection[str]) -> dict[str, HostAssignments]:
    """Returns the new documents of the hosts that offer one."""
    keys = {}
    with leader.cache.current(fresh=False) as cache:
        for host in hosts:
            identity, session = (
                cache.table(records.IDENTITIES).get(host),
                records.SESSIONS.key(host),
            )
            if identity and identity.role == "worker":
                keys[host] = identity.receipt_key
            elif not identity and session in cache.versions:  # It has just lost its identity.
                keys[host] = ""
    return adopt_offered_documents(leader.view.snapshot, hosts, keys)


class Sweeper(Controller):
    """Deletes the records that are no longer needed, every few minutes.

    Those are old jobs and versions, unused revisions and chunks, expired records, and unreadable
    records of a disposable kind.
    """

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._next_sweep = leader.now + _SWEEP_INTERVAL

    def step(self, now: float) -> None:
        if now < self._next_sweep:
            return
        self._next_sweep = now + _SWEEP_INTERVAL
        snapshot = self.leader.view.snapshot
        for key in sweep(self.leader.term, self.leader.cache, snapshot, now):
            self.leader.writer.forget(key)
            folder, _, name = key.partition("/")
            if folder == layout.JOBS:
                snapshot.jobs.pop(name, None)
            elif folder == layout.PROGRESS:
                snapshot.progress.pop(name, None)
            elif folder == records.RUNS.folder:
                self.leader.view.state.runs.forget(name)


def sweep(term: Term, cache: StoreCache, snapshot: Snapshot, now: float) -> list[str]:
    """Deletes the unneeded records, and returns their keys. `snapshot` is the leader's view."""
    with cache.current():
        if cache.overlay.is_pending or cache.overlay.damaged:
            return []
        versions = dict(cache.versions)
        keys = [
            *cache.overlay.abandoned,
            *filter(records.is_disposable, sorted(cache.corrupt)),
            *_find_old_jobs(snapshot, cache.snapshot),
            *_find_applies_of_removed_apps(cache.snapshot, now),
            *_find_unused_versions(snapshot, cache),
            *_find_expired(cache, now),
            *_find_runs_of_removed_services(cache),
        ]
        deletions = to_operations(dict.fromkeys(keys), versions)
    deleted: list[str] = []
    with suppress(Conflict):  # An operator's command came first. The next sweep tries again.
        for batch in layout.batches(deletions):
            # Writing the head fails any command that was decided while these records existed.
            head = to_operations({layout.INTENT_HEAD: layout.EMPTY}, versions)
            term.commit([*head, *batch])
            deleted += (deletion.key for deletion in batch)
    return deleted


def _find_old_jobs(snapshot: Snapshot, stored: Snapshot) -> Iterator[str]:
    """`snapshot` is the leader's view, and `stored` is the cache's, which may have newer jobs."""
    ended = [name for name, status in snapshot.progress.items() if not status.is_open]
    ended.sort(key=lambda name: snapshot.progress[name].ended or 0)
    # The last job of each series stays, so that no id is given twice.
    needed = set(last_ids(snapshot.jobs).values())
    needed.update(each.job for job in stored.open_jobs() for each in job.after)
    jobs = filter(None, map(snapshot.jobs.get, ended))
    last_updates = {job.service: job for job in jobs if job.is_update}
    needed.update(job.id for job in last_updates.values() if snapshot.blocks_updates(job))
    for name in ended[:-KEPT_JOBS]:
        if name not in needed:  # The job goes first, because a job with no status would run again.
            yield from (records.JOBS.key(name), records.PROGRESS.key(name))


def _find_runs_of_removed_services(cache: StoreCache) -> Iterator[str]:
    known = {*cache.snapshot.services, *cache.unreadable_names(records.SERVICES)}
    for key, status in cache.snapshot.runs.items():
        if not status.is_open and known.isdisjoint((key, parent_key(key))):
            yield records.RUNS.key(key)


def _find_applies_of_removed_apps(stored: Snapshot, now: float) -> Iterator[str]:
    apps = {service.app for service in stored.services.values()}
    for app, history in stored.applies.items():
        if app not in apps and now - history.applies[-1].time > _KEEP_REMOVED_APP:
            yield records.APPLIES.key(app)


def _find_expired(cache: StoreCache, now: float) -> Iterator[str]:
    kind: records.RecordKind[Any]
    for kind in records.KINDS.values():
        if is_expired := kind.is_expired:
            values = cache.table(kind).items()
            yield from (kind.key(name) for name, value in values if is_expired(value, now))


def _find_unused_versions(snapshot: Snapshot, cache: StoreCache) -> Iterator[str]:
    """Yields the keys of the services' old versions, and of the revisions that nothing uses."""
    if cache.unreadable_names(records.SERVICES) or cache.unreadable_names(records.ASSIGNMENTS):
        return  # An unreadable record may refer to any of them.
    stored = cache.snapshot
    kept = [each for service in stored.services.values() for each in stored.versions(service)]
    kept += _find_last_rolled_out(stored)
    names = {version_key(each.key, each.version) for each in kept}
    yield from map(records.HISTORY.key, sorted(stored.history.keys() - names))
    kept += (each for history in stored.applies.values() for each in history.earlier_versions())
    in_use = {service.revision for service in (*kept, *snapshot.services.values())}
    in_use |= {assignment.revision for assignment in snapshot.assignments()}
    revisions = {key for key in cache.versions if folder_of(key) == layout.REVISIONS}
    yield from sorted(revisions.difference(map(records.REVISIONS.key, in_use)))


def _find_last_rolled_out(stored: Snapshot) -> Iterator[Service]:
    """Yields the version that each unfinished update started from. New instances still run it."""
    for job in stored.jobs.values():
        service = stored.services.get(job.service)
        is_unfinished = job.is_update and (stored.status(job).is_open or stored.blocks_updates(job))
        if service and is_unfinished and (version := stored.version_with(service, job.previous)):
            yield version
