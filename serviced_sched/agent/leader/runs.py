"""The controller that starts the runs of batch and scheduled services."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import inf

from serviced_sched.agent.leader.commands import Decision
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.names import parent_key
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.operations.run_timetable import next_run_time, start_scheduled_run
from serviced_sched.planning.runs.applied import open_hosts, revise_open_runs, start_applied_run
from serviced_sched.planning.runs.derive import last_run_numbers
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes

log = logging.getLogger(__name__)

_ATTEMPTS = 5  # in one step, while operators' commands keep coming first
_SERVICES_PER_COMMIT = 50


class RunStarter(Controller):
    """Stores each run together with its service's cursor, so that no leader starts it again."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._next_times: dict[str, float] = {}  # of the scheduled services
        self._soonest = inf
        self._per_host: set[str] = set()  # A new host gives these a new run.
        self._due: set[str] = set()
        for key, service in leader.cache.snapshot.services.items():
            if service.batch:
                self._notice_service(key, service)

    def notice(self, changes: Changes) -> None:
        for key, service in changes.of(records.SERVICES).items():
            self._notice_service(key, service)
        if records.HOSTS in changes.kinds:
            self._due |= self._per_host
        # A host that joined during a run is looked for when that run has ended.
        ended = (key for key, run in changes.of(records.RUNS).items() if run and not run.is_open)
        self._due.update(self._per_host.intersection(map(parent_key, ended)))

    def max_sleep(self, now: float) -> float:
        return self._soonest - now if self._soonest > now else inf

    def step(self, now: float) -> None:
        if now >= self._soonest:
            self._due.update(key for key, time in self._next_times.items() if time <= now)
            self._soonest = min((t for t in self._next_times.values() if t > now), default=inf)
        if not self._due:
            return
        due, self._due = sorted(self._due), set()
        for first in range(0, len(due), _SERVICES_PER_COMMIT):
            self._start(due[first : first + _SERVICES_PER_COMMIT], now)
        self.leader.catch_up()

    def _notice_service(self, key: str, service: Service | None) -> None:
        self._next_times.pop(key, None)
        self._per_host.discard(key)
        if not (service and service.batch) or service.run:
            return
        self._due.add(key)
        if service.schedule:
            self._next_times[key] = next_run_time(service)
            self._soonest = min(self._soonest, self._next_times[key])
        elif service.batch.completions == PER_HOST:
            self._per_host.add(key)

    def _start(self, keys: Sequence[str], now: float) -> None:
        decide = partial(self._decide, keys, now)
        try:
            if not any(self.leader.commands.commit(decide) for _ in range(_ATTEMPTS)):
                self._due.update(keys)
        except BadInput as error:  # One service that cannot be stored must not hold up the rest.
            if len(keys) > 1:
                for key in keys:
                    self._start([key], now)
            else:
                log.error("cannot start a run of %s: %s", keys[0], error)
                self.leader.writer.events.append(Event(now, "run", f"no run: {error}", keys[0]))

    def _decide(self, keys: Sequence[str], now: float, latest: StoreCache) -> Decision:
        snapshot, find_hosts = latest.snapshot, partial(open_hosts, self.leader.view.state.ledger)
        numbers, runs = last_run_numbers(snapshot), defaultdict[str, list[Service]](list)
        for each in sorted(filter(_is_run, snapshot.services.values()), key=lambda s: s.applied):
            runs[each.parent].append(each)
        changed: dict[str, Service] = {}
        events = []
        for service in filter(None, map(snapshot.services.get, keys)):
            start = start_scheduled_run if service.schedule else start_applied_run
            own, number = runs[service.key], numbers[service.key] + 1
            started = start(snapshot, service, own, number, find_hosts, now)
            changed |= {s.key: s for s in (*revise_open_runs(snapshot, service, own), *started)}
            if any(each.run and each.run.number == number for each in started):
                events.append(Event(now, "run", f"run {number} is due", service.key))
        return list(changed.values()), events


def _is_run(service: Service) -> bool:
    return service.run is not None
