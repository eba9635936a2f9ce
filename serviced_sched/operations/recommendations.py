"""The operations that propose reservations, and that count the hosts which those would take."""

from collections.abc import Iterator
from typing import NamedTuple

from serviced_sched.analysis.hosts_for_sizes import HostCount, count_hosts, name_used_hosts
from serviced_sched.analysis.recommender import ENOUGH_HISTORY, Amounts, Recommendation, recommend
from serviced_sched.model import api
from serviced_sched.model.host import Size
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.units import to_cores
from serviced_sched.model.use_history import NO_HISTORY, Span
from serviced_sched.operations.listings.query import EVERYTHING, Selection
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.visibility import restrict_selection
from serviced_sched.placement.usage.quotas import with_default_size
from serviced_sched.store import records


class RecommendRequest(NamedTuple):
    selection: Selection = EVERYTHING
    min_history: float = ENOUGH_HISTORY


class _Found(NamedTuple):
    service: Service  # with its pool's default size
    total: Span
    recommendation: Recommendation


@query("viewer", per_app=True)
def recommendations(cluster: ClusterView, request: RecommendRequest) -> list[api.Recommendation]:
    return [_row(*found) for found in _find(cluster, request)]


@query("viewer")
def hosts(cluster: ClusterView, request: RecommendRequest) -> api.RecommendedHosts:
    """Consolidating may free hosts as things are, so that is counted too, for comparison."""
    snapshot, sizes = cluster.snapshot, {}
    for service, _, recommendation in _find(cluster, request):
        cpu, memory = recommendation.proposed
        size = Size(cpu or service.cpu, memory or service.memory)
        if not recommendation.is_provisional and size != Size(service.cpu, service.memory):
            sizes[service.key] = size
    current = count_hosts(snapshot, cluster.now, {})
    proposed = count_hosts(snapshot, cluster.now, sizes) if sizes else current
    return {
        "resized": len(sizes),
        "in_use": len(name_used_hosts(snapshot)),
        "current": _count_row(current),
        "proposed": _count_row(proposed),
        "freed": current.used - proposed.used,
    }


def _find(cluster: ClusterView, request: RecommendRequest) -> Iterator[_Found]:
    snapshot = cluster.snapshot
    keys = restrict_selection(cluster, request.selection).service_keys(snapshot)
    with cluster.cache.current(fresh=False) as cache:
        histories = dict(cache.table(records.USE))
    # A run that is named stands for its service.
    for key in sorted({snapshot.services[key].parent for key in keys}, key=split_key):
        if (service := snapshot.services.get(key)) and service.state != "removed":
            service, history = with_default_size(snapshot, service), histories.get(key, NO_HISTORY)
            pool = snapshot.pool(service.pool)
            found = recommend(service, pool, history, cluster.now, request.min_history)
            yield _Found(service, history.total, found)


def _row(service: Service, total: Span, recommendation: Recommendation) -> api.Recommendation:
    peak = Amounts(*(level.peak if level else None for level in (total.cpu, total.memory)))
    return {
        "app": service.app,
        "service": service.name,
        **_amounts(recommendation.proposed),
        "reserved": {"cpu": to_cores(service.cpu), "memory": service.memory},
        "needed": _amounts(recommendation.needed),
        "peak": _amounts(peak),
        "history": total.seconds,
        "provisional": recommendation.is_provisional,
        "oom_kills": total.kills,
        "notes": recommendation.notes,
    }


def _amounts(amounts: Amounts) -> api.KnownAmounts:
    return {"cpu": None if amounts.cpu is None else to_cores(amounts.cpu), "memory": amounts.memory}


def _count_row(count: HostCount) -> api.HostCount:
    return {
        "hosts": count.used,
        "new_hosts": count.added,
        "pending": count.pending,
        "overfull": count.overfull,
    }
