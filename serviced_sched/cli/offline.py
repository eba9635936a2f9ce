"""A snapshot file, answering the client's questions through the API's own views."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from serviced_sched.analysis.preview import preview
from serviced_sched.cli.output import print_warnings
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.names import service_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import grants, jobs, redundancy, schedules, secrets
from serviced_sched.operations import hosts as brake
from serviced_sched.operations import hosts as maintenance
from serviced_sched.operations import jobs as filters
from serviced_sched.operations import plan as versions
from serviced_sched.operations import rebalance as balancing
from serviced_sched.operations import settings as configuring
from serviced_sched.operations.edits import find_service
from serviced_sched.operations.explain import explanation
from serviced_sched.operations.hosts import plan_drain, plan_reschedule
from serviced_sched.operations.listings.query import Paging, Selection
from serviced_sched.operations.listings.views import Views, brake_report
from serviced_sched.operations.plan import Optimize, plan_report
from serviced_sched.operations.validation import check_changes
from serviced_sched.operations.volumes import volumes_report
from serviced_sched.operations.warnings import misspellings
from serviced_sched.planning import planner

T = TypeVar("T")


class SnapshotFile:
    """Strategies run in this process, so whatever they print is kept away from the data."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _uncollected():
            self._snapshot, self.now, warnings = load_snapshot(path, _check)
        print_warnings(warnings)

    @cached_property
    def _views(self) -> Views:
        """With the reasons that a leader would give for what waits."""
        snapshot = self._snapshot.fork()
        with redirect_stdout(sys.stderr):
            snapshot.waiting = planner.plan(snapshot, self.now).waiting
        return Views(snapshot)

    def status(self) -> Any:
        known: dict[str, Any] = {"leader": None, "store": str(self._path), "agents": []}
        return known | self._views.counts() | jobs.queue_status(self._snapshot)

    def hosts(self, **filters: Any) -> Any:
        return self._views.hosts(*_asked(**filters))

    def services(self, *names: str, **filters: Any) -> Any:
        return self._views.services(*_asked(names=names, **filters))

    def instances(self, *services: str, **filters: Any) -> Any:
        return self._views.instances(*_asked(names=services, **filters))

    def explain(self, service: str, index: int | None = None) -> Any:
        """As `plan` would leave things, since a snapshot may hold work that is not placed yet."""
        with redirect_stdout(sys.stderr):
            report = explanation(
                preview(self._snapshot, self.now).outcome, service, index, self.now
            )
        slot = service_key(report["app"], report["service"]), report["index"], report["host"]
        exists = any(slot == (c.service, c.index, c.host) for c in self._snapshot.assignments())
        return report if exists or not report["host"] else report | {"state": "planned"}

    def snapshot(self) -> Any:
        return snapshot_document(self._snapshot, self.now)

    def plan(
        self,
        definitions: Mapping[str, Any],
        *,
        prune: bool = False,
        optimize: Mapping[str, Any] | None = None,
        without: Sequence[str] = (),
    ) -> Any:
        exact = Optimize(**optimize) if optimize else None
        wanted = parse_definitions(definitions)
        # A snapshot may be written by hand, so its own services can hold typos too.
        own = self._snapshot.services.keys() - {service.key for service in wanted.services}
        with redirect_stdout(sys.stderr):
            report = plan_report(self._snapshot, wanted, prune, self.now, exact, without)
            services = (self._snapshot.services[key] for key in sorted(own))
            report["warnings"] += misspellings(self._snapshot, services)
        return report

    def history(self, service: str) -> Any:
        return versions.history_report(self._snapshot, service)

    def jobs(self, **filters: Any) -> Any:
        return jobs.jobs_report(self._snapshot, *_asked(**filters))

    def job(self, id: str) -> Any:
        return jobs.job_report(self._snapshot, id)

    def filters(self) -> Any:
        return filters.filters_report(self._snapshot)

    def settings(self) -> Any:
        return configuring.values(self._snapshot.settings)

    def volumes(self) -> Any:
        return volumes_report(self._snapshot)

    def schedules(self) -> Any:
        return schedules.schedules_report(self._snapshot, self.now)

    def secrets(self) -> Any:
        return secrets.used_secrets_report(self._snapshot)

    def grants(self) -> Any:
        return self._ask(lambda at, _: grants.grants_report(at))

    def brake(self) -> Any:
        return brake_report(self._snapshot)

    def score(self) -> Any:
        return self._ask(lambda at, _: balancing.score_report(at))

    def check(self, *, lose: str, time_limit: float) -> Any:
        return self._ask(lambda at, now: redundancy.check_report(at, now, lose, time_limit))

    def capacity(self, service: str | None, **size: Any) -> Any:
        return self._ask(lambda at, now: redundancy.capacity_report(at, now, service, **size))

    # The rest are always dry runs, so what a command says of its job does not matter.

    def rollback(self, service: str, *, to: int | None, **_: object) -> Any:
        return self._ask(lambda at, now: versions.rollback_report(at, service, to, now))

    def rebalance(
        self, *, max_moves: int | None, consolidate: bool, pool: str | None, **_: object
    ) -> Any:
        return self._ask(balancing.Rebalancing(max_moves, consolidate, pool).rehearse)

    def drain(self, host: str, *, ignore_soft: bool, **_: object) -> Any:
        rehearsal = self._ask(lambda at, now: plan_drain(at, host, now, ignore_soft=ignore_soft))
        return maintenance.rehearsal_report(rehearsal)

    def reschedule(self, service: str, index: int, *, to: str, **_: object) -> Any:
        found = find_service(self._snapshot, service)
        rehearsal = self._ask(lambda at, now: plan_reschedule(at, found, index, to, now))
        return maintenance.rehearsal_report(rehearsal)

    def remove_host(self, host: str, *, force: bool, **_: object) -> Any:
        return self._ask(lambda at, now: maintenance.removal_report(at, host, now, force))

    def release_brake(self, *, pool: str | None, **_: object) -> Any:
        return self._ask(lambda at, now: brake.release_report(at, now, pool))

    def declare_dead(self, host: str, **_: object) -> Any:
        return self._ask(lambda at, now: brake.death_report(at, host, now))

    def _ask(self, report: Callable[[Snapshot, float], T]) -> T:
        with redirect_stdout(sys.stderr):
            return report(self._snapshot, self.now)


def _asked(
    state: Sequence[str] = (), limit: int | None = None, **filters: Any
) -> tuple[Selection, Paging]:
    return Selection(states=state, **filters), Paging(limit)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Collecting garbage while a large snapshot is read nearly doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check(snapshot: Snapshot) -> None:
    with redirect_stdout(sys.stderr):
        check_changes(snapshot, snapshot.services.values(), snapshot.pools.values())
