"""The leader rewrites the unreadable records that no operator's command would.

A host's document that it never saw is known only to that host's worker. The leader asks for it by
storing one of generation 0, to which a worker answers as it does after a restore: with an offer.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignments
from serviced_sched.model.job import QUEUED
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.recovering import adoptions
from serviced_sched.store import layout, quarantine, soundness
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.validation import folder_of

PATIENCE = 15.0  # for a live worker's offer; one that runs nothing may make none

_REWRITTEN = (layout.ASSIGNMENTS, layout.JOBS, layout.PROGRESS)


class Mender:
    """For one term, which is to end once a document is recovered. Make it inside `current()`."""

    def __init__(self, mirror: Mirror, cluster: str) -> None:
        parts = (key.partition("/") for key in mirror.corrupt)
        hosts = {name for folder, _, name in parts if folder == layout.ASSIGNMENTS}
        self.unknown = hosts - mirror.snapshot.assignments.keys()
        self._cluster = cluster
        self._asked = {layout.key(layout.ASSIGNMENTS, host) for host in self.unknown}
        self._due = set(mirror.corrupt)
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

    def notice(self, mirror: Mirror, changed: Collection[str]) -> None:
        self._due.update(key for key in mirror.corrupt if key in changed and key not in self._asked)
        live, now = self.unknown & mirror.agents.keys(), mirror.attendance.now
        self._live_since = {host: self._live_since.get(host, now) for host in live}

    def rewrites(self, own: Snapshot) -> Iterator[tuple[str, object]]:
        """Each key once, with what the leader holds for it."""
        due, self._due = self._due, set()
        for key in sorted(due):
            if folder_of(key) in _REWRITTEN and not quarantine.is_disposable(key):
                value = self._value(key, own)
                with suppress(layout.CorruptRecord):  # or it would be rewritten for ever
                    soundness.check(key, layout.encode(value), value)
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
            for host, document in (dict.fromkeys(given_up, Assignments(1)) | offers).items()
        }

    def _value(self, key: str, own: Snapshot) -> object:
        folder, _, name = key.partition("/")
        if folder == layout.JOBS:
            return own.jobs[name]
        if folder == layout.PROGRESS:
            if name not in own.jobs:  # its stand-in would end the job that is given this id
                own.progress.pop(name, None)
            return own.progress.get(name, QUEUED)
        document = Assignments() if name in self.unknown else own.assignments.get(name)
        return replace(document or Assignments(1), cluster=self._cluster)
