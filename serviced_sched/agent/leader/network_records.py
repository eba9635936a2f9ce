"""The leader keeps the records of the cluster network up to date, one change at a time."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import is_host_address
from serviced_sched.model.network import NETWORK_FORMAT, Subnet
from serviced_sched.model.network_records import (
    Ingress,
    NetworkMember,
    NetworkRecord,
    Peer,
    ServiceEndpoints,
)
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.network import endpoints
from serviced_sched.planning.network.single_addresses import (
    SingleAddresses,
    host_owner,
    service_owner,
)
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import folder_of

log = logging.getLogger(__name__)

Record = ServiceEndpoints | NetworkRecord | Peer | Ingress
Changes = dict[str, Record | None]  # by key, in the order of writing; None deletes


class NetworkPublisher:
    """For one term. Make it while the mirror is current.

    The leader's own snapshot holds the endpoints and peers as they were last written, so that the
    planner keeps its subnets clear of their addresses.
    """

    def __init__(self, cache: StoreCache, unknown_hosts: Collection[str]) -> None:
        """`unknown_hosts` have unreadable documents. What the records say of them stays."""
        self._stored: dict[str, dict[str, Any]] = {
            layout.NETWORKS: dict(cache.networks),
            layout.INGRESS: dict(cache.ingress),
        }
        self._unknown_hosts = unknown_hosts
        self._adopted_hosts: set[str] = set()
        self._corrupt: set[str] = set()
        self._unreadable_services: set[str] = set()
        self._index: _Index | None = None
        self._was_in_use: bool | None = None
        self.notice_store(cache, cache.corrupt)

    @property
    def awaits_reports(self) -> bool:
        return bool(self._index and self._index.coming_up)

    def notice_store(self, cache: StoreCache, changed: Collection[str]) -> None:
        keys = [key for key in cache.corrupt if key in changed]
        self._corrupt.update(key for key in keys if folder_of(key) in layout.NETWORK_FOLDERS)
        parts = (key.partition("/") for key in cache.corrupt)
        self._unreadable_services = {name for folder, _, name in parts if folder == layout.SERVICES}
        if not (index := self._index):
            return
        for folder, _, name in (key.partition("/") for key in changed):
            if folder == layout.SERVICES:
                index.due_services.add(name)
            elif folder == layout.HOSTS:
                index.due_hosts.add(name)
            elif folder == layout.GRANTS:
                index.are_ports_due = True

    def notice_services(self, keys: Iterable[str]) -> None:
        if self._index:
            self._index.due_services.update(keys)

    def notice_documents(self, hosts: Iterable[str], lost: Iterable[str]) -> None:
        if self._index:
            self._index.due_subnets.update(hosts)
            self._index.due_hosts.update(lost)

    def notice_report(self, host: str, before: HostReport, after: HostReport) -> None:
        if self._index:
            self._index.due_copies.update(
                (host, serial)
                for serial in before.assignments.keys() | after.assignments.keys()
                if _published(before.assignments.get(serial))
                != _published(after.assignments.get(serial))
            )

    def notice_adoptions(self, hosts: Iterable[str]) -> None:
        self._adopted_hosts.update(hosts)
        self.start_over()

    def start_over(self) -> None:
        """For a change that may concern any record, such as a new range."""
        self._index = None

    def revisions(self, ledger: Ledger) -> Changes:
        """The records that are to change. Each comes after those that it refers to."""
        snapshot = ledger.snapshot
        tables = dict(self._stored)
        tables[layout.ENDPOINTS], tables[layout.PEERS] = snapshot.endpoints, snapshot.peers
        corrupt, self._corrupt = self._corrupt, set()
        wanted: Changes = {}
        if self._was_in_use != (is_in_use := ledger.subnets.is_in_use):
            self._index, self._was_in_use = None, is_in_use
            if not is_in_use:
                wanted = {layout.key(f, name): None for f, own in tables.items() for name in own}
        if snapshot.format >= NETWORK_FORMAT:
            if not self._index or self._index.is_restored != bool(snapshot.restored):
                self._index = _Index(
                    snapshot, self._stored, self._unknown_hosts, self._adopted_hosts
                )
            revise = self._index.revise if is_in_use else self._index.revise_names
            wanted |= revise(ledger, self._unreadable_services)
        for key in sorted(corrupt - wanted.keys()):
            wanted[key] = tables[folder_of(key)].get(key.partition("/")[2])
        written: Changes = {}
        deleted: Changes = {}
        for key, record in wanted.items():
            folder, _, name = key.partition("/")
            table = tables[folder]
            if record is not None and record != table.get(name):
                record = _fitted(key, record)
            if record == table.get(name) and key not in corrupt:
                continue
            if record is None:
                table.pop(name, None)
                deleted[key] = None
            else:
                table[name] = written[key] = record
        return written | dict(reversed(deleted.items()))


class _Index:
    """What each host and service adds to the records, so that a change needs no search."""

    def __init__(
        self,
        snapshot: Snapshot,
        stored: dict[str, dict[str, Any]],
        unknown_hosts: Collection[str],
        adopted_hosts: Collection[str],
    ) -> None:
        networks: dict[str, NetworkRecord] = stored[layout.NETWORKS]
        # Until the brake is released, workers may run what the store has yet to adopt.
        self.is_restored = bool(snapshot.restored)
        self._kept_networks = dict(networks) if self.is_restored else {}
        self.due_hosts = {*snapshot.hosts, *snapshot.peers}
        self.due_subnets: set[str] = set()  # hosts
        self.due_services = {*snapshot.services, *snapshot.endpoints}
        self.due_copies: set[tuple[str, int]] = set()  # hosts and serials
        self.are_ports_due = self._are_hosts_due = True
        self.coming_up: set[str] = set()  # services
        self._due_networks = set(networks)
        self._strays = sorted(stored[layout.INGRESS].keys() - {"ports", "hosts"})
        self._unknown_hosts, self._adopted_hosts = unknown_hosts, adopted_hosts
        self._singles = SingleAddresses(snapshot)
        self._unaddressed_hosts: set[str] = set()
        self._unaddressed_services: set[str] = set()
        self._peers = set(snapshot.peers)
        self._subnets: dict[str, tuple[Subnet, ...]] = {}  # by host
        self._addresses: dict[str, dict[int, str]] = {}  # by host and serial
        self._cidrs: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)  # by network, host
        self._aliases: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)  # network, service
        self._networks: dict[str, dict[str, tuple[str, ...]]] = {}  # the reverse of that
        self._claims: dict[str, list[endpoints.IngressClaim]] = {}  # by service
        # For a service that cannot be read, these go on saying what the last leader wrote.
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

    def revise(self, ledger: Ledger, unreadable: Collection[str]) -> Changes:
        """The present value of each record that may have changed."""
        snapshot, records = ledger.snapshot, Changes()
        hosts, self.due_hosts = self.due_hosts, set()
        for host in hosts | self.due_subnets:
            self._read_subnets(ledger, host)
        for host in hosts & ledger.table.row.keys():
            self.due_services.update(
                assignment.service for assignment in ledger.assignments_on(host)
            )
        assignments = (ledger.copy(host, serial) for host, serial in self.due_copies)
        self.due_services.update(assignment.service for assignment in assignments if assignment)
        services, self.due_services = self.due_services, set()
        self.due_subnets, self.due_copies = set(), set()

        released = []
        for host in sorted(hosts):
            records[layout.key(layout.PEERS, host)] = peer = self._peer(ledger, host)
            self._are_hosts_due |= (host in self._peers) != bool(peer)
            (self._peers.add if peer else self._peers.discard)(host)
            released += [] if peer else [host_owner(host)]
        for key in sorted(services):
            record = self._service(ledger, key, key in unreadable)
            records[layout.key(layout.ENDPOINTS, key)] = record
            released += [] if record and record.address else [service_owner(key)]
        # Only now, so that no address is in two records if the leader fails between two commits.
        if self._singles.release(released):
            self.due_hosts |= self._unaddressed_hosts
            self.due_services |= self._unaddressed_services
        return records | self._revised_networks() | self._ingress(snapshot)

    def revise_names(self, ledger: Ledger, unreadable: Collection[str]) -> Changes:
        """While no host has the cluster network, their DNS still needs each network's services."""
        for key in self.due_services.difference(unreadable):
            assignments = ledger.unordered(key)
            tasks = endpoints.tasks_of(ledger.snapshot, key, assignments)
            networks = endpoints.networks_of(key, tasks.values())
            if self.is_restored or any(
                assignment.revision not in tasks for assignment in assignments
            ):
                networks = self._with_last_networks(key, networks)
            self._enter(key, networks, [])
        for due in (self.due_services, self.due_hosts, self.due_subnets, self.due_copies):
            due.clear()
        return self._revised_networks()

    def _revised_networks(self) -> Changes:
        due, self._due_networks = sorted(self._due_networks), set()
        return {layout.key(layout.NETWORKS, network): self._network(network) for network in due}

    def _read_subnets(self, ledger: Ledger, host: str) -> None:
        before, after = self._subnets.get(host, ()), ledger.subnets.of(host)
        if before == after:
            return
        self._subnets[host] = after
        old, new = _by_network(before), _by_network(after)
        for network in old.keys() | new.keys():
            if old.get(network) != new.get(network):
                self._due_networks.add(network)
                if network in new:
                    self._cidrs[network][host] = tuple(new[network])
                else:
                    del self._cidrs[network][host]
        addresses, kept = self._addresses.setdefault(host, {}), set(before).intersection(after)
        gone = dict(pair for each in before if each not in kept for pair in each.addresses())
        come = dict(pair for each in after if each not in kept for pair in each.addresses())
        for serial in gone:
            del addresses[serial]
        addresses |= come
        self.due_copies.update((host, serial) for serial, _ in gone.items() ^ come.items())

    def _peer(self, ledger: Ledger, name: str) -> Peer | None:
        snapshot = ledger.snapshot
        self._unaddressed_hosts.discard(name)
        host = snapshot.hosts.get(name)
        if not host and self.is_restored:  # it may have joined since the backup
            return snapshot.peers.get(name)
        if not host or host.is_dead or not ledger.subnets.is_networked(name):
            return None
        if host.network and host.network.public_key and is_host_address(host.address):
            peer = Peer(host.address, "", host.network)
        elif name in snapshot.peers:  # its tunnel may well be up, whatever became of its record
            peer = snapshot.peers[name]
        else:
            return None
        if address := self._singles.give(host_owner(name), ledger.subnets):
            return replace(peer, tunnel_address=address)
        log.error("host %s has no tunnel address: `network_range` is used up", name)
        self._unaddressed_hosts.add(name)
        return None

    def _service(self, ledger: Ledger, key: str, is_unreadable: bool) -> ServiceEndpoints | None:
        snapshot, assignments = ledger.snapshot, ledger.assignments_of(key)
        service, last = snapshot.services.get(key), snapshot.endpoints.get(key)
        tasks = endpoints.tasks_of(snapshot, key, assignments)
        networks = endpoints.networks_of(key, tasks.values())
        claims = endpoints.ingress_claims(snapshot, key, tasks)
        unseen = self._unseen(last.members, assignments) if last else []
        unknown = [assignment for assignment in assignments if assignment.revision not in tasks]
        if (is_unreadable and not service) or unseen or unknown or self.is_restored:
            networks = self._subnet_networks(unknown) | self._with_last_networks(key, networks)
            earlier = (claim._replace(is_outdated=True) for claim in self._claims.get(key, ()))
            claims = sorted({*claims, *earlier, *endpoints.reported_claims(snapshot, unknown)})
        self._enter(key, networks, claims)
        is_coming_up = endpoints.is_coming_up(snapshot, assignments, self._addresses)
        (self.coming_up.add if is_coming_up else self.coming_up.discard)(key)
        self._unaddressed_services.discard(key)
        if not (service or assignments or (last and (is_unreadable or self.is_restored))):
            return None
        record = endpoints.endpoints_of(snapshot, key, assignments, tasks, self._addresses)
        if unseen:
            members = sorted((*record.members, *unseen), key=lambda member: member.index)
            record = replace(record, members=tuple(members))
        if service:
            needs_address = endpoints.needs_stable_address(service)
        else:  # a record with members and no address is that of a `dnsrr` service
            needs_address = bool(record.members) and not (
                last and last.members and not last.address
            )
        if not needs_address:
            may_be_used = not service or unknown or self.is_restored
            return replace(
                record, address=self._singles.of(service_owner(key)) if may_be_used else ""
            )
        if not (address := self._singles.give(service_owner(key), ledger.subnets)):
            self._unaddressed_services.add(key)
        return replace(record, address=address)

    def _unseen(
        self, members: Iterable[NetworkMember], assignments: Iterable[Assignment]
    ) -> list[NetworkMember]:
        """The members that may run although no readable document has them."""
        if not self.is_restored:
            return [member for member in members if member.host in self._unknown_hosts]
        seen = {
            self._addresses.get(assignment.host, {}).get(assignment.serial)
            for assignment in assignments
        }
        return [m for m in members if m.address not in seen and m.host not in self._adopted_hosts]

    def _subnet_networks(self, assignments: Iterable[Assignment]) -> dict[str, tuple[str, ...]]:
        """The networks of their subnets, which do not record aliases."""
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
        last = self._networks.get(key, {})
        return {
            network: tuple(sorted({*last.get(network, ()), *networks.get(network, ())}))
            for network in last | networks
        }

    def _enter(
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

    def _network(self, network: str) -> NetworkRecord | None:
        cidrs, aliases = self._cidrs[network], self._aliases[network]
        if kept := self._kept_networks.get(network):
            cidrs = cidrs | {
                host: tuple(dict.fromkeys(own + cidrs.get(host, ())))
                for host, own in kept.subnets.items()
            }
        if cidrs or aliases:
            return NetworkRecord(dict(sorted(cidrs.items())), dict(sorted(aliases.items())))
        del self._cidrs[network], self._aliases[network]
        return None

    def _ingress(self, snapshot: Snapshot) -> Changes:
        records: Changes = {layout.key(layout.INGRESS, name): None for name in self._strays}
        if self._are_hosts_due:
            records[layout.INGRESS_HOSTS] = Ingress(hosts=tuple(sorted(self._peers)))
        if self.are_ports_due:
            claims = (claim for own in self._claims.values() for claim in own)
            records[layout.INGRESS_PORTS] = Ingress(endpoints.ingress_ports(snapshot, claims))
        self._strays, self._are_hosts_due, self.are_ports_due = [], False, False
        return records


def _by_network(subnets: Iterable[Subnet]) -> dict[str, list[str]]:
    cidrs: dict[str, list[str]] = {}
    for subnet in subnets:
        for network in subnet.networks:
            cidrs.setdefault(network, []).append(subnet.cidr)
    return cidrs


def _published(own: AssignmentReport | None) -> object:
    """The part of a report that the records depend on."""
    if own is None:
        return None
    return own.phase, own.ready, own.ready_at is None, own.on_network, own.container, own.endpoints


def _fitted(key: str, record: Record) -> Record:
    """A record that no commit could hold would stop the leader, so a part is left out instead."""
    whole = record
    while not layout.fits(record):
        record = _halved(record)
    if record is not whole:
        log.error("the record %s is too large for the store, so a part of it is left out", key)
    return record


def _halved(record: Record) -> Record:
    if isinstance(record, ServiceEndpoints):
        members = endpoints.fewer_members(record.members, len(record.members) // 2)
        return replace(record, members=members, ports=record.ports if record.members else ())
    if isinstance(record, NetworkRecord):
        part = max(("subnets", "services"), key=lambda n: len(layout.encode(getattr(record, n))))
        entries = list(getattr(record, part).items())
        return replace(record, **{part: dict(entries[: len(entries) // 2])})
    assert isinstance(record, Ingress), "a peer is always small"
    return Ingress(record.ports[: len(record.ports) // 2], record.hosts[: len(record.hosts) // 2])
