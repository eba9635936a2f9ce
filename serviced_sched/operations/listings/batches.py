"""What the listing of services says about a batch service, whose work is in its runs."""

from math import inf
from typing import NamedTuple

from serviced_sched.model import api
from serviced_sched.model.service import Service
from serviced_sched.operations.listings.index import ListingIndex
from serviced_sched.operations.listings.runs import run_row
from serviced_sched.operations.run_timetable import next_run_time


class BatchState(NamedTuple):
    settled: bool
    reason: str = ""
    failure: str = ""


def batch_summary(index: ListingIndex, service: Service) -> api.BatchSummary:
    assert service.batch
    timetable, next_time, keys = service.schedule, next_run_time(service), index.runs_of(service)
    return {
        "completions": service.batch.completions,
        "parallelism": service.batch.parallelism,
        "schedule": timetable.cron if timetable else None,
        "timezone": timetable.timezone if timetable else None,
        "next_run": next_time if next_time < inf else None,
        "last_run": run_row(index, keys[-1]) if keys else None,
    }


def batch_state(index: ListingIndex, service: Service) -> BatchState:
    """Returns whether the service has settled, and if not, what keeps it from that.

    A scheduled service has settled between its runs too, whatever their results.
    """
    if service.state != "running":
        return _state_while_stopped(index, service)
    if service.schedule:
        return BatchState(settled=True)
    if not (key := index.decisive_run(service)):
        is_per_host = service.batch and isinstance(service.batch.completions, str)
        hint = ", or waits for a host that suits it" if is_per_host else ""
        return BatchState(settled=False, reason=f"its run is about to start{hint}")
    row = run_row(index, key)
    text = ": ".join(filter(None, (f"run {row['number']} {_VERBS[row['state']]}", row["reason"])))
    if row["state"] == "succeeded":
        return BatchState(settled=True)
    return BatchState(False, text, failure=text if row["ended"] is not None else "")


_VERBS: dict[api.RunProgress, str] = {
    "pending": "is pending",
    "running": "is running",
    "succeeded": "has succeeded",
    "failed": "has failed",
    "cancelled": "was cancelled",
    "skipped": "was skipped",
}


def _state_while_stopped(index: ListingIndex, service: Service) -> BatchState:
    snapshot, resting = index.snapshot, ("paused", "completed", "exited")
    for key in index.runs_of(service):
        run = snapshot.services[key].run if key in snapshot.services else None
        for assignment in (
            index.by_service.of(key).assignments if run and run.follows_service else ()
        ):
            if service.state != "paused" or snapshot.report(assignment).phase not in resting:
                return BatchState(False, f"task {assignment.index} has yet to be {service.state}")
    return BatchState(settled=service.state != "removed")
