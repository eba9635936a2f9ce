"""One term as leader: take in what has changed, plan, and commit."""

import logging
import time
from collections.abc import Collection

from serviced_sched.agent.leader import events
from serviced_sched.agent.leader.background import Balancer, Optimizer
from serviced_sched.agent.leader.commands import LeaderCommands
from serviced_sched.agent.leader.endpoints import EndpointPublisher
from serviced_sched.agent.leader.maintenance import RecordRepair, sweep
from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.agent.leader.network_records import NetworkPublisher
from serviced_sched.agent.leader.plan_writer import PlanWriter
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.brake import brakes
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.events import Event
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.planning.planner import Planner
from serviced_sched.planning.rewind import adoptions
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Conflict

log = logging.getLogger(__name__)

_SWEEP_INTERVAL = 300.0
# Others write these, and some of the leader's writes depend on their versions.
_CHECKED = (
    layout.SERVICES,
    layout.PROPOSALS,
    layout.VOLUME_REQUESTS,
    layout.CORDONS,
    layout.STATUS,
)
_COPIED_WHOLE = (layout.FILTERS, layout.SCHEDULES)
_REBUILDING = (layout.POOLS, layout.DATASTORES, layout.GRANTS)


class LeaderCycle:
    """One term. Nobody else writes the leader's records, so it goes by its own copy of them."""

    def __init__(
        self,
        term: Term,
        cache: StoreCache,
        cluster: str,
        news: Event,
        meters: LeaderMetrics,
        optimizer: Optimizer,
        balancer: Balancer,
    ) -> None:
        self.optimizer, self._balancer = optimizer, balancer
        self._term, self._cache, self._meters = term, cache, meters
        self._commander = LeaderCommands(term, cache)
        self._next_sweep = news.time + _SWEEP_INTERVAL
        with cache.current():
            cache.changed.clear()
            snapshot = cache.snapshot.fork()
            self._plan_writer = PlanWriter(term, cache, cluster, meters)
            self._mender = RecordRepair(cache, cluster)
            self._directory = EndpointPublisher(cache)
            self._network = NetworkPublisher(cache, self._mender.unknown)
        snapshot.services = {key: self._mender.guarded(s) for key, s in snapshot.services.items()}
        self._plan_writer.events.append(news)
        self._told = {job.id: snapshot.status(job) for job in snapshot.open_jobs()}
        self._brakes: Collection[str] = brakes(snapshot)
        self._ahead = set(snapshot.reports)  # hosts that may be ahead of the store
        self._planner = Planner(snapshot)
        balancer.notice(snapshot.hosts, news.time)

    @property
    def awaits_reports(self) -> bool:
        is_waiting = self._mender.awaits_offer or self._network.awaits_reports
        return is_waiting or not self._planner.is_settled

    def step(self) -> None:
        began = time.perf_counter()
        now = self._catch_up()
        if self._planner.state.snapshot.format < FORMAT_VERSION:
            self._commander.raise_format(now)
            now = self._catch_up()
        self._mend(now)
        self._adopt(now)
        if self._planner.state.snapshot.restored or self._mender.awaits_offer:
            self._plan_writer.store_events()
            self._publish()
            return
        # All of them before planning, so that a missed stop and start restart nothing.
        if self._commander.fire_schedules(self._planner.state.snapshot.schedules, now):
            now = self._catch_up()
        read = time.perf_counter()
        suspicions = dict(self._planner.state.suspicions)
        self._planner, plan = self.optimizer.step(self._planner, now)
        plan.jobs.extend(self._balancer.step(self._planner.state, now))
        planned = time.perf_counter()
        self._plan_writer.events += events.of_plan(plan, now)
        self._plan_writer.events += events.of_suspicions(suspicions, plan, now)
        self._plan_writer.events += events.of_jobs(
            self._planner.state.snapshot, self._told, plan, now
        )
        for host in self._mender.unknown:
            plan.documents.pop(host, None)
        self._commander.roll_forward(only_revisions=True)  # workers read these
        if self._plan_writer.store_plan(plan, now):  # idle cycles would drown the others
            written = time.perf_counter()
            self._meters.cycle(plan.actions, read - began, planned - read, written - planned)
        self._directory.notice_services(action.service for action in plan.actions)
        self._directory.notice_hosts(plan.lost)
        self._network.notice_services(action.service for action in plan.actions)
        self._network.notice_documents(plan.documents, plan.lost)
        self._publish()
        self._commander.roll_forward()  # only now, as every mirror has to read all of it again
        for name in plan.removed:
            self._planner.set_service(name, None)
            self._plan_writer.delete_unless_changed(layout.SERVICES, name)
        for name in plan.used_up:
            self._plan_writer.delete_unless_changed(layout.PROPOSALS, name)
        for name in plan.volume_requests:
            self._plan_writer.delete_unless_changed(layout.VOLUME_REQUESTS, name)
        for name in plan.forgotten:
            self._plan_writer.delete_unless_changed(layout.CORDONS, name)
        for service in plan.rollbacks:
            self._commander.roll_back(
                self._planner.state.snapshot.services[service.key], service, now
            )
        self._commander.record_builds(plan.builds)
        for job in self._balancer.plans(self._planner.state, now):
            self._commander.store_plan(job)
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL
            for key in sweep(self._term, self._cache, self._planner.state.snapshot, now):
                self._plan_writer.forget(key)

    def _publish(self) -> None:
        self._plan_writer.store_records(self._network.revisions(self._planner.state.ledger))
        self._plan_writer.store_backends(self._directory.revisions(self._planner.state))

    def _mend(self, now: float) -> None:
        own = self._planner.state.snapshot
        if values := dict(self._mender.rewrites(own)):
            self._plan_writer.rewrite(values, now)
        if values := self._mender.recovered(own, now):
            self._plan_writer.rewrite(values, now)
            raise Conflict(min(values))  # the next term plans with them

    def _adopt(self, now: float) -> None:
        own, hosts, self._ahead = self._planner.state.snapshot, self._ahead, set()
        if not (documents := adoptions(own, hosts)):
            return
        log.warning("the store has gone back in time; nothing changes until `brake release`")
        self._plan_writer.events += events.of_adoptions(documents, now)
        with self._cache.current() as cache:
            brake = cache.versions.get(layout.RESTORED)
        self._plan_writer.store_adoptions(documents, brake)
        for document in (
            *documents.values(),
            *filter(None, map(own.host_assignments.get, documents)),
        ):
            self._directory.notice_services(
                assignment.service for assignment in document.assignments
            )
        own.host_assignments |= documents
        self._network.notice_adoptions(documents)
        self._planner = Planner(own)
        self._catch_up(fresh=True)

    def _catch_up(self, *, fresh: bool = False) -> float:
        """Returns the time, as read when absences were last checked against the clock."""
        own = self._planner.state.snapshot
        with self._cache.current(fresh=fresh) as cache:
            now = cache.liveness.now
            changed, cache.changed = cache.changed, set()
            latest, rebuild, hosts = cache.snapshot, False, dict[str, Host]()
            self._mender.notice(cache, changed)
            self._directory.notice_corrupt(key for key in cache.corrupt if key in changed)
            self._network.notice_store(cache, changed)
            for key in sorted(changed):
                folder, _, name = key.partition("/")
                if folder == layout.SERVICES:
                    service = latest.services.get(name)
                    self._planner.set_service(name, service and self._mender.guarded(service))
                    self._directory.notice_services([name])
                elif folder == layout.HISTORY:
                    own.history.pop(name, None)
                    own.history |= {name: latest.history[name]} if name in latest.history else {}
                elif folder == layout.JOBS and name in latest.jobs:
                    self._planner.set_job(latest.jobs[name])
                elif folder == layout.PROPOSALS and name in latest.proposals:
                    self._planner.set_proposal(name, latest.proposals[name])
                elif folder == layout.VOLUME_REQUESTS and name in latest.volume_requests:
                    own.volume_requests[name] = latest.volume_requests[name]
                elif folder == layout.STATUS:
                    before, after = (s.reports.get(name, HostReport()) for s in (own, latest))
                    document = own.host_assignments.get(name, HostAssignments())
                    self._plan_writer.events += events.of_report(document, before, after, now)
                    self._meters.report(before, after)
                    self._directory.notice_report(name, before, after)
                    self._network.notice_report(name, before, after)
                    self._planner.set_report(name, after)
                    self._plan_writer.versions.pop(key, None)
                    if after.ahead:
                        self._ahead.add(name)
                elif folder == layout.HOSTS:
                    old, new = own.hosts.get(name), latest.hosts.get(name)
                    rebuild |= not (old and new and old.without_status == new.without_status)
                    hosts |= {name: new} if new else {}
                if (folder in _CHECKED or key in cache.corrupt) and key in cache.versions:
                    self._plan_writer.versions[key] = cache.versions[key]
                rebuild |= folder in _REBUILDING
            if own.settings.network_range != latest.settings.network_range:
                rebuild = True
                self._network.start_over()
            own.settings, own.restored = latest.settings, latest.restored
            rebuild |= own.format != latest.format
            own.format = latest.format
            own.watched_since = latest.watched_since
            if any(key.startswith(_COPIED_WHOLE) for key in changed):
                own.filters, own.schedules = dict(latest.filters), dict(latest.schedules)
            self._plan_writer.events += events.of_hosts(own.hosts, hosts, now)
            if rebuild:
                occupied = {name for name, doc in own.host_assignments.items() if not doc.is_empty}
                own.hosts = {name: own.hosts[name] for name in occupied & own.hosts.keys()}
                own.hosts, own.pools = own.hosts | latest.hosts, dict(latest.pools)
                own.datastores, own.grants = dict(latest.datastores), dict(latest.grants)
        if rebuild:
            self._planner = Planner(own)
        elif hosts:
            self._planner.set_hosts(hosts.values())
        if rebuild or hosts:
            self._balancer.notice(own.hosts, now)
            self._directory.notice_hosts(hosts)
            braked = brakes(own)
            self._plan_writer.events += events.of_brakes(self._brakes, braked, now)
            self._brakes = braked
        return now
