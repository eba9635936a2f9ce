"""Which host has which subnet of the cluster network, and which subnets are free."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from serviced_sched.model.address_range import AddressPool
from serviced_sched.model.assignment import Copy
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FAULT, NETWORK_FORMAT, Group, Subnet
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.table import Mask


class SubnetBook:
    """The hosts' documents are the record. It reads them only when it is first asked."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._groups: dict[tuple[str, str], Group | None] = {}  # by service and revision
        self._pool: tuple[str, AddressPool] | None = None  # with the range that it is for
        self.revision = 0  # counts the changes of any host's subnets

    @cached_property
    def is_in_use(self) -> bool:
        return any(map(self.is_networked, self._snapshot.hosts))

    @cached_property
    def networked(self) -> Mask:
        """By row of the host table."""
        names = sorted(self._snapshot.hosts)
        return np.fromiter(map(self.is_networked, names), bool, len(names))

    def is_networked(self, name: str) -> bool:
        """Whether the host's containers are on the cluster network.

        A host whose record is missing or unreadable names no network, and nor may one that failed
        to set it up. So only a working agent's word takes a host's subnets away.
        """
        host, document = self._snapshot.hosts[name], self._snapshot.assignments.get(name)
        if self._snapshot.format < NETWORK_FORMAT:
            return False
        if host.network:
            return True
        has_subnets = document is not None and document.subnets is not None
        return has_subnets and (not host.reachable or NETWORK_FAULT in host.faults)

    def group_of(self, copy: Copy) -> Group | None:
        """None if it needs no address, or if its task is unknown."""
        key = copy.service, copy.revision
        if key not in self._groups:
            if not (task := self._snapshot.task_of(copy)):
                return None
            self._groups[key] = task.group(*split_key(copy.service)) if task.needs_address else None
        return self._groups[key]

    def of(self, host: str) -> tuple[Subnet, ...]:
        """Without any that another host's document claims too, and with a better right."""
        return self._by_host.get(host, ())

    def set(self, host: str, subnets: tuple[Subnet, ...]) -> None:
        self._by_host[host] = subnets
        self.revision += 1

    def cidrs(self) -> Iterable[str]:
        return (subnet.cidr for subnets in self._by_host.values() for subnet in subnets)

    @property
    def pool(self) -> AddressPool:
        """Follows the setting. Whoever takes or releases a subnet also calls `set`."""
        network_range = self._snapshot.settings.network_range
        if not self._pool or self._pool[0] != network_range:
            pool = AddressPool(network_range, "subnets")
            pool.mark_taken(self.cidrs())
            pool.mark_taken(self._snapshot.single_addresses())
            self._pool = network_range, pool
        return self._pool[1]

    @cached_property
    def _by_host(self) -> dict[str, tuple[Subnet, ...]]:
        documents = self._snapshot.assignments.items()
        by_host = {host: document.subnets for host, document in documents if document.subnets}
        distinct = {subnet.cidr for subnets in by_host.values() for subnet in subnets}
        if len(distinct) < sum(map(len, by_host.values())):
            self._settle_disputes(by_host)
        return by_host

    def _settle_disputes(self, by_host: dict[str, tuple[Subnet, ...]]) -> None:
        """After a restore, a worker's own document may hold what the store gives to another."""
        claims: dict[str, list[tuple[str, Subnet]]] = defaultdict(list)
        for host, subnets in sorted(by_host.items()):
            for subnet in subnets:
                claims[subnet.cidr].append((host, subnet))
        for rivals in claims.values():
            ranked = sorted(rivals, key=lambda claim: self._right_to(*claim), reverse=True)
            for host, subnet in ranked[1:]:
                by_host[host] = tuple(each for each in by_host[host] if each is not subnet)

    def _right_to(self, name: str, subnet: Subnet) -> tuple[bool, int, bool]:
        """The subnet stays where taking it away would disturb the most containers."""
        host, report = self._snapshot.hosts.get(name), self._snapshot.reports.get(name)
        reports = (report.copies.get(serial) for serial in subnet.serials) if report else ()
        running = sum(own is not None and own.phase in ("running", "paused") for own in reports)
        is_adopted = bool(self._snapshot.assignments[name].adopted)
        return host is not None and host.reachable, running, is_adopted
