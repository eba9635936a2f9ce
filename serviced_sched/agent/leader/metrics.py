"""Counts and times the leader's work. No label holds a name that a user chose."""

import collections
import time
from contextlib import AbstractContextManager
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from serviced_sched.model.action import VISIBLE_ACTIONS, Action
from serviced_sched.model.report import NOT_REPORTED, HostReport

PREFIX = "serviced_sched"

Phase = Literal["read", "plan", "write"]

_PHASES = get_args(Phase)
_FAILURE_CAUSES = ("exit", "oom", "start")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class LeaderMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.terms = self._counter("leader_terms", "Terms as leader that this agent began.")
        self._commit_seconds = self._histogram("commit_seconds", "Time for one fenced commit.")
        self._phase_seconds = self._histogram(
            "phase_seconds", "Time in each phase of a cycle that wrote something.", "phase"
        )
        self._actions = self._counter("actions", "Actions committed.", "action")
        self._restarts = self._counter("instance_restarts", "Restarts in place by workers.")
        self._failures = self._counter("instance_failures", "Exits and failed starts.", "cause")
        # Each series starts at 0, because Prometheus shows no increase for one that starts at 1.
        for metric, values in ((self._actions, VISIBLE_ACTIONS), (self._failures, _FAILURE_CAUSES)):
            for value in values:
                metric.labels(value)
        for phase in _PHASES:
            self._phase_seconds.labels(phase)
        self.start_cycle()

    def start_cycle(self) -> None:
        self._phase_start = time.perf_counter()
        self._durations: dict[Phase, float] = {}
        self._has_committed = False

    def end_phase(self, phase: Phase) -> None:
        """Ends one phase of the current cycle, and starts the next."""
        now = time.perf_counter()
        self._durations[phase], self._phase_start = now - self._phase_start, now

    def time_commit(self) -> AbstractContextManager[object]:
        self._has_committed = True
        return self._commit_seconds.time()

    def end_cycle(self, actions: list[Action]) -> None:
        """Records the cycle if it wrote something. The many idle cycles would hide the others."""
        if not self._has_committed:
            return
        self.end_phase("write")
        for phase, seconds in self._durations.items():
            self._phase_seconds.labels(phase).observe(seconds)
        for kind, number in collections.Counter(action.kind for action in actions).items():
            if kind in VISIBLE_ACTIONS:
                self._actions.labels(kind).inc(number)

    def record_report(self, before: HostReport, after: HostReport) -> None:
        """Counts the restarts and failures that are new in a host's report."""
        for serial, new in after.assignments.items():
            old = before.assignments.get(serial, NOT_REPORTED)
            if new.restarts > old.restarts:
                self._restarts.inc(new.restarts - old.restarts)
            if new.has_failed_since(old):
                exited = "oom" if new.oom_killed else "exit"
                self._failures.labels("start" if new.phase == "failed" else exited).inc()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace=PREFIX, registry=self.registry)

    def _histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            name, description, labels, namespace=PREFIX, registry=self.registry, buckets=_BUCKETS
        )
