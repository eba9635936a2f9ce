"""What the leader counts and times as it works. No label holds a name that a user chose."""

from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Histogram

from serviced_sched.model.action import VISIBLE_ACTIONS, Action
from serviced_sched.model.report import NOT_REPORTED, HostReport

PREFIX = "serviced_sched"

_PHASES = ("read", "plan", "write")
_CAUSES = ("exit", "oom", "start")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class LeaderMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.terms = self._counter("leader_terms", "Terms as leader that this agent began.")
        self.commit_seconds = self._histogram("commit_seconds", "Time for one fenced commit.")
        self._phase_seconds = self._histogram(
            "phase_seconds", "Time in each phase of a cycle that wrote something.", "phase"
        )
        self._actions = self._counter("actions", "Actions committed.", "action")
        self._restarts = self._counter("instance_restarts", "Restarts in place by workers.")
        self._failures = self._counter("instance_failures", "Exits and failed starts.", "cause")
        # A series that first appears at 1 shows no increase.
        for metric, values in ((self._actions, VISIBLE_ACTIONS), (self._failures, _CAUSES)):
            for value in values:
                metric.labels(value)
        for phase in _PHASES:
            self._phase_seconds.labels(phase)

    def cycle(self, actions: list[Action], *seconds: float) -> None:
        for phase, taken in zip(_PHASES, seconds, strict=True):
            self._phase_seconds.labels(phase).observe(taken)
        for kind, number in Tally(action.kind for action in actions).items():
            if kind in VISIBLE_ACTIONS:
                self._actions.labels(kind).inc(number)

    def report(self, before: HostReport, after: HostReport) -> None:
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
