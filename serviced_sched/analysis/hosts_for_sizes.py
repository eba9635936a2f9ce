"""Finds how many hosts the cluster would use if some services had other reservations.

It does on a copy what an operator would do. Instances leave the hosts that they would overfill, the
planner places them, hosts are added while that helps, and `rebalance --consolidate` then empties
what it can. So every rule holds, and the result can be reached, but it may not be the fewest hosts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import compress, count
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.packing.usage import find_used_hosts
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.host import Host, Size
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.usage.quotas import with_default_size

_MAX_ROUNDS = 8  # of adding hosts


class HostCount(NamedTuple):
    used: int
    added: int  # how many of those the cluster does not have
    pending: int  # the instances that would wait even so
    overfull: list[str]  # the hosts whose instances would not fit, and cannot leave


def count_hosts(snapshot: Snapshot, now: float, sizes: Mapping[str, Size]) -> HostCount:
    """`sizes` has the new reservations, by the service's key."""
    resized = snapshot.fork()
    for key, service in snapshot.services.items():
        if size := sizes.get(service.parent):
            resized.services[key] = replace(service, cpu=size.cpu, memory=size.memory)
    _relieve_overfull_hosts(resized)
    settled = preview(resized, now).outcome
    for _ in range(_MAX_ROUNDS):
        if not (new_hosts := list(_hosts_for_pending(settled))):
            break
        larger = settled.fork()
        larger.hosts |= {host.name: host for host in new_hosts}
        larger = preview(larger, now).outcome
        if _count_pending(larger).total() >= _count_pending(settled).total():
            break
        settled = larger
    used = name_used_hosts(settled)
    used -= set(rebalance(settled, now, consolidate=True).emptied)
    table = Ledger(settled).table
    is_over = (table.used_cpu > table.total_cpu) | (table.used_memory > table.total_memory)
    overfull = [
        name
        for name, over in zip(table.names, is_over, strict=True)
        if over and not any(each.oversubscribe for each in _services_on(settled, name))
    ]
    # Consolidation may have emptied a real host in place of a new one that is just like it.
    spare = (host for name, host in snapshot.hosts.items() if name not in used)
    new = Counter(_kind_of(settled.hosts[name]) for name in used - snapshot.hosts.keys())
    added = (new - Counter(_kind_of(host) for host in spare if host.state == "ready")).total()
    return HostCount(len(used), added, _count_pending(settled).total(), overfull)


def name_used_hosts(snapshot: Snapshot) -> set[str]:
    ledger = Ledger(snapshot.fork())
    return set(compress(ledger.table.names, find_used_hosts(ledger)))


def _kind_of(host: Host) -> tuple[str, int, int]:
    return host.pool, host.cpu - host.reserve_cpu, host.memory - host.reserve_memory


def _services_on(snapshot: Snapshot, host: str) -> Iterator[Service]:
    document = snapshot.host_assignments.get(host)
    for assignment in document.assignments if document else ():
        if assignment.goal != "stop" and (service := snapshot.services.get(assignment.service)):
            yield service


def _relieve_overfull_hosts(snapshot: Snapshot) -> None:
    """Removes instances that may move from each overfull host, largest first, until it fits."""
    ledger = Ledger(snapshot.fork())
    table = ledger.table

    def may_leave(assignment: Assignment) -> bool:
        service = ledger.service(assignment.service)
        is_tied = service.instances == PER_HOST or ledger.volumes.stays_with_data(service)
        is_free = service.is_movable and not (is_tied or service.held or service.oversubscribe)
        return is_free and assignment.goal == "run" and assignment.takes_room

    for row, host in enumerate(table.names):
        cpu = int(table.used_cpu[row] - table.total_cpu[row])
        memory = int(table.used_memory[row] - table.total_memory[row])
        if cpu <= 0 and memory <= 0:
            continue
        movable = filter(may_leave, ledger.assignments_on(host))
        sized = [(ledger.service(each.service), each) for each in movable]
        sized.sort(key=lambda pair: -(pair[0].memory if memory > 0 else pair[0].cpu))
        leaving = set()
        for service, assignment in sized:
            if (cpu > 0 and service.cpu) or (memory > 0 and service.memory):
                leaving.add(assignment.serial)
                cpu, memory = cpu - service.cpu, memory - service.memory
        document = snapshot.host_assignments[host]
        kept = tuple(each for each in document.assignments if each.serial not in leaving)
        snapshot.host_assignments[host] = replace(document, assignments=kept)


def _count_pending(snapshot: Snapshot) -> Counter[str]:
    """Returns how many instances each service lacks. A run's tasks do not count."""
    slots = {(each.service, each.index) for each in snapshot.assignments() if each.is_active}
    wanted = {
        key: service.instances
        for key, service in snapshot.services.items()
        if service.state == "running" and not (service.batch or service.held)
        if isinstance(service.instances, int)
    }
    return Counter(wanted) - Counter(key for key, _ in slots)


def _hosts_for_pending(snapshot: Snapshot) -> Iterator[Host]:
    """Yields copies of each pool's largest host, as many as its pending instances would fill."""
    largest: dict[str, Host] = {}
    for host in sorted(snapshot.hosts.values(), key=lambda host: (host.memory, host.cpu)):
        if not host.burst:
            largest[host.pool] = host
    shares: dict[str, float] = defaultdict(float)  # by pool, in hosts
    for key, missing in _count_pending(snapshot).items():
        service = with_default_size(snapshot, snapshot.services[key])
        if model := largest.get(service.pool):
            pool = snapshot.pool(service.pool)
            pairs = (
                (model.cpu_capacity(pool), service.cpu),
                (model.memory_capacity(pool), service.memory),
            )
            if fit := min((room // size for room, size in pairs if size), default=missing):
                shares[service.pool] += missing / fit
    names = (name for n in count(1) if (name := f"new-{n}") not in snapshot.hosts)
    for pool_name, share in shares.items():
        for _ in range(ceil(share)):
            yield replace(largest[pool_name].without_status, name=next(names))
