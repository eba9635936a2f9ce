"""Places all new instances so that the sum of their prices is lowest, like Nova's cost matrices.

The price of a host's j-th new instance is `base[host] + step * j`. That is the sum of the costs,
each times its multiplier, as they would be with that instance on the host. Every host has the same
step.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.placement import HostView, ServiceConfig, room_that_fits

accepts_any_host = True
uses_estimates = True

Prices: TypeAlias = NDArray[np.float64]
Counts: TypeAlias = NDArray[np.int64]

DEFAULTS = {"cpu": 1.0, "memory": 1.0, "instances": 0.1, "load": 0.0}
COSTS = (*DEFAULTS, "affinity")
_MAX_MULTIPLIER = 1_000_000
_INSTANCES_PER_UNIT = 10  # This many instances weigh as much as a typical host's CPU.
_MIN_LOAD = 100  # In millicores. Even an instance that reserves nothing uses some CPU.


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
    # Naming one cost drops all defaults. Otherwise the default for memory would cancel `cpu: -1`.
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
    """Returns each host's base price, and the step that each new instance adds."""
    load, weights = view.load, _multipliers(service.options)
    cpu, memory = service.requested_millicores, service.requested_memory_bytes
    # The unit is the median capacity, because neither one huge host nor present usage changes it.
    pool = view.in_pool | (view.room > 0)
    cpu_unit = max(float(np.median(load.total_cpu[pool])), 1)
    memory_unit = max(float(np.median(load.total_memory[pool])), 1)

    # Each entry holds a cost's weight per unit, its value now, and what one instance adds to it.
    costs = [(weights["instances"] / _INSTANCES_PER_UNIT, load.instances, 1)]
    if cpu:
        costs.append((weights["cpu"] / cpu_unit, load.used_cpu - load.total_cpu, cpu))
    if memory:
        costs.append(
            (weights["memory"] / memory_unit, load.used_memory - load.total_memory, memory)
        )
    if weights["load"]:
        busy = view.evaluate("-idle_cpu * 1000")
        costs.append((weights["load"] / cpu_unit, busy, max(cpu, _MIN_LOAD)))
    if weights["affinity"]:
        costs.append((weights["affinity"], view.unmet_affinity, 0))
    base = np.sum([weight * now for weight, now, _ in costs], axis=0)
    return base, sum(weight * added for weight, _, added in costs)


def _spread(base: Prices, step: float, room: Counts, count: int) -> list[int]:
    """Picks hosts when each instance raises the price. Always taking the cheapest is optimal."""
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
    """Picks hosts when each instance lowers the price.

    Some optimal placement then fills every host that it uses, except at most one. So each host is
    tried as the partly filled one, and a knapsack search chooses the full ones.
    """
    sizes: list[int] = room.tolist()
    when_full: list[float] = (base * room + step * room * (room + 1) / 2).tolist()

    def add_full_hosts(least: Prices, rows: list[int]) -> Prices:
        """Returns `least` with these hosts as further choices.

        `least[n]` is the lowest price of n instances on hosts that they fill completely.
        """
        least = least.copy()
        for row in rows:
            rest = least[sizes[row] :]
            np.minimum(rest, least[: len(rest)] + when_full[row], out=rest)
        return least

    def try_partial_hosts(others: Prices, rows: list[int]) -> Iterator[tuple[float, int, int]]:
        """Yields each host's best total as the partly filled one, its row, and its instances.

        Splitting the rows in half shares work between the knapsack searches: each host is added
        only log(hosts) times.
        """
        if half := len(rows) // 2:
            yield from try_partial_hosts(add_full_hosts(others, rows[:half]), rows[half:])
            yield from try_partial_hosts(add_full_hosts(others, rows[half:]), rows[:half])
            return
        n = np.arange(sizes[rows[0]] + 1)
        totals = others[count - n] + n * (base[rows[0]] + step * (n + 1) / 2)
        # The total is rounded so that equal hosts tie, and the last one is partly filled.
        yield float(f"{totals.min():.12g}"), rows[0], int(totals.argmin())

    rows, least = _candidate_hosts(base, room, count), np.append(0.0, np.full(count, np.inf))
    _, partial_host, share = min(try_partial_hosts(least, rows), key=lambda found: found[0])

    rows.remove(partial_host)
    left, gains = count - share, []
    for row in rows:
        least, before = add_full_hosts(least, [row]), least
        gains.append(np.packbits(least < before, bitorder="little"))
    picks = [partial_host] * share
    for row, gained in zip(reversed(rows), reversed(gains), strict=True):
        if gained[left // 8] >> left % 8 & 1:
            picks += [row] * sizes[row]
            left -= sizes[row]
    return picks[::-1]


def _candidate_hosts(base: Prices, room: Counts, count: int) -> list[int]:
    """Returns the hosts that an optimal placement may use.

    Among hosts with equal room, the cheapest fill first, so only the first few can matter.
    """
    rows = np.flatnonzero(room)
    rows = rows[np.lexsort((base[rows], room[rows]))]
    ahead = np.arange(len(rows)) - np.searchsorted(room[rows], room[rows])
    return sorted(rows[ahead * room[rows] < count].tolist())
