"""Meets soft affinities, spread and separation as far as the hosts in use allow.

An item moves to a host that suits it better, or changes places with an item that is then no worse
off.
"""

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.from_ledger import LedgerChecker
from serviced_sched.analysis.packing.problem import NO_HOST, Packing
from serviced_sched.placement.table import Vector

_MAX_ROUNDS = 5
_MAX_PARTNERS = 6


def meet_preferences(packing: Packing, checker: LedgerChecker, budget: Budget) -> None:
    items = [item for item in checker.with_preferences if packing.host_of[item] != NO_HOST]
    for _ in range(_MAX_ROUNDS):
        if not sum(_improve(packing, checker, item) for item in items if not budget.is_spent):
            return


def _rank_hosts(checker: LedgerChecker, item: int, hosts: int) -> Vector:
    """Returns a number for each host, which is lower where it suits the item better."""
    rank = np.zeros(hosts, np.int64)
    for cost in checker.costs(item):
        rank = np.unique(rank * (np.ptp(cost) + 1) + cost, return_inverse=True)[1]
    return rank


def _improve(packing: Packing, checker: LedgerChecker, item: int) -> bool:
    problem, host, used = packing.problem, int(packing.host_of[item]), packing.used
    packing.commit()
    packing.take(item)
    rank = _rank_hosts(checker, item, problem.host_count)
    better = (rank < rank[host]) & used & problem.allowed(item)
    if better.any():
        better &= checker.allowed(item)
    fitting = np.flatnonzero(better & packing.with_room_for(item))
    if len(fitting) and packing.put(item, int(fitting[rank[fitting].argmin()])):
        return True
    partners = np.flatnonzero(better[packing.host_of] & (packing.host_of != NO_HOST))
    sizes, there = problem.sizes[:, partners], packing.host_of[partners]
    fits = (sizes <= packing.free[:, host, None]).all(0)
    fits &= (packing.free[:, there] + sizes >= problem.sizes[:, item, None]).all(0)
    fits &= problem.masks[problem.mask_of[partners], host]
    fits &= problem.kind[partners] != problem.kind[item]
    order = np.lexsort((problem.is_checked[partners[fits]], rank[there[fits]]))
    for partner in partners[fits][order[:_MAX_PARTNERS]].tolist():
        target = int(packing.host_of[partner])
        assignment = packing.take(partner)
        if packing.put(item, target):
            theirs = _rank_hosts(checker, partner, problem.host_count)
            if theirs[host] <= theirs[target] and packing.put(partner, host):
                return True
            packing.take(item)
        packing.put_unchecked(partner, target, assignment)
    packing.roll_back()
    return False
