"""Finds room for new copies of mirrored disks, for `drain` and `capacity` on Ganeti's files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import primary_claim
from serviced_sched.model.job import Obstacle
from serviced_sched.model.mirrors import mirrored_size
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, Volume
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.standbys import find_standby_host
from serviced_sched.planning.state import PlanState


class NewMirror(NamedTuple):
    service: Service
    source: str
    target: str


def mirrored_on(snapshot: Snapshot, host: str) -> list[Service]:
    """Returns the services that have one copy of their disk on the host, the largest first."""
    found = (s for s in snapshot.services.values() if host in s.hosts and mirrored_size(s))
    return sorted(found, key=lambda service: (-mirrored_size(service), service.key))


def without_secondaries(snapshot: Snapshot, host: str) -> Snapshot:
    """Drops the standbys that would block a drain, since `rebuild_mirrors` replaces them."""
    keys = {service.key for service in mirrored_on(snapshot, host)}
    if not (keys and (document := snapshot.host_assignments.get(host))):
        return snapshot
    snapshot, kept = snapshot.fork(), []
    for each in document.assignments:
        if each.service in keys and each.goal == "standby":
            snapshot.set_service(replace(snapshot.services[each.service], standby=False))
        else:
            kept.append(each)
    snapshot.host_assignments[host] = replace(document, assignments=tuple(kept))
    return snapshot


def on_any_pair(service: Service) -> Service:
    """Returns a mirrored service as one that takes a new disk on each host of any pair."""
    disk = Volume("volume", service.name, "/disk", size=mirrored_size(service))
    return replace(service, task=Task(volumes=(disk,)), hosts=(), disposable_data=True)


def rebuild_mirrors(
    drained: Snapshot, services: Sequence[Service], host: str
) -> Iterator[NewMirror | Obstacle]:
    """Gives each service a new secondary in place of `host`, on which none of them runs."""
    state = PlanState(drained)
    for service in services:
        [source] = set(service.hosts) - {host}
        if source not in drained.hosts or not drained.hosts[source].reachable:
            yield Obstacle(service.key, 0, f"{source} has the other copy of its disk, and is lost")
        else:
            yield _rebuild(state, service, source)


def _rebuild(state: PlanState, service: Service, source: str) -> NewMirror | Obstacle:
    # As in Ganeti, a secondary needs only disk space, and memory if the instance runs.
    memory = service.memory if service.state == "running" else 0
    secondary = replace(on_any_pair(service), cpu=0, memory=memory, tags=(), anti_affinity=())
    # Under another name, it leaves the primary as it is.
    secondary = replace(secondary, name=f"{service.name} (secondary)", state="running")
    state.set_service(secondary.key, secondary)
    request = PlacementRequest(state.ledger.service(secondary.key), index=0)
    choice = find_standby_host(state.ledger, request, source)
    if not choice.hosts:
        return Obstacle(service.key, 0, f"it needs a new secondary, but {choice.failure}")
    new = state.new_assignment(request, choice.hosts[0], "standby", "")
    state.ledger.add(replace(new, claims=(*(new.claims or ()), primary_claim(source))))
    return NewMirror(service, source, new.host)
