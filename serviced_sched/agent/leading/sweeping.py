"""Deleting what has outlived its use: old jobs, versions and schedules, unused revisions and
chunks, and unreadable records that can be done without.
"""

from collections.abc import Iterator
from contextlib import suppress

from serviced_sched.model.job import last_ids
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.store import layout, quarantine
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.staging import conditional
from serviced_sched.store.validation import folder_of

KEPT_JOBS = 200  # of those that have ended
KEPT_SPENT = 7 * 86400.0  # for how long a one-off schedule shows its outcome


def sweep(term: Term, mirror: Mirror, own: Snapshot, now: float) -> list[str]:
    """Returns the deleted keys. `own` is the leader's view, which forgets the same jobs."""
    with mirror.current():
        if mirror.overlay.is_pending or mirror.overlay.damaged:
            return []
        versions = dict(mirror.versions)
        keys = [
            *mirror.overlay.abandoned,
            *filter(quarantine.is_disposable, sorted(mirror.corrupt)),
            *_old_jobs(own, mirror.snapshot),
            *_unused_definitions(mirror, own),
            *_spent(mirror, now),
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
    needed |= {job.id for job in latest.values() if own.bars_update(job)}
    for name in ended[:-KEPT_JOBS]:
        if name not in needed:  # the job first, as one with no status would run again
            yield from (layout.key(layout.JOBS, name), layout.key(layout.PROGRESS, name))


def _spent(mirror: Mirror, now: float) -> Iterator[str]:
    for name, schedule in mirror.snapshot.schedules.items():
        if schedule.at is not None and schedule.outcome and now - schedule.at > KEPT_SPENT:
            yield layout.key(layout.SCHEDULES, name)


def _last_rolled_out(stored: Snapshot) -> Iterator[Service]:
    """New instances run these versions until their services' updates go on."""
    for job in stored.jobs.values():
        service = stored.services.get(job.service)
        is_unfinished = job.is_update and (stored.status(job).is_open or stored.bars_update(job))
        if service and is_unfinished and (version := stored.version_with(service, job.previous)):
            yield version


def _unused_definitions(mirror: Mirror, own: Snapshot) -> Iterator[str]:
    if any(folder_of(key) in (layout.SERVICES, layout.ASSIGNMENTS) for key in mirror.corrupt):
        return  # an unreadable record may refer to anything
    stored = mirror.snapshot
    kept = [each for service in stored.services.values() for each in stored.versions(service)]
    kept += _last_rolled_out(stored)
    names = {version_key(each.key, each.version) for each in kept}
    yield from (layout.key(layout.HISTORY, name) for name in sorted(stored.history.keys() - names))
    in_use = {service.revision for service in (*kept, *own.services.values())}
    in_use |= {copy.revision for copy in own.copies()}
    revisions = {key for key in mirror.versions if folder_of(key) == layout.REVISIONS}
    yield from sorted(revisions - {layout.key(layout.REVISIONS, name) for name in in_use})
