"""A packing problem as arrays, and a packing that a search changes step by step.

An item is an instance, or several that move together. A host is a row of the host table. Amounts
are whole numbers, and are held as floats, which are exact up to 8 PiB.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.placement.table import Mask, Vector

Numbers: TypeAlias = NDArray[np.float64]

NO_HOST = -1


class Checker(Protocol):
    """Asks the rules about the checked items, and keeps those items in a ledger."""

    def allowed(self, item: int) -> Mask:
        """Returns the hosts that would accept the item now, if they had the amounts free."""

    def place(self, item: int, host: int) -> Assignment | None:
        """Adds the item to the ledger, or returns None if a rule refuses it."""

    def count(self, assignments: Sequence[Assignment], sign: int) -> None:
        """Removes assignments that `place` made (`sign` -1), or adds them again (1)."""


@dataclass(frozen=True)
class Problem:
    sizes: Numbers  # by resource and item
    capacity: Numbers  # by resource and host: what the items may take
    in_use: Mask  # the hosts that are in use even without an item
    masks: Mask  # Each row is a set of hosts.
    mask_of: Vector  # for each item, the row of `masks` with the hosts that it may use
    kind: Vector  # Items of one kind have the same size and rules.
    most_per_host: Vector  # No host takes more items of this item's kind.
    is_checked: Mask  # the items for which size and mask are not the whole truth
    home: Vector  # The host where the item runs now, if any. It may always stay there.
    move_cost: Numbers  # of taking the item from its home; an ordinary move costs 1
    is_sticky: Mask  # the items that leave their home only if it is emptied

    @property
    def item_count(self) -> int:
        return len(self.kind)

    @property
    def host_count(self) -> int:
        return len(self.in_use)

    def allowed(self, item: int) -> Mask:
        hosts: Mask = self.masks[self.mask_of[item]].copy()
        if (home := self.home[item]) != NO_HOST:
            hosts[home] = True
        return hosts

    @cached_property
    def usable(self) -> Mask:
        """The hosts that some item may use."""
        hosts: Mask = np.logical_or.reduce(self.masks[np.unique(self.mask_of)])
        hosts[self.home[self.home != NO_HOST]] = True
        return hosts

    @cached_property
    def scale(self) -> Numbers:
        """What one unit of each resource is worth. The scarcest resource counts the most."""
        capacity = self.capacity[:, self.usable]
        typical = capacity.sum(1) / np.maximum((capacity > 0).sum(1), 1)
        demand = self.sizes.sum(1) / np.maximum(typical, 1)
        scale: Numbers = demand / max(demand.sum(), 1e-12) / np.maximum(typical, 1)
        return scale

    @cached_property
    def volume(self) -> Numbers:
        """Each item's size as one number: roughly, the share of a typical host that it takes."""
        volume: Numbers = np.maximum(self.scale @ self.sizes, 1e-9)
        return volume

    @cached_property
    def region(self) -> Vector:
        """Numbers the hosts so that no item may use hosts with different numbers, as with pools."""
        region = np.arange(self.host_count)
        away = (self.home != NO_HOST) & ~self.masks[self.mask_of, self.home]
        for item in (*np.unique(self.mask_of, return_index=True)[1], *np.flatnonzero(away)):
            joined = region[self.allowed(item)]
            if len(joined) and joined.min() < joined.max():
                region[np.isin(region, joined)] = joined.min()
        return region


class Saved(NamedTuple):
    host_of: Vector
    assignments: dict[int, Assignment]


class Packing:
    """Where each item is. Items may be left out, but no host ever has more than fits."""

    def __init__(self, problem: Problem, checker: Checker) -> None:
        self.problem, self.checker = problem, checker
        self.host_of: Vector = np.full(problem.item_count, NO_HOST)
        self.items_on: list[list[int]] = [[] for _ in range(problem.host_count)]
        self.free = problem.capacity.copy()
        self.assignments: dict[int, Assignment] = {}  # of the checked items that have a host
        self.changed: set[int] = set()  # Hosts are added here, for a search that keeps a table.
        # Where each item was at the last `commit`, if it has been moved since.
        self._journal: dict[int, tuple[int, Assignment | None]] = {}

    @property
    def used(self) -> Mask:
        hosts = self.problem.in_use.copy()
        hosts[self.host_of[self.host_of != NO_HOST]] = True
        return hosts

    @property
    def placed(self) -> Vector:
        return np.flatnonzero(self.host_of != NO_HOST)

    @property
    def hosts_used(self) -> int:
        return int(self.used.sum())

    def with_room_for(self, item: int) -> Mask:
        """Returns the hosts of the item's mask that have its size free."""
        problem = self.problem
        hosts: Mask = (self.free >= problem.sizes[:, item, None]).all(0) & problem.allowed(item)
        return hosts

    def put(self, item: int, host: int) -> bool:
        """Puts the item on a host that has room for it, unless a rule refuses."""
        if self.problem.is_checked[item]:
            if (assignment := self.checker.place(item, host)) is None:
                return False
            self.assignments[item] = assignment
        self._add(item, host)
        return True

    def put_unchecked(self, item: int, host: int, assignment: Assignment | None) -> None:
        """Puts the item where it is known to be allowed. A checked item needs its assignment."""
        if assignment and self.problem.is_checked[item]:
            self.assignments[item] = assignment
            self.checker.count([assignment], 1)
        self._add(item, host)

    def take(self, item: int) -> Assignment | None:
        host = int(self.host_of[item])
        self._journal.setdefault(item, (host, self.assignments.get(item)))
        self.host_of[item] = NO_HOST
        self.items_on[host].remove(item)
        self.free[:, host] += self.problem.sizes[:, item]
        self.changed.add(host)
        if assignment := self.assignments.pop(item, None):
            self.checker.count([assignment], -1)
        return assignment

    def change(self, moves: Sequence[tuple[int, int]]) -> bool:
        """Gives each item its new host or NO_HOST. If a rule refuses one, nothing changes."""
        before = [(item, int(self.host_of[item])) for item, _ in moves]
        taken = [(item, host, self.take(item)) for item, host in before if host != NO_HOST]
        if all(host == NO_HOST or self.put(item, host) for item, host in moves):
            return True
        for item, _ in moves:
            if self.host_of[item] != NO_HOST:
                self.take(item)
        for each in taken:
            self.put_unchecked(*each)
        return False

    def commit(self) -> None:
        self._journal = {}

    def roll_back(self) -> None:
        """Undoes all changes since the last `commit`."""
        journal = dict(self._journal)
        for item in journal:
            if self.host_of[item] != NO_HOST:
                self.take(item)
        for item, (host, assignment) in journal.items():
            if host != NO_HOST:
                self.put_unchecked(item, host, assignment)
        self.commit()

    def save(self) -> Saved:
        return Saved(self.host_of.copy(), dict(self.assignments))

    def restore(self, saved: Saved) -> None:
        differs = self.host_of != saved.host_of
        for item, assignment in self.assignments.items():
            differs[item] |= saved.assignments.get(item) is not assignment
        for item in np.flatnonzero(differs & (self.host_of != NO_HOST)).tolist():
            self.take(item)
        for item in np.flatnonzero(differs & (saved.host_of != NO_HOST)).tolist():
            self.put_unchecked(item, int(saved.host_of[item]), saved.assignments.get(item))
        self.commit()

    def clear(self) -> None:
        self.restore(Saved(np.full_like(self.host_of, NO_HOST), {}))

    def _add(self, item: int, host: int) -> None:
        self._journal.setdefault(item, (NO_HOST, None))
        self.host_of[item] = host
        self.items_on[host].append(item)
        self.free[:, host] -= self.problem.sizes[:, item]
        self.changed.add(host)
