"""Giving each copy a fixed address in one of its host's subnets."""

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
    """Works out the subnets of each document as it is written. Nothing here is an action."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._snapshot, self._book = ledger, ledger.snapshot, ledger.subnets
        documents = self._snapshot.host_assignments.values()
        self.is_needed = self._book.is_in_use or any(d.subnets is not None for d in documents)
        self._unchecked = set(ledger.table.names) if self.is_needed else set()
        self._wanting: set[str] = set()  # hosts with a copy that could not be given an address
        self._joining: set[str] = set()  # hosts with a copy whose service has other networks now
        self._freed: list[str] = []
        self._may_retry = self._has_lost_assignments = False
        self._known_tasks = len(self._snapshot.tasks)

    def with_ingress_claims(self) -> Iterator[Assignment]:
        """The copies on hosts that have turned local, where an ingress port is a fixed port."""
        for host, document in self._snapshot.host_assignments.items() if self.is_needed else ():
            is_known = host in self._snapshot.hosts
            if document.subnets is None or not is_known or self._book.is_networked(host):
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
        for hosts in (self._unchecked, self._wanting, self._joining):
            hosts.discard(name)

    @property
    def is_outdated(self) -> bool:
        """Whether the first host has joined the cluster network, or the last one has left it."""
        return self._book is not self._ledger.subnets

    def notice_service(self, key: str) -> None:
        if not self.is_needed:
            return
        self._may_retry = True  # it may bring the task of a copy that has no address yet
        self._changes.notice(key)
        self._unchecked.update(self._joining)
        if service := self._snapshot.services.get(key):
            assignments = self._ledger.unordered(key)
            self._unchecked.update(c.host for c in assignments if c.revision != service.revision)

    @cached_property
    def _changes(self) -> NetworkChanges:
        return NetworkChanges(self._snapshot, self._ledger.unordered)

    def begin_step(self) -> set[str]:
        """The hosts whose subnets may have to change although their copies have not."""
        due, self._unchecked = self._unchecked, set()
        if self._may_retry or len(self._snapshot.tasks) != self._known_tasks:
            due |= self._wanting
        self._may_retry, self._known_tasks = False, len(self._snapshot.tasks)
        return due

    def end_step(self) -> bool:
        """Subnets come free only now. Otherwise, if a leader failed between two commits of one
        plan, the old document and the new one would both hold them.

        Returns whether that may have made room for an instance.
        """
        if (
            self._has_lost_assignments and self._joining
        ):  # fewer neighbours may let a bridge join more
            self._changes.forget()
            self._unchecked.update(self._joining)
        self._has_lost_assignments = False
        for cidr in self._freed:
            self._book.pool.release(cidr)
        has_freed, self._freed = bool(self._freed), []
        self._may_retry |= has_freed
        return has_freed and self._book.is_nearly_full

    def subnets(self, host: str, assignments: Sequence[Assignment]) -> tuple[Subnet, ...] | None:
        """For the host's next document, which has these copies."""
        before = self._book.of(host)
        self._wanting.discard(host)
        self._joining.discard(host)
        if not self._book.is_networked(host):
            self._keep(host, before, ())
            return None
        addressed = {serial for subnet in before for serial in subnet.serials}
        gone = addressed - {assignment.serial for assignment in assignments} - {0}
        self._has_lost_assignments |= bool(gone)
        # A copy that follows will inherit its predecessor's room, and its address is part of that.
        new = [
            assignment
            for assignment in assignments
            if assignment.serial not in addressed and assignment.goal != "follow"
        ]
        subnets = [_without(subnet, gone) for subnet in before] if gone else list(before)
        if new:
            self._add(host, subnets, new)
        by_serial = {assignment.serial: assignment for assignment in assignments}
        return self._keep(host, before, [self._with_joining(host, s, by_serial) for s in subnets])

    def _with_joining(self, host: str, subnet: Subnet, by_serial: dict[int, Assignment]) -> Subnet:
        assignments = [by_serial[serial] for serial in subnet.serials if serial]
        if wanted := self._changes.wanted_by(subnet.group, assignments):
            self._joining.add(host)
            wanted &= self._changes.open_to(
                subnet.group, [assignment.service for assignment in assignments]
            )
        joining = tuple(sorted(wanted))
        return subnet if joining == subnet.joining else replace(subnet, joining=joining)

    def _keep(
        self, host: str, before: tuple[Subnet, ...], subnets: Sequence[Subnet]
    ) -> tuple[Subnet, ...]:
        after = tuple(subnet for subnet in subnets if any(subnet.serials))
        if after == before:
            return before
        if len(after) < max(len(subnets), len(before)):
            freed = sorted({each.cidr for each in before} - {each.cidr for each in after})
            self._book.pool.mark_taken(freed)  # if it is first made now, it must know of these
            self._freed += freed
        self._book.set(host, after)
        return after

    def _add(self, host: str, subnets: list[Subnet], assignments: Iterable[Assignment]) -> None:
        serials: dict[Group, list[int]] = defaultdict(list)
        for assignment in sorted(assignments, key=lambda assignment: assignment.goal != "run"):
            if group := self._book.group_of(assignment):
                serials[group].append(assignment.serial)
            elif not self._snapshot.task_of(assignment):
                self._wanting.add(host)
        places: dict[Group, list[int]] = defaultdict(list)
        for place, subnet in enumerate(subnets):
            if self._book.is_in_range(subnet):
                places[subnet.group].append(place)
        if (report := self._snapshot.reports.get(host)) and report.network:
            self._book.pool.mark_taken(report.network.foreign_subnets)
        may_grow = NETWORK_FAULT not in self._snapshot.hosts[host].faults
        for group, waiting in serials.items():
            if group in places:
                waiting = _fill(subnets, places[group], waiting)
            for start in range(0, len(waiting), SUBNET_SLOTS):
                # With the serial in the owner's name, a host does not get back what it just freed.
                cidr = self._book.pool.take(f"{host}/{waiting[start]}") if may_grow else None
                if not cidr:
                    self._wanting.add(host)
                    break
                subnets.append(Subnet(cidr, group, tuple(waiting[start : start + SUBNET_SLOTS])))


def _without(subnet: Subnet, gone: set[int]) -> Subnet:
    if gone.isdisjoint(subnet.serials):
        return subnet
    return replace(
        subnet,
        serials=tuple(0 if serial in gone else serial for serial in subnet.serials),
        freed=(*subnet.freed, *(n for n, serial in enumerate(subnet.serials) if serial in gone)),
    )


def _fill(subnets: list[Subnet], places: list[int], serials: list[int]) -> list[int]:
    """Puts serials in the free slots of the subnets at these places, and returns the rest."""
    free = sorted(
        (turn, place, slot) for place in places for turn, slot in _free_slots(subnets[place])
    )
    for serial, (_, place, slot) in zip(serials, free, strict=False):
        subnet = subnets[place]
        subnets[place] = replace(
            subnet,
            serials=(*subnet.serials[:slot], serial, *subnet.serials[slot + 1 :]),
            freed=tuple(each for each in subnet.freed if each != slot),
        )
    return serials[len(free) :]


def _free_slots(subnet: Subnet) -> Iterable[tuple[int, int]]:
    """Each with its turn. Clients may still remember an address, so the last one freed is last."""
    used, freed = subnet.serials, subnet.freed
    for slot in range(SUBNET_SLOTS):
        if slot >= len(used):
            yield -SUBNET_SLOTS - 1, slot
        elif not used[slot]:
            yield (freed.index(slot) - len(freed) if slot in freed else -SUBNET_SLOTS), slot
