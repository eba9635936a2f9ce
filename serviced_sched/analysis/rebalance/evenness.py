"""Measures how unevenly memory and CPU are taken, which is one part of the cluster score.

For each pool and resource, the measure is the standard deviation of the share of each host that is
reserved. An estimate counts as a reservation here.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.host_view import reservations
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.table import HostTable, Mask, Vector

Numbers: TypeAlias = NDArray[np.float64]

RESOURCES = ("memory", "cpu")  # The first axis of every array of sizes, in this order.


def size_of(ledger: Ledger, service: Service) -> Numbers:
    """Returns what one instance counts as: its reservation, or else its estimate."""
    return resources.expected(ledger.expected_size(service)).astype(float)


class Evenness:
    """Measures how unevenly each pool's hosts are reserved, and how a move would change that.

    It keeps each pool's sum and sum of squares, so a change costs the same in a pool of any size.
    """

    def __init__(self, table: HostTable, counted: Mask) -> None:
        self.pools = sorted(table.pools)
        number = {name: position for position, name in enumerate(self.pools)}
        self.pool = table.column(lambda host: number[host.pool])
        self.used, totals = reservations(table)
        self.used += resources.estimated(table)
        totals *= counted
        # The share of each host that one byte or one millicore is.
        self.weight: Numbers = (totals > 0) / np.maximum(totals, 1)
        self.hosts = np.maximum(self._by_pool(totals > 0), 1)
        self.mean_total = self._by_pool(totals) / self.hosts
        # If estimates exceed a whole pool, each host may take its share of the excess.
        lacking = -self._by_pool(resources.expected_free(table) * counted)
        excess = lacking.clip(0, self._by_pool(resources.estimated(table) * counted))
        share = excess / np.maximum(self._by_pool(totals), 1)
        self.excess: Numbers = np.ceil(share[:, self.pool] * totals)
        self.recount()

    def recount(self) -> None:
        shares = self.used * self.weight
        self._sum, self._squares = self._by_pool(shares), self._by_pool(shares**2)

    def add(self, row: int, size: Numbers) -> None:
        before = self.used[:, row] * self.weight[:, row]
        self.used[:, row] += size
        after = self.used[:, row] * self.weight[:, row]
        self._sum[:, self.pool[row]] += after - before
        self._squares[:, self.pool[row]] += after**2 - before**2

    def total(self) -> float:
        return float(_deviation(self._sum, self._squares, self.hosts).sum())

    def offsets(self) -> Numbers:
        """Returns how far each host's reserved share is above the mean of its pool."""
        shares = self.used * self.weight
        means = self._by_pool(shares) / self.hosts
        offsets: Numbers = (shares - means[:, self.pool]) * (self.weight > 0)
        return offsets

    def deviations(self) -> Numbers:
        """Returns each pool's standard deviation, without the running sums' rounding errors."""
        return np.sqrt(self._by_pool(self.offsets() ** 2) / self.hosts)

    def change_from_moves(self, sizes: Numbers, sources: Vector) -> Numbers:
        """Returns the change in the target's pool if each instance moved to each other host."""
        sizes = sizes[:, :, None]
        shares = self.used * self.weight
        arriving = sizes * self.weight[:, None]
        leaving = sizes * self.weight[:, sources, None] * (self.pool[sources, None] == self.pool)
        squares = arriving * (2 * shares[:, None] + arriving)
        squares += leaving * (leaving - 2 * shares[:, sources, None])
        return self._change(self.pool[None], arriving - leaving, squares)

    def change_from_pairs(self, rows: Vector, amounts: Numbers, net: Numbers) -> Numbers:
        """Returns the change that each pair of moves would make. Each move stays within a pool.

        `rows` has the source and target of the first move, and then of the second. `amounts` is
        what each of those four hosts gains by its own move, and `net` is what it gains by both
        moves.
        """
        weight = self.weight.take(rows, 1)
        sums = amounts * weight
        squares = sums * weight * (2 * self.used.take(rows, 1) + net)
        if len(self.pools) == 1:
            return self._change(self.pool[:1], sums.sum(1), squares.sum(1))
        first, second = self.pool[rows[0]], self.pool[rows[2]]
        apart = np.array([[False], [False], [True], [True]]) & (first != second)
        one, other = (
            self._change(pool, (sums * part).sum(1), (squares * part).sum(1))
            for pool, part in ((first, ~apart), (second, apart))
        )
        return one + other

    def _change(self, pools: Vector, sums: Numbers, squares: Numbers) -> Numbers:
        value_sum, square_sum, hosts = (
            a.take(pools, 1) for a in (self._sum, self._squares, self.hosts)
        )
        after = _deviation(value_sum + sums, square_sum + squares, hosts)
        change: Numbers = (after - _deviation(value_sum, square_sum, hosts)).sum(0)
        return change

    def _by_pool(self, values: NDArray[Any]) -> Numbers:
        return np.array([np.bincount(self.pool, row, len(self.pools)) for row in values], float)


def _deviation(sums: Numbers, squares: Numbers, hosts: Numbers) -> Numbers:
    deviation: Numbers = np.sqrt(np.maximum(squares / hosts - (sums / hosts) ** 2, 0))
    return deviation
