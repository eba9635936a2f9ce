"""Turns the nodes' disk space into datastores, and the instances' local disks into volumes."""

from collections import Counter
from typing import NamedTuple

from serviced_sched.formats.ganeti.rows import MIB, Instance
from serviced_sched.formats.ganeti.sections import Cluster
from serviced_sched.model.mirrors import task_with_mirror
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.service import NO_TASK, Service
from serviced_sched.model.storage import Datastore, VolumeRecord
from serviced_sched.model.task import Task, Volume
from serviced_sched.model.units import MAX_BYTES, format_size

DATASTORE_LABEL = "local_disks"  # Each host has this label, with its datastore's name.
# A datastore has one size on all its hosts, and every datastore makes placement slower.
_MAX_DATASTORES = 200


class NodeStorage(NamedTuple):
    by_node: dict[str, Datastore]
    warnings: list[str]

    @property
    def datastores(self) -> tuple[Datastore, ...]:
        stores = {store.name: store for store in self.by_node.values()}
        return tuple(stores[name] for name in sorted(stores))


def build_storage(cluster: Cluster) -> NodeStorage:
    """Gives each node the datastore that leaves it as much free space as it reports.

    So the space of all else, such as DRBD's disks, is left out of that datastore's size.
    """
    if not any(instance.local_disk or instance.mirrored_disk for instance in cluster.instances):
        return NodeStorage({}, [])
    sizes = Counter({node.name: node.free_disk for node in cluster.nodes})
    for instance in cluster.instances:
        if not instance.forthcoming:
            sizes[instance.primary] += instance.local_disk
        elif instance.mirrored_disk:  # The reported space does not count a forthcoming disk.
            for node in (instance.primary, instance.secondary):
                sizes[node] = max(sizes[node] - instance.mirrored_disk, 0)
    step = 1
    while len({size // step for size in sizes.values()}) > _MAX_DATASTORES:
        step *= 2
    rounded = {name: min(size // step * step * MIB, MAX_BYTES) for name, size in sizes.items()}
    stores = {}
    for number, size in enumerate(sorted(set(rounded.values())), 1):
        name = f"local-{number}"
        stores[size] = Datastore(name, "/srv/ganeti", size, hosts=f"{DATASTORE_LABEL} = {name}")
    warning = (
        f"the nodes have over {_MAX_DATASTORES} sizes of disk space, so each is rounded down to a "
        f"multiple of {format_size(step * MIB)}"
    )
    by_node = {name: stores[size] for name, size in rounded.items()}
    return NodeStorage(by_node, [warning] if step > 1 else [])


def task_with_disks(name: str, instance: Instance) -> Task:
    """The file has only the total of an instance's disks, so they become one."""
    if instance.local_disk:
        return Task(volumes=(Volume("volume", name, "/disk", size=instance.local_disk * MIB),))
    return task_with_mirror(instance.mirrored_disk * MIB) if instance.mirrored_disk else NO_TASK


def disk_record(service: Service, store: Datastore) -> VolumeRecord:
    volume = volume_id(service.key, 0, service.task.volumes[0])
    assert volume
    return VolumeRecord(volume, ((service.key, 0),), datastore=store.name, exists=True)
