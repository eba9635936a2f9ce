"""The moves that turn the present placement into a packing: their order, and how to save some.

An item moves at most once, and needs room on its new host at that time. So a packing is out of
reach if some items wait for each other's room.
"""

from collections import defaultdict

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.problem import Packing
from serviced_sched.placement.table import Mask, Vector

_MAX_PARTNERS = 3


class Moves:
    """Every item must have a home and a host. `counts` has the instances in each item."""

    def __init__(self, packing: Packing, counts: Vector, max_moves: int, budget: Budget) -> None:
        self._packing, self._budget = packing, budget
        self._problem = problem = packing.problem
        self._counts, self._max_moves = counts, max_moves
        self._first_free = problem.capacity.copy()
        for free, sizes in zip(self._first_free, problem.sizes, strict=True):
            np.subtract.at(free, problem.home, sizes)

    def fewest_hosts(self) -> int:
        """Returns a number of hosts that the limit on moves does not let a packing go below."""
        problem = self._problem
        residents = np.bincount(problem.home, self._counts, problem.host_count)
        smallest_first = np.sort(residents[(residents > 0) & ~problem.in_use])
        return int(problem.in_use.sum() + (smallest_first.cumsum() > self._max_moves).sum())

    def review(self) -> list[int] | None:
        """The `Review` for a search. It returns an item of each deadlock."""
        host_of = self._packing.host_of
        if self._is_reachable(host_of):
            return []
        self._exchange_hosts(keep_reachable=False)
        if not self._is_within_limits(host_of):
            self._send_home(keep_reachable=False)
        return self._simulate(host_of)[1] if self._is_within_limits(host_of) else None

    def save_moves(self) -> None:
        """Changes a reachable packing so that it needs fewer moves, or cheaper ones."""
        while self._exchange_hosts(keep_reachable=True) + self._send_home(keep_reachable=True):
            pass

    def in_order(self) -> list[int]:
        """Returns the items that move. Those of emptied hosts go last, as none waits for them."""
        host_of, home = self._packing.host_of, self._problem.home
        last = np.flatnonzero(~self._used(host_of)[home])
        return [*self._simulate(host_of)[0], *last[np.argsort(home[last], kind="stable")].tolist()]

    def _used(self, host_of: Vector) -> Mask:
        used = self._problem.in_use.copy()
        used[host_of] = True
        return used

    def _is_reachable(self, host_of: Vector) -> bool:
        return self._is_within_limits(host_of) and not self._simulate(host_of)[1]

    def _is_within_limits(self, host_of: Vector) -> bool:
        problem = self._problem
        self._budget.spend(3 + problem.item_count / 500)
        moved = host_of != problem.home
        leaves_in_vain = moved & problem.is_sticky & self._used(host_of)[problem.home]
        return self._counts @ moved <= self._max_moves and not leaves_in_vain.any()

    def _simulate(self, host_of: Vector) -> tuple[list[int], list[int]]:
        """Makes the moves between hosts that stay in use, each as soon as it fits.

        Returns their order, and the items that had to be taken away to end a deadlock.
        """
        problem = self._problem
        movers = np.flatnonzero((host_of != problem.home) & self._used(host_of)[problem.home])
        self._budget.spend(4 + len(movers) / 3 + problem.host_count / 50)
        movers = movers[np.argsort(problem.volume[movers], kind="stable")]
        # From here on, a mover is a position in these lists, so a lower one is smaller.
        sizes, free = problem.sizes[:, movers].T.tolist(), self._first_free.T.tolist()
        sources, targets = problem.home[movers].tolist(), host_of[movers].tolist()
        arriving, leaving = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for mover, (source, target) in enumerate(zip(sources, targets, strict=True)):
            arriving[target].append(mover)
            leaving[source].append(mover)
        order, taken_away, to_visit = list[int](), list[int](), list(arriving)

        def leave(mover: int) -> None:
            arriving[targets[mover]].remove(mover)
            leaving[source := sources[mover]].remove(mover)
            free[source] = [a + b for a, b in zip(free[source], sizes[mover], strict=True)]
            to_visit.append(source)

        while True:
            while to_visit:
                host = to_visit.pop()
                for mover in arriving[host][::-1]:
                    left = [a - b for a, b in zip(free[host], sizes[mover], strict=True)]
                    if min(left) >= 0:
                        free[host] = left
                        order.append(mover)
                        leave(mover)
            if len(order) + len(taken_away) == len(movers):
                return movers[order].tolist(), movers[taken_away].tolist()
            # Each mover that is left waits for another to leave its target, so there is a cycle.
            mover, path = next(waiting[0] for waiting in arriving.values() if waiting), list[int]()
            while mover not in path:
                path.append(mover)
                mover = leaving[targets[mover]][0]
            taken_away.append(min(path[path.index(mover) :]))
            leave(taken_away[-1])

    def _try(self, changes: list[tuple[int, int]], keep_reachable: bool) -> bool:
        self._budget.spend(2 * len(changes))
        if not all(self._problem.allowed(item)[host] for item, host in changes):
            return False
        if keep_reachable:
            host_of = self._packing.host_of.copy()
            for item, host in changes:
                host_of[item] = host
            if not self._is_reachable(host_of):
                return False
        return self._packing.change(changes)

    def _exchange_hosts(self, *, keep_reachable: bool) -> int:
        """Lets hosts exchange all their items where more are then at home. Returns how often."""
        packing, problem, made = self._packing, self._problem, 0
        home, cost = problem.home.tolist(), problem.move_cost.tolist()

        def gain(source: int, target: int) -> float:
            items = packing.items_on[source]
            return sum(cost[i] * ((home[i] == target) - (home[i] == source)) for i in items)

        def can_take(source: int, target: int) -> bool:
            load = problem.capacity[:, source] - packing.free[:, source]
            return bool((load <= problem.capacity[:, target]).all())

        for host in np.flatnonzero(packing.used).tolist():
            if self._budget.is_spent:
                break
            homes = {home[item] for item in packing.items_on[host]} - {host}
            self._budget.spend(0.2 + len(homes) * len(packing.items_on[host]) / 15)
            gains = ((gain(host, other) + gain(other, host), other) for other in homes)
            for _, other in sorted((each for each in gains if each[0] > 1e-6), reverse=True):
                is_used = problem.in_use[other] or packing.items_on[other]
                changes = [(item, other) for item in packing.items_on[host]]
                changes += ((item, host) for item in packing.items_on[other])
                if (
                    (is_used or not problem.in_use[host])
                    and can_take(host, other)
                    and can_take(other, host)
                    and self._try(changes, keep_reachable)
                ):
                    made += 1
                    break
        return made

    def _send_home(self, *, keep_reachable: bool) -> int:
        """Returns items to homes that stay in use. One that has moved there may make way."""
        packing, problem, made = self._packing, self._problem, 0
        away = (packing.host_of != problem.home) & packing.used[problem.home]
        for item in np.flatnonzero(away).tolist():
            home = int(problem.home[item])
            if self._budget.is_spent:
                break
            if packing.host_of[item] != home and (problem.in_use[home] or packing.items_on[home]):
                made += any(self._try(each, keep_reachable) for each in self._ways_home(item, home))
        return made

    def _ways_home(self, item: int, home: int) -> list[list[tuple[int, int]]]:
        packing, problem = self._packing, self._problem
        lacking = problem.sizes[:, item] - packing.free[:, home]
        if (lacking <= 0).all():
            return [[(item, home)]]
        self._budget.spend(3 + (problem.item_count + problem.host_count) / 300)
        free, others, ways = packing.free.copy(), packing.used, list[list[tuple[int, int]]]()
        free[:, packing.host_of[item]] += problem.sizes[:, item]
        others[home] = False
        for partner in packing.items_on[home]:
            size = problem.sizes[:, partner]
            if len(ways) < _MAX_PARTNERS and problem.home[partner] != home and all(size >= lacking):
                self._budget.spend(2 + problem.host_count / 300)
                hosts = others & (free >= size[:, None]).all(0) & problem.allowed(partner)
                own = int(problem.home[partner])
                if hosts.any():
                    ways.append(
                        [(item, home), (partner, own if hosts[own] else int(hosts.argmax()))]
                    )
        return ways
