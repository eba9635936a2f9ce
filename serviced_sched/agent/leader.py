"""The leader loop: stand by, take the lock, then plan and commit under its fence."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.agent import narration
from serviced_sched.agent.balancing import Balancer
from serviced_sched.agent.commanding import Commander
from serviced_sched.agent.meters import Meters
from serviced_sched.agent.optimizing import Optimizer
from serviced_sched.agent.sweeping import sweep
from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Assignments
from serviced_sched.model.events import Event
from serviced_sched.model.report import HostReport
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.store import intents, journal, layout
from serviced_sched.store.election import Deposed, Election, Term
from serviced_sched.store.interface import Conflict, Delete, Operation, Put
from serviced_sched.store.mirror import Mirror

log = logging.getLogger(__name__)

_SWEEP_INTERVAL = 300.0
_DELETED_BY_LEADER = (layout.SERVICES, layout.PROPOSALS, layout.CORDONS)
_COPIED_WHOLE = (layout.FILTERS, layout.SCHEDULES)
_REBUILDING = (layout.HOSTS, layout.POOLS, layout.DATASTORES, layout.GRANTS)
_MAX_STORED_REASONS = 500  # per service, which keeps its record small


class Leader:
    def __init__(
        self,
        election: Election,
        mirror: Mirror,
        name: str,
        run: str,
        clock: Callable[[], float],
        wake: Callable[[], None],
        executor: Callable[[int, str], Executor],
    ) -> None:
        self._wake, self._solver = wake, executor(1, "solver")
        self._searcher = executor(1, "balancer")  # so that it delays no solver
        self._election, self._mirror, self._clock = election, mirror, clock
        self._name, self._run = name, run
        self.meters = Meters()
        self._reign: _Reign | None = None

    @property
    def is_leading(self) -> bool:
        return self._reign is not None

    def rest(self, usual: float) -> float:
        """How long the loop may sleep, unless it is woken."""
        reign = self._reign
        return reign.optimizer.rest(self._clock(), usual) if reign else usual

    def step(self, cluster: str, predecessor: str | None = None) -> None:
        with self._mirror.current(fresh=False) as mirror:
            holder = mirror.leader.run if mirror.leader else None
        if self._reign and holder != self._run:
            log.warning("no longer the leader")
            self._reign = None
        if not self._reign and holder in (None, self._run, predecessor):
            self._campaign(cluster, predecessor)
        if not self._reign:
            return
        try:
            self._reign.step(self._clock())
        except Deposed:
            log.warning("no longer the leader: the store refused a write")
            self._reign = None
        except BaseException:
            # The working state may be ahead of the store. A new term rereads it, and fences off
            # whatever is still on its way.
            self._reign = None
            raise

    def resign(self) -> None:
        self._reign = None
        self._election.resign()

    def _campaign(self, cluster: str, predecessor: str | None) -> None:
        if term := self._election.campaign(predecessor):
            log.info("leading, in epoch %d", term.epoch)
            news = Event(self._clock(), "leader", f"{self._name} leads, in epoch {term.epoch}")
            optimizer = Optimizer(self._solver, self._wake)
            balancer = Balancer(self._searcher, self._wake)
            self._reign = _Reign(
                term, self._mirror, cluster, news, self.meters, optimizer, balancer
            )
            self.meters.terms.inc()


class _Reign:
    """One term. Nobody else writes the leader's records, so it goes by its own copy of them."""

    def __init__(
        self,
        term: Term,
        mirror: Mirror,
        cluster: str,
        news: Event,
        meters: Meters,
        optimizer: Optimizer,
        balancer: Balancer,
    ) -> None:
        self.optimizer, self._balancer = optimizer, balancer
        self._term, self._mirror, self._cluster = term, mirror, cluster
        self._events, self._meters = [news], meters
        self._commander = Commander(term, mirror)
        self._next_sweep = news.time + _SWEEP_INTERVAL
        with mirror.current():
            mirror.changed.clear()
            snapshot = mirror.snapshot.fork()
            self._versions = dict(mirror.versions)
            self._last_page = journal.last_page(mirror.event_pages, "leader")
        self._waiting = snapshot.waiting
        self._told = {job.id: snapshot.status(job) for job in snapshot.open_jobs()}
        self._planner = Planner(snapshot)

    def step(self, now: float) -> None:
        began = time.perf_counter()
        self._catch_up(now)
        # All of them before planning, so that a missed stop and start restart nothing.
        if self._commander.fire_schedules(self._planner.state.snapshot.schedules, now):
            self._catch_up(now)
        read = time.perf_counter()
        self._planner, plan = self.optimizer.step(self._planner, now)
        plan.jobs.extend(self._balancer.step(self._planner.state, now))
        planned = time.perf_counter()
        self._events += narration.of_plan(plan, now)
        self._events += narration.of_jobs(self._planner.state.snapshot, self._told, plan, now)
        for event in self._events:
            log.debug("%s", event)
        batches = list(layout.batches(self._writes(plan, now)))
        for batch in batches:
            with self._meters.commit_seconds.time():
                self._term.commit(batch)
        if batches:  # idle cycles would drown the others
            written = time.perf_counter()
            self._meters.cycle(plan.actions, read - began, planned - read, written - planned)
        for name in plan.removed:
            self._planner.set_service(name, None)
            with suppress(Conflict):  # it has just been applied again
                self._term.commit([self._delete(layout.key(layout.SERVICES, name))])
        for key in (layout.key(layout.PROPOSALS, name) for name in plan.used_up):
            if key in self._versions:  # the leader's own was never stored
                with suppress(Conflict):
                    self._term.commit([self._delete(key)])
        for name in plan.forgotten:
            with suppress(Conflict, KeyError):  # an operator has changed it, or the host is back
                self._term.commit([self._delete(layout.key(layout.CORDONS, name))])
        for service in plan.rollbacks:
            self._commander.roll_back(
                self._planner.state.snapshot.services[service.key], service, now
            )
        for job in self._balancer.plans(self._planner.state, now):
            self._commander.store_plan(job)
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL
            for key in sweep(self._term, self._mirror, self._planner.state.snapshot, now):
                self._versions.pop(key, None)

    def _catch_up(self, now: float) -> None:
        own = self._planner.state.snapshot
        with self._mirror.current(fresh=False) as mirror:
            changed, mirror.changed = mirror.changed, set()
            latest, rebuild = mirror.snapshot, False
            for key in sorted(changed):
                folder, _, name = key.partition("/")
                if folder == layout.SERVICES:
                    self._planner.set_service(name, latest.services.get(name))
                elif folder == layout.HISTORY:
                    own.history.pop(name, None)
                    own.history |= {name: latest.history[name]} if name in latest.history else {}
                elif folder == layout.JOBS and name in latest.jobs:
                    self._planner.set_job(latest.jobs[name])
                elif folder == layout.PROPOSALS and name in latest.proposals:
                    self._planner.set_proposal(name, latest.proposals[name])
                elif folder == layout.STATUS:
                    before, after = (s.reports.get(name, HostReport()) for s in (own, latest))
                    document = own.assignments.get(name, Assignments())
                    self._events += narration.of_report(document, before, after, now)
                    self._meters.report(before, after)
                    self._planner.set_report(name, after)
                if folder in _DELETED_BY_LEADER and key in mirror.versions:
                    self._versions[key] = mirror.versions[key]
                rebuild |= folder in _REBUILDING
            own.settings = latest.settings
            if any(key.startswith(_COPIED_WHOLE) for key in changed):
                own.filters, own.schedules = dict(latest.filters), dict(latest.schedules)
            if rebuild:
                self._events += narration.of_hosts(own.hosts, latest.hosts, now)
                occupied = {name for name, doc in own.assignments.items() if not doc.is_empty}
                own.hosts = {name: own.hosts[name] for name in occupied & own.hosts.keys()}
                own.hosts, own.pools = own.hosts | latest.hosts, dict(latest.pools)
                own.datastores, own.grants = dict(latest.datastores), dict(latest.grants)
        if rebuild:
            self._planner = Planner(own)

    def _writes(self, plan: Plan, now: float) -> Iterator[Operation]:
        # First, since a successor that no job accounts for is called off.
        for job in plan.jobs:
            yield self._put(layout.key(layout.JOBS, job.id), job)
        for host, document in plan.documents.items():
            stamped = replace(document, cluster=self._cluster)
            yield self._put(layout.key(layout.ASSIGNMENTS, host), stamped)
        for name, status in plan.progress.items():
            yield self._put(layout.key(layout.PROGRESS, name), status)
        for service, waiting in plan.waiting.items():
            stored = self._waiting.get(service, ())
            waiting = _dated(waiting[:_MAX_STORED_REASONS], stored, now)
            if waiting and waiting != stored:
                self._waiting[service] = waiting
                yield self._put(layout.key(layout.WAITING, service), waiting)
            elif stored and not waiting:
                del self._waiting[service]
                yield self._delete(layout.key(layout.WAITING, service))
        events, self._events = self._events, []
        for key, page in journal.append(self._last_page, "leader", events).items():
            self._last_page = page
            yield self._put(key, page)

    def _put(self, key: str, value: object) -> Put:
        put = Put(key, layout.encode(value), self._versions.get(key))
        self._versions[key] = intents.version_after(put)
        return put

    def _delete(self, key: str) -> Delete:
        return Delete(key, self._versions.pop(key))


def _dated(
    waiting: tuple[Waiting, ...], stored: tuple[Waiting, ...], now: float
) -> tuple[Waiting, ...]:
    """A service has waited since its first slot did, even if the reason has changed."""
    since = min((entry.since for entry in stored), default=now)
    return tuple(replace(entry, since=since) for entry in waiting)
