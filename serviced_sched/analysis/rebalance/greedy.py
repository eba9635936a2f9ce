"""Searches greedily for moves that even out the load.

The search rates every single move, and makes the best ones first. When no single move helps, it
tries to swap two instances. It stops when neither gains enough to be worth a move.
"""

from collections.abc import Iterator

import numpy as np

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.evenness import Numbers
from serviced_sched.analysis.rebalance.move_matrix import MoveMatrix
from serviced_sched.analysis.rebalance.trial_plan import TrialPlan
from serviced_sched.placement.table import Vector

_MAX_CELLS = 2**15  # The most cells of a matrix that are computed at once.
_MAX_HOSTS_TRIED = 4  # The limit for one instance.
_MAX_SWAP_CANDIDATES = 256  # The candidates are the instances on the hosts furthest from the mean.
_MAX_SWAPS_TRIED = 512
# The share of its price that is given back when a move is reversed. It is below 1, so that the
# search cannot go round in circles.
_REFUND = 0.999


class GreedySearch:
    """Makes single moves and swaps in the trial plan, for as long as any is worth making.

    With `may_move_again`, an instance that has already moved in this plan may move once more.
    """

    def __init__(
        self, plan: TrialPlan, max_moves: int, work_limit: int, *, may_move_again: bool = True
    ) -> None:
        self._plan = plan
        self._max_moves = max_moves
        self._work_limit = work_limit
        self._may_move_again = may_move_again
        self.matrix = MoveMatrix(plan)

    def steps(self) -> Iterator[None]:
        """Yields after each move or swap, and ends when none is left."""
        progress = bool(len(self.matrix))
        while progress and self._plan.may_work(self._work_limit):
            progress = False
            for sweep in (self._make_single_moves, self._make_swaps):
                for _ in sweep():
                    progress = True
                    yield
                if progress:
                    break

    def _make_single_moves(self) -> Iterator[None]:
        matrix, groups = self.matrix, self._group_movable()
        firsts = np.array([g[0] for g in groups], int)
        size = max(1, _MAX_CELLS // matrix.masks.shape[1])
        best = [self._rate_moves(firsts[n : n + size]).min(1) for n in range(0, len(firsts), size)]
        changes = np.concatenate([[], *best]).round(12)
        for position in changes.argsort(kind="stable")[: (changes < 0).sum()]:
            for instance in groups[position]:
                host_changes = self._rate_moves(np.array([instance]))[0].round(12)
                rows = host_changes.argsort(kind="stable")[
                    : min(_MAX_HOSTS_TRIED, (host_changes < 0).sum())
                ]
                if not len(rows) or not self._plan.may_work(self._work_limit):
                    break
                if any(self._try_moves([(instance, row)]) for row in rows):
                    yield
                    break

    def _make_swaps(self) -> Iterator[None]:
        matrix = self.matrix
        firsts = np.array([group[0] for group in self._group_movable()], int)
        distance_from_mean = (
            np.abs(matrix.evenness.offsets()).sum(0).round(9)[matrix.current[firsts]]
        )
        firsts = firsts[np.argsort(-distance_from_mean, kind="stable")[:_MAX_SWAP_CANDIDATES]]
        left, right = (firsts[side] for side in np.triu_indices(len(firsts), 1))
        changes = self._rate_swaps(left, right).round(12)
        for n in changes.argsort(kind="stable")[: min(_MAX_SWAPS_TRIED, (changes < 0).sum())]:
            swap = [(left[n], matrix.current[right[n]]), (right[n], matrix.current[left[n]])]
            still_helps = self._rate_swaps(left[n : n + 1], right[n : n + 1])[0] < 0
            if still_helps and (self._try_moves(swap) or self._try_moves(swap[::-1])):
                yield

    def _group_movable(self) -> list[list[int]]:
        """Returns the instances that may still move, in groups that the matrix treats alike."""
        matrix, groups = self.matrix, dict[tuple[float, ...], list[int]]()
        has_spare = len(self._plan.moved) + matrix.counts <= self._max_moves
        affordable = np.flatnonzero(
            np.where(matrix.current != matrix.original, self._may_move_again, has_spare)
        )
        traits = np.array(
            [*matrix.sizes, matrix.price, matrix.mask_of, matrix.current, matrix.original]
        )[:, affordable]
        for instance, key in zip(affordable.tolist(), traits.T.tolist(), strict=True):
            groups.setdefault(tuple(key), []).append(instance)
        return list(groups.values())

    def _rate_moves(self, instances: Vector) -> Numbers:
        rows = np.arange(self.matrix.masks.shape[1])
        self._plan.scorecard.work += (
            work_units.ARRAY_OPERATION + len(instances) * len(rows) // work_units.CELLS_PER_UNIT
        )
        return self.matrix.rate_moves(instances) + self._price(instances[:, None], rows)

    def _rate_swaps(self, ones: Vector, others: Vector) -> Numbers:
        self._plan.scorecard.work += (
            work_units.ARRAY_OPERATION + 8 * len(ones) // work_units.CELLS_PER_UNIT
        )
        to, back = self.matrix.current[others], self.matrix.current[ones]
        prices = np.where(to == back, np.inf, self._price(ones, to) + self._price(others, back))
        return self.matrix.rate_pairs(ones, to, others, back) + prices

    def _price(self, instances: Vector, rows: Vector) -> Numbers:
        """Returns the gain that each move must exceed. It is negative for a move back."""
        return self.matrix.price[instances] * np.where(
            rows == self.matrix.original[instances], -_REFUND, 1
        )

    def _try_moves(self, wanted: list[tuple[int, int]]) -> bool:
        """Makes all of these (instance, host row) moves or none, and returns whether it did."""
        plan, matrix, before = self._plan, self.matrix, len(self._plan.steps)
        moves = [(matrix.slots[instance], plan.table.names[row]) for instance, row in wanted]
        away = sum(
            ((host != plan.original[s].host) - (s in plan.moved)) * len(plan.members(s))
            for s, host in moves
        )
        repeats = not self._may_move_again and any(slot in plan.moved for slot, _ in moves)
        if (
            repeats
            or len(plan.moved) + away > self._max_moves
            or not plan.may_work(self._work_limit)
        ):
            return False
        if not all(plan.move_without_penalty(*move) for move in moves):
            plan.undo(before)
            return False
        matrix.place(*np.array(wanted).T)
        return True
