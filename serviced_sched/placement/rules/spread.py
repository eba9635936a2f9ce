"""The spread rule, which distributes a service evenly over the values of labels.

With several labels, it evens out the zones, for example, and then the racks within each zone.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service, Spread
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    UNLIMITED,
    HostGroups,
    LedgerView,
    Locality,
    Preference,
    Rule,
)
from serviced_sched.placement.table import Mask, Vector


class Level(NamedTuple):
    """One label of a service's `spread`, and how it groups the hosts. Each array is by row."""

    spread: Spread
    group: Vector  # the host's group, numbered from 0
    parent: Vector  # the host's group at the level above
    labelled: Mask


class SpreadRule(Rule):
    name, stage = "spread", "matching"
    applies_during_overlap, ignores_neighbours = False, True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._levels: dict[tuple[Spread, ...], list[Level]] = {}

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if not service.spread or not service.has_hard_spread:
            return None
        hard = [level for level in self.levels(service) if level.spread.max_skew is not None]
        eligible = self.eligible_hosts(service)
        allowed: Mask = np.logical_and.reduce([self._allows(service, h, eligible) for h in hard])
        return UNLIMITED * allowed

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        eligible, host = self.eligible_hosts(service), self.table.names[row]
        hard = (level for level in self.levels(service) if level.spread.max_skew is not None)
        level = next(level for level in hard if not self._allows(service, level, eligible)[row])
        label = level.spread.label
        if not level.labelled[row]:
            return f"{host} has no label {label} to spread over"
        counts = self._counts(service, level)
        count, least = counts[row], self._lowest_counts(counts, level, eligible)[row]
        return (
            f"{host} would give its {label} {count + 1} instances while another has {least}, "
            f"and max_skew is {level.spread.max_skew}"
        )

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a soft spread"

    def is_steady(self, service: Service) -> bool:
        return not service.spread

    def preferences(self, service: Service) -> list[Preference]:
        return [
            Preference(f"spread over {level.spread.label}", self._counts(service, level))
            for level in self.levels(service)
        ]

    def spread_costs(self, service: Service) -> list[Vector]:
        return self.running_costs(service)

    def locality(self, service: Service) -> Locality:
        return "group" if service.spread and service.has_hard_spread else "fixed"

    def related(self, service: Service) -> Collection[str]:
        """Returns no service, because only the service's own instances count."""
        return ()

    def requirement(self, service: Service) -> Hashable:
        return service.spread if service.has_hard_spread else ()

    def host_groups(self, service: Service) -> HostGroups:
        levels, eligible = self.levels(service), self.eligible_hosts(service)
        labelled = np.logical_and.reduce([level.labelled for level in levels])
        return HostGroups(levels[-1].group, eligible, eligible & labelled)

    def host_signature(self, service: Service, *, is_related: bool) -> list[Vector | Mask]:
        if not service.spread:
            return []
        level = self.levels(service)[-1]
        group = level.group if is_related else level.parent
        return [group, level.labelled, self._counts(service, level)]

    def levels(self, service: Service) -> list[Level]:
        """Returns a level for each label of the spread. Hosts that lack a label form one group."""
        if service.spread not in self._levels:
            levels, parent = [], self.table.zeros()
            for spread in service.spread:
                domains = self.table.domains(spread.label)
                paths = parent * len(domains.values) + domains.codes
                group = np.unique(paths, return_inverse=True)[1]
                levels.append(Level(spread, group, parent, domains.codes > 0))
                parent = group
            self._levels[service.spread] = levels
        return self._levels[service.spread]

    def eligible_hosts(self, service: Service) -> Mask:
        """Returns the hosts whose groups count for the skew: those in scope, open and not burst."""
        return self.ledger.scope(service) & self.table.is_open & ~self.table.burst

    def removal_order(
        self,
        service: Service,
        assignments: Sequence[Assignment],
        first: Callable[[Assignment], Any],
    ) -> Iterable[Assignment] | None:
        return (
            self._remove_from_fullest(self.levels(service), assignments, first)
            if service.spread
            else None
        )

    def _remove_from_fullest(
        self,
        levels: list[Level],
        assignments: Sequence[Assignment],
        first: Callable[[Assignment], Any],
    ) -> Iterator[Assignment]:
        """Yields from the fullest group each time, and within it the lowest by `first`."""
        by_path: dict[tuple[int, ...], list[Assignment]] = defaultdict(list)
        sizes: dict[tuple[int, int], int] = defaultdict(int)
        for assignment in sorted(assignments, key=first, reverse=True):
            path = tuple(int(level.group[self.table.row[assignment.host]]) for level in levels)
            by_path[path].append(assignment)
            for group_key in enumerate(path):
                sizes[group_key] += 1
        while by_path:
            path = min(
                by_path, key=lambda p: ([-sizes[n] for n in enumerate(p)], first(by_path[p][-1]))
            )
            yield by_path[path].pop()
            for group_key in enumerate(path):
                sizes[group_key] -= 1
            if not by_path[path]:
                del by_path[path]

    def _counts(self, service: Service, level: Level) -> Vector:
        """Returns for each host how many of the service's instances its group has."""
        counts: Vector = np.bincount(level.group, self.ledger.staying_counts(service.key)).astype(
            np.int64
        )
        return counts[level.group]

    def _lowest_counts(self, counts: Vector, level: Level, eligible: Mask) -> Vector:
        """Returns for each host the lowest count among the groups that share its parent."""
        counted, least = eligible & level.labelled, np.full(len(self.table), UNLIMITED)
        np.minimum.at(least, level.parent[counted], counts[counted])
        return least[level.parent]

    def _allows(self, service: Service, level: Level, eligible: Mask) -> Mask:
        counts = self._counts(service, level)
        skew = counts + 1 - self._lowest_counts(counts, level, eligible)
        even = skew <= (level.spread.max_skew or 0)
        vacated = self.ledger.vacated
        return level.labelled & (even if vacated is None else even | vacated)
