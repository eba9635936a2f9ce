"""Lower bounds on the number of hosts. A search that reaches one can stop."""

import numpy as np

from serviced_sched.analysis.packing.problem import Problem
from serviced_sched.placement.table import Mask, Vector

_MAX_COMPARED = 1000  # Only this many of the largest items are compared in pairs.


def fewest_hosts(problem: Problem, host_of: Vector, items: Vector) -> dict[int, int]:
    """Returns, for each region, a number of its hosts that no packing of the items goes below.

    `host_of` must give each of the items a host. It serves only to tell their regions.
    """
    regions, bounds = problem.region[host_of[items]], {}
    for region in np.unique(regions).tolist():
        own, hosts = items[regions == region], problem.region == region
        bounds[region] = max(
            _by_totals(problem, own, hosts),
            _by_conflicts(problem, own, hosts),
            _by_kinds(problem, own),
        )
    return bounds


def _by_totals(problem: Problem, items: Vector, hosts: Mask) -> int:
    """Counts the hosts in use anyway, and the largest others that each resource needs."""
    in_use = hosts & problem.in_use
    wanted = problem.sizes[:, items].sum(1) - problem.capacity[:, in_use].sum(1)
    largest_first = -np.sort(-problem.capacity[:, hosts & ~in_use])
    before = largest_first.cumsum(1) - largest_first
    return int(in_use.sum() + (before < wanted[:, None]).sum(1).max())


def _by_conflicts(problem: Problem, items: Vector, hosts: Mask) -> int:
    """Counts items of which no two fit on one host."""
    room = problem.capacity[:, hosts].max(1, keepdims=True)
    largest = items[np.argsort(-problem.volume[items], kind="stable")[:_MAX_COMPARED]]
    sizes, count = problem.sizes[:, largest], 0
    while sizes.shape[1]:
        first, rest = sizes[:, :1], sizes[:, 1:]
        sizes, count = rest[:, (rest + first > room).any(0)], count + 1
    return count


def _by_kinds(problem: Problem, items: Vector) -> int:
    kinds = problem.kind[items]
    return int((-(-np.bincount(kinds)[kinds] // problem.most_per_host[items])).max())
