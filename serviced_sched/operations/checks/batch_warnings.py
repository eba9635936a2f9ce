"""Warns of a scheduled service that could not run, since its plan places nothing."""

from collections.abc import Iterator, Sequence

from serviced_sched.model.run import Run
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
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
