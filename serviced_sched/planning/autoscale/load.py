"""Turns an autoscaled service's samples, and its query's value, into a number of instances.

The load is a sum, and is divided by the target for one instance. So it does not depend on the
count, and instances that are still starting cannot make it ask for more.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.autoscale import NOT_MEASURED, AutoscaleState, Target, amount_of
from serviced_sched.model.samples import SAMPLE_INTERVAL, HostSamples, Sample
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Limits
from serviced_sched.model.units import MILLICORES, format_size

# In the largest clusters, a host's samples arrive only every 20 seconds.
MAX_AGE = 45.0
# A program with no health check is ready at once, but may be busy starting for this long.
_YOUTH = 120.0

# When the leader first saw each running container ready, by its assignment's id and its start.
# The workers' own times are not used, because their clocks may differ from the leader's.
ReadyTimes = Mapping[tuple[str, float | None], float]


class Answer(NamedTuple):
    """The result of a service's query."""

    time: float  # when it was asked
    value: float = 0.0
    problem: str = ""


class Load(NamedTuple):
    instances: float  # how many it would keep exactly at their target
    text: str  # the figure and its target, for the reason of a decision
    taken: float  # when its oldest part was measured
    # How many slots take an unknown part of it, or none: they are starting, failing or lost.
    unproven: int = 0
    discounted: float = 0.0  # what was left out of `instances` as the work of starting


class Obstacle(NamedTuple):
    """Why the count does not follow the load now."""

    state: AutoscaleState
    reason: str


class _Resource(NamedTuple):
    name: str
    target: Target
    whole: int  # what a percentage is of

    def use_in(self, sample: Sample) -> float | None:
        if self.name == "memory":
            return sample.memory
        return None if sample.cpu is None else sample.cpu * MILLICORES

    def format(self, amount: float) -> str:
        return format_size(round(amount)) if self.name == "memory" else f"{amount:.0f}m"


class _WarmInstance(NamedTuple):
    assignment: Assignment
    since: float  # when its warm-up ended
    sample: Sample
    sampled: float


_RUNNING_GOALS = ("run", "overlap")
_MEASURING = Obstacle(NOT_MEASURED.state, NOT_MEASURED.reason)


def revise_ready_times(
    known: ReadyTimes, snapshot: Snapshot, assignments: Iterable[Assignment], now: float
) -> ReadyTimes:
    """A container that turns unhealthy still counts, because overload is a likely cause."""
    times = {}
    for assignment in assignments:
        report = snapshot.report(assignment)
        run = assignment.id, report.started_at
        is_up = assignment.goal in _RUNNING_GOALS and report.phase == "running"
        if is_up and (report.ready or run in known):
            times[run] = min(known.get(run, now), now)
    return times


def find_load(
    snapshot: Snapshot,
    service: Service,
    assignments: Sequence[Assignment],
    ready_times: ReadyTimes,
    samples: Mapping[str, HostSamples],
    answer: Answer | None,
    now: float,
) -> Load | Obstacle:
    """Returns the highest of the service's loads, unless any part of any of them is unknown."""
    assert service.autoscale
    running = [
        each
        for each in assignments
        if each.goal in _RUNNING_GOALS and not snapshot.is_lost(each.host)
    ]
    if obstacle := _why_out_of_sight(snapshot, running):
        return obstacle
    # A sample's CPU is an average over the interval before it.
    delay, warm = service.autoscale.warmup + SAMPLE_INTERVAL, []
    resources = _resources_of(snapshot, service)
    for each in running:
        since = ready_times.get((each.id, snapshot.report(each).started_at), inf) + delay
        if since <= now:
            if isinstance(found := _sample_of(each, samples, resources, now), Obstacle):
                return found
            warm.append(_WarmInstance(each, since, *found))
    # A new instance takes load from the others. It counts only once all of them have been sampled
    # since, or that load would count twice.
    taken = min((each.sampled for each in warm), default=now)
    if not (counted := [each for each in warm if each.since <= taken]):
        return _MEASURING
    loads = [_load_of_resource(resource, counted, taken, now) for resource in resources]
    if service.autoscale.query:
        queried = _load_of_query(answer, service.autoscale.per_instance, now)
        if isinstance(queried, Obstacle):
            return queried
        loads.append(queried)
    if not loads or not all(0 <= load.instances < inf for load in loads):
        return Obstacle("no-data", "a measured value is out of range")
    slots = {each.index for each in assignments if each.is_active or each.is_successor}
    working = {e.assignment.index for e in counted if snapshot.report(e.assignment).ready}
    highest = max(loads)
    return highest._replace(
        taken=min(load.taken for load in loads),
        unproven=len(slots - working),
        discounted=max(load.instances + load.discounted for load in loads) - highest.instances,
    )


def _why_out_of_sight(snapshot: Snapshot, running: Iterable[Assignment]) -> Obstacle | None:
    for each in running:
        if not snapshot.hosts[each.host].reachable:
            return Obstacle("no-data", f"host {each.host} is unreachable")
        if snapshot.report(each).phase == "unknown":
            return Obstacle("no-data", f"the runtime of host {each.host} does not answer")
    return None


def _sample_of(
    assignment: Assignment,
    samples: Mapping[str, HostSamples],
    resources: Sequence[_Resource],
    now: float,
) -> tuple[Sample, float] | Obstacle:
    """Returns the instance's sample and its time. A service with only a query needs none."""
    if not resources:
        return Sample(), now
    host = samples.get(assignment.host, HostSamples())
    sample, sampled = host.shortest(assignment.serial)
    if sampled is None or any(resource.use_in(sample) is None for resource in resources):
        why = host.problem or "it has not been measured"
        return Obstacle("no-data", f"instance {assignment.index} has no sample: {why}")
    if abs(now - sampled) > MAX_AGE:
        return Obstacle("no-data", f"the sample of instance {assignment.index} is out of date")
    return sample, sampled


def describe_targets(snapshot: Snapshot, service: Service) -> str:
    """Returns what one instance should take, with what each percentage stands for."""
    assert service.autoscale
    parts = [f"{each.name} {_format_target(each)}" for each in _resources_of(snapshot, service)]
    if service.autoscale.query:
        parts.append(f"{service.autoscale.per_instance:g} of its query")
    return ", ".join(parts)


def _resources_of(snapshot: Snapshot, service: Service) -> list[_Resource]:
    """With nothing else to go by, 100% of CPU is one core, as in `docker stats`."""
    assert service.autoscale
    limits, default = service.task.limits or Limits(), snapshot.pool(service.pool).default_size
    cpu = service.cpu or limits.cpu or default.cpu or MILLICORES
    resources = (
        _Resource("cpu", service.autoscale.cpu, cpu),
        _Resource("memory", service.autoscale.memory, service.memory or limits.memory),
    )
    return [each for each in resources if amount_of(each.target, each.whole)]


def _format_target(resource: _Resource) -> str:
    if isinstance(resource.target, str):
        return f"{resource.target} of {resource.format(resource.whole)}"
    return resource.format(resource.target)


def _load_of_resource(
    resource: _Resource, instances: Sequence[_WarmInstance], taken: float, now: float
) -> Load:
    """What a young instance uses beyond the older ones is taken to be the work of starting."""
    young_after = max(now - _YOUTH, min(each.since for each in instances) + SAMPLE_INTERVAL)
    uses = [(resource.use_in(each.sample) or 0, each.since > young_after) for each in instances]
    usual = fmean(use for use, is_young in uses if not is_young)
    excess = sum(max(use - usual, 0) for use, is_young in uses if is_young)
    total = sum(use for use, _ in uses) - excess
    mean, target = total / len(uses), amount_of(resource.target, resource.whole)
    is_share = isinstance(resource.target, str)
    figure = f"{mean / resource.whole:.0%}" if is_share else resource.format(mean)
    text = f"{resource.name} averages {figure}, and the target is {_format_target(resource)}"
    return Load(total / target, text, taken, discounted=excess / target)


def _load_of_query(answer: Answer | None, per_instance: float, now: float) -> Load | Obstacle:
    if answer is None or not 0 <= now - answer.time <= MAX_AGE:
        return Obstacle("no-data", "Prometheus has not answered its query yet")
    if answer.problem:
        return Obstacle("no-data", answer.problem)
    text = f"its query gives {answer.value:g}, and the target is {per_instance:g} for each instance"
    return Load(answer.value / per_instance, text, answer.time)
