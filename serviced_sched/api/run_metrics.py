"""The metrics of batch and scheduled services. One-off runs are left out."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from serviced_sched.agent.leader.metrics import PREFIX
from serviced_sched.model.names import parent_key
from serviced_sched.model.run import RunStatus
from serviced_sched.model.snapshot import Snapshot

_DESCRIPTIONS = {
    "runs_open": "Runs that have not ended.",
    "last_run_failed": "1 if the latest run that succeeded or failed has failed.",
    "last_run_skipped": "1 if the run that ended last was skipped.",
    "last_run_success_timestamp_seconds": "When a run last succeeded, or 0.",
}


def run_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    history = defaultdict(list)
    for key, status in snapshot.runs.items():
        if status.run.trigger != "one-off":
            history[parent_key(key)].append(status)
    families = {
        name: GaugeMetricFamily(f"{PREFIX}_{name}", text, labels=["app", "service"])
        for name, text in _DESCRIPTIONS.items()
    }
    for service in snapshot.services.values():
        if service.batch and not service.run and service.state != "removed":
            for name, value in _values(history[service.key]).items():
                families[name].add_metric([service.app, service.name], value)
    yield from families.values()


def _values(history: list[RunStatus]) -> dict[str, float]:
    ended = sorted(
        (each for each in history if not each.is_open),
        key=lambda each: (each.ended or 0, each.run.number),
    )
    results = [each.result for each in ended if each.result in ("succeeded", "failed")]
    successes = (each.ended or 0 for each in ended if each.result == "succeeded")
    return {
        "runs_open": len(history) - len(ended),
        "last_run_failed": results[-1:] == ["failed"],
        "last_run_skipped": bool(ended) and ended[-1].result == "skipped",
        "last_run_success_timestamp_seconds": max(successes, default=0),
    }
