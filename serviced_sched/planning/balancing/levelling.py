"""Single moves and swaps that even out the load, for as long as any is worth making."""

from collections.abc import Iterator

import numpy as np

from serviced_sched.placement.table import Vector
from serviced_sched.planning.balancing import work
from serviced_sched.planning.balancing.board import Board
from serviced_sched.planning.balancing.draft import Draft
from serviced_sched.planning.balancing.evenness import Numbers

_CELLS = 2**15  # of a matrix that is worked out at once
_MAX_TRIED = 4  # hosts for one instance
_MAX_SWAPPERS = 256  # those on the hosts furthest from the mean
_MAX_SWAPS_TRIED = 512
_REFUND = 0.999  # of its price for a move that is dropped; less than all, so that nothing cycles


class Leveller:
    """Every step is made in the draft. With `again`, what has moved already may move on."""

    def __init__(self, draft: Draft, budget: int, work_limit: int, *, again: bool = True) -> None:
        self._draft, self._budget, self._work_limit, self._again = draft, budget, work_limit, again
        self.board = Board(draft)

    def steps(self) -> Iterator[None]:
        """Yields after each, and ends when there is none left."""
        progress = bool(len(self.board))
        while progress and self._draft.may_work(self._work_limit):
            progress = False
            for sweep in (self._move_singly, self._swap):
                for _ in sweep():
                    progress = True
                    yield
                if progress:
                    break

    def _move_singly(self) -> Iterator[None]:
        board, groups = self.board, self._groups()
        firsts, size = np.array([g[0] for g in groups], int), max(1, _CELLS // board.masks.shape[1])
        best = [self._singles(firsts[n : n + size]).min(1) for n in range(0, len(firsts), size)]
        changes = np.concatenate([[], *best]).round(12)
        for position in changes.argsort(kind="stable")[: (changes < 0).sum()]:
            for instance in groups[position]:
                own = self._singles(np.array([instance]))[0].round(12)
                rows = own.argsort(kind="stable")[: min(_MAX_TRIED, (own < 0).sum())]
                if not len(rows) or not self._draft.may_work(self._work_limit):
                    break
                if any(self._make([(instance, row)]) for row in rows):
                    yield
                    break

    def _swap(self) -> Iterator[None]:
        board = self.board
        firsts = np.array([group[0] for group in self._groups()], int)
        remoteness = np.abs(board.evenness.offsets()).sum(0).round(9)[board.at[firsts]]
        firsts = firsts[np.argsort(-remoteness, kind="stable")[:_MAX_SWAPPERS]]
        ones, others = (firsts[side] for side in np.triu_indices(len(firsts), 1))
        changes = self._swaps(ones, others).round(12)
        for n in changes.argsort(kind="stable")[: min(_MAX_SWAPS_TRIED, (changes < 0).sum())]:
            legs = [(ones[n], board.at[others[n]]), (others[n], board.at[ones[n]])]
            still = self._swaps(ones[n : n + 1], others[n : n + 1])[0] < 0
            if still and (self._make(legs) or self._make(legs[::-1])):
                yield

    def _groups(self) -> list[list[int]]:
        """The instances that can be afforded, grouped where the board cannot tell them apart."""
        board, groups = self.board, dict[tuple[float, ...], list[int]]()
        has_spare = len(self._draft.moved) < self._budget
        affordable = np.flatnonzero(np.where(board.at != board.home, self._again, has_spare))
        traits = np.array([*board.sizes, board.mask_of, board.at, board.home])[:, affordable]
        for instance, key in zip(affordable.tolist(), traits.T.tolist(), strict=True):
            groups.setdefault(tuple(key), []).append(instance)
        return list(groups.values())

    def _singles(self, instances: Vector) -> Numbers:
        rows = np.arange(self.board.masks.shape[1])
        self._draft.card.work += work.ARRAYS + len(instances) * len(rows) // work.CELLS_PER_UNIT
        return self.board.singles(instances) + self._price(instances[:, None], rows)

    def _swaps(self, ones: Vector, others: Vector) -> Numbers:
        self._draft.card.work += work.ARRAYS + 8 * len(ones) // work.CELLS_PER_UNIT
        to, back = self.board.at[others], self.board.at[ones]
        prices = np.where(to == back, np.inf, self._price(ones, to) + self._price(others, back))
        return self.board.pairs(ones, to, others, back) + prices

    def _price(self, instances: Vector, rows: Vector) -> Numbers:
        return self.board.price[instances] * np.where(
            rows == self.board.home[instances], -_REFUND, 1
        )

    def _make(self, legs: list[tuple[int, int]]) -> bool:
        draft, board, before = self._draft, self.board, len(self._draft.steps)
        moves = [(board.slots[instance], draft.table.names[row]) for instance, row in legs]
        away = sum((host != draft.original[s].host) - (s in draft.moved) for s, host in moves)
        repeats = not self._again and any(slot in draft.moved for slot, _ in moves)
        if (
            repeats
            or len(draft.moved) + away > self._budget
            or not draft.may_work(self._work_limit)
        ):
            return False
        if not all(draft.move_harmlessly(*move) for move in moves):
            draft.undo(before)
            return False
        board.place(*np.array(legs).T)
        return True
