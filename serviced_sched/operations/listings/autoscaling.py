"""Describes what the autoscaler is doing with a service, for `services` and `explain`."""

from serviced_sched.model import api
from serviced_sched.model.autoscale import NOT_MEASURED
from serviced_sched.model.service import MAX_INSTANCES, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.autoscale.load import describe_targets
from serviced_sched.planning.autoscale.obstacles import why_left_alone


def autoscale_summary(snapshot: Snapshot, service: Service) -> api.AutoscaleSummary | None:
    if not service.autoscale:
        return None
    status = snapshot.autoscaling.get(service.key, NOT_MEASURED)
    state, reason = why_left_alone(service, ()) or (status.state, status.reason)
    return {
        "min_instances": max(service.min_instances, 1),
        "max_instances": service.max_instances or MAX_INSTANCES,
        "target": describe_targets(snapshot, service),
        "state": state,
        "reason": reason,
        "last_change": status.last_change or None,
        "changed": status.changed,
    }
