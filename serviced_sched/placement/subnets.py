"""Which host has which subnet of the cluster network, and how many more the range has."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from serviced_sched.model.address_range import AddressPool, capacity
from serviced_sched.model.assignment import Copy
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FAULT, NETWORK_FORMAT, SUBNET_SLOTS, Group, Subnet
from serviced_sched.placement.table import Mask, Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class SubnetBook:
    """The hosts' documents are the record. It reads them only when it is first asked.

    For another `network_range`, make a new ledger.
    """

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger, self._snapshot = ledger, ledger.snapshot
        self._groups: dict[tuple[str, str], Group | None] = {}  # by service and revision
        self._demand: SubnetDemand | None = None
        self.is_in_use = any(map(self.is_networked, ledger.table.names))
        # A bound that needs no bookkeeping. Each subnet in use holds a copy, or a single address
        # that an earlier range gave out.
        self._least_free = capacity(self._snapshot.settings.network_range, "subnets")
        self._least_free -= len(self._snapshot.endpoints) + len(self._snapshot.peers)

    @cached_property
    def networked(self) -> Mask:
        """By row."""
        return self._ledger.table.column(lambda host: self.is_networked(host.name)) > 0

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
        """The caller takes the new ones from `pool`, and releases the old ones to it."""
        if self._demand:
            self._demand.hold(host, self.of(host), -1)
            self._demand.hold(host, subnets, 1)
        self._by_host[host] = subnets

    def cidrs(self) -> Iterable[str]:
        return (subnet.cidr for subnets in self._by_host.values() for subnet in subnets)

    @cached_property
    def pool(self) -> AddressPool:
        pool = AddressPool(self._snapshot.settings.network_range, "subnets")
        pool.mark_taken(self.cidrs())
        pool.mark_taken(self._snapshot.single_addresses())
        return pool

    def count(self, copies: Collection[Copy], sign: int) -> None:
        """Told of all copies as they are placed (1) and removed (-1)."""
        self._least_free -= sign * len(copies)
        if self._demand:
            self._demand.count(copies, sign)

    def has_spare(self, count: int) -> bool:
        """Whether so many subnets are left, once every copy in the ledger has an address."""
        if count <= self._least_free or not self.is_in_use:
            return True
        return count <= self.demand.free_subnets

    @property
    def is_nearly_full(self) -> bool:
        """Whether any decision has had to count the free subnets."""
        return self._demand is not None

    @property
    def demand(self) -> "SubnetDemand":
        if not self._demand:
            self._demand = demand = SubnetDemand(self._ledger)
            for host in self._ledger.table.names:
                demand.hold(host, self.of(host), 1)
                demand.count(self._ledger.copies_on(host), 1)
        return self._demand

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


class SubnetDemand:
    """How many subnets the ledger's copies need beyond those that their hosts have.

    A subnet counts as held until its host's document is written without it, so nothing is placed
    on the strength of a copy that has yet to stop.
    """

    def __init__(self, ledger: "Ledger") -> None:
        self._book, self._table = ledger.subnets, ledger.table
        self._held: dict[Group, Counter[int]] = defaultdict(Counter)  # subnets, by row
        self._wanted: dict[Group, Counter[int]] = defaultdict(Counter)  # addresses, by row
        # By group, row, service and index: the copies that follow, less those that do not.
        self._followers: Counter[tuple[Group, int, str, int]] = Counter()
        self._counted: dict[tuple[int, int], Group] = {}  # by row and serial
        self._lacking = 0

    @property
    def free_subnets(self) -> int:
        return max(self._book.pool.free - self._lacking, 0)

    def free_slots(self, group: Group) -> Vector:
        """On each host: the addresses that the group can have with no further subnet."""
        slots, held, wanted = self._table.zeros(), self._held[group], self._wanted[group]
        is_overdrawn = self._lacking > self._book.pool.free  # so what is lacking may never come
        for row in held.keys() | wanted.keys():
            subnets = held[row] + (0 if is_overdrawn else self._lack(group, row))
            slots[row] = max(subnets * SUBNET_SLOTS - wanted[row], 0)
        return slots

    def hold(self, host: str, subnets: Iterable[Subnet], sign: int) -> None:
        for subnet in subnets:
            self._change(self._held, subnet.group, self._table.row[host], sign)

    def count(self, copies: Iterable[Copy], sign: int) -> None:
        rows, networked = self._table.row, self._book.networked
        for copy in copies:
            row = rows[copy.host]
            # A copy's task may become known, or unknown, while it is in the ledger.
            if sign < 0:
                group = self._counted.pop((row, copy.serial), None)
            elif group := self._group_of(copy) if networked[row] else None:
                self._counted[row, copy.serial] = group
            if group:
                self._change(self._wanted, group, row, self._addresses(copy, group, row, sign))

    def _addresses(self, copy: Copy, group: Group, row: int, sign: int) -> int:
        """A copy that follows needs no address of its own while its predecessor is in its group."""
        slot, follows = (group, row, copy.service, copy.index), copy.goal == "follow"
        before = self._followers.pop(slot, 0)
        if after := before + (sign if follows else -sign):
            self._followers[slot] = after
        return max(after, 0) - max(before, 0) + (0 if follows else sign)

    def _group_of(self, copy: Copy) -> Group | None:
        holding = (each.group for each in self._book.of(copy.host) if copy.serial in each.serials)
        return self._book.group_of(copy) or next(holding, None)

    def _change(self, counts: dict[Group, Counter[int]], group: Group, row: int, by: int) -> None:
        self._lacking -= self._lack(group, row)
        counts[group][row] += by
        if not counts[group][row]:
            del counts[group][row]
        self._lacking += self._lack(group, row)

    def _lack(self, group: Group, row: int) -> int:
        return max(-(-self._wanted[group][row] // SUBNET_SLOTS) - self._held[group][row], 0)
