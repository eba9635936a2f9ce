"""Searches for moves that even out the load: single moves, swaps and simulated annealing."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy

import numpy as np

from serviced_sched.analysis.rebalance import costs
from serviced_sched.analysis.rebalance.score import Numbers, SlotId
from serviced_sched.analysis.rebalance.trial import TrialPlan
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import UNLIMITED, LoadRule
from serviced_sched.placement.table import Mask, Vector

# A move has to gain this part of what a typical instance of its pool weighs in the score.
_WORTH = 0.02
_LEAST_PRICE = 1e-7  # above rounding
_SIGNS = np.array([-1.0, 1.0, -1.0, 1.0])[:, None]


_CELLS = 2**15  # of a matrix that is worked out at once
_MAX_TRIED = 4  # hosts for one instance
_MAX_SWAPPERS = 256  # those on the hosts furthest from the mean
_MAX_SWAPS_TRIED = 512
_REFUND = 0.999  # of its price for a move that is dropped; less than all, so that nothing cycles


_BATCH = 768
_ROUNDS_PER_INSTANCE = 8
_MAX_ROUNDS = 1000
_MAX_TAKEN = 200  # from one batch
_HOT, _COLD = 0.1, 0.002  # in units of a typical instance


class MoveMatrix:
    """The instances that may move to even out the load, as arrays, where a search is fast.

    It knows capacity exactly, and the other rules only as they stood when it was made. So what it
    finds is only a suggestion, until a trial plan has made the moves.
    """

    def __init__(self, draft: TrialPlan) -> None:
        card, table = draft.card, draft.table
        self.evenness = deepcopy(card.evenness)
        self.evenness.recount()
        self.limit = self.evenness.used + resources.free(table)
        willing = [s for s in draft.assignments if draft.is_light(s) and draft.seeks_evenness(s)]
        sized = [s for s in willing if draft.service(s).memory or draft.service(s).cpu]
        self.slots = [s for s in sized if card.counted[draft.row(s)] and not card.is_broken(s)]
        services = [draft.service(slot) for slot in self.slots]
        self.sizes: Numbers = np.array(
            [[s.memory for s in services], [s.cpu for s in services]], float
        )
        self.at: Vector = np.array([draft.row(slot) for slot in self.slots], np.int64)
        self.home: Vector = np.array(
            [table.row[draft.original[s].host] for s in self.slots], np.int64
        )
        self._by_pool = np.argsort(self.evenness.pool, kind="stable")
        self._pool_sizes = np.bincount(self.evenness.pool)
        self._pool_starts = self._pool_sizes.cumsum() - self._pool_sizes
        self.unit = self._units()
        self.price: Numbers = np.maximum(_WORTH * self.unit, _LEAST_PRICE)
        self._read_rules(draft)

    def __len__(self) -> int:
        return len(self.slots)

    def place(self, instances: Vector, rows: Vector) -> None:
        for used, sizes in zip(self.evenness.used, self.sizes[:, instances], strict=True):
            np.subtract.at(used, self.at[instances], sizes)
            np.add.at(used, rows, sizes)
        self.at[instances] = rows
        self.evenness.recount()

    def hosts_like(self, instances: Vector, fractions: Numbers) -> Vector:
        """For each instance, the host that is that far through its pool."""
        pools = self.evenness.pool[self.at[instances]]
        places = self._pool_starts[pools] + (fractions * self._pool_sizes[pools]).astype(int)
        rows: Vector = self._by_pool[places]
        return rows

    def singles(self, instances: Vector) -> Numbers:
        """The change in the score for each of these and each host; infinite where it cannot go."""
        sizes, sources = self.sizes[:, instances], self.at[instances]
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = self.masks[self.mask_of[instances]] & (sizes[:, :, None] <= free[:, None]).all(0)
        allowed[np.arange(len(instances)), sources] = False
        return np.where(allowed, self.evenness.after_moves(sizes, sources), np.inf)

    def pairs(self, one: Vector, to: Vector, other: Vector, other_to: Vector) -> Numbers:
        """The same for two moves at once. Either may be to where the instance is already."""
        rows = np.array([self.at[one], to, self.at[other], other_to])
        amounts = self.sizes.take([one, one, other, other], 1) * _SIGNS
        net = np.einsum("klb,rlb->rkb", (rows[:, None] == rows).astype(float), amounts)
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = (net[:, 1::2] <= free.take(rows[1::2], 1)).all((0, 1)) & (one != other)
        allowed &= self.masks[self.mask_of[one], to] & self.masks[self.mask_of[other], other_to]
        return np.where(allowed, self.evenness.after_pairs(rows, amounts, net), np.inf)

    def _units(self) -> Numbers:
        """For each instance: about what the median one of its pool does to the score."""
        pools, evenness = self.evenness.pool[self.at], self.evenness
        scale = (evenness.mean_total > 0) / np.maximum(evenness.mean_total, 1) / evenness.hosts
        weights = (self.sizes * scale[:, pools]).sum(0)
        for pool in np.unique(pools):
            weights[pools == pool] = np.median(weights[pools == pool])
        return np.asarray(weights)

    def _read_rules(self, draft: TrialPlan) -> None:
        """Instances of one `family` may mind each other's company; the rest have none."""
        judge, known, numbers = (
            draft.card.judge,
            dict[object, tuple[int, str]](),
            dict[bytes, int](),
        )
        found = []
        for slot in self.slots:
            service, assignment = draft.service(slot), draft.assignments[slot]
            ties = judge.related(service)
            apart = judge.minds_company(service)
            minds = ties or apart or service.max_per_host or assignment.claims
            if (alike := (judge.kind(assignment), assignment.host if minds else "")) not in known:
                mask, is_limited = _allowed(draft, slot)
                family = ties[0] if ties else service.key if apart or is_limited else ""
                known[alike] = numbers.setdefault(mask.tobytes(), len(numbers)), family
            found.append(known[alike])
        self.mask_of: Vector = np.array([number for number, _ in found], np.int64)
        self.family = [family for _, family in found]
        self.masks = np.frombuffer(b"".join(numbers), bool).reshape(len(numbers), len(draft.table))


class Leveller:
    """Makes single moves and swaps in the trial plan, for as long as any is worth making.

    With `again`, what has moved already may move on.
    """

    def __init__(
        self, draft: TrialPlan, budget: int, work_limit: int, *, again: bool = True
    ) -> None:
        self._draft, self._budget, self._work_limit, self._again = draft, budget, work_limit, again
        self.board = MoveMatrix(draft)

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
        self._draft.card.work += costs.ARRAYS + len(instances) * len(rows) // costs.CELLS_PER_UNIT
        return self.board.singles(instances) + self._price(instances[:, None], rows)

    def _swaps(self, ones: Vector, others: Vector) -> Numbers:
        self._draft.card.work += costs.ARRAYS + 8 * len(ones) // costs.CELLS_PER_UNIT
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


def anneal(board: MoveMatrix, spare: int) -> int:
    """Anneals over a set of moves, which finds what taking the best move first misses.

    Nearly all proposals are turned down, so they are drawn and judged a batch at a time. It leaves
    the board at the best that it saw, with at most `spare` more instances away. Returns its work.
    """
    draw = np.random.default_rng(0)
    cap = spare + int((board.at != board.home).sum())
    rounds = min(_ROUNDS_PER_INSTANCE * len(board), _MAX_ROUNDS)
    company = Counter(zip(board.family, board.at.tolist(), strict=True))
    start = board.at.tolist()
    best, least = board.at.copy(), _cost(board)
    for heat in np.geomspace(_HOT, _COLD, rounds):
        one, to, other, other_to = _propose(board, draw)
        away = (board.at != board.home) * 1
        first, second = (
            (to != board.home[one]) - away[one],
            (other_to != board.home[other]) - away[other],
        )
        spare = cap - int(away.sum())
        change = board.pairs(one, to, other, other_to)
        change += first * board.price[one] + second * board.price[other]
        margin = change - heat * board.unit[one] * draw.standard_exponential(_BATCH)
        taken = np.flatnonzero((margin < 0) & (first + second <= spare) & (np.abs(change) > 1e-12))
        taken = taken[margin[taken].argsort(kind="stable")[:_MAX_TAKEN]]
        columns = one, to, board.at[one], other, other_to, board.at[other], first + second
        busy: set[int] = set()
        moved, rows = [], []
        for i, a, p, j, b, q, more in zip(*(c[taken].tolist() for c in columns), strict=True):
            legs = [leg for leg in ((i, p, a), (j, q, b)) if leg[1] != leg[2]]
            hosts = [row for leg in legs for row in leg[1:]]
            if more > spare or not busy.isdisjoint(hosts):
                continue
            kin = [(board.family[n], n, old, new) for n, old, new in legs if board.family[n]]
            if any(company[family, new] and new != start[n] for family, n, _, new in kin):
                continue
            for family, _, old, new in kin:
                company[family, old] -= 1
                company[family, new] += 1
            busy.update(hosts)
            spare -= more
            moved += [leg[0] for leg in legs]
            rows += [leg[2] for leg in legs]
        if moved:
            board.place(np.array(moved), np.array(rows))
            if (cost := _cost(board)) < least:
                best, least = board.at.copy(), cost
    board.place(np.arange(len(board)), best)
    return rounds * costs.BATCH


def _allowed(draft: TrialPlan, slot: SlotId) -> tuple[Mask, bool]:
    """Where it could be if there were room, and whether a host could take only so many of it."""
    ledger, judge, service, row = (
        draft.ledger,
        draft.card.judge,
        draft.service(slot),
        draft.row(slot),
    )
    draft.card.work += 2 * judge.price(service)
    with ledger.trial() as trial:
        trial.remove([draft.assignments[slot]])
        rules = (rule for rule in ledger.rules if not isinstance(rule, LoadRule))
        room = ledger.room(PlacementRequest(service), rules)
        mask = (room > 0) & draft.card.counted & judge.no_worse(service, row)
    mask[row] = True
    return mask, bool((room[mask] < UNLIMITED).any())


def _cost(board: MoveMatrix) -> float:
    return board.evenness.total() + float(board.price[board.at != board.home].sum())


def _propose(board: MoveMatrix, draw: np.random.Generator) -> tuple[Vector, Vector, Vector, Vector]:
    """Two instances, and a host for each."""
    at, home = board.at, board.home
    away = np.flatnonzero(at != home)
    anyone = draw.integers(len(board), size=(2, _BATCH))
    one, other = away[draw.integers(len(away), size=(2, _BATCH))] if len(away) else anyone.copy()
    kind = np.arange(_BATCH) % 8

    # One that is away goes home, and another leaves: that host, or any; for the same host, or any.
    to = home[one]
    other = np.where(kind < 2, _neighbour(at, to, draw), np.where(kind == 4, other, anyone[1]))
    other_to = np.where(kind % 2 == 0, at[one], board.hosts_like(other, draw.random(_BATCH)))
    # Two change places: both away, or any two.
    one = np.where(kind == 5, anyone[0], one)
    swaps = (kind == 4) | (kind == 5)
    to, other_to = np.where(swaps, at[other], to), np.where(swaps, at[one], other_to)
    # One moves alone: one that is away, or any.
    alone = kind >= 6
    one = np.where(kind == 7, anyone[0], one)
    anywhere = board.hosts_like(one, draw.random(_BATCH))
    return one, np.where(alone, anywhere, to), other, np.where(alone, at[other], other_to)


def _neighbour(at: Vector, rows: Vector, draw: np.random.Generator) -> Vector:
    """An instance on each of these hosts, where it has any."""
    order = np.argsort(at.astype(np.int16 if at.max() < 2**15 else np.int64), kind="stable")
    counts = np.bincount(at, minlength=int(rows.max()) + 1)
    places = (counts.cumsum() - counts)[rows] + (draw.random(len(rows)) * counts[rows]).astype(int)
    neighbours: Vector = order.take(places, mode="clip")
    return neighbours
