"""Answers the client's calls from a snapshot file, by running the API's own operations."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

from serviced_sched.analysis.preview import preview
from serviced_sched.cli.output import print_warnings
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model import api
from serviced_sched.model.named_resources import as_pairs
from serviced_sched.model.names import service_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import (
    brake,
    cluster,
    explain,
    grants,
    hosts,
    job_filters,
    jobs,
    moves,
    plan,
    rebalance,
    redundancy,
    runs,
    schedules,
    secrets,
    services,
    settings,
    volumes,
)
from serviced_sched.operations.builds.record import with_named_builds
from serviced_sched.operations.data_moves import with_declared_sizes
from serviced_sched.operations.listings.query import ListRequest, Paging, Selection
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.operation import (
    AgentContext,
    Answer,
    ClusterView,
    Operation,
    Request,
    run_without_storing,
)
from serviced_sched.operations.validation import check_changes
from serviced_sched.operations.warnings import unknown_name_warnings
from serviced_sched.planning import planner


class _FileView(ClusterView):
    @cached_property
    def views(self) -> Views:
        """Adds the reasons that a leader would give for what waits."""
        snapshot = self.snapshot.fork()
        snapshot.waiting = planner.plan(snapshot, self.now).waiting
        return Views(snapshot)


class SnapshotFile:
    """Has those methods of `Client` that a file can answer. Every command is a dry run."""

    def __init__(self, path: Path) -> None:
        with _uncollected():
            self._snapshot, self.now, warnings = load_snapshot(path, _check)
        print_warnings(warnings)
        agent = AgentContext(store_name=str(path))
        self._cluster = _FileView(self._snapshot, self.now, agent=agent)

    def run(self, operation: Operation[Request, Answer], request: Request) -> Answer:
        """Strategies run in this process, so whatever they print is kept away from the data."""
        with redirect_stdout(sys.stderr):
            return run_without_storing(operation, self._cluster, request)

    def _run_with_sizes(self, operation: Operation[Request, Answer], request: Request) -> Answer:
        sized = _FileView(with_declared_sizes(self._snapshot), self.now, agent=self._cluster.agent)
        with redirect_stdout(sys.stderr):
            return run_without_storing(operation, sized, request)

    def status(self) -> api.BasicStatus:
        """Leaves out the fields that describe an agent."""
        status = self.run(cluster.status, None)
        return {
            "leader": status["leader"],
            "store": status["store"],
            "agents": status["agents"],
            "brake": status["brake"],
            "hosts": status["hosts"],
            "short_hosts": status["short_hosts"],
            "services": status["services"],
            "instances": status["instances"],
            "jobs": status["jobs"],
            "settings": status["settings"],
        }

    def hosts(self, **filters: Any) -> list[api.HostRow]:
        return self.run(hosts.list_hosts, _list_request(**filters))

    def services(self, *names: str, **filters: Any) -> list[api.ServiceRow]:
        return self.run(services.list_services, _list_request(names=names, **filters))

    def instances(self, *names: str, **filters: Any) -> list[api.InstanceRow]:
        return self.run(services.list_instances, _list_request(names=names, **filters))

    def explain(self, service: str, index: int | None = None) -> api.Explanation:
        """Explains the cluster as `plan` would leave it, since a file may hold unplaced work."""
        with redirect_stdout(sys.stderr):
            planned = ClusterView(preview(self._snapshot, self.now).outcome, self.now)
            report = explain.explain(planned, explain.ExplainRequest(service, index))
        slot = service_key(report["app"], report["service"]), report["index"], report["host"]
        exists = any(slot == (a.service, a.index, a.host) for a in self._snapshot.assignments())
        if report["host"] and not exists:
            report["state"] = "planned"
        return report

    def snapshot(self) -> api.DefinitionDocument:
        return self.run(cluster.export_snapshot, None)

    def plan(
        self,
        definitions: Mapping[str, Any],
        *,
        prune: bool = False,
        optimize: Mapping[str, Any] | None = None,
        without: Sequence[str] = (),
        builds: Mapping[str, str] | None = None,
    ) -> api.Plan:
        exact = plan.Optimize(**optimize) if optimize else None
        wanted = with_named_builds(parse_definitions(definitions), builds or {})
        report = self.run(plan.plan, plan.PlanRequest(wanted, prune, exact, without))
        # A snapshot may be written by hand, so its own services can hold typos too.
        stored = self._snapshot.services
        own = sorted(stored.keys() - {service.key for service in wanted.services})
        with redirect_stdout(sys.stderr):
            report["warnings"] += unknown_name_warnings(
                self._snapshot, (stored[key] for key in own)
            )
        return report

    def history(self, service: str) -> list[api.VersionRow]:
        return self.run(services.history, services.HistoryRequest(service))

    def jobs(self, **filters: Any) -> list[api.JobRow]:
        return self.run(jobs.list_jobs, _list_request(**filters))

    def job(self, id: str) -> api.JobDetail:
        return self.run(jobs.show_job, jobs.JobRequest(id))

    def runs(self, *names: str, **filters: Any) -> list[api.RunRow]:
        return self.run(runs.list_runs, _list_request(names=names, **filters))

    def get_run(self, id: str) -> api.RunDetail:
        return self.run(runs.show_run, runs.RunRequest(id))

    def filters(self) -> list[api.FilterRow]:
        return self.run(job_filters.list_filters, None)

    def settings(self) -> api.SettingValues:
        return self.run(settings.list_settings, None)

    def volumes(self) -> list[api.VolumeRow]:
        return self.run(volumes.list_volumes, None)

    def schedules(self) -> list[api.ScheduleRow]:
        return self.run(schedules.list_schedules, None)

    def secrets(self) -> list[api.SecretRow]:
        return self.run(secrets.list_secrets, None)

    def grants(self) -> list[api.GrantRow]:
        return self.run(grants.list_grants, None)

    def brake(self) -> list[api.BrakeRow]:
        return self.run(brake.list_brakes, None)

    def score(self) -> api.Score:
        return self.run(rebalance.score, None)

    def check(self, *, lose: str, time_limit: float) -> api.CheckResult:
        return self.run(redundancy.check, redundancy.CheckRequest(lose, time_limit))

    def capacity(
        self, service: str | None, *, resources: Mapping[str, int] | None = None, **size: str | None
    ) -> api.CapacityResult:
        request = redundancy.CapacityRequest(service, resources=as_pairs(resources or {}), **size)
        return self.run(redundancy.capacity, request)

    # The rest are always dry runs, so what a command says of its job does not matter.

    def rollback(self, service: str, *, to: int | None, **_: object) -> api.Plan:
        report = self.run(services.rollback, services.RollbackRequest(service, to, dry_run=True))
        assert "expect" in report  # a dry run answers with a plan
        return report

    def rebalance(
        self,
        *,
        max_moves: int | None,
        consolidate: bool,
        pool: str | None,
        move_data: bool,
        bandwidth: int,
        **_: object,
    ) -> api.RebalanceResult:
        request = rebalance.RebalanceRequest(
            max_moves, consolidate, pool, move_data=move_data, bandwidth=bandwidth, dry_run=True
        )
        return (self._run_with_sizes if move_data else self.run)(rebalance.rebalance, request)

    def drain(
        self, host: str, *, ignore_soft: bool, move_data: bool, bandwidth: int, **_: object
    ) -> api.MovePlan:
        request = moves.DrainRequest(host, ignore_soft, move_data, bandwidth, dry_run=True)
        return self._run_with_sizes(moves.drain, request)

    def reschedule(
        self, service: str, index: int, *, to: str, move_data: bool, bandwidth: int, **_: object
    ) -> api.MovePlan:
        request = moves.RescheduleRequest(service, index, to, move_data, bandwidth, dry_run=True)
        return self._run_with_sizes(moves.reschedule, request)

    def remove_host(self, host: str, *, force: bool, **_: object) -> api.RemovedHostResult:
        return self.run(hosts.remove_host, hosts.RemoveHostRequest(host, force, dry_run=True))

    def release_brake(self, *, pool: str | None, **_: object) -> api.BrakeRelease:
        return self.run(brake.release_brake, brake.ReleaseBrakeRequest(pool, dry_run=True))

    def declare_dead(self, host: str, **_: object) -> api.DeadHostResult:
        return self.run(hosts.declare_dead, hosts.HostRequest(host, dry_run=True))


def _list_request(
    state: Sequence[str] = (), limit: int | None = None, **filters: Any
) -> ListRequest:
    return ListRequest(Selection(states=state, **filters), Paging(limit))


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
