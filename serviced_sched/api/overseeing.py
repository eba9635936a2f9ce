"""Keeps an agent's overview, so that open dashboards cost little, however many they are.

Nothing is worked out until someone asks, nor again until what it rests on has changed. Even then
each part rests in proportion to what it last cost, as this process may be the leader's.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import msgspec

from serviced_sched.api.overview import Overview, assessment
from serviced_sched.api.views import Json, Viewer
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.store.mirror import Mirror

log = logging.getLogger(__name__)

# Of one core, while the cluster keeps changing.
OVERVIEW_SHARE = 0.04
ASSESSMENT_SHARE = 0.02
SAVED_UP = 10.0  # seconds of unused share that count, so that a few changes in a row show at once
# An assessment waits for placements to stand still, which is when the leader has time to spare.
LULL = 1.0
LONGEST_WAIT_FOR_LULL = 60.0

Clock = Callable[[], float]


class Sighting(NamedTuple):
    tag: str  # changes when the content does
    lag: float  # the most seconds by which the content may be behind
    content: Json


class Ration:
    """Holds recurring work to a share of the time."""

    def __init__(self, share: float, clock: Clock, spent: Clock = time.thread_time) -> None:
        self._share, self._clock, self._spent = share, clock, spent
        self._due = clock() - SAVED_UP

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        start, spent = max(self._due, self._clock() - SAVED_UP), self._spent()
        try:
            yield
        finally:
            self._due = start + (self._spent() - spent) / self._share


class Assessor:
    """Works on a thread of its own, so that no poll waits for it."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._ration = clock, Ration(ASSESSMENT_SHARE, clock)
        self._seen: object = None
        self._seen_since = self._current_at = clock()
        self._done: tuple[object, Json | None] = None, None  # on what basis, and with what result
        self._thread: threading.Thread | None = None

    def latest(self, snapshot: Snapshot, schedulers: Collection[str]) -> Json | None:
        basis, now = (_placement_basis(snapshot), schedulers), self._clock()
        if basis != self._seen:
            self._seen, self._seen_since = basis, now
        is_busy = self._thread is not None and self._thread.is_alive()
        assessed, result = self._done
        if is_current := basis == assessed:
            self._current_at = now
        elif not is_busy and self._ration.is_due and self._is_good_time(now):
            self._current_at = now
            self._thread = threading.Thread(
                target=self._assess,
                args=(snapshot, schedulers, basis),
                name="assessment",
                daemon=True,
            )
            self._thread.start()
        return result | {"current": is_current} if result else None

    def _is_good_time(self, now: float) -> bool:
        return now - self._seen_since >= LULL or now - self._current_at >= LONGEST_WAIT_FOR_LULL

    def _assess(self, snapshot: Snapshot, schedulers: Collection[str], basis: object) -> None:
        with self._ration.spending():
            try:
                self._done = basis, assessment(snapshot.fork(), time.time(), schedulers)
            except Exception:
                log.exception("the dashboard's redundancy check failed")
                self._done = basis, None


class Overseer:
    def __init__(
        self,
        mirror: Mirror,
        viewer: Viewer,
        clock: Clock = time.monotonic,
        schedulers: Callable[[], Collection[str]] = frozenset,
    ) -> None:
        self._schedulers = schedulers
        self._mirror, self._viewer, self._clock = mirror, viewer, clock
        self._ration, self._assessor = Ration(OVERVIEW_SHARE, clock), Assessor(clock)
        self._lock = threading.Lock()
        self._basis: object = None
        self._current_at = clock()
        self._overview: Overview | None = None
        self._cuts: dict[tuple[str, ...], tuple[str, Json]] = {}  # by apps, each with its hash

    def assessment(self, snapshot: Snapshot) -> Json | None:
        """The latest that has been worked out. Asking starts a new one, if one is due."""
        with self._lock:
            return self._assessor.latest(snapshot, self._schedulers())

    def overview(self, apps: tuple[str, ...]) -> Sighting:
        """As a token with these apps may see it."""
        with self._lock:  # from the reading on, or an older one could replace a newer
            with self._mirror.current() as mirror:
                snapshot, pages = mirror.snapshot.fork(), dict(mirror.event_pages)
                leader, corrupt = mirror.leader, len(mirror.corrupt)
            basis, now = (_shown_basis(snapshot), pages), self._clock()
            if self._overview and basis == self._basis:
                self._current_at = now
            elif not self._overview or self._ration.is_due:
                with self._ration.spending():
                    self._overview = Overview(self._viewer.of(snapshot), pages)
                self._basis, self._current_at, self._cuts = basis, now, {}
            if apps not in self._cuts:
                content = self._overview.within(apps)
                self._cuts[apps] = _hash(content), content
            digest, content = self._cuts[apps]
            rest = {
                "leader": leader.name if leader else None,
                "corrupt": 0 if apps else corrupt,
                "assessment": None if apps else self._assessor.latest(snapshot, self._schedulers()),
            }
            lag = round(max(0.0, now - self._current_at), 1)
        return Sighting(_hash((digest, rest)), lag, rest | content)


# Records are immutable and shared between snapshots, so comparing these is mostly by identity.


def _shown_basis(snapshot: Snapshot) -> object:
    """A report that only brings a new load changes nothing."""
    copies = {host: report.copies for host, report in snapshot.reports.items()}
    return replace(snapshot, reports={}), copies, _lost(snapshot)


def _placement_basis(snapshot: Snapshot) -> object:
    s = snapshot
    records = s.hosts, s.services, s.assignments, s.pools, s.datastores, s.grants
    return records, s.settings, s.restored, _failing_dependencies(snapshot)


def _failing_dependencies(snapshot: Snapshot) -> list[str]:
    """They would hold up the repair of the services that depend on them."""
    services = (service for service in snapshot.services.values() if service.depends_on)
    keys = {key for service in services for key in service.dependencies}
    copies = (copy for copy in snapshot.copies() if copy.service in keys) if keys else ()
    return [copy.id for copy in copies if snapshot.report(copy).is_failing]


def _lost(snapshot: Snapshot) -> list[str]:
    """Any report from a lost host, even one that says nothing new, shows that it lives."""
    return [
        name
        for name, host in snapshot.hosts.items()
        if not host.reachable and snapshot.is_lost(name)
    ]


def _hash(content: object) -> str:
    return sha256(msgspec.json.encode(content)).hexdigest()[:24]
