"""Which host has which subnet of the cluster network, and how many more the range has."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from serviced_sched.model.address_range import AddressPool, capacity, number_of, parse_range
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FAULT, NETWORK_FORMAT, SUBNET_SLOTS, Group, Subnet
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.placement.usage.interface import AssignmentView


class SubnetUsage:
    """The hosts' documents are the record. It reads them only when it is first asked.

    For another `network_range`, make a new ledger.
    """

    def __init__(self, ledger: AssignmentView) -> None:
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

    def forget_rows(self) -> None:
        """Drops all that is kept by row, as the ledger has a new host table."""
        vars(self).pop("networked", None)
        self._demand = None

    def is_networked(self, name: str) -> bool:
        """Whether the host's containers are on the cluster network.

        A host whose record is missing or unreadable names no network, and nor may one that failed
        to set it up. So only a working agent's word takes a host's subnets away.
        """
        host, document = self._snapshot.hosts[name], self._snapshot.host_assignments.get(name)
        if self._snapshot.format < NETWORK_FORMAT:
            return False
        if host.network:
            return True
        has_subnets = document is not None and document.subnets is not None
        return has_subnets and (not host.reachable or NETWORK_FAULT in host.faults)

    def group_of(self, assignment: Assignment) -> Group | None:
        """None if it needs no address, or if its task is unknown."""
        key = assignment.service, assignment.revision
        if key not in self._groups:
            if not (task := self._snapshot.task_of(assignment)):
                return None
            self._groups[key] = (
                task.group(*split_key(assignment.service)) if task.needs_address else None
            )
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

    def is_in_range(self, subnet: Subnet) -> bool:
        """A subnet of an earlier range keeps its containers, but takes no new one."""
        network = parse_range(self._snapshot.settings.network_range)
        return 0 <= number_of(subnet.cidr) - int(network.network_address) < network.num_addresses

    def cidrs(self) -> Iterable[str]:
        return (subnet.cidr for subnets in self._by_host.values() for subnet in subnets)

    @cached_property
    def pool(self) -> AddressPool:
        pool = AddressPool(self._snapshot.settings.network_range, "subnets")
        pool.mark_taken(self.cidrs())
        pool.mark_taken(self._snapshot.single_addresses())
        return pool

    def count(self, assignments: Collection[Assignment], sign: int) -> None:
        """Told of all copies just before they are placed (1) or removed (-1)."""
        self._least_free -= sign * len(assignments)
        if self._demand:
            self._demand.count(assignments, sign)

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
            self._demand = SubnetDemand(self._ledger, self)
        return self._demand

    @cached_property
    def _by_host(self) -> dict[str, tuple[Subnet, ...]]:
        documents = self._snapshot.host_assignments.items()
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
        reports = (report.assignments.get(serial) for serial in subnet.serials) if report else ()
        running = sum(own is not None and own.phase in ("running", "paused") for own in reports)
        is_adopted = bool(self._snapshot.host_assignments[name].adopted)
        return host is not None and host.reachable, running, is_adopted


class SubnetDemand:
    """How many subnets the ledger's copies need beyond those that their hosts have.

    A subnet counts as held until its host's document is written without it, so nothing is placed
    on the strength of a copy that has yet to stop.
    """

    def __init__(self, ledger: AssignmentView, subnets: SubnetUsage) -> None:
        self._ledger, self._book, self._table = ledger, subnets, ledger.table
        self._held: dict[Group, Counter[int]] = defaultdict(Counter)  # subnets, by row
        self._wanted: dict[Group, Counter[int]] = defaultdict(Counter)  # addresses, by row
        # By group, host, service and index, where a copy follows: how many do, and how many do not.
        self._slots: dict[tuple[Group, str, str, int], tuple[int, int]] = {}
        self._unknown: dict[tuple[str, int], Group | None] = {}  # by host and serial; no task
        # By host and serial. These use no address of the range, and free none when they go.
        self._outside = {
            (host, serial)
            for host in self._table.names
            for subnet in self._book.of(host)
            if not self._book.is_in_range(subnet)
            for serial in subnet.serials
            if serial
        }
        self._lacking = 0
        for host in self._table.names:
            self.hold(host, self._book.of(host), 1)
            self._count(
                sorted(
                    ledger.assignments_on(host), key=lambda assignment: assignment.goal == "follow"
                ),
                1,
            )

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
        for subnet in filter(self._book.is_in_range, subnets):
            self._change(self._held, subnet.group, self._table.row[host], sign)

    def count(self, assignments: Collection[Assignment], sign: int) -> None:
        """Before the ledger has changed. A follower looks for its predecessor in the ledger, so it
        is the first to come and the last to go.
        """
        for follows in (sign > 0, sign < 0):
            self._count(
                (
                    assignment
                    for assignment in assignments
                    if (assignment.goal == "follow") == follows
                ),
                sign,
            )

    def _count(self, assignments: Iterable[Assignment], sign: int) -> None:
        rows, networked = self._table.row, self._book.networked
        for assignment in assignments:
            if networked[row := rows[assignment.host]] and (
                group := self._group_of(assignment, sign)
            ):
                follows = assignment.goal == "follow"
                inherited = (
                    self._inherited(assignment, group, sign) if follows or self._slots else 0
                )
                self._change(self._wanted, group, row, sign - inherited)

    def _inherited(self, assignment: Assignment, group: Group, sign: int) -> int:
        """The change in how many followers will take over their predecessors' addresses."""
        key, follows = (
            (group, assignment.host, assignment.service, assignment.index),
            assignment.goal == "follow",
        )
        if key not in self._slots:
            if not follows:
                return 0
            others = sum(
                (each.service, each.index) == key[2:] and self._group_of(each, 0) == group
                for each in self._ledger.assignments_on(assignment.host)
                if each.goal != "follow"
            )
            self._slots[key] = 0, others
        followers, others = before = self._slots.pop(key)
        after = (followers + sign, others) if follows else (followers, others + sign)
        if after[0]:
            self._slots[key] = after
        return min(after) - min(before)

    def _group_of(self, assignment: Assignment, sign: int) -> Group | None:
        """The same when it goes as when it came, although its task may be known by then."""
        if self._outside and (assignment.host, assignment.serial) in self._outside:
            return None
        if self._unknown and (key := (assignment.host, assignment.serial)) in self._unknown:
            return self._unknown.pop(key) if sign < 0 else self._unknown[key]
        if (
            (group := self._book.group_of(assignment))
            or sign <= 0
            or self._ledger.snapshot.task_of(assignment)
        ):
            return group
        holding = (
            each.group
            for each in self._book.of(assignment.host)
            if assignment.serial in each.serials
        )
        return self._unknown.setdefault((assignment.host, assignment.serial), next(holding, None))

    def _change(self, counts: dict[Group, Counter[int]], group: Group, row: int, by: int) -> None:
        self._lacking -= self._lack(group, row)
        counts[group][row] += by
        if not counts[group][row]:
            del counts[group][row]
        self._lacking += self._lack(group, row)

    def _lack(self, group: Group, row: int) -> int:
        return max(-(-self._wanted[group][row] // SUBNET_SLOTS) - self._held[group][row], 0)
