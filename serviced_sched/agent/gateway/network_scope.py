"""Decides which records of the cluster network a host may read. It does no I/O.

It follows the references that `agent/network/view.py` follows on the worker.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from serviced_sched.model.access import covers
from serviced_sched.model.assignment import UNPROVEN_REVISION, HostAssignments
from serviced_sched.model.identity import HostIdentity
from serviced_sched.model.names import split_key
from serviced_sched.model.network_records import Ingress, NetworkRecord, ServiceEndpoints
from serviced_sched.model.task import Task
from serviced_sched.store import layout


class NetworkTables(NamedTuple):
    """The stored records, by name. Other threads may change them, so they are never iterated."""

    documents: Mapping[str, HostAssignments]
    tasks: Mapping[str, Task]
    networks: Mapping[str, NetworkRecord]
    endpoints: Mapping[str, ServiceEndpoints]
    ingress: Mapping[str, Ingress]


def out_of_scope(host: HostIdentity, keys: Collection[str], tables: NetworkTables) -> set[str]:
    """Returns the keys that neither the host's instances nor its ingress ports lead to."""
    document = tables.documents.get(host.name, HostAssignments())
    own = {(a.service, a.revision) for a in document.assignments if a.revision != UNPROVEN_REVISION}
    ids = {name for subnet in document.subnets or () for name in subnet.networks}
    for service, revision in own:  # A host without the cluster network needs these for its DNS.
        if task := tables.tasks.get(revision):
            ids.update(use.id(split_key(service)[0]) for use in task.network_uses)
    networks = list(filter(None, map(tables.networks.get, ids)))
    ports = tables.ingress.get("ports", Ingress()).ports
    forwarded = {
        p.service for p in ports if covers(p.pools, host.pool) and covers(p.hosts, host.name)
    }
    # Any host may forward an ingress port to this one.
    is_target = not {service for service, _ in own}.isdisjoint(port.service for port in ports)
    targets: set[str] = set()
    if not is_target and any(key.startswith(layout.PEERS) for key in keys):
        records = filter(None, map(tables.endpoints.get, forwarded))
        targets = {member.host for record in records for member in record.members}

    def is_needed(key: str) -> bool:
        folder, _, name = key.partition("/")
        if folder == layout.NETWORKS:
            return name in ids
        if folder == layout.ENDPOINTS:
            return name in forwarded or any(name in each.services for each in networks)
        if folder == layout.PEERS:
            is_neighbour = any(name in each.subnets for each in networks)
            return is_target or is_neighbour or name == host.name or name in targets
        return key == layout.INGRESS_PORTS or (key == layout.INGRESS_HOSTS and is_target)

    return {key for key in keys if not is_needed(key)}
