"""The metrics of each service's measured use. They come from samples that have already arrived."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric

from serviced_sched.agent.leader.metrics import PREFIX
from serviced_sched.model.names import split_key
from serviced_sched.model.samples import HostSamples
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.stats import Total, find_uses, sum_by_service

# A service has no series for a value of None.
_GAUGES: dict[str, tuple[str, Callable[[Total], float | None]]] = {
    "cpu_used_cores": ("Measured CPU of the instances.", lambda total: total.cpu),
    "memory_used_bytes": ("Measured working set of the instances.", lambda total: total.memory),
    "cpu_reserved_cores": ("Reserved CPU.", lambda total: to_cores(total.size.cpu) or None),
    "memory_reserved_bytes": ("Reserved memory.", lambda total: total.size.memory or None),
    "cpu_limit_cores": ("Sum of CPU limits.", lambda total: to_cores(total.size.cpu_limit) or None),
    "memory_limit_bytes": ("Sum of memory limits.", lambda total: total.size.memory_limit or None),
    "instances_unmeasured": (
        "Instances that lack a figure, and so are missing from a measured sum.",
        lambda total: total.instances - total.measured,
    ),
}


def use_metrics(snapshot: Snapshot, known: Mapping[str, HostSamples]) -> Iterator[Metric]:
    assignments = (each for each in snapshot.assignments() if each.host in snapshot.hosts)
    totals = sum_by_service(find_uses(snapshot, known, assignments))
    for name, (description, value_of) in _GAUGES.items():
        family = GaugeMetricFamily(
            f"{PREFIX}_service_{name}", description, labels=["app", "service"]
        )
        for key, total in totals.items():
            if (value := value_of(total)) is not None:
                family.add_metric(split_key(key), value)
        yield family
