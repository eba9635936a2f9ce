"""Sets workers' samples beside what their instances reserve, by instance, service and host."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from serviced_sched.model import api
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import parent_key, split_key
from serviced_sched.model.report import NOT_REPORTED, AssignmentReport
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Limits
from serviced_sched.model.units import to_cores
from serviced_sched.operations.listings.index import assignment_order
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.visibility import restrict_selection
from serviced_sched.placement.usage.quotas import with_default_size

_NO_SAMPLE, _NO_LIMITS, _NOT_ASKED = Sample(), Limits(), HostSamples()
# In any other phase no container runs, so a sample that is still at hand is of an earlier run.
_MEASURED_PHASES = frozenset(("starting", "running", "paused", "stopping"))


class Size(NamedTuple):
    """What one instance reserves and may use, in millicores and bytes. A limit of 0 is none."""

    cpu: int
    memory: int
    cpu_limit: int
    memory_limit: int


class Use(NamedTuple):
    """One instance that runs or is meant to, with its latest sample."""

    assignment: Assignment
    report: AssignmentReport
    sample: Sample
    size: Size


@dataclass(slots=True)
class Total:
    """The sum over some instances."""

    instances: int
    measured: int  # how many have both figures
    cpu: float | None  # over those that have the figure; None if there are only others
    memory: int | None
    size: Size  # It has a limit only if every instance has.

    @classmethod
    def of(cls, uses: Collection[Use]) -> "Total":
        if not uses:
            return cls(0, 0, 0.0, 0, Size(0, 0, 0, 0))
        samples = [use.sample for use in uses]
        cores = [sample.cpu for sample in samples if sample.cpu is not None]
        memory = [sample.memory for sample in samples if sample.memory is not None]
        cpu_reserved, memory_reserved, *limits = zip(*(use.size for use in uses), strict=True)
        cpu_limit, memory_limit = (sum(each) if all(each) else 0 for each in limits)
        return cls(
            len(uses),
            sum(sample.cpu is not None and sample.memory is not None for sample in samples),
            round(sum(cores), 4) if cores else None,
            sum(memory) if memory else None,
            Size(sum(cpu_reserved), sum(memory_reserved), cpu_limit, memory_limit),
        )


def find_uses(
    snapshot: Snapshot, known: Mapping[str, HostSamples], assignments: Iterable[Assignment]
) -> Iterator[Use]:
    """Yields the use of those assignments that should have a container.

    An assignment's sample is looked for only among those of its own host.
    """

    @cache
    def size_of(key: str, revision: str) -> Size:
        service, task = snapshot.services.get(key), snapshot.tasks.get(revision)
        sized = with_default_size(snapshot, service) if service else None
        is_enforced = task and task.runtime != "process"
        limits = (task.limits if task and is_enforced else None) or _NO_LIMITS
        cpu, memory = (sized.cpu, sized.memory) if sized else (0, 0)
        return Size(cpu, memory, limits.cpu, limits.memory)

    for assignment in assignments:
        host, serial = assignment.host, assignment.serial
        status = snapshot.reports.get(host)
        report = status.assignments.get(serial, NOT_REPORTED) if status else NOT_REPORTED
        phase = report.phase
        if assignment.is_dormant or assignment.completed or report.has_ended or phase == "stopped":
            continue
        sample = _NO_SAMPLE
        if phase in _MEASURED_PHASES and snapshot.hosts[host].reachable:
            sample = known.get(host, _NOT_ASKED).samples.get(serial, _NO_SAMPLE)
        yield Use(assignment, report, sample, size_of(assignment.service, assignment.revision))


def sum_by_service(uses: Iterable[Use]) -> dict[str, Total]:
    """A run's tasks count for its service, or else each run would add series to the metrics."""
    groups = defaultdict(list)
    for use in uses:
        groups[parent_key(use.assignment.service)].append(use)
    return {key: Total.of(groups[key]) for key in sorted(groups, key=split_key)}


@query("viewer", per_app=True)
def by_instance(cluster: ClusterView, selection: Selection) -> list[api.InstanceStats]:
    uses, known = _measure(cluster, selection)
    uses.sort(key=lambda u: (split_key(u.assignment.service), assignment_order(u.assignment)))
    return [_instance_row(cluster.snapshot, use, known) for use in uses]


@query("viewer", per_app=True)
def by_service(cluster: ClusterView, selection: Selection) -> list[api.ServiceStats]:
    rows: list[api.ServiceStats] = []
    for key, total in sum_by_service(_measure(cluster, selection)[0]).items():
        app, service = split_key(key)
        rows.append({"app": app, "service": service, **_total_fields(total)})
    return rows


@query("viewer", per_app=True)
def by_host(cluster: ClusterView, selection: Selection) -> list[api.HostStats]:
    """Sums only the selected instances, so a limited token learns nothing of other apps' use."""
    snapshot, (uses, known) = cluster.snapshot, _measure(cluster, selection)
    groups: dict[str, list[Use]] = defaultdict(list)
    for use in uses:
        groups[use.assignment.host].append(use)
    is_of_services = selection.names or selection.app is not None
    rows: list[api.HostStats] = []
    for name in sorted(groups if is_of_services else _selected_hosts(snapshot, selection)):
        host, total = snapshot.hosts[name], Total.of(groups[name])
        pool = snapshot.pool(host.pool)
        if not host.reachable:
            total.cpu = total.memory = None
        rows.append(
            {
                "host": name,
                **_total_fields(total),
                "capacity": {
                    "cpu": to_cores(host.cpu_capacity(pool)),
                    "memory": host.memory_capacity(pool),
                },
                "reason": _host_problem(snapshot, name, known),
            }
        )
    return rows


def _selected_hosts(snapshot: Snapshot, selection: Selection) -> set[str]:
    names = snapshot.hosts if selection.host is None else [selection.host]
    return {name for name in names if selection.pool in (None, snapshot.hosts[name].pool)}


def _measure(
    cluster: ClusterView, selection: Selection
) -> tuple[list[Use], Mapping[str, HostSamples]]:
    """Asks only the hosts that run one of the selected instances."""
    snapshot, selection = cluster.snapshot, restrict_selection(cluster, selection)
    selection.check(snapshot, ())
    by_service, keys = cluster.views.index.by_service, selection.service_keys(snapshot)
    if not selection.names:  # Instances whose service has lost its definition still run.
        undefined = by_service.services.keys() - snapshot.services.keys()
        keys.update(key for key in undefined if selection.has_app(split_key(key)[0]))
    hosts = _selected_hosts(snapshot, selection)
    assignments = [
        assignment
        for key in keys
        for assignment in by_service.of(key).assignments
        if assignment.host in hosts
    ]
    asked = {assignment.host for assignment in assignments}
    known = cluster.agent.collect_samples([h for h in asked if snapshot.hosts[h].reachable])
    return list(find_uses(snapshot, known, assignments)), known


def _instance_row(
    snapshot: Snapshot, use: Use, known: Mapping[str, HostSamples]
) -> api.InstanceStats:
    assignment, sample = use.assignment, use.sample
    app, service = split_key(assignment.service)
    return {
        "app": app,
        "service": service,
        "index": assignment.index,
        "id": assignment.id,
        "host": assignment.host,
        **_figures(sample.cpu, sample.memory, use.size),
        "time": None if sample is _NO_SAMPLE else known[assignment.host].time,
        "reason": _why_missing(snapshot, use, known),
    }


def _why_missing(snapshot: Snapshot, use: Use, known: Mapping[str, HostSamples]) -> str:
    if use.sample.cpu is not None:
        return "its host does not count memory" if use.sample.memory is None else ""
    if problem := _host_problem(snapshot, use.assignment.host, known):
        return problem
    if use.report.phase == "unknown":
        return "its runtime does not answer"
    return "not measured yet" if use.report.phase in _MEASURED_PHASES else "not running"


def _host_problem(snapshot: Snapshot, host: str, known: Mapping[str, HostSamples]) -> str:
    if not snapshot.hosts[host].reachable:
        return f"host {host} is unreachable"
    return known.get(host, _NOT_ASKED).problem


def _total_fields(total: Total) -> api.SummedUse:
    figures = _figures(total.cpu, total.memory, total.size)
    return {"instances": total.instances, "measured": total.measured, **figures}


def _figures(cpu: float | None, memory: int | None, size: Size) -> api.MeasuredUse:
    return {
        "cpu": cpu,
        "memory": memory,
        "reserved": {"cpu": to_cores(size.cpu), "memory": size.memory},
        "limits": {"cpu": to_cores(size.cpu_limit) or None, "memory": size.memory_limit or None},
    }
