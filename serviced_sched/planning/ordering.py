"""The order in which services are placed."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.rules.affinity import AffinityRule
from serviced_sched.planning.gates import level_rank
from serviced_sched.planning.working import WorkingState


def in_order(state: WorkingState, keys: Iterable[str]) -> list[Service]:
    """By priority, then definition order. A per-host service leads, as it has no other host.

    A service brings forward its app's earlier levels, and the services that it wants to join.
    """
    services = sorted(
        map(state.ledger.service, keys),
        key=lambda s: (-s.priority, s.instances != PER_HOST, s.order, s.key),
    )
    unvisited = {service.key: service for service in services}
    position = {key: number for number, key in enumerate(unvisited)}
    levelled: dict[str, deque[str]] = defaultdict(deque)
    for service in sorted(services, key=lambda service: service.start_level):
        if service.start_level:
            levelled[service.app].append(service.key)
    affinity = state.ledger.rule(AffinityRule)

    def before(service: Service) -> Iterator[str]:
        earlier, rank = levelled[service.app], level_rank(service.start_level)
        while earlier and state.ledger.service(earlier[0]).start_level < rank:
            yield earlier.popleft()
        leaders = (key for key in affinity.leaders(service) if key in unvisited)
        # One of a later level could not start yet, and must not be taken for having had its turn.
        for key in sorted(leaders, key=position.__getitem__):
            leader = state.ledger.service(key)
            if leader.app != service.app or level_rank(leader.start_level) <= rank:
                yield key

    ordered = []
    for first in services:
        if first.key not in unvisited:
            continue
        path = [(unvisited.pop(first.key), before(first))]  # a chain may be too long to recurse
        while path:
            key = next(path[-1][1], None)
            if key is None:
                ordered.append(path.pop()[0])
            elif due := unvisited.pop(key, None):
                path.append((due, before(due)))
    return ordered
