"""Serves `/metrics`. Only the leader reports on the cluster, so sums over agents count it once."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from serviced_sched import __version__
from serviced_sched.agent.agent import Agent
from serviced_sched.agent.leader.metrics import PREFIX
from serviced_sched.api.auth import ThisAgent, require_monitor
from serviced_sched.api.dashboard.overview import OverviewCache
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.run_metrics import run_metrics
from serviced_sched.api.use_metrics import use_metrics
from serviced_sched.model import api
from serviced_sched.model.autoscale import NOT_MEASURED, AutoscaleState
from serviced_sched.model.brake import brakes
from serviced_sched.model.cluster import Role
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.host import Host
from serviced_sched.model.job import JobState
from serviced_sched.model.pressure import Resource
from serviced_sched.model.service import BY_HOST, RunState
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.builds.artifacts import services_with_lost_artifacts
from serviced_sched.operations.jobs import jobs_report
from serviced_sched.operations.listings.hosts import (
    HOST_STATES,
    host_states,
    short_hosts,
    sum_usage,
)
from serviced_sched.operations.listings.instances import INSTANCE_STATES, count_instances
from serviced_sched.operations.listings.views import ViewsFactory
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.records import ARTIFACTS, IDENTITIES

router = APIRouter()

MAX_POOLS = 20
OTHER_POOLS = "(other)"  # This is not a valid name, so no real pool can have it.
_HOST_STATES = (*HOST_STATES, "lost")
_JOB_STATES = (*get_args(JobState), "stalled")
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@router.get(
    "/metrics",
    dependencies=[Depends(require_monitor)],
    response_class=Response,
    responses={200: text_answer("text/plain", "Prometheus's text format")},
)
def metrics(request: Request, agent: ThisAgent) -> Response:
    """Returns Prometheus metrics. The metrics token is enough for this route."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(
        _AgentCollector(agent, request.app.state.views_factory, request.app.state.overviews)
    )
    return Response(generate_latest(registry), media_type=_TEXT_FORMAT)


class _AgentCollector:
    def __init__(self, agent: Agent, views_factory: ViewsFactory, overviews: OverviewCache) -> None:
        self._agent, self._views_factory, self._overviews = agent, views_factory, overviews

    def collect(self) -> Iterator[Metric]:
        agent, leading = self._agent, self._agent.is_leading
        yield _gauges("build_info", "This agent's version.", "version", {__version__: 1})
        yield _gauge("ready", "1 while this agent is in the cluster.", agent.is_ready)
        if "scheduler" not in agent.config.roles:
            return
        yield _gauge("leader", "1 while this agent leads.", leading)
        for family in agent.metrics.registry.collect():
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
        if leading:
            with suppress(StoreUnavailable):
                yield from self._store_metrics()

    def _store_metrics(self) -> Iterator[Metric]:
        with self._agent.cache.current(fresh=False) as cache:
            snapshot, corrupt = cache.snapshot.fork(), len(cache.corrupt)
            roles = [role for member in cache.agents.values() for role in member.roles]
            ensemble = cache.ensemble
            lost = services_with_lost_artifacts(
                snapshot, cache.table(ARTIFACTS).values(), cache.agents
            )
            expires = min((each.expires for each in cache.table(IDENTITIES).values()), default=None)
        yield _gauges("agents", "Live agents.", "role", _count_each(roles, get_args(Role)))
        yield _gauge("corrupt_records", "Stored records that cannot be read.", corrupt)
        yield _gauge("lost_images", "Services whose image or files no live host keeps.", len(lost))
        if ensemble:
            yield from zookeeper_metrics(ensemble)
        if expires is not None:
            left, life = expires - time.time(), snapshot.settings.certificate_life
            yield _gauge("certificate_expiry_seconds", "Until a host's certificate expires.", left)
            yield _gauge("certificate_life_seconds", "The life of a new certificate.", life)
        yield from cluster_metrics(snapshot, time.time(), self._views_factory)
        yield from use_metrics(snapshot, self._agent.samples.latest(snapshot.hosts))
        if assessment := self._overviews.assessment(snapshot):
            yield from redundancy_metrics(assessment)


def zookeeper_metrics(ensemble: Ensemble) -> Iterator[Metric]:
    states = _count_each(("up" if m.is_up else "down" for m in ensemble.members), ("up", "down"))
    yield _gauges("zookeeper_members", "Members of the managed ZooKeeper.", "state", states)
    survived = ensemble.failures_survived
    yield _gauge("zookeeper_failures_survived", "How many more voters may fail.", survived)


def redundancy_metrics(assessment: api.AssessmentResult) -> Iterator[Metric]:
    failures = {BY_HOST: assessment["failures"], **assessment["labels"]}
    redundant = {by: not losses for by, losses in failures.items()}
    yield _gauges("redundant", "1 if any one such loss would be repaired.", "by", redundant)
    verdicts = _count_each(
        (loss["verdict"] for losses in failures.values() for loss in losses),
        get_args(api.CheckVerdict),
    )
    yield _gauges("unrepaired_losses", "Losses that would not be repaired.", "verdict", verdicts)
    unreserved = assessment["unreserved"]
    yield _gauge("instances_unreserved", "Instances that reserve no memory.", unreserved)


def cluster_metrics(
    snapshot: Snapshot, now: float, views_factory: ViewsFactory | None = None
) -> Iterator[Metric]:
    index = (views_factory or ViewsFactory()).make_views(snapshot).index
    hosts, services = snapshot.hosts.values(), list(snapshot.services.values())
    counted, pending, _ = count_instances(index, services)

    states_of_hosts = (_host_state(*each, index.lost) for each in host_states(snapshot, hosts))
    yield _gauges("hosts", "Hosts by state.", "state", _count_each(states_of_hosts, _HOST_STATES))
    lacking = Counter(resource for each in short_hosts(snapshot).values() for resource in each)
    short = {resource: lacking[resource] for resource in get_args(Resource)}
    yield _gauges("short_hosts", "Hosts that are short of a resource.", "resource", short)
    held = sum(len(brake.hosts) for brake in brakes(snapshot).values())
    yield _gauge("braked_hosts", "Absent hosts whose instances the brake keeps in place.", held)
    yield _gauge("store_restored", "1 while a restored store awaits release.", snapshot.restored)
    run_states = _count_each((each.state for each in services if not each.run), get_args(RunState))
    yield _gauges("services", "Services by state.", "state", run_states)
    statuses = (snapshot.autoscaling.get(s.key, NOT_MEASURED) for s in services if s.autoscale)
    scaling = _count_each((each.state for each in statuses), get_args(AutoscaleState))
    yield _gauges("autoscaled_services", "Autoscaled services by state.", "state", scaling)
    states = dict.fromkeys((*INSTANCE_STATES, "unhealthy"), 0) | counted
    yield _gauges("instances", "Instances by state.", "state", states)
    unhealthy = counted["unhealthy"]
    yield _gauge("instances_unhealthy", "Running instances that fail their check.", unhealthy)
    jobs = ("stalled" if job["stalled"] else job["state"] for job in jobs_report(snapshot))
    yield _gauges("jobs", "Remembered jobs by state.", "state", _count_each(jobs, _JOB_STATES))

    since = (entry.since for key in pending for entry in snapshot.waiting.get(key, ()))
    age = max(0.0, now - min(since, default=now))
    yield _gauge("pending_age_seconds", "The longest that a service has had slots pending.", age)
    yield from run_metrics(snapshot)
    yield from _reservation_metrics(snapshot, [host for host in hosts if host.reachable])


def _host_state(host: Host, state: str, lost: set[str]) -> str:
    """Returns the state to report. A cordoned host may be off on purpose, so it is never down."""
    if host.cordon and state != "draining":
        return "cordoned"
    return "lost" if host.name in lost else state


def _reservation_metrics(snapshot: Snapshot, hosts: list[Host]) -> Iterator[Metric]:
    """Yields capacity and reservations by pool. Pools beyond the largest share one label."""
    sizes = Counter(host.pool for host in hosts)
    largest_pools = set(sorted(sizes, key=lambda pool: (-sizes[pool], pool))[:MAX_POOLS])
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for host, usage in zip(hosts, sum_usage(snapshot, hosts), strict=True):
        pool, label = (
            snapshot.pool(host.pool),
            host.pool if host.pool in largest_pools else OTHER_POOLS,
        )
        totals["capacity", "cpu"][label] += host.cpu_capacity(pool)
        totals["capacity", "memory"][label] += host.memory_capacity(pool)
        totals["reserved", "cpu"][label] += usage.cpu
        totals["reserved", "memory"][label] += usage.memory
    for part in ("capacity", "reserved"):
        for resource, unit, in_unit in (("cpu", "cores", to_cores), ("memory", "bytes", float)):
            amounts = {label: in_unit(total) for label, total in totals[part, resource].items()}
            description = f"{part.capitalize()} {resource} of reachable hosts."
            yield _gauges(f"{resource}_{part}_{unit}", description, "pool", amounts)


def _count_each(values: Iterable[str], possible: Iterable[str]) -> dict[str, int]:
    return dict.fromkeys(possible, 0) | Counter(values)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{PREFIX}_{name}", description, value)


def _gauges(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
