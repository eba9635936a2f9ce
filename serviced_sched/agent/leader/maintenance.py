"""The leader rewrites the unreadable records that no operator's command would.

A host's document that it never saw is known only to that host's worker. The leader asks for it by
storing one of generation 0, to which a worker answers as it does after a restore: with an offer.

Deleting what has outlived its use: old jobs, versions and schedules, unused revisions and
chunks, and unreadable records that can be done without.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.job import QUEUED, last_ids
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.planning.rewind import adoptions
from serviced_sched.store import layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict, folder_of
from serviced_sched.store.staging import conditional

PATIENCE = 15.0  # for a live worker's offer; one that runs nothing may make none

_REWRITTEN = (layout.ASSIGNMENTS, layout.JOBS, layout.PROGRESS)


class RecordRepair:
    """For one term, which is to end once a document is recovered. Make it inside `current()`."""

    def __init__(self, cache: StoreCache, cluster: str) -> None:
        parts = (key.partition("/") for key in cache.corrupt)
        hosts = {name for folder, _, name in parts if folder == layout.ASSIGNMENTS}
        self.unknown = hosts - cache.snapshot.host_assignments.keys()
        self._cluster = cluster
        self._asked = {layout.key(layout.ASSIGNMENTS, host) for host in self.unknown}
        self._due = set(cache.corrupt)
        self._live_since: dict[str, float] = {}

    @property
    def awaits_offer(self) -> bool:
        """Until it comes, the slots on that host would pass for vacant."""
        return bool(self._live_since)

    def guarded(self, service: Service) -> Service:
        """Held, if it may be on a host whose document is unknown and must not start elsewhere."""
        has_data = service.declares_data and not service.disposable_data
        if self.unknown and (service.is_exclusive or has_data):
            return replace(service, held=True)
        return service

    def notice(self, cache: StoreCache, changed: Collection[str]) -> None:
        self._due.update(key for key in cache.corrupt if key in changed and key not in self._asked)
        live, now = self.unknown & cache.agents.keys(), cache.liveness.now
        self._live_since = {host: self._live_since.get(host, now) for host in live}

    def rewrites(self, own: Snapshot) -> Iterator[tuple[str, object]]:
        """Each key once, with what the leader holds for it."""
        due, self._due = self._due, set()
        for key in sorted(due):
            if folder_of(key) in _REWRITTEN and not records.is_disposable(key):
                value = self._value(key, own)
                with suppress(layout.CorruptRecord):  # or it would be rewritten for ever
                    records.check(key, layout.encode(value), value)
                    yield key, value

    def recovered(self, own: Snapshot, now: float) -> dict[str, object]:
        """By key: what workers offer, and an empty document where there is nothing to wait for."""
        given_up = (
            host
            for host in sorted(self.unknown)
            if host not in own.hosts
            or own.hosts[host].is_dead
            or now - self._live_since.get(host, now) > PATIENCE
        )
        offers = adoptions(own, self.unknown) if self.unknown else {}
        return {
            layout.key(layout.ASSIGNMENTS, host): replace(document, cluster=self._cluster)
            for host, document in (dict.fromkeys(given_up, HostAssignments(1)) | offers).items()
        }

    def _value(self, key: str, own: Snapshot) -> object:
        folder, _, name = key.partition("/")
        if folder == layout.JOBS:
            return own.jobs[name]
        if folder == layout.PROGRESS:
            if name not in own.jobs:  # its stand-in would end the job that is given this id
                own.progress.pop(name, None)
            return own.progress.get(name, QUEUED)
        document = HostAssignments() if name in self.unknown else own.host_assignments.get(name)
        return replace(document or HostAssignments(1), cluster=self._cluster)


KEPT_JOBS = 200  # of those that have ended
KEPT_SPENT = 7 * 86400.0  # for how long a one-off schedule shows its outcome


def sweep(term: Term, cache: StoreCache, own: Snapshot, now: float) -> list[str]:
    """Returns the deleted keys. `own` is the leader's view, which forgets the same jobs."""
    with cache.current():
        if cache.overlay.is_pending or cache.overlay.damaged:
            return []
        versions = dict(cache.versions)
        keys = [
            *cache.overlay.abandoned,
            *filter(records.is_disposable, sorted(cache.corrupt)),
            *_old_jobs(own, cache.snapshot),
            *_unused_definitions(cache, own),
            *_spent(cache, now),
        ]
        deletions = conditional(dict.fromkeys(keys), versions)
    deleted: list[str] = []
    with suppress(Conflict):  # an operator was quicker; the next sweep will do
        for batch in layout.batches(deletions):
            # It counts as a command, so none that relied on what goes can be stored after it.
            term.commit([*conditional({layout.INTENT_HEAD: layout.EMPTY}, versions), *batch])
            deleted += (deletion.key for deletion in batch)
    for folder, _, name in (key.partition("/") for key in deleted):
        if folder == layout.JOBS:
            own.jobs.pop(name, None)
        elif folder == layout.PROGRESS:
            own.progress.pop(name, None)
    return deleted


def _old_jobs(own: Snapshot, stored: Snapshot) -> Iterator[str]:
    """The last of each series stays, so that no id is given twice."""
    last = last_ids(own.jobs)
    ended = [name for name, status in own.progress.items() if not status.is_open]
    ended.sort(key=lambda name: own.progress[name].ended or 0)
    needed = {*last.values(), *(each.job for job in stored.open_jobs() for each in job.after)}
    jobs = filter(None, map(own.jobs.get, ended))
    latest = {job.service: job for job in jobs if job.is_update}
    needed |= {job.id for job in latest.values() if own.blocks_updates(job)}
    for name in ended[:-KEPT_JOBS]:
        if name not in needed:  # the job first, as one with no status would run again
            yield from (layout.key(layout.JOBS, name), layout.key(layout.PROGRESS, name))


def _spent(cache: StoreCache, now: float) -> Iterator[str]:
    for name, schedule in cache.snapshot.schedules.items():
        if schedule.at is not None and schedule.outcome and now - schedule.at > KEPT_SPENT:
            yield layout.key(layout.SCHEDULES, name)


def _last_rolled_out(stored: Snapshot) -> Iterator[Service]:
    """New instances run these versions until their services' updates go on."""
    for job in stored.jobs.values():
        service = stored.services.get(job.service)
        is_unfinished = job.is_update and (stored.status(job).is_open or stored.blocks_updates(job))
        if service and is_unfinished and (version := stored.version_with(service, job.previous)):
            yield version


def _unused_definitions(cache: StoreCache, own: Snapshot) -> Iterator[str]:
    if any(folder_of(key) in (layout.SERVICES, layout.ASSIGNMENTS) for key in cache.corrupt):
        return  # an unreadable record may refer to anything
    stored = cache.snapshot
    kept = [each for service in stored.services.values() for each in stored.versions(service)]
    kept += _last_rolled_out(stored)
    names = {version_key(each.key, each.version) for each in kept}
    yield from (layout.key(layout.HISTORY, name) for name in sorted(stored.history.keys() - names))
    in_use = {service.revision for service in (*kept, *own.services.values())}
    in_use |= {assignment.revision for assignment in own.assignments()}
    revisions = {key for key in cache.versions if folder_of(key) == layout.REVISIONS}
    yield from sorted(revisions - {layout.key(layout.REVISIONS, name) for name in in_use})
