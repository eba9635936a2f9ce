"""Selects the leader's records that a host needs, and builds its view from them. It does no I/O."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from serviced_sched.model.access import covers
from serviced_sched.model.host import Host
from serviced_sched.model.network import subnet_of
from serviced_sched.model.network_records import (
    Ingress,
    NetworkRecord,
    Peer,
    ServiceEndpoints,
)
from serviced_sched.model.network_view import HostView, LocalContainer
from serviced_sched.store import layout

T = TypeVar("T")

Records = Mapping[str, object]  # decoded, by key


class Selection(NamedTuple):
    view: HostView
    keys: set[str]  # of the records that the view needs, including those not yet read


def build_view(host: Host, containers: tuple[LocalContainer, ...], records: Records) -> Selection:
    """Builds the view from only the records that the containers and ingress ports refer to."""
    keys: set[str] = set()

    def take(folder: str, names: Iterable[str], kind: type[T]) -> dict[str, T]:
        wanted = {name: layout.key(folder, name) for name in sorted(set(names))}
        keys.update(wanted.values())
        found = ((name, records.get(key)) for name, key in wanted.items())
        return {name: record for name, record in found if isinstance(record, kind)}

    def ingress_record(key: str) -> Ingress:
        keys.add(key)
        record = records.get(key)
        return record if isinstance(record, Ingress) else Ingress()

    ids = (name for each in containers for name in each.group.networks)
    networks = take(layout.NETWORKS, ids, NetworkRecord)
    all_ports = ingress_record(layout.INGRESS_PORTS).ports
    ports = tuple(p for p in all_ports if covers(p.pools, host.pool) and covers(p.hosts, host.name))
    services = [key for network in networks.values() for key in network.services]
    endpoints = take(layout.ENDPOINTS, [*services, *(p.service for p in ports)], ServiceEndpoints)

    is_target = not {c.service for c in containers}.isdisjoint(p.service for p in all_ports)
    forwarders = ingress_record(layout.INGRESS_HOSTS).hosts if is_target else ()
    hosts = {host.name, *forwarders}
    hosts.update(name for network in networks.values() for name in network.subnets)
    for service in {port.service for port in ports} & endpoints.keys():
        hosts.update(member.host for member in endpoints[service].members)
    view = HostView(
        host=host.name,
        containers=containers,
        networks=networks,
        endpoints=endpoints,
        peers=take(layout.PEERS, hosts, Peer),
        ingress=ports,
        forwarders=forwarders,
    )
    return Selection(view, keys)


def with_ip_addresses(
    endpoints: Mapping[str, ServiceEndpoints], addresses: Mapping[str, str]
) -> dict[str, ServiceEndpoints]:
    """Replaces host names in the records by their addresses, and drops those that have none."""
    return {
        key: replace(each, hosts=tuple(filter(None, map(addresses.get, each.hosts))))
        for key, each in endpoints.items()
    }


def records_of(view: HostView) -> dict[str, object]:
    """Returns a saved view's records, which a restarted agent uses until it reads the store."""
    tables: dict[str, Mapping[str, object]] = {
        layout.NETWORKS: view.networks,
        layout.ENDPOINTS: view.endpoints,
        layout.PEERS: view.peers,
    }
    records = {
        layout.key(folder, name): record
        for folder, table in tables.items()
        for name, record in table.items()
    }
    records[layout.INGRESS_PORTS] = Ingress(ports=view.ingress)
    if view.forwarders:
        records[layout.INGRESS_HOSTS] = Ingress(hosts=view.forwarders)
    return records


def is_published(container: LocalContainer, view: HostView) -> bool:
    """Whether the leader's records include the container, so that its peers and names work."""
    networks = [view.networks.get(name) for name in container.group.networks]
    return all(
        network is not None
        and subnet_of(container.address) in network.subnets.get(view.host, ())
        and network.services.keys() <= view.endpoints.keys()
        for network in networks
    )
