"""Computes the cluster's score and redundancy in the background, for the dashboard and metrics."""

import logging
import threading
import time

from serviced_sched.api.dashboard.cpu_budget import Clock, CpuBudget
from serviced_sched.model import api
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.service import BY_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.rebalance import score_report
from serviced_sched.operations.redundancy import check_report

log = logging.getLogger(__name__)

_SOLVER_TIME = 1.0  # seconds; the `check` command allows more
ASSESSMENT_SHARE = 0.02  # of one core, while the cluster keeps changing
# An assessment waits until placements stop changing, because the leader has time to spare then.
QUIET_SECONDS = 1.0
MAX_WAIT_FOR_QUIET = 60.0


def assess_cluster(
    snapshot: Snapshot, now: float, control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE
) -> api.AssessmentResult:
    """Returns the score, and the result of `check` by host and by each label that pools require."""
    labels = {label for host in snapshot.hosts.values() for label in host.labels}
    labels.update(label for h in snapshot.hosts.values() for label in snapshot.pool(h.pool).labels)
    required = {pool.redundancy for pool in snapshot.pools.values()} & labels - {BY_HOST}
    by_host, *by_labels = (
        check_report(snapshot, now, label, _SOLVER_TIME, control_plane)
        for label in (BY_HOST, *sorted(required))
    )
    return {
        "time": now,
        "score": score_report(snapshot)["score"],
        "redundant": by_host["redundant"],
        "unreserved": by_host["unreserved"],
        "failures": _summarise_failures(by_host),
        "labels": {report["by"]: _summarise_failures(report) for report in by_labels},
    }


class Assessor:
    """Runs assessments in a background thread, so that no poll waits for one."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._budget = clock, CpuBudget(ASSESSMENT_SHARE, clock)
        self._seen_inputs: object = None
        self._seen_since = self._current_at = clock()
        # The inputs of the last assessment, and its result.
        self._last: tuple[object, api.AssessmentResult | None] = None, None
        self._thread: threading.Thread | None = None

    def latest(self, snapshot: Snapshot, control_plane: ControlPlane) -> api.Assessment | None:
        """Returns the last assessment, and starts a new one if it is outdated and one is due."""
        inputs, now = (_assessment_inputs(snapshot), control_plane), self._clock()
        if inputs != self._seen_inputs:
            self._seen_inputs, self._seen_since = inputs, now
        is_busy = self._thread is not None and self._thread.is_alive()
        assessed_inputs, result = self._last
        if is_current := inputs == assessed_inputs:
            self._current_at = now
        elif not is_busy and self._budget.is_due and self._is_good_time(now):
            self._current_at = now
            self._thread = threading.Thread(
                target=self._assess,
                args=(snapshot, control_plane, inputs),
                name="assessment",
                daemon=True,
            )
            self._thread.start()
        return {**result, "current": is_current} if result else None

    def _is_good_time(self, now: float) -> bool:
        return (
            now - self._seen_since >= QUIET_SECONDS or now - self._current_at >= MAX_WAIT_FOR_QUIET
        )

    def _assess(self, snapshot: Snapshot, control_plane: ControlPlane, inputs: object) -> None:
        with self._budget.spending():
            try:
                self._last = inputs, assess_cluster(snapshot.fork(), time.time(), control_plane)
            except Exception:
                log.exception("the dashboard's redundancy check failed")
                self._last = inputs, None


def _summarise_failures(report: api.CheckResult) -> list[api.LossSummary]:
    return [
        {
            "lose": failure["lose"],
            "verdict": failure["verdict"],
            "unplaced": failure["unplaced"],
            "blocked_by": failure["blocked_by"],
        }
        for failure in report["failures"]
    ]


def _assessment_inputs(snapshot: Snapshot) -> object:
    """Returns what an assessment depends on. Comparing these is quick, as records are shared."""
    s = snapshot
    records = s.hosts, s.services, s.host_assignments, s.pools, s.datastores, s.grants
    return records, s.estimates, s.settings, s.restored, _failing_dependencies(snapshot)


def _failing_dependencies(snapshot: Snapshot) -> list[str]:
    """Returns the ids of failing assignments that would delay the repair of their dependents."""
    services = (service for service in snapshot.services.values() if service.depends_on)
    keys = {key for service in services for key in service.dependencies}
    if not keys:
        return []
    assignments = (
        assignment for assignment in snapshot.assignments() if assignment.service in keys
    )
    return [assignment.id for assignment in assignments if snapshot.report(assignment).is_failing]
