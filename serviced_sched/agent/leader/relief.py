"""Moves instances off hosts that are short of memory, while automatic rebalancing is on."""

import logging
from concurrent.futures import Future
from math import inf

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.analysis.relief import Relief, SlotId, may_need_moves, plan_relief
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.events import Event
from serviced_sched.model.job import PRIORITIES, Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted, format_size
from serviced_sched.store import records
from serviced_sched.store.changes import Changes

log = logging.getLogger(__name__)

# A search copies the cluster, so a host that cannot be helped is looked at less often.
_RETRY, _RETRY_WHEN_STUCK = 2.0, 15.0
# An obstacle is reported once it has lasted, since a new leader has no samples at first.
_STUCK_AFTER, _REPORT_AGAIN = 10.0, 3600.0
_GROWS_BACK_WITHIN = 600.0  # For this long a moved instance counts as large as it was.


class _Shortage:
    """What this leader has done for one host."""

    def __init__(self) -> None:
        self.searched = self.reported = -inf
        self.stuck_since: float | None = None

    def is_due(self, now: float) -> bool:
        is_stuck = self.stuck_since is not None and self.reported > self.stuck_since
        return not 0 <= now - self.searched < (_RETRY_WHEN_STUCK if is_stuck else _RETRY)

    def should_report_obstacle(self, now: float) -> bool:
        if self.stuck_since is None:
            self.stuck_since = now
        is_new = self.reported < self.stuck_since or now - self.reported >= _REPORT_AGAIN
        if should_report := is_new and now - self.stuck_since >= _STUCK_AFTER:
            self.reported = now
        return should_report


class PressureRelief(Controller):
    """Searches in the background, and adds a `relieve` job for each host to the cycle's plan."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        hosts = leader.cache.snapshot.hosts
        self._short = {name: _Shortage() for name in hosts if "memory" in hosts[name].pressure}
        self._search: Future[dict[str, Relief]] | None = None
        self._moved: dict[SlotId, tuple[int, float]] = {}  # each one's memory, and when

    def notice(self, changes: Changes) -> None:
        for name, host in changes.of(records.HOSTS).items():
            if host and "memory" in host.pressure:
                self._short.setdefault(name, _Shortage())
            else:
                self._short.pop(name, None)

    def step(self, now: float) -> None:
        if not self._search and (hosts := self._due_hosts(now)):
            self._start_search(hosts, now)
        if self._search and self._search.done():
            search, self._search = self._search, None
            if error := search.exception():
                log.error("the search for instances to move failed", exc_info=error)
                return
            for host in sorted(self._hosts_to_relieve() & search.result().keys()):
                self._act_on(host, search.result()[host], now)

    def _hosts_to_relieve(self) -> set[str]:
        state = self.leader.view.state
        if not (self._short and _may_relieve(state.snapshot)):
            return set()
        busy = {job.host for job in state.jobs.open() if job.traits.relieves}
        return {name for name in self._short.keys() - busy if state.snapshot.hosts[name].reachable}

    def _due_hosts(self, now: float) -> list[str]:
        due = [host for host in self._hosts_to_relieve() if self._short[host].is_due(now)]
        samples = self.leader.background.samples(due) if due else {}
        return [host for host in due if may_need_moves(samples[host])]

    def _start_search(self, hosts: list[str], now: float) -> None:
        background, snapshot = self.leader.background, self.leader.view.snapshot
        for host in hosts:
            self._short[host].searched = now
        self._moved = {k: v for k, v in self._moved.items() if now - v[1] < _GROWS_BACK_WITHIN}
        expected = {slot: memory for slot, (memory, _) in self._moved.items()}
        samples = background.samples(snapshot.hosts)
        try:
            self._search = background.reliever.submit(
                plan_relief, snapshot.fork(), now, hosts, samples, expected
            )
        except RuntimeError as error:  # The system could not start a thread.
            log.warning("the search for instances to move could not be started: %s", error)
            return
        self._search.add_done_callback(lambda _: background.wake())

    def _act_on(self, host: str, relief: Relief, now: float) -> None:
        shortage, state, plan = self._short[host], self.leader.view.state, self.leader.plan
        assert plan, "this runs after PlanMaker"
        if not relief.obstacle:
            shortage.stuck_since = None
        elif shortage.should_report_obstacle(now):
            message = f"it is short of memory, and no move would help: {relief.obstacle}"
            self.leader.writer.events.append(Event(now, "unrelieved", message, host=host))
        if not relief.moves:
            return
        for move, memory in zip(relief.moves, relief.sizes, strict=True):
            self._moved[move.service, move.index] = memory, now
        reason = (
            f"{host} is short of memory; moving {counted(len(relief.moves), 'instance')} frees "
            f"{format_size(sum(relief.sizes))}"
        )
        high = PRIORITIES["high"]
        job = Job("relieve", reason=reason, priority=high, moves=relief.moves, host=host)
        state.jobs.submit(job, now)
        plan.jobs.extend(state.jobs.take_edits()[0])
        self.leader.background.wake()


def _may_relieve(snapshot: Snapshot) -> bool:
    """An agent of the last release could not read the job."""
    return snapshot.settings.auto_rebalance and snapshot.format >= FORMAT_VERSION
