"""Computes the records of the cluster network, with work only for what has changed."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from math import inf
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import is_host_address
from serviced_sched.model.network import Subnet
from serviced_sched.model.network_records import (
    Ingress,
    NetworkMember,
    NetworkRecord,
    Peer,
    ServiceEndpoints,
)
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.network import endpoints
from serviced_sched.planning.network.single_addresses import (
    SingleAddresses,
    host_owner,
    service_owner,
)
from serviced_sched.store import layout

log = logging.getLogger(__name__)

Record = ServiceEndpoints | NetworkRecord | Peer | Ingress
Writes = dict[str, Record | None]  # by key, in the order of writing; None deletes the record

# A network's record lists all its services, so each new service makes the leader write the whole
# list again. While only the hosts' DNS reads the records, a long list is written less often. That
# DNS caches a record for longer than this interval anyway.
LARGE_NETWORK = 250  # services
LARGE_NETWORK_INTERVAL = 0.25  # seconds


class NetworkIndex:
    """Remembers what each host and service adds to the records, so that a change needs no search.

    The caller adds what has changed to the `due_` sets. `update` empties them.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        stored: dict[str, dict[str, Any]],
        unknown_hosts: Collection[str],
        adopted_hosts: Collection[str],
    ) -> None:
        networks: dict[str, NetworkRecord] = stored[layout.NETWORKS]
        # Until the brake is released, workers may run containers that the store does not know.
        self.is_restored = bool(snapshot.restored)
        self._kept_networks = dict(networks) if self.is_restored else {}
        self.due_hosts = {*snapshot.hosts, *snapshot.peers}
        self.due_subnets: set[str] = set()  # the hosts whose subnets may have changed
        self.due_services = {*snapshot.services, *snapshot.endpoints}
        self.due_assignments: set[tuple[str, int]] = set()  # hosts and serials
        self.are_ports_due = self._are_hosts_due = True
        self.starting_services: set[str] = set()
        self._due_networks = set(networks)
        self._last_large_write = -inf
        self._stray_ingress = sorted(stored[layout.INGRESS].keys() - {"ports", "hosts"})
        self._unknown_hosts, self._adopted_hosts = unknown_hosts, adopted_hosts
        self._single_addresses = SingleAddresses(snapshot)
        self._unaddressed_hosts: set[str] = set()
        self._unaddressed_services: set[str] = set()
        self._peers = set(snapshot.peers)
        self._key_owners = {peer.network.public_key: h for h, peer in snapshot.peers.items()}
        self._keys = {host: key for key, host in self._key_owners.items()}
        self._subnets: dict[str, tuple[Subnet, ...]] = {}  # by host
        self._addresses: dict[str, dict[int, str]] = {}  # by host and serial
        self._cidrs: dict[str, dict[str, tuple[str, ...]]] = defaultdict(
            dict
        )  # by network and host
        # These two hold the same aliases: by network and service, and by service and network.
        self._aliases: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        self._networks: dict[str, dict[str, tuple[str, ...]]] = {}
        self._claims: dict[str, list[endpoints.IngressClaim]] = {}  # by service
        # Start from what the last leader wrote. That stays for a service that cannot be read.
        for network, record in networks.items():
            for host in record.subnets.keys() & unknown_hosts:
                self._cidrs[network][host] = record.subnets[host]
            for key, aliases in record.services.items():
                self._networks.setdefault(key, {})[network] = self._aliases[network][key] = aliases
        for port in stored[layout.INGRESS].get("ports", Ingress()).ports:
            claim = endpoints.IngressClaim(
                True, False, 0, port.service, port.published, port.protocol
            )
            self._claims.setdefault(port.service, []).append(claim)
        self.due_services.update(self._networks, self._claims)

    def update(self, ledger: Ledger, unreadable: Collection[str]) -> Writes:
        """Returns the current value of each record that may have changed."""
        snapshot, records = ledger.snapshot, Writes()
        hosts, self.due_hosts = self.due_hosts, set()
        for host in hosts | self.due_subnets:
            self._index_subnets(ledger, host)
        for host in hosts & ledger.table.row.keys():
            self.due_services.update(
                assignment.service for assignment in ledger.assignments_on(host)
            )
        assignments = (
            ledger.find_assignment(host, serial) for host, serial in self.due_assignments
        )
        self.due_services.update(assignment.service for assignment in assignments if assignment)
        services, self.due_services = self.due_services, set()
        self.due_subnets, self.due_assignments = set(), set()

        released = []
        for host in sorted(hosts):
            records[layout.key(layout.PEERS, host)] = peer = self._compute_peer(ledger, host)
            self._are_hosts_due |= (host in self._peers) != bool(peer)
            self._key_owners.pop(self._keys.pop(host, ""), None)
            if peer:
                self._keys[host] = peer.network.public_key
                self._key_owners[peer.network.public_key] = host
                self._peers.add(host)
            else:
                self._peers.discard(host)
                released.append(host_owner(host))
        for key in sorted(services):
            record = self._compute_endpoints(ledger, key, key in unreadable)
            records[layout.key(layout.ENDPOINTS, key)] = record
            if not (record and record.address):
                released.append(service_owner(key))
        # Addresses are released last, so that none is reused in this step. Otherwise two records
        # could hold the same address if the leader fails between two commits.
        if self._single_addresses.release(released):
            self.due_hosts |= self._unaddressed_hosts
            self.due_services |= self._unaddressed_services
        return records | self._take_due_networks() | self._take_due_ingress(snapshot)

    def update_names(self, ledger: Ledger, unreadable: Collection[str], now: float) -> Writes:
        """Like `update`, for a cluster in which no host uses the cluster network.

        The hosts' DNS still needs to know the services of each network.
        """
        for key in self.due_services.difference(unreadable):
            assignments = ledger.unordered_assignments(key)
            tasks = endpoints.tasks_of(ledger.snapshot, key, assignments)
            networks = endpoints.networks_of(key, tasks.values())
            if self.is_restored or any(
                assignment.revision not in tasks for assignment in assignments
            ):
                networks = self._with_last_networks(key, networks)
            self._index_service(key, networks, [])
        for due in (self.due_services, self.due_hosts, self.due_subnets, self.due_assignments):
            due.clear()
        large = {name for name in self._due_networks if len(self._aliases[name]) >= LARGE_NETWORK}
        if large and not 0 <= now - self._last_large_write < LARGE_NETWORK_INTERVAL:
            self._last_large_write, large = now, set()
        self._due_networks -= large
        records = self._take_due_networks()
        self._due_networks = large
        return records

    @property
    def next_write_time(self) -> float:
        """The time at which `update_names` will write the records that it has put off."""
        return self._last_large_write + LARGE_NETWORK_INTERVAL if self._due_networks else inf

    def _take_due_networks(self) -> Writes:
        due, self._due_networks = sorted(self._due_networks), set()
        return {
            layout.key(layout.NETWORKS, network): self._compute_network(network) for network in due
        }

    def _index_subnets(self, ledger: Ledger, host: str) -> None:
        before, after = self._subnets.get(host, ()), ledger.subnets.of(host)
        if before == after:
            return
        self._subnets[host] = after
        old, new = _cidrs_by_network(before), _cidrs_by_network(after)
        for network in old.keys() | new.keys():
            if old.get(network) != new.get(network):
                self._due_networks.add(network)
                if network in new:
                    self._cidrs[network][host] = tuple(new[network])
                else:
                    del self._cidrs[network][host]
        addresses, kept = self._addresses.setdefault(host, {}), set(before).intersection(after)
        removed = dict(pair for each in before if each not in kept for pair in each.addresses())
        added = dict(pair for each in after if each not in kept for pair in each.addresses())
        for serial in removed:
            del addresses[serial]
        addresses |= added
        self.due_assignments.update((host, serial) for serial, _ in removed.items() ^ added.items())

    def _compute_peer(self, ledger: Ledger, name: str) -> Peer | None:
        snapshot = ledger.snapshot
        self._unaddressed_hosts.discard(name)
        host = snapshot.hosts.get(name)
        if not host and self.is_restored:  # It may have joined since the backup.
            return snapshot.peers.get(name)
        if not host or host.is_dead or not ledger.subnets.is_networked(name):
            return None
        # Tunnels know a peer by its key, so a copy would take the first host's place in them.
        owner = self._key_owners.get(host.network.public_key, name) if host.network else name
        if owner != name:
            log.error("host %s has the WireGuard key of %s; give it one of its own", name, owner)
            self._unaddressed_hosts.add(name)
        has_own_key = host.network and host.network.public_key and owner == name
        if host.network and has_own_key and is_host_address(host.address):
            peer = Peer(host.address, "", host.network)
        elif name in snapshot.peers:  # Its tunnel may be up, even if its record is damaged.
            peer = snapshot.peers[name]
        else:
            return None
        if address := self._single_addresses.allocate(host_owner(name), ledger.subnets):
            return replace(peer, tunnel_address=address)
        log.error("host %s has no tunnel address: `network_range` is used up", name)
        self._unaddressed_hosts.add(name)
        return None

    def _compute_endpoints(
        self, ledger: Ledger, key: str, is_unreadable: bool
    ) -> ServiceEndpoints | None:
        snapshot, assignments = ledger.snapshot, ledger.assignments_of(key)
        service, last = snapshot.services.get(key), snapshot.endpoints.get(key)
        tasks = endpoints.tasks_of(snapshot, key, assignments)
        networks = endpoints.networks_of(key, tasks.values())
        claims = endpoints.ingress_claims(snapshot, key, tasks)
        unseen = self._find_unseen_members(last.members, assignments) if last else []
        unknown = [assignment for assignment in assignments if assignment.revision not in tasks]
        if (is_unreadable and not service) or unseen or unknown or self.is_restored:
            networks = self._subnet_networks(unknown) | self._with_last_networks(key, networks)
            earlier = (claim._replace(is_outdated=True) for claim in self._claims.get(key, ()))
            claims = sorted({*claims, *earlier, *endpoints.reported_claims(snapshot, unknown)})
        self._index_service(key, networks, claims)
        if endpoints.is_coming_up(snapshot, assignments, self._addresses):
            self.starting_services.add(key)
        else:
            self.starting_services.discard(key)
        self._unaddressed_services.discard(key)
        if not (service or assignments or (last and (is_unreadable or self.is_restored))):
            return None
        record = endpoints.endpoints_of(snapshot, key, assignments, tasks, self._addresses)
        if unseen:
            members = sorted((*record.members, *unseen), key=lambda member: member.index)
            record = replace(record, members=tuple(members))
        if service:
            needs_address = endpoints.needs_stable_address(service)
        else:  # A record with members and no address belongs to a `dnsrr` service.
            needs_address = bool(record.members) and not (
                last and last.members and not last.address
            )
        if not needs_address:
            may_be_used = not service or unknown or self.is_restored
            return replace(
                record,
                address=self._single_addresses.address_of(service_owner(key))
                if may_be_used
                else "",
            )
        if not (address := self._single_addresses.allocate(service_owner(key), ledger.subnets)):
            self._unaddressed_services.add(key)
        return replace(record, address=address)

    def _find_unseen_members(
        self, members: Iterable[NetworkMember], assignments: Iterable[Assignment]
    ) -> list[NetworkMember]:
        """Returns the members that may still run, although no readable assignment has them."""
        if not self.is_restored:
            return [member for member in members if member.host in self._unknown_hosts]
        seen = {
            self._addresses.get(assignment.host, {}).get(assignment.serial)
            for assignment in assignments
        }
        return [m for m in members if m.address not in seen and m.host not in self._adopted_hosts]

    def _subnet_networks(self, assignments: Iterable[Assignment]) -> dict[str, tuple[str, ...]]:
        """Returns the networks of the assignments' subnets. A subnet does not record aliases."""
        return {
            network: ()
            for assignment in assignments
            for subnet in self._subnets.get(assignment.host, ())
            if assignment.serial in subnet.serials
            for network in subnet.group.networks
        }

    def _with_last_networks(
        self, key: str, networks: dict[str, tuple[str, ...]]
    ) -> dict[str, tuple[str, ...]]:
        """Adds the networks and aliases that the service had before."""
        last = self._networks.get(key, {})
        return {
            network: tuple(sorted({*last.get(network, ()), *networks.get(network, ())}))
            for network in last | networks
        }

    def _index_service(
        self, key: str, networks: dict[str, tuple[str, ...]], claims: list[endpoints.IngressClaim]
    ) -> None:
        before = self._networks.pop(key, {})
        for network in before.keys() - networks.keys():
            del self._aliases[network][key]
            self._due_networks.add(network)
        for network, aliases in networks.items():
            if before.get(network) != aliases:
                self._aliases[network][key] = aliases
                self._due_networks.add(network)
        self.are_ports_due |= self._claims.pop(key, []) != claims
        if networks:
            self._networks[key] = networks
        if claims:
            self._claims[key] = claims

    def _compute_network(self, network: str) -> NetworkRecord | None:
        cidrs, aliases = self._cidrs[network], self._aliases[network]
        if kept := self._kept_networks.get(network):
            cidrs = cidrs | {
                host: tuple(dict.fromkeys(kept_cidrs + cidrs.get(host, ())))
                for host, kept_cidrs in kept.subnets.items()
            }
        if cidrs or aliases:
            # The sorted table is kept, because sorting it again after a small change is quick.
            self._aliases[network] = aliases = dict(sorted(aliases.items()))
            return NetworkRecord(dict(sorted(cidrs.items())), aliases.copy())
        del self._cidrs[network], self._aliases[network]
        return None

    def _take_due_ingress(self, snapshot: Snapshot) -> Writes:
        records: Writes = {layout.key(layout.INGRESS, name): None for name in self._stray_ingress}
        if self._are_hosts_due:
            records[layout.INGRESS_HOSTS] = Ingress(hosts=tuple(sorted(self._peers)))
        if self.are_ports_due:
            claims = (claim for each in self._claims.values() for claim in each)
            records[layout.INGRESS_PORTS] = Ingress(endpoints.ingress_ports(snapshot, claims))
        self._stray_ingress, self._are_hosts_due, self.are_ports_due = [], False, False
        return records


def _cidrs_by_network(subnets: Iterable[Subnet]) -> dict[str, list[str]]:
    cidrs: dict[str, list[str]] = {}
    for subnet in subnets:
        for network in subnet.networks:
            cidrs.setdefault(network, []).append(subnet.cidr)
    return cidrs
