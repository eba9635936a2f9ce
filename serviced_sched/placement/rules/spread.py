"""Evening a service out over labels: over zones, then over the racks of each zone, and so on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service, Spread
from serviced_sched.placement.rules.interface import UNLIMITED, Preference, Rule
from serviced_sched.placement.table import Mask, Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class Level(NamedTuple):
    """Each vector has a row for each host."""

    spread: Spread
    group: Vector  # numbered from 0
    parent: Vector  # its group at the level above
    labelled: Mask


class SpreadRule(Rule):
    name, stage = "spread", "matching"

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
        self._levels: dict[tuple[Spread, ...], list[Level]] = {}

    def room(self, service: Service) -> Vector | None:
        if not service.spread or not service.has_hard_spread:
            return None
        hard = [level for level in self.levels(service) if level.spread.max_skew is not None]
        eligible = self.eligible(service)
        allowed: Mask = np.logical_and.reduce([self._allows(service, h, eligible) for h in hard])
        return UNLIMITED * allowed

    def refusal(self, service: Service, row: int) -> str:
        eligible, host = self.eligible(service), self.table.names[row]
        hard = (level for level in self.levels(service) if level.spread.max_skew is not None)
        level = next(level for level in hard if not self._allows(service, level, eligible)[row])
        label = level.spread.label
        if not level.labelled[row]:
            return f"{host} has no label {label} to spread over"
        count, least = self._counts(service, level)[row], self._least(service, level, eligible)[row]
        return (
            f"{host} would give its {label} {count + 1} instances while another has {least}, "
            f"and max_skew is {level.spread.max_skew}"
        )

    def fix(self, service: Service, row: int) -> str:
        return "with a soft spread"

    def is_steady(self, service: Service) -> bool:
        return not service.spread

    def preferences(self, service: Service) -> list[Preference]:
        return [
            Preference(f"spread over {level.spread.label}", self._counts(service, level))
            for level in self.levels(service)
        ]

    def levels(self, service: Service) -> list[Level]:
        """Hosts that lack a label form one group."""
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

    def eligible(self, service: Service) -> Mask:
        """The hosts whose groups the skew is measured over. Not the closed ones, or burst."""
        return self.ledger.scope(service) & self.table.is_open & ~self.table.burst

    def thinning(
        self,
        service: Service,
        assignments: Sequence[Assignment],
        first: Callable[[Assignment], Any],
    ) -> Iterator[Assignment]:
        """The order in which to give copies up: from the fullest group, then lowest by `first`."""
        levels = self.levels(service)
        leaves: dict[tuple[int, ...], list[Assignment]] = defaultdict(list)
        sizes: dict[tuple[int, int], int] = defaultdict(int)
        for assignment in sorted(assignments, key=first, reverse=True):
            path = tuple(int(level.group[self.table.row[assignment.host]]) for level in levels)
            leaves[path].append(assignment)
            for place in enumerate(path):
                sizes[place] += 1
        while leaves:
            path = min(
                leaves, key=lambda p: ([-sizes[n] for n in enumerate(p)], first(leaves[p][-1]))
            )
            yield leaves[path].pop()
            for place in enumerate(path):
                sizes[place] -= 1
            if not leaves[path]:
                del leaves[path]

    def _counts(self, service: Service, level: Level) -> Vector:
        counts: Vector = np.bincount(level.group, self.ledger.standing(service.key)).astype(
            np.int64
        )
        return counts[level.group]

    def _least(self, service: Service, level: Level, eligible: Mask) -> Vector:
        """For each host, the lowest count among the groups that share its parent."""
        counted, least = eligible & level.labelled, np.full(len(self.table), UNLIMITED)
        np.minimum.at(least, level.parent[counted], self._counts(service, level)[counted])
        return least[level.parent]

    def _allows(self, service: Service, level: Level, eligible: Mask) -> Mask:
        skew = self._counts(service, level) + 1 - self._least(service, level, eligible)
        even = skew <= (level.spread.max_skew or 0)
        vacated = self.ledger.vacated
        return level.labelled & (even if vacated is None else even | vacated)
