"""Finds room for items that have no host, by exchanging them with items that have one.

The items without a host are the pool. Each step puts a few of them on one host, and takes as much
off that host as is needed. Every item has a weight, and the step that leaves the least weight in
the pool is made. An item gains weight while it waits, so the awkward items end up on hosts, and the
pool is left with items that fit in the gaps. An item may not go straight back to the host it left.
"""

from functools import cache
from itertools import chain, combinations, islice
from random import Random

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.problem import NO_HOST, Numbers, Packing
from serviced_sched.placement.table import Mask, Vector

_MAX_OFFERED = 5  # A step considers this many items of the pool.
_MAX_OFFERS = 16  # It rates this many subsets of them.
_MAX_REMOVALS = 48  # It rates this many subsets of each host's items.
_MAX_CELLS = 3000  # It rates this many of those subsets in all, and so not always every host.
# These two are shares of the mean item's volume.
_WEIGHT_GAIN = 0.01  # for each step in the pool
_HOME_BONUS = 0.05  # for an item that is where it runs now
_TABU_STEPS = range(2, 7)
_IGNORE_RULES_SHARE = 0.15
_MAX_DIRECT_ROUNDS = 3
_FORBIDDEN = 1e15


class ExchangeSearch:
    def __init__(self, packing: Packing, budget: Budget, random: Random) -> None:
        self._packing, self._budget, self._random = packing, budget, random
        self._problem = problem = packing.problem
        self._mean_volume = float(problem.volume.mean())
        self._weight = problem.volume.copy()
        self._home_bonus = _HOME_BONUS * self._mean_volume
        self._has_homes = bool((problem.home != NO_HOST).any())
        # The rows of `_values` are the sizes, and then a number that tells the kinds apart.
        marks = np.random.default_rng(0).integers(1, 2**40, problem.kind.max() + 1)
        self._values = np.vstack([problem.sizes, marks[problem.kind]])
        self._has_twins = len(np.unique(problem.kind)) < problem.item_count
        self.steps = 0
        self._tabu: dict[int, dict[int, float]] = {}  # by item and host, the step at which it ends
        # The table has a column for each open host, and a row for each subset of its items.
        self._hosts: Vector = np.zeros(0, np.int64)
        self._column: Vector = np.full(problem.host_count, NO_HOST)
        self._open: Mask = np.zeros(problem.host_count, bool)
        self._room: Numbers = np.zeros((0, 0, 0))  # by resource: what removing the subset leaves
        self._loss: Numbers = np.zeros((0, 0))  # the subset's weight

    def forbid(self, item: int, host: int, steps: float) -> None:
        self._tabu.setdefault(item, {})[host] = self.steps + steps

    def forget(self) -> None:
        """Resets the weights, and what is forbidden. Call it while the pool is empty."""
        changed = self._packing.host_of[self._weight != self._problem.volume]
        self._packing.changed.update(changed[changed != NO_HOST].tolist())
        self._weight = self._problem.volume.copy()
        self._tabu.clear()

    def place(self, pool: list[int], hosts: Mask, steps: int) -> bool:
        """Tries to put the whole pool on these hosts. `pool` is left with the items that wait."""
        pool.sort(key=lambda item: -self._weight[item])
        for _ in range(_MAX_DIRECT_ROUNDS):
            before = len(pool)
            pool[:] = [item for item in pool if not self._place_directly(item, hosts)]
            # One placement may make a rule allow another.
            if len(pool) == before or not self._problem.is_checked[pool].any():
                break
        if pool and steps > 0 and hosts.any() and not self._budget.is_spent:
            self._open_hosts(hosts)
            end = self.steps + steps
            while pool and self.steps < end and not self._budget.is_spent:
                self._step(pool)
        return not pool

    def _place_directly(self, item: int, hosts: Mask) -> bool:
        """Puts the item on the fullest host that has room for it."""
        packing = self._packing
        self._budget.spend(3 + len(hosts) / 500)
        fitting = packing.with_room_for(item) & hosts
        fitting[self._tabu_hosts(item)] = False
        if fitting.any() and self._problem.is_checked[item]:
            fitting &= packing.checker.allowed(item)
        if not fitting.any():
            return False
        room = np.where(fitting, self._problem.scale @ packing.free, np.inf)
        return packing.put(item, int(room.argmin()))

    def _tabu_hosts(self, item: int) -> list[int]:
        if not (tabu := self._tabu.get(item)):
            return []
        self._tabu[item] = tabu = {host: end for host, end in tabu.items() if end > self.steps}
        return list(tabu)

    def _open_hosts(self, hosts: Mask) -> None:
        """Makes the table cover these hosts. It is built anew only if it has to be."""
        rows = np.flatnonzero(hosts).tolist()
        if (self._column[rows] == NO_HOST).any() or len(rows) < 0.9 * len(self._hosts):
            self._random.shuffle(rows)
            self._hosts = np.array(rows)
            self._column[:] = NO_HOST
            self._column[rows] = range(len(rows))
            counts = [len(self._packing.items_on[host]) for host in rows]
            most = int(np.ceil(np.quantile(counts, 0.8)))
            height = min(max(2 + most * (most + 1) // 2, 8), _MAX_REMOVALS)
            self._room = np.zeros((len(self._values), height, len(rows)))
            self._loss = np.zeros((height, len(rows)))
            self._packing.changed.update(rows)
        self._packing.changed.update(np.flatnonzero(hosts != self._open).tolist())
        self._open = hosts.copy()

    def _refresh(self, host: int) -> None:
        if (column := self._column[host]) == NO_HOST:
            return
        self._budget.spend(2)
        if not self._open[host]:
            self._loss[:, column] = _FORBIDDEN
            return
        items = self._packing.items_on[host]
        if len(items) > 3:  # Not every subset has a row, so they take turns.
            self._random.shuffle(items)
        subsets = _subsets(len(items), len(self._loss))
        room = self._values.take(items, 1) @ subsets
        room[:-1] += self._packing.free[:, host, None]
        self._room[:, :, column] = room
        weights = self._weight.take(items)
        if self._has_homes:
            bonus = np.where(self._problem.is_sticky[items], _FORBIDDEN, self._home_bonus)
            weights += bonus * (self._problem.home[items] == host)
        self._loss[:, column] = weights @ subsets

    def _step(self, pool: list[int]) -> None:
        packing, random = self._packing, self._random
        self.steps += 1
        while packing.changed:
            self._refresh(packing.changed.pop())
        offered = pool if len(pool) <= _MAX_OFFERED else random.sample(pool, _MAX_OFFERED)
        offers = _subsets(len(offered), min(2 ** len(offered), _MAX_OFFERS))[:, 1:]
        width = min(_MAX_CELLS // len(self._loss), len(self._hosts))
        # Columns at the ends of the table must get their turn as often as the others.
        first = random.randrange(1 - width, len(self._hosts))
        first = min(max(first, 0), len(self._hosts) - width)
        window = slice(first, first + width)
        room, loss, hosts = self._room[:, :, window], self._loss[:, window], self._hosts[window]

        wanted = (self._values.take(offered, 1) @ offers)[:, :, None, None]
        fits = wanted[0] <= room[0]
        for resource in range(1, len(room) - 1):
            fits &= wanted[resource] <= room[resource]
        if self._has_twins:  # An exchange of equal items would change nothing.
            fits &= wanted[-1] != room[-1]
        losses = np.where(fits, loss, _FORBIDDEN)
        gains = offers.T @ self._rate_hosts(offered, hosts) - losses.min(1)
        self._budget.spend(8 + fits.size * (2 + len(room)) / 15_000)

        offer, column = divmod(int(gains.argmax()), width)
        if gains[offer, column] > -_FORBIDDEN / 2:
            host, removal = int(hosts[column]), int(losses[offer, :, column].argmin())
            own = packing.items_on[host]
            removed = _members(own, _subsets(len(own), len(loss))[:, removal])
            self._exchange(pool, _members(offered, offers[:, offer]), removed, host)
        for item in pool if len(pool) <= _MAX_OFFERED else set(offered).intersection(pool):
            self._weight[item] += _WEIGHT_GAIN * self._mean_volume * (0.5 + random.random())

    def _rate_hosts(self, items: list[int], hosts: Vector) -> Numbers:
        """Returns what is gained by putting each item on each of these hosts."""
        problem = self._problem
        allowed = problem.masks.take(problem.mask_of[items], 0)
        for position, item in enumerate(items):
            if (home := problem.home[item]) != NO_HOST:
                allowed[position, home] = True
            # A host that a rule refuses now may accept the item in exchange for another, so such
            # hosts are tried now and then.
            if problem.is_checked[item] and self._random.random() > _IGNORE_RULES_SHARE:
                allowed[position] &= self._packing.checker.allowed(item)
            for host in self._tabu_hosts(item):
                allowed[position, host] = False
        gains = np.where(allowed.take(hosts, 1), self._weight[items, None], -_FORBIDDEN)
        if self._has_homes:
            gains += (problem.home[items, None] == hosts) * self._home_bonus
        return gains

    def _exchange(self, pool: list[int], added: list[int], removed: list[int], host: int) -> None:
        moves = [(item, NO_HOST) for item in removed] + [(item, host) for item in added]
        if is_made := self._packing.change(moves):
            pool[:] = [item for item in pool if item not in added] + removed
        for item in removed if is_made else added:
            self.forbid(item, host, self._random.choice(_TABU_STEPS))


def _members(items: list[int], subset: Numbers) -> list[int]:
    return [item for item, is_member in zip(items, subset.tolist(), strict=True) if is_member]


@cache
def _subsets(size: int, count: int) -> Numbers:
    """Returns `count` subsets of `size` items, as columns of zeros and ones.

    The empty set comes first, and then the smallest sets. If there are too many, the last few are
    ever larger, up to the whole set, so that a large item can take the place of many small ones.
    """
    by_size = (combinations(range(size), members) for members in range(size + 1))
    found = list(islice(chain.from_iterable(by_size), count))
    if count < 2**size:
        lengths = sorted({size, *(n for n in (3, 4, 6, 9, 14, 24, 48) if n < size - 1)})
        lengths = lengths[-max(count // 6, 1) :]
        found[-len(lengths) :] = [tuple(range(size - length, size)) for length in lengths]
    subsets = np.zeros((size, count))
    for column, members in enumerate(found):
        subsets[list(members), column] = 1
    return subsets
