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
    """The subnets of each host, and the free subnets of the range.

    The hosts' documents are the source of truth, and are read only when first needed. If
    `network_range` changes, make a new ledger.
    """

    def __init__(self, ledger: AssignmentView) -> None:
        self._ledger, self._snapshot = ledger, ledger.snapshot
        self._groups: dict[tuple[str, str], Group | None] = {}  # by service and revision
        self._demand: SubnetDemand | None = None
        self.is_in_use = any(map(self.is_networked, ledger.table.names))
        # This lower bound on the free subnets is cheap to keep. Each subnet in use holds an
        # assignment, or a single address that an earlier range gave out.
        self._min_free = capacity(self._snapshot.settings.network_range, "subnets")
        self._min_free -= len(self._snapshot.endpoints) + len(self._snapshot.peers)

    @cached_property
    def networked(self) -> Mask:
        """The result of `is_networked` for each row."""
        return self._ledger.table.column(lambda host: self.is_networked(host.name)) > 0

    def forget_rows(self) -> None:
        """Drops everything that is stored by row. Call it when the ledger has a new host table."""
        vars(self).pop("networked", None)
        self._demand = None

    def is_networked(self, name: str) -> bool:
        """Returns whether the host's containers are on the cluster network.

        A host names no network if its record is missing or unreadable, and it may name none if it
        failed to set the network up. So a host loses its subnets only when a working agent says
        that it has no network.
        """
        host, document = self._snapshot.hosts[name], self._snapshot.host_assignments.get(name)
        if self._snapshot.format < NETWORK_FORMAT:
            return False
        if host.network:
            return True
        has_subnets = document is not None and document.subnets is not None
        return has_subnets and (not host.reachable or NETWORK_FAULT in host.faults)

    def group_of(self, assignment: Assignment) -> Group | None:
        """Returns the assignment's group, or None if it needs no address or its task is unknown."""
        key = assignment.service, assignment.revision
        if key not in self._groups:
            if not (task := self._snapshot.task_of(assignment)):
                return None
            self._groups[key] = (
                task.group(*split_key(assignment.service)) if task.needs_address else None
            )
        return self._groups[key]

    def of(self, host: str) -> tuple[Subnet, ...]:
        """Returns the host's subnets, except any to which another host has a stronger claim."""
        return self._by_host.get(host, ())

    def set(self, host: str, subnets: tuple[Subnet, ...]) -> None:
        """Sets the host's subnets. The caller takes new ones from `pool`, and releases old ones."""
        if self._demand:
            self._demand.hold(host, self.of(host), -1)
            self._demand.hold(host, subnets, 1)
        self._by_host[host] = subnets

    def is_in_range(self, subnet: Subnet) -> bool:
        """Returns whether the subnet is in the present network range.

        A subnet of an earlier range keeps its containers, but takes no new ones.
        """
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
        """Counts assignments just before the ledger adds (`sign` 1) or removes (-1) them."""
        self._min_free -= sign * len(assignments)
        if self._demand:
            self._demand.count(assignments, sign)

    def has_spare(self, count: int) -> bool:
        """Returns whether `count` subnets are left once every assignment has an address."""
        if count <= self._min_free or not self.is_in_use:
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
            self._resolve_conflicts(by_host)
        return by_host

    def _resolve_conflicts(self, by_host: dict[str, tuple[Subnet, ...]]) -> None:
        """Leaves each subnet with only one host.

        After a restore, a worker's own document may hold a subnet that the store gives to another
        host.
        """
        claims: dict[str, list[tuple[str, Subnet]]] = defaultdict(list)
        for host, subnets in sorted(by_host.items()):
            for subnet in subnets:
                claims[subnet.cidr].append((host, subnet))
        for conflicting in claims.values():
            ranked = sorted(
                conflicting, key=lambda claim: self._claim_strength(*claim), reverse=True
            )
            for host, subnet in ranked[1:]:
                by_host[host] = tuple(each for each in by_host[host] if each is not subnet)

    def _claim_strength(self, name: str, subnet: Subnet) -> tuple[bool, int, bool]:
        """Ranks a host's claim, so that a subnet stays where the most containers depend on it."""
        host, report = self._snapshot.hosts.get(name), self._snapshot.reports.get(name)
        reports = (report.assignments.get(serial) for serial in subnet.serials) if report else ()
        running = sum(
            instance is not None and instance.phase in ("running", "paused") for instance in reports
        )
        is_adopted = bool(self._snapshot.host_assignments[name].adopted)
        return host is not None and host.reachable, running, is_adopted


class SubnetDemand:
    """Counts how many more subnets the ledger's assignments need than their hosts have.

    A subnet counts as held until its host's document is written without it. So no placement relies
    on the address of an instance that has not stopped yet.
    """

    def __init__(self, ledger: AssignmentView, subnets: SubnetUsage) -> None:
        self._ledger, self._subnets, self._table = ledger, subnets, ledger.table
        self._held: dict[Group, Counter[int]] = defaultdict(Counter)  # subnets, by row
        self._wanted: dict[Group, Counter[int]] = defaultdict(Counter)  # addresses, by row
        # For each slot with a follower (an assignment with the goal "follow"), this holds the
        # number of followers and of other assignments. The key is group, host, service and index.
        self._slots: dict[tuple[Group, str, str, int], tuple[int, int]] = {}
        # Holds the groups of assignments whose task was unknown, by host and serial.
        self._groups_without_task: dict[tuple[str, int], Group | None] = {}
        # These assignments, by host and serial, are in subnets of an earlier range. They use no
        # address of the present range, and free none when they are removed.
        self._outside_range = {
            (host, serial)
            for host in self._table.names
            for subnet in self._subnets.of(host)
            if not self._subnets.is_in_range(subnet)
            for serial in subnet.serials
            if serial
        }
        self._missing_subnets = 0
        for host in self._table.names:
            self.hold(host, self._subnets.of(host), 1)
            self._count(
                sorted(
                    ledger.assignments_on(host), key=lambda assignment: assignment.goal == "follow"
                ),
                1,
            )

    @property
    def free_subnets(self) -> int:
        return max(self._subnets.pool.free - self._missing_subnets, 0)

    def free_slots(self, group: Group) -> Vector:
        """Returns how many more addresses the group can have on each host without a new subnet."""
        slots, held, wanted = self._table.zeros(), self._held[group], self._wanted[group]
        # If the range is exhausted, a host may never get the subnets that it lacks.
        is_range_exhausted = self._missing_subnets > self._subnets.pool.free
        for row in held.keys() | wanted.keys():
            subnets = held[row] + (0 if is_range_exhausted else self._missing_on_host(group, row))
            slots[row] = max(subnets * SUBNET_SLOTS - wanted[row], 0)
        return slots

    def hold(self, host: str, subnets: Iterable[Subnet], sign: int) -> None:
        for subnet in filter(self._subnets.is_in_range, subnets):
            self._change(self._held, subnet.group, self._table.row[host], sign)

    def count(self, assignments: Collection[Assignment], sign: int) -> None:
        """Counts assignments before the ledger changes.

        A follower looks for its predecessor in the ledger, so followers are added first and removed
        last.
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
        rows, networked = self._table.row, self._subnets.networked
        for assignment in assignments:
            if networked[row := rows[assignment.host]] and (
                group := self._group_of(assignment, sign)
            ):
                follows = assignment.goal == "follow"
                inherited = (
                    self._count_inherited(assignment, group, sign) if follows or self._slots else 0
                )
                self._change(self._wanted, group, row, sign - inherited)

    def _count_inherited(self, assignment: Assignment, group: Group, sign: int) -> int:
        """Returns the change in how many followers will take over their predecessors' addresses."""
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
        """Returns the assignment's group, or None if it takes no address of the range.

        The answer on removal is the same as when it was added, even if its task has become known
        since.
        """
        if self._outside_range and (assignment.host, assignment.serial) in self._outside_range:
            return None
        if (
            self._groups_without_task
            and (key := (assignment.host, assignment.serial)) in self._groups_without_task
        ):
            return (
                self._groups_without_task.pop(key) if sign < 0 else self._groups_without_task[key]
            )
        if (
            (group := self._subnets.group_of(assignment))
            or sign <= 0
            or self._ledger.snapshot.task_of(assignment)
        ):
            return group
        holding = (
            each.group
            for each in self._subnets.of(assignment.host)
            if assignment.serial in each.serials
        )
        return self._groups_without_task.setdefault(
            (assignment.host, assignment.serial), next(holding, None)
        )

    def _change(self, counts: dict[Group, Counter[int]], group: Group, row: int, by: int) -> None:
        self._missing_subnets -= self._missing_on_host(group, row)
        counts[group][row] += by
        if not counts[group][row]:
            del counts[group][row]
        self._missing_subnets += self._missing_on_host(group, row)

    def _missing_on_host(self, group: Group, row: int) -> int:
        return max(-(-self._wanted[group][row] // SUBNET_SLOTS) - self._held[group][row], 0)
