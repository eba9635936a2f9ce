"""Searches by simulated annealing for a set of moves that evens out the load.

The search proposes random moves and pairs of moves. It accepts those that lower the score, and some
that raise it, but fewer of those as the temperature falls. So it finds plans that the greedy search
misses. Nearly all proposals are refused, so they are drawn and rated a batch at a time. The random
seed is fixed, so the result is repeatable.
"""

from collections import Counter

import numpy as np

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.move_matrix import MoveMatrix
from serviced_sched.placement.table import Vector

_BATCH_SIZE = 768
_ROUNDS_PER_INSTANCE = 8
_MAX_ROUNDS = 1000
_MAX_TAKEN = 200  # The most proposals that are accepted from one batch.
# The unit is the effect of a typical instance on the score.
_START_TEMPERATURE, _END_TEMPERATURE = 0.1, 0.002


def anneal(matrix: MoveMatrix, spare: int) -> int:
    """Moves instances in the matrix to the best arrangement found, and returns the work used.

    At most `spare` more instances than before end up away from their original hosts.
    """
    rng = np.random.default_rng(0)
    max_away = spare + int(matrix.counts[matrix.current != matrix.original].sum())
    rounds = min(_ROUNDS_PER_INSTANCE * len(matrix), _MAX_ROUNDS)
    family_counts = Counter(zip(matrix.family, matrix.current.tolist(), strict=True))
    start = matrix.current.tolist()
    best, best_cost = matrix.current.copy(), _cost(matrix)
    for temperature in np.geomspace(_START_TEMPERATURE, _END_TEMPERATURE, rounds):
        one, to, other, other_to = _propose(matrix, rng)
        away = (matrix.current != matrix.original) * 1
        # Whether each of the two moves takes its instance away (1) or back (-1).
        first = (to != matrix.original[one]) - away[one]
        second = (other_to != matrix.original[other]) - away[other]
        more_away = first * matrix.counts[one] + second * matrix.counts[other]
        spare = max_away - int(away @ matrix.counts)
        change = matrix.rate_pairs(one, to, other, other_to)
        change += first * matrix.price[one] + second * matrix.price[other]
        scale = temperature * matrix.typical_effect[one]
        margin = change - scale * rng.standard_exponential(_BATCH_SIZE)
        taken = np.flatnonzero((margin < 0) & (more_away <= spare) & (np.abs(change) > 1e-12))
        taken = taken[margin[taken].argsort(kind="stable")[:_MAX_TAKEN]]
        current = matrix.current
        columns = one, to, current[one], other, other_to, current[other], more_away
        busy: set[int] = set()
        moved, rows = [], []
        proposals = zip(*(column[taken].tolist() for column in columns), strict=True)
        for instance, target, source, partner, partner_target, partner_source, more in proposals:
            pair = (instance, source, target), (partner, partner_source, partner_target)
            moves = [move for move in pair if move[1] != move[2]]
            hosts = [row for move in moves for row in move[1:]]
            if more > spare or not busy.isdisjoint(hosts):
                continue
            family_moves = [
                (matrix.family[n], n, old, new) for n, old, new in moves if matrix.family[n]
            ]
            if any(
                family_counts[family, new] and new != start[n] for family, n, _, new in family_moves
            ):
                continue
            for family, _, old, new in family_moves:
                family_counts[family, old] -= 1
                family_counts[family, new] += 1
            busy.update(hosts)
            spare -= more
            moved += [move[0] for move in moves]
            rows += [move[2] for move in moves]
        if moved:
            matrix.place(np.array(moved), np.array(rows))
            if (cost := _cost(matrix)) < best_cost:
                best, best_cost = matrix.current.copy(), cost
    matrix.place(np.arange(len(matrix)), best)
    return rounds * work_units.ANNEALING_BATCH


def _cost(matrix: MoveMatrix) -> float:
    """Returns the unevenness, plus the price of every instance that has moved."""
    return matrix.evenness.total() + float(matrix.price[matrix.current != matrix.original].sum())


def _propose(matrix: MoveMatrix, rng: np.random.Generator) -> tuple[Vector, Vector, Vector, Vector]:
    """Draws a batch of proposals. Each is two instances, with a host for each of them."""
    current, original = matrix.current, matrix.original
    away = np.flatnonzero(current != original)
    anyone = rng.integers(len(matrix), size=(2, _BATCH_SIZE))
    one, other = (
        away[rng.integers(len(away), size=(2, _BATCH_SIZE))] if len(away) else anyone.copy()
    )
    kind = np.arange(_BATCH_SIZE) % 8

    # Kinds 0 to 3: an instance that has moved goes back, and another instance moves. That one
    # leaves the same host or any host, and goes to the host that the first one leaves or to any
    # host.
    to = original[one]
    other = np.where(
        kind < 2, _pick_instance_on(current, to, rng), np.where(kind == 4, other, anyone[1])
    )
    other_to = np.where(
        kind % 2 == 0, current[one], matrix.pick_hosts_in_pool(other, rng.random(_BATCH_SIZE))
    )
    # Kinds 4 and 5: two instances swap hosts. Either both have moved before, or they are any two.
    one = np.where(kind == 5, anyone[0], one)
    swaps = (kind == 4) | (kind == 5)
    to, other_to = np.where(swaps, current[other], to), np.where(swaps, current[one], other_to)
    # Kinds 6 and 7: one instance moves alone. Either it has moved before, or it is any instance.
    alone = kind >= 6
    one = np.where(kind == 7, anyone[0], one)
    anywhere = matrix.pick_hosts_in_pool(one, rng.random(_BATCH_SIZE))
    return one, np.where(alone, anywhere, to), other, np.where(alone, current[other], other_to)


def _pick_instance_on(current: Vector, rows: Vector, rng: np.random.Generator) -> Vector:
    """Returns a random instance on each of these hosts, or any instance for an empty host."""
    order = np.argsort(
        current.astype(np.int16 if current.max() < 2**15 else np.int64), kind="stable"
    )
    counts = np.bincount(current, minlength=int(rows.max()) + 1)
    places = (counts.cumsum() - counts)[rows] + (rng.random(len(rows)) * counts[rows]).astype(int)
    neighbours: Vector = order.take(places, mode="clip")
    return neighbours
