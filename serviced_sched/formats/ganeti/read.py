"""Reads a Ganeti cluster as a snapshot.

Files can be very large, so this builds the model directly, without a native document.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from serviced_sched.formats.ganeti.disks import (
    DATASTORE_LABEL,
    NodeStorage,
    build_storage,
    disk_record,
    task_with_disks,
)
from serviced_sched.formats.ganeti.rows import MIB, Instance, Node
from serviced_sched.formats.ganeti.sections import Cluster, parse_cluster, starts_with_group
from serviced_sched.formats.native.read import Contents, pool_key
from serviced_sched.formats.native.snapshot import snapshot_without_hosts
from serviced_sched.formats.unique_names import make_unique_names
from serviced_sched.model.assignment import Assignment, Goal, HostAssignments, primary_claim
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.host import Host, Pool
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import FILE_UPDATE, NO_TASK, Affinity, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeRecord, disk_claim
from serviced_sched.model.task import revision_of
from serviced_sched.model.units import MAX_BYTES, MILLICORES, format_list

_DEFAULT_VCPU_RATIO = 4.0
_REVISION = revision_of(NO_TASK)


def is_ganeti(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".data" or starts_with_group(text)


def read_ganeti(text: str, name: str) -> Contents:
    cluster = parse_cluster(text, name)
    pools, storage = _build_pools(cluster), build_storage(cluster)
    hosts = _build_hosts(cluster, pools, storage)
    services = list(_build_services(cluster, hosts))
    pairs = list(zip(cluster.instances, services, strict=True))
    origins = {service.key: f"{name}:{instance.line}" for instance, service in pairs}
    origins |= {
        pool_key(pools[group.uuid].name): f"{name}:{group.line}" for group in cluster.groups
    }
    definitions = Definitions(
        services=tuple(services),
        pools=tuple(pools.values()),
        datastores=storage.datastores,
        apps=frozenset(service.app for service in services),
        origins=origins,
    )
    snapshot = snapshot_without_hosts(definitions)
    _add_hosts_and_assignments(snapshot, pairs, hosts, storage)
    warnings = [
        *cluster.warnings,
        *(f"{name}: {message}" for message in (*_warn_of_lost_details(cluster), *storage.warnings)),
    ]
    return Contents(definitions, warnings, snapshot)


def _map_to_valid_names(originals: Iterable[str], dots: bool = False) -> dict[str, str]:
    unique = list(dict.fromkeys(originals))
    return dict(zip(unique, make_unique_names(unique, dots), strict=True))


def _build_pools(cluster: Cluster) -> dict[str, Pool]:
    """Returns the pools by group uuid. As in Ganeti, groups do not inherit the cluster's policy."""
    names = _map_to_valid_names(group.name for group in cluster.groups)
    ratios = {policy.name: policy.vcpu_ratio for policy in cluster.policies}
    domains = _location_labels(cluster) or Pool("").failure_domains
    return {
        group.uuid: Pool(
            names[group.name],
            cpu_overcommit=ratios.get(group.name, _DEFAULT_VCPU_RATIO),
            failure_domains=domains,
        )
        for group in cluster.groups
    }


def _location_labels(cluster: Cluster) -> tuple[str, ...]:
    return tuple(filter(str.strip, cluster.prefixes("nlocation")))


def _locations(node: Node, label: str) -> list[str]:
    return sorted(tag.removeprefix(f"{label}:") for tag in node.tags if tag.startswith(f"{label}:"))


def _build_hosts(cluster: Cluster, pools: dict[str, Pool], storage: NodeStorage) -> dict[str, Host]:
    """Returns the hosts by the names of their nodes."""
    names = _map_to_valid_names((node.name for node in cluster.nodes), dots=True)
    labels = _location_labels(cluster)
    used: Counter[str] = Counter()
    for instance in cluster.instances:
        if instance.up and not instance.forthcoming:
            used[instance.primary] += instance.memory
    hosts = {}
    for node in cluster.nodes:
        # Memory that is neither free nor used by a known instance is not available, so it is
        # reserved.
        reserve = max(node.own_memory, node.memory - used[node.name] - node.free_memory)
        own_labels = {each: ",".join(found) for each in labels if (found := _locations(node, each))}
        if store := storage.by_node.get(node.name):
            own_labels[DATASTORE_LABEL] = store.name
        hosts[node.name] = Host(
            names[node.name],
            cpu=node.cores * MILLICORES,
            memory=node.memory * MIB,
            reserve_cpu=node.own_vcpus * MILLICORES,
            reserve_memory=min(reserve * MIB, MAX_BYTES),
            pool=pools[node.group].name,
            labels=own_labels,
            unreachable_since=0.0 if node.offline else None,
        )
    return hosts


def _build_services(cluster: Cluster, hosts: dict[str, Host]) -> Iterator[Service]:
    names = make_unique_names([instance.name for instance in cluster.instances])
    exclusive = cluster.prefixes("iextags")
    every_tag = (tag for instance in cluster.instances for tag in instance.tags)
    tag_names = _map_to_valid_names(
        (tag for tag in every_tag if tag.startswith(exclusive)), dots=True
    )
    for name, instance in zip(names, cluster.instances, strict=True):
        tags = [tag_names[tag] for tag in instance.tags if tag in tag_names]
        task = task_with_disks(name, instance)
        yield Service(
            name,
            task=task,
            revision=revision_of(task) if task.volumes else _REVISION,
            cpu=instance.vcpus * MILLICORES,
            memory=instance.memory * MIB,
            pool=hosts[instance.primary].pool,
            hosts=_drbd_hosts(instance, hosts),
            tags=tuple(tags),
            anti_affinity=tuple([Affinity(tag=tag) for tag in tags]),
            standby=bool(instance.mirrored_disk),
            movable=instance.auto_balance,
            update_config=FILE_UPDATE,
            state="running" if instance.up or instance.forthcoming else "stopped",
        )


def _drbd_hosts(instance: Instance, hosts: dict[str, Host]) -> tuple[str, ...]:
    """Returns the two hosts that have a DRBD instance's disks. It can run only on those."""
    if not instance.mirrored_disk:
        return ()
    return tuple(sorted(hosts[node].name for node in (instance.primary, instance.secondary)))


def _add_hosts_and_assignments(
    snapshot: Snapshot,
    pairs: list[tuple[Instance, Service]],
    hosts: dict[str, Host],
    storage: NodeStorage,
) -> None:
    placed: dict[str, list[Assignment]] = defaultdict(list)
    disks: dict[str, list[VolumeRecord]] = defaultdict(list)

    def add(service: Service, host: str, goal: Goal, claims: tuple[str, ...] | None) -> None:
        serial = len(placed[host]) + 1
        placed[host].append(
            Assignment(service.key, 0, host, serial, service.revision, goal=goal, claims=claims)
        )

    for instance, service in pairs:
        primary, claims = hosts[instance.primary].name, None
        if instance.local_disk:
            store = storage.by_node[instance.primary]
            disks[primary].append(disk_record(service, store))
            claims = (disk_claim(service.name, store),)
        if service.state == "running":
            add(service, primary, "run", claims)
            if service.standby:
                add(service, hosts[instance.secondary].name, "standby", (primary_claim(primary),))
    for host in hosts.values():
        snapshot.hosts[host.name] = host
        assignments = tuple(placed[host.name])
        volumes = tuple(sorted(disks[host.name], key=lambda record: record.id))
        if assignments or volumes or not host.reachable:
            snapshot.host_assignments[host.name] = HostAssignments(
                next_serial=len(assignments) + 1,
                assignments=assignments,
                volumes=volumes,
                lost=not host.reachable,
            )
        if assignments:
            snapshot.reports[host.name] = HostReport(
                {each.serial: SETTLED[each.goal] for each in assignments}
            )


def _warn_of_lost_details(cluster: Cluster) -> Iterator[str]:
    """Yields one warning for each kind of detail that the file has and the snapshot lacks."""
    if groups := [
        f"{g.name} ({g.allocation})" for g in cluster.groups if g.allocation != "preferred"
    ]:
        yield f"allocation policies have no effect here: {format_list(groups, 1)}"
    if prefixes := cluster.prefixes("desiredlocation"):
        yield f"desired locations have no effect here: {format_list(prefixes, 1)}"
    if prefixes := cluster.prefixes("migration"):
        examples = format_list(prefixes, 1)
        yield f"migration tags have no effect here, so moves may cross them: {examples}"
    labels = _location_labels(cluster)
    if nodes := [n.name for n in cluster.nodes if any(_locations(n, each)[1:] for each in labels)]:
        examples = format_list(nodes, 1)
        yield f"a node's locations of one kind count together as one domain: {examples}"
    uses = Counter(instance.name for instance in cluster.instances)
    if names := [name for name, count in uses.items() if count > 1]:
        yield f"instances that share a name are numbered after the first: {format_list(names, 1)}"
