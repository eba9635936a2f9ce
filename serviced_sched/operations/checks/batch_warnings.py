"""Warns of a scheduled service that could not run, since no plan or drain shows its tasks."""

from collections.abc import Iterator, Sequence

from serviced_sched.model.run import Run
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.checks.stored_data import build_data_state
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.pending_reasons import why_no_room
from serviced_sched.planning.runs.derive import batch_run, last_run_numbers


def unplaceable_run_warnings(after: Snapshot, services: Sequence[Service]) -> Iterator[str]:
    scheduled = [each for each in services if each.schedule and each.state == "running"]
    if not (scheduled and after.hosts):
        return
    ledger, numbers = Ledger(after.fork()), last_run_numbers(after)
    for service in scheduled:
        run = batch_run(service, Run(numbers[service.key] + 1, "schedule", 0.0))
        ledger.set_service(run.key, run)
        if why := why_no_room(ledger, ledger.request(ledger.service(run.key), 0)):
            yield f"{service.key} is scheduled, but no host could run it now: {why}"
        ledger.set_service(run.key, None)


def stranded_schedule_warnings(snapshot: Snapshot, host: str) -> list[str]:
    """Names the scheduled services that can run only on a host that is being drained."""
    services = snapshot.services.values()
    scheduled = {s.key: s for s in services if s.schedule and s.state == "running"}
    if not scheduled:
        return []
    volumes = build_data_state(snapshot, {s.app for s in scheduled.values()}).ledger.volumes
    users = {key for r in volumes.on_host(host) if volumes.is_local(r) for key in r.services}
    warnings = []
    for key, service in sorted(scheduled.items()):
        has_data = key in users and not service.disposable_data
        is_per_host = service.batch and service.batch.completions == PER_HOST
        if (service.host == host or has_data) and not is_per_host:
            tie = "is pinned to" if service.host == host else "keeps data on"
            warnings.append(f"{key} {tie} {host}, so its scheduled runs wait for `uncordon {host}`")
    return warnings
