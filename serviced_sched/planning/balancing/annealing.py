"""Simulated annealing over a set of moves, which finds what taking the best move first misses.

Nearly all proposals are turned down, so they are drawn and judged a batch at a time.
"""

from collections import Counter

import numpy as np

from serviced_sched.placement.table import Vector
from serviced_sched.planning.balancing import work
from serviced_sched.planning.balancing.board import Board

_BATCH = 768
_ROUNDS_PER_INSTANCE = 8
_MAX_ROUNDS = 1000
_MAX_TAKEN = 200  # from one batch
_HOT, _COLD = 0.1, 0.002  # in units of a typical instance


def anneal(board: Board, spare: int) -> int:
    """Leaves the board at the best that it saw, with at most `spare` more instances away.

    Returns its work.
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
    return rounds * work.BATCH


def _cost(board: Board) -> float:
    return board.evenness.total() + float(board.price[board.at != board.home].sum())


def _propose(board: Board, draw: np.random.Generator) -> tuple[Vector, Vector, Vector, Vector]:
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
