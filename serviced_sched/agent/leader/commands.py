"""Lets the leader change operators' records. It writes as a command would, but under its fence."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.model.events import Event
from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.planning import version_history
from serviced_sched.store import transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict, Operation

Decision = tuple[Sequence[transactions.Record], Sequence[Event]]

NO_CHANGE: Decision = (), ()


class LeaderCommands:
    """Stores the leader's commands during one term."""

    def __init__(self, term: Term, cache: StoreCache) -> None:
        self._term, self._cache = term, cache

    def commit(
        self, decide: Callable[[StoreCache], Decision], along: Sequence[Operation] = ()
    ) -> bool:
        """Stores what `decide` returns for a fresh cache, and if that is anything, `along` with it.

        Returns False if an operator's command came first, so that it has to be decided again.
        """
        with self._cache.current() as latest:
            records, events = decide(latest)
            batches = transactions.commits(latest, records, events) if records else []
        if batches:
            batches[-1] += along
        try:
            for batch in batches:
                self._term.commit(batch)
        except Conflict:
            return False
        return True

    def roll_forward(self, *, only_revisions: bool = False) -> None:
        """Turns a staged change into ordinary records."""
        fresh = False
        while self._cache.overlay.is_pending:
            with self._cache.current(fresh=fresh) as latest:
                known = dict(latest.versions)
                batches = list(
                    latest.overlay.roll_forward_commits(known, only_revisions=only_revisions)
                )
            with suppress(Conflict):  # Another agent is rolling it forward too.
                for batch in batches:
                    self._term.commit(batch)
                return
            fresh = True

    def roll_back(self, planned_on: Service, service: Service, now: float) -> None:
        """Stores the rolled-back service, unless it has changed since the plan was made."""
        event = Event(now, "rollback", version_history.describe_rollback(service), service.key)

        def decide(latest: StoreCache) -> Decision:
            is_unchanged = latest.snapshot.services.get(service.key) == planned_on
            return ([service], [event]) if is_unchanged else NO_CHANGE

        self.commit(decide)

    def record_builds(self, services: Sequence[Service]) -> None:
        """Stores each service's first reported build, unless the service has changed otherwise."""

        def decide(latest: StoreCache) -> Decision:
            stored = latest.snapshot.services.get
            return [s for s in services if stored(s.key) == replace(s, reported_build="")], []

        if services:
            self.commit(decide)

    def record_moves(self, job: Job) -> None:
        """Adds the moves that were found for a rebalance to its stored job."""
        plan = {"moves": job.moves, "planned": job.planned, "data_size": job.data_size}
        self.commit(lambda latest: ([replace(latest.snapshot.jobs[job.id], **plan)], []))
