"""A cluster of one-instance services as Ganeti's text, so that htools can score it."""

from collections import Counter

from serviced_sched.formats.ganeti.disks import DATASTORE_LABEL
from serviced_sched.formats.ganeti.rows import MIB
from serviced_sched.model.errors import BadInput
from serviced_sched.model.mirrors import mirrored_size
from serviced_sched.model.service import Affinity
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import MILLICORES

_EXCLUSIVE = "apart"
_DISK = 1024**2  # on a node that has no datastore; all of it is free
_SPECS = "128,1,0,1,1,1|0,0,0,0,0,0;1073741824,1000000,1048576,16,8,12|sharedfile,drbd"


def ganeti_text(snapshot: Snapshot) -> str:
    """Returns the placed instances and the hosts as Ganeti's text.

    Memory is rounded down to MiB.
    """
    standbys = {
        assignment.service: assignment.host
        for assignment in snapshot.assignments()
        if assignment.goal == "standby"
    }
    active = (assignment for assignment in snapshot.assignments() if assignment.is_active)
    used: Counter[str] = Counter()
    instances = []
    for assignment in sorted(
        active, key=lambda assignment: snapshot.services[assignment.service].order
    ):
        service, second = (
            snapshot.services[assignment.service],
            standbys.get(assignment.service, ""),
        )
        if service.instances != 1:
            raise BadInput(f"{service.key} is not one instance, as each of Ganeti's is; split it")
        used[assignment.host] += service.memory // MIB
        tags = [
            f"{_EXCLUSIVE}:{t}" for t in service.tags if Affinity(tag=t) in service.anti_affinity
        ]
        instances.append(
            f"{service.name}|{service.memory // MIB}|{mirrored_size(service) // MIB}"
            f"|{_cores(service.cpu, service.key)}|running"
            f"|{'Y' if service.movable else 'N'}|{assignment.host}|{second}"
            f"|{'drbd' if second else 'sharedfile'}|{','.join(tags)}|1|-|N"
        )
    nodes = []
    for host in snapshot.hosts.values():
        total = round(host.memory * snapshot.pool(host.pool).memory_overcommit) // MIB
        own = host.reserve_memory // MIB
        store = snapshot.datastores.get(host.labels.get(DATASTORE_LABEL, ""))
        disk = store.size // MIB if store else _DISK
        nodes.append(
            f"{host.name}|{total}|{own}|{total - own - used[host.name]}|{disk}|{disk}"
            f"|{_cores(host.cpu, host.name)}|{'N' if host.reachable else 'Y'}|{host.pool}"
            f"|1||N|0|{_cores(host.reserve_cpu, host.name)}|1.0"
        )
    pools = sorted({*snapshot.pools, *(host.pool for host in snapshot.hosts.values())})
    groups = [f"{pool}|{pool}|preferred||" for pool in pools]
    policies = [
        f"{pool}|{_SPECS}|{float(snapshot.pool(pool).cpu_overcommit)}|32.0" for pool in pools
    ]
    sections = groups, nodes, instances, [f"htools:iextags:{_EXCLUSIVE}"], policies
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in sections)


def _cores(millicores: int, owner: str) -> int:
    if millicores % MILLICORES:
        raise BadInput(f"{owner} has part of a core, which Ganeti cannot count; round it")
    return millicores // MILLICORES
