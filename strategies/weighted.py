"""Nova's cost matrices: the placement of all new instances whose prices have the lowest sum.

A host's j-th new instance costs `base[host] + step * j`: the sum of the costs, each times its
multiplier, as they would be with that instance on it. Every host has the same step.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.placement import HostView, ServiceConfig, room_that_fits

accepts_any_host = True

Prices: TypeAlias = NDArray[np.float64]
Counts: TypeAlias = NDArray[np.int64]

DEFAULTS = {"cpu": 1.0, "memory": 1.0, "instances": 0.1, "load": 0.0}
COSTS = (*DEFAULTS, "affinity")
_MAX_MULTIPLIER = 1_000_000
_INSTANCES_PER_UNIT = 10  # so many weigh as much as a typical host's CPU
_LEAST_LOAD = 100  # millicores; an instance that reserves nothing still runs


def check_options(options: Mapping[str, str]) -> None:
    _multipliers(options)


def weighs_affinity(service: ServiceConfig) -> bool:
    return _multipliers(service.options)["affinity"] != 0


def place(service: ServiceConfig, view: HostView, count: int) -> list[int]:
    room = room_that_fits(service, view.load, view.room)
    base, step = _prices(service, view)
    room = np.minimum(room, count)
    count = min(count, int(room.sum()))
    return _spread(base, step, room, count) if step >= 0 else _stack(base, step, room, count)


def _multipliers(options: Mapping[str, str]) -> dict[str, float]:
    # Naming one cost drops the defaults, or `cpu: -1` would be undone by memory.
    chosen = dict.fromkeys(COSTS, 0.0) | ({} if options.keys() & DEFAULTS.keys() else DEFAULTS)
    for cost, text in options.items():
        if cost not in COSTS:
            raise ValueError(f"weighted has no cost {cost!r}; choose from {', '.join(COSTS)}")
        try:
            chosen[cost] = float(text)
        except ValueError:
            chosen[cost] = math.nan
        if not abs(chosen[cost]) <= _MAX_MULTIPLIER:
            raise ValueError(
                f"{cost} is {text!r}; give a multiplier like 1 or -0.5, "
                f"from -{_MAX_MULTIPLIER} to {_MAX_MULTIPLIER}"
            )
    return chosen


def _prices(service: ServiceConfig, view: HostView) -> tuple[Prices, float]:
    load, weights = view.load, _multipliers(service.options)
    cpu, memory = service.requested_millicores, service.requested_memory_bytes
    # The median capacity, which neither one huge host nor the present usage moves.
    pool = view.in_pool | (view.room > 0)
    cpu_unit = max(float(np.median(load.total_cpu[pool])), 1)
    memory_unit = max(float(np.median(load.total_memory[pool])), 1)

    # Each cost's weight for one of its units, its value now, and what an instance adds.
    costs = [(weights["instances"] / _INSTANCES_PER_UNIT, load.instances, 1)]
    if cpu:
        costs.append((weights["cpu"] / cpu_unit, load.used_cpu - load.total_cpu, cpu))
    if memory:
        costs.append(
            (weights["memory"] / memory_unit, load.used_memory - load.total_memory, memory)
        )
    if weights["load"]:
        busy = view.evaluate("-idle_cpu * 1000")
        costs.append((weights["load"] / cpu_unit, busy, max(cpu, _LEAST_LOAD)))
    if weights["affinity"]:
        costs.append((weights["affinity"], view.unmet_affinity, 0))
    base = np.sum([weight * now for weight, now, _ in costs], axis=0)
    return base, sum(weight * added for weight, _, added in costs)


def _spread(base: Prices, step: float, room: Counts, count: int) -> list[int]:
    """While prices rise, the cheapest cells are the optimum."""
    rows = np.flatnonzero(room)
    rows = rows[np.argsort(base[rows], kind="stable")[:count]]
    heap = [(float(base[row]), row, 1) for row in rows.tolist()]
    picks = []
    for _ in range(count):
        _, row, taken = heapq.heappop(heap)
        picks.append(row)
        if taken < room[row]:
            heapq.heappush(heap, (float(base[row]) + step * taken, row, taken + 1))
    return picks


def _stack(base: Prices, step: float, room: Counts, count: int) -> list[int]:
    """While prices fall, some optimum fills every host that it uses, except at most one.

    So each host is tried as the exception, against a knapsack of the others.
    """
    sizes: list[int] = room.tolist()
    when_full: list[float] = (base * room + step * room * (room + 1) / 2).tolist()

    def with_hosts(least: Prices, rows: list[int]) -> Prices:
        """`least[n]` is the lowest price of n instances on full hosts."""
        least = least.copy()
        for row in rows:
            rest = least[sizes[row] :]
            np.minimum(rest, least[: len(rest)] + when_full[row], out=rest)
        return least

    def exceptions(others: Prices, rows: list[int]) -> Iterator[tuple[float, int, int]]:
        """Halving shares the knapsacks' work: each host is added log(hosts) times."""
        if half := len(rows) // 2:
            yield from exceptions(with_hosts(others, rows[:half]), rows[half:])
            yield from exceptions(with_hosts(others, rows[half:]), rows[:half])
            return
        n = np.arange(sizes[rows[0]] + 1)
        totals = others[count - n] + n * (base[rows[0]] + step * (n + 1) / 2)
        # Rounded, so that equal hosts tie and the last of them is the one left short.
        yield float(f"{totals.min():.12g}"), rows[0], int(totals.argmin())

    rows, least = _contenders(base, room, count), np.append(0.0, np.full(count, np.inf))
    _, exception, share = min(exceptions(least, rows), key=lambda found: found[0])

    rows.remove(exception)
    left, gains = count - share, []
    for row in rows:
        least, before = with_hosts(least, [row]), least
        gains.append(np.packbits(least < before, bitorder="little"))
    picks = [exception] * share
    for row, gained in zip(reversed(rows), reversed(gains), strict=True):
        if gained[left // 8] >> left % 8 & 1:
            picks += [row] * sizes[row]
            left -= sizes[row]
    return picks[::-1]


def _contenders(base: Prices, room: Counts, count: int) -> list[int]:
    """Hosts with equal room fill cheapest first, so only the first few of each can matter."""
    rows = np.flatnonzero(room)
    rows = rows[np.lexsort((base[rows], room[rows]))]
    ahead = np.arange(len(rows)) - np.searchsorted(room[rows], room[rows])
    return sorted(rows[ahead * room[rows] < count].tolist())
