"""Giving each copy a fixed address in one of its host's subnets."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.network import NETWORK_FAULT, SUBNET_SLOTS, Group, Subnet
from serviced_sched.model.ports import port_claims
from serviced_sched.placement.ledger import Ledger


class Addressing:
    """Works out the subnets of each document as it is written. Nothing here is an action."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._snapshot, self._book = ledger, ledger.snapshot, ledger.subnets
        documents = self._snapshot.assignments.values()
        self.is_needed = self._book.is_in_use or any(d.subnets is not None for d in documents)
        self._unchecked = set(ledger.table.names) if self.is_needed else set()
        self._wanting: set[str] = set()  # hosts with a copy that could not be given an address
        self._freed: list[str] = []
        self._may_retry = False
        self._inputs = self._snapshot.settings.network_range, len(self._snapshot.tasks)

    def with_ingress_claims(self) -> Iterator[Copy]:
        """The copies on hosts that have turned local, where an ingress port is a fixed port."""
        for host, document in self._snapshot.assignments.items() if self.is_needed else ():
            is_known = host in self._snapshot.hosts
            if document.subnets is None or not is_known or self._book.is_networked(host):
                continue
            for copy in self._ledger.copies_on(host):
                task, held = self._snapshot.task_of(copy), copy.claims or ()
                claims = port_claims(task.ports) if task and copy.goal != "standby" else ()
                if lacking := tuple(claim for claim in claims if claim not in held):
                    yield replace(copy, claims=held + lacking)

    def notice_host(self, name: str) -> None:
        if self.is_needed:
            self._unchecked.add(name)

    def notice_service(self) -> None:
        """It may bring the task of a copy that has no address yet."""
        self._may_retry = True

    def begin_step(self) -> set[str]:
        """The hosts whose subnets may have to change although their copies have not."""
        due, self._unchecked = self._unchecked, set()
        inputs = self._snapshot.settings.network_range, len(self._snapshot.tasks)
        if self._may_retry or inputs != self._inputs:
            due |= self._wanting
        self._may_retry, self._inputs = False, inputs
        return due

    def end_step(self) -> None:
        """Subnets come free only now. Otherwise, if a leader failed between two commits of one
        plan, the old document and the new one would both hold them.
        """
        for cidr in self._freed:
            self._book.pool.release(cidr)
        self._may_retry |= bool(self._freed)
        self._freed.clear()

    def subnets(self, host: str, copies: Sequence[Copy]) -> tuple[Subnet, ...] | None:
        """For the host's next document, which has these copies."""
        before = self._book.of(host)
        self._wanting.discard(host)
        if not self._book.is_networked(host):
            self._keep(host, before, ())
            return None
        addressed = {serial for subnet in before for serial in subnet.serials}
        gone = addressed - {copy.serial for copy in copies} - {0}
        # A copy that follows will inherit its predecessor's room, and its address is part of that.
        new = [copy for copy in copies if copy.serial not in addressed and copy.goal != "follow"]
        subnets = [_without(subnet, gone) for subnet in before] if gone else list(before)
        if new:
            self._add(host, subnets, new)
        return self._keep(host, before, subnets)

    def _keep(
        self, host: str, before: tuple[Subnet, ...], subnets: Sequence[Subnet]
    ) -> tuple[Subnet, ...]:
        after = tuple(subnet for subnet in subnets if any(subnet.serials))
        if after == before:
            return before
        if len(after) < max(len(subnets), len(before)):
            self._freed += sorted({each.cidr for each in before} - {each.cidr for each in after})
        self._book.set(host, after)
        return after

    def _add(self, host: str, subnets: list[Subnet], copies: Iterable[Copy]) -> None:
        serials: dict[Group, list[int]] = defaultdict(list)
        for copy in sorted(copies, key=lambda copy: copy.goal != "run"):
            if group := self._book.group_of(copy):
                serials[group].append(copy.serial)
            elif not self._snapshot.task_of(copy):
                self._wanting.add(host)
        places: dict[Group, list[int]] = defaultdict(list)
        for place, subnet in enumerate(subnets):
            places[subnet.group].append(place)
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
