"""Gives each assignment a fixed address in one of its host's subnets."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.network import NETWORK_FAULT, SUBNET_SLOTS, Group, Subnet
from serviced_sched.model.ports import port_claims
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.network.changes import NetworkChanges


class Addressing:
    """Works out the subnets of each host's document as it is written. It records no actions."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._snapshot, self._usage = ledger, ledger.snapshot, ledger.subnets
        documents = self._snapshot.host_assignments.values()
        self.is_needed = self._usage.is_in_use or any(d.subnets is not None for d in documents)
        self._unchecked = set(ledger.table.names) if self.is_needed else set()
        # These hosts have an assignment that could not be given an address.
        self._lacking_address: set[str] = set()
        # These hosts have an assignment whose service has moved to other networks.
        self._joining: set[str] = set()
        self._freed: list[str] = []
        self._may_retry = self._has_removed_assignments = False
        self._known_tasks = len(self._snapshot.tasks)

    def with_ingress_claims(self) -> Iterator[Assignment]:
        """Yields the assignments that lack a claim on an ingress port, with that claim added.

        They are on hosts that have gone back to local bridges, where an ingress port is a fixed
        port.
        """
        if not self.is_needed:
            return
        for host, document in self._snapshot.host_assignments.items():
            is_known = host in self._snapshot.hosts
            if document.subnets is None or not is_known or self._usage.is_networked(host):
                continue
            for assignment in self._ledger.assignments_on(host):
                task, held = self._snapshot.task_of(assignment), assignment.claims or ()
                claims = port_claims(task.ports) if task and assignment.goal != "standby" else ()
                if lacking := tuple(claim for claim in claims if claim not in held):
                    yield replace(assignment, claims=held + lacking)

    def notice_host(self, name: str) -> None:
        if self.is_needed:
            self._unchecked.add(name)

    def forget_host(self, name: str) -> None:
        for hosts in (self._unchecked, self._lacking_address, self._joining):
            hosts.discard(name)

    @property
    def is_outdated(self) -> bool:
        """Whether the first host has joined the cluster network, or the last one has left it."""
        return self._usage is not self._ledger.subnets

    def notice_service(self, key: str) -> None:
        if not self.is_needed:
            return
        # The change may bring the task of an assignment that has no address yet.
        self._may_retry = True
        self._changes.notice_service(key)
        self._unchecked.update(self._joining)
        if service := self._snapshot.services.get(key):
            assignments = self._ledger.unordered_assignments(key)
            self._unchecked.update(
                each.host for each in assignments if each.revision != service.revision
            )

    @cached_property
    def _changes(self) -> NetworkChanges:
        return NetworkChanges(self._snapshot, self._ledger.unordered_assignments)

    def begin_step(self) -> set[str]:
        """Returns the hosts whose subnets may need a change even if their assignments do not."""
        due, self._unchecked = self._unchecked, set()
        if self._may_retry or len(self._snapshot.tasks) != self._known_tasks:
            due |= self._lacking_address
        self._may_retry, self._known_tasks = False, len(self._snapshot.tasks)
        return due

    def end_step(self) -> bool:
        """Releases the freed subnets, and returns whether that may have made room for an instance.

        A subnet is not released earlier, because a leader may fail between two commits of one plan.
        One host's old document and another host's new document would then both hold it.
        """
        # With fewer containers on it, a bridge may be allowed to join more networks.
        if self._has_removed_assignments and self._joining:
            self._changes.clear_cache()
            self._unchecked.update(self._joining)
        self._has_removed_assignments = False
        for cidr in self._freed:
            self._usage.pool.release(cidr)
        has_freed, self._freed = bool(self._freed), []
        self._may_retry |= has_freed
        return has_freed and self._usage.is_nearly_full

    def subnets(self, host: str, assignments: Sequence[Assignment]) -> tuple[Subnet, ...] | None:
        """Returns the subnets for the host's next document, which has these assignments."""
        before = self._usage.of(host)
        self._lacking_address.discard(host)
        self._joining.discard(host)
        if not self._usage.is_networked(host):
            self._record_subnets(host, before, ())
            return None
        addressed = {serial for subnet in before for serial in subnet.serials}
        gone = addressed - {assignment.serial for assignment in assignments} - {0}
        self._has_removed_assignments |= bool(gone)
        # An assignment with the goal `follow` gets no address yet, because it inherits its
        # predecessor's room, which includes an address.
        new = [
            each for each in assignments if each.serial not in addressed and each.goal != "follow"
        ]
        subnets = [_free_addresses_of(subnet, gone) for subnet in before] if gone else list(before)
        if new:
            self._allocate(host, subnets, new)
        by_serial = {assignment.serial: assignment for assignment in assignments}
        return self._record_subnets(
            host, before, [self._with_joining(host, s, by_serial) for s in subnets]
        )

    def _with_joining(self, host: str, subnet: Subnet, by_serial: dict[int, Assignment]) -> Subnet:
        """Returns the subnet with the extra networks that its bridge joins during an update."""
        assignments = [by_serial[serial] for serial in subnet.serials if serial]
        if wanted := self._changes.wanted_networks(subnet.group, assignments):
            self._joining.add(host)
            wanted &= self._changes.allowed_networks(
                subnet.group, [assignment.service for assignment in assignments]
            )
        joining = tuple(sorted(wanted))
        return subnet if joining == subnet.joining else replace(subnet, joining=joining)

    def _record_subnets(
        self, host: str, before: tuple[Subnet, ...], subnets: Sequence[Subnet]
    ) -> tuple[Subnet, ...]:
        """Records the host's subnets that are not empty, and returns them."""
        after = tuple(subnet for subnet in subnets if any(subnet.serials))
        if after == before:
            return before
        if len(after) < max(len(subnets), len(before)):
            freed = sorted({each.cidr for each in before} - {each.cidr for each in after})
            # The pool is built on first use. If that is now, it must still know of these subnets.
            self._usage.pool.mark_taken(freed)
            self._freed += freed
        self._usage.set(host, after)
        return after

    def _allocate(
        self, host: str, subnets: list[Subnet], assignments: Iterable[Assignment]
    ) -> None:
        """Gives these assignments addresses, and adds to `subnets` when the others are full."""
        serials: dict[Group, list[int]] = defaultdict(list)
        for assignment in sorted(assignments, key=lambda assignment: assignment.goal != "run"):
            if group := self._usage.group_of(assignment):
                serials[group].append(assignment.serial)
            elif not self._snapshot.task_of(assignment):
                self._lacking_address.add(host)
        positions: dict[Group, list[int]] = defaultdict(list)
        for position, subnet in enumerate(subnets):
            if self._usage.is_in_range(subnet):
                positions[subnet.group].append(position)
        if (report := self._snapshot.reports.get(host)) and report.network:
            self._usage.pool.mark_taken(report.network.foreign_subnets)
        may_grow = NETWORK_FAULT not in self._snapshot.hosts[host].faults
        for group, waiting in serials.items():
            if group in positions:
                waiting = _fill_subnets(subnets, positions[group], waiting)
            for start in range(0, len(waiting), SUBNET_SLOTS):
                # With the serial in the owner's name, a host does not get back what it just freed.
                cidr = self._usage.pool.take(f"{host}/{waiting[start]}") if may_grow else None
                if not cidr:
                    self._lacking_address.add(host)
                    break
                subnets.append(Subnet(cidr, group, tuple(waiting[start : start + SUBNET_SLOTS])))


def _free_addresses_of(subnet: Subnet, gone: set[int]) -> Subnet:
    if gone.isdisjoint(subnet.serials):
        return subnet
    return replace(
        subnet,
        serials=tuple(0 if serial in gone else serial for serial in subnet.serials),
        freed=(*subnet.freed, *(n for n, serial in enumerate(subnet.serials) if serial in gone)),
    )


def _fill_subnets(subnets: list[Subnet], positions: list[int], serials: list[int]) -> list[int]:
    """Puts serials in the free addresses of the subnets at these positions. Returns the rest."""
    free = sorted(
        (rank, position, offset)
        for position in positions
        for rank, offset in _free_offsets(subnets[position])
    )
    for serial, (_, position, offset) in zip(serials, free, strict=False):
        subnet = subnets[position]
        subnets[position] = replace(
            subnet,
            serials=(*subnet.serials[:offset], serial, *subnet.serials[offset + 1 :]),
            freed=tuple(each for each in subnet.freed if each != offset),
        )
    return serials[len(free) :]


def _free_offsets(subnet: Subnet) -> Iterable[tuple[int, int]]:
    """Yields a sort key and an offset for each free address of the subnet.

    Clients may still remember an address, so the one that was freed last is reused last.
    """
    used, freed = subnet.serials, subnet.freed
    for offset in range(SUBNET_SLOTS):
        if offset >= len(used):
            yield -SUBNET_SLOTS - 1, offset
        elif not used[offset]:
            yield (freed.index(offset) - len(freed) if offset in freed else -SUBNET_SLOTS), offset
