"""Keeps the leader's own snapshot of the cluster, and its planner, up to date."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from serviced_sched.agent.leader import events
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.agent.leader.plan_writer import PlanWriter
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.brake import brakes
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.planner import Planner
from serviced_sched.planning.state import PlanState
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes

# The planner edits or indexes these tables, so it is given their records one at a time. The table
# of any other kind that commands write is copied whole when it changes.
_UPDATED_BY_RECORD = (records.SERVICES, records.JOBS, records.PROPOSALS, records.VOLUME_REQUESTS)


class LeaderView:
    """The cluster as the leader plans on it, during one term. Make it while the cache is locked.

    The view takes from the cache only what others write. Nobody else writes the leader's records,
    so the view keeps its own values for them, which are newer than the cache's.
    """

    planner: Planner

    def __init__(self, cache: StoreCache, writer: PlanWriter, metrics: LeaderMetrics) -> None:
        self._writer, self._metrics = writer, metrics
        self._first_snapshot = cache.snapshot.fork()
        # These hosts' assignments are unreadable, and this leader has never seen them.
        self.unknown_hosts = (
            cache.unreadable_names(records.ASSIGNMENTS) - cache.snapshot.host_assignments.keys()
        )
        self._braked_pools: Collection[str] = ()
        self._changed_hosts: dict[str, Host] = {}
        self._departed_hosts: list[str] = []
        self._needs_new_planner = False

    def start_planner(self) -> None:
        """Makes the first planner. That is slow, so call this after the cache is unlocked."""
        snapshot = self._first_snapshot
        del self._first_snapshot
        snapshot.services = {key: self._hold_if_at_risk(s) for key, s in snapshot.services.items()}
        self._braked_pools = brakes(snapshot)
        self.planner = Planner(snapshot)

    @property
    def state(self) -> PlanState:
        return self.planner.state

    @property
    def snapshot(self) -> Snapshot:
        return self.planner.state.snapshot

    def changed_reports(self, changes: Changes) -> Iterator[tuple[str, HostReport, HostReport]]:
        """Yields each host that has reported, with its old and its new report."""
        for host, report in changes.of(records.STATUS).items():
            yield host, self.snapshot.reports.get(host) or HostReport(), report or HostReport()

    def notice(self, changes: Changes, cache: StoreCache, now: float) -> None:
        """Copies the changes while the cache is locked. Call `update_planner` afterwards."""
        snapshot, latest = self.snapshot, cache.snapshot
        self._needs_new_planner = (
            snapshot.settings.network_range != latest.settings.network_range
            or snapshot.format != latest.format
        )
        self._copy_commands(changes, cache)
        self._copy_reports(changes, now)
        snapshot.settings, snapshot.restored = latest.settings, latest.restored
        snapshot.format, snapshot.watched_since = latest.format, latest.watched_since
        self._copy_hosts(changes, latest, now)

    def update_planner(self, now: float) -> None:
        """Does the slow part of `notice`, for which the cache need not stay locked."""
        if self._needs_new_planner:
            self.reset_planner()
        elif self._changed_hosts or self._departed_hosts:
            self.planner.set_hosts(self._changed_hosts.values())
            self.planner.remove_hosts(self._departed_hosts)
        else:
            return
        braked = brakes(self.snapshot)
        self._writer.events += events.of_brakes(self._braked_pools, braked, now)
        self._braked_pools = braked

    def reset_planner(self) -> None:
        """Makes a new planner, after the snapshot has been changed behind the old one."""
        self.planner = Planner(self.snapshot)

    def _copy_commands(self, changes: Changes, cache: StoreCache) -> None:
        snapshot, planner = self.snapshot, self.planner
        for name, version in changes.of(records.HISTORY).items():
            snapshot.history.pop(name, None)
            if version:
                snapshot.history[name] = version
        # The leader deletes jobs, proposals and volume requests itself, so it ignores deletions.
        for job in changes.of(records.JOBS).values():
            if job:
                planner.set_job(job)
        for name, proposal in changes.of(records.PROPOSALS).items():
            if proposal:
                planner.set_proposal(name, proposal)
        for name, request in changes.of(records.VOLUME_REQUESTS).items():
            if request:
                snapshot.volume_requests[name] = request
        for key, service in changes.of(records.SERVICES).items():
            planner.set_service(key, service and self._hold_if_at_risk(service))
        for kind in changes.kinds:
            if kind.writer == "command" and kind.snapshot_table and kind not in _UPDATED_BY_RECORD:
                setattr(snapshot, kind.snapshot_table, dict(cache.table(kind)))
            self._needs_new_planner |= kind.resets_planner

    def _copy_reports(self, changes: Changes, now: float) -> None:
        for host, old, new in self.changed_reports(changes):
            document = self.snapshot.host_assignments.get(host) or HostAssignments()
            self._writer.events += events.of_report(document, old, new, now)
            self._metrics.record_report(old, new)
            self.planner.set_report(host, new)

    def _copy_hosts(self, changes: Changes, latest: Snapshot, now: float) -> None:
        snapshot, changed = self.snapshot, changes.of(records.HOSTS)
        self._changed_hosts = {name: host for name, host in changed.items() if host}
        self._writer.events += events.of_hosts(snapshot.hosts, self._changed_hosts, now)
        self._departed_hosts = []
        if changed or self._needs_new_planner:
            # A host that has left the store stays here for as long as it has assignments or data.
            documents = snapshot.host_assignments
            self._departed_hosts = [
                name
                for name in snapshot.hosts.keys() - latest.hosts.keys()
                if name not in documents or documents[name].is_empty
            ]
        if self._needs_new_planner:
            snapshot.hosts |= latest.hosts
            for name in self._departed_hosts:
                del snapshot.hosts[name]

    def _hold_if_at_risk(self, service: Service) -> Service:
        """Holds a service that may run on an unknown host, and must not also start elsewhere."""
        if not self.unknown_hosts:
            return service
        has_data = service.declares_data and not service.disposable_data
        is_at_risk = service.is_exclusive or has_data or service.run
        return replace(service, held=True) if is_at_risk else service
