"""Picks the host where an instance wastes the least capacity, given the pool's mix of instances.

A shape is one size of instance in the mix. A shape can use a host's free capacity only if it fits
on the host, only on devices that match it, and only as far as the host's other resources would last
at the mix's proportions. The rest is stranded: it is free, but cannot be used.

An instance takes the same amount wherever it goes. So the host that loses the least usable
capacity, averaged over the mix, is the one that strands the least.

A host's state is one row of integers: its free CPU, its free memory, and then for each kind of
device the free share and the model of each device.
"""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.placement import (
    WHOLE,
    DeviceRequest,
    HostLoad,
    HostView,
    ServiceConfig,
    Shape,
    score,
    spread_if_free,
)

objective = "pack"
accepts_any_host = True
uses_estimates = True

# All sums use integers, so that no result depends on which hosts were evaluated together.
Integers: TypeAlias = NDArray[np.int64]
Mix: TypeAlias = tuple[tuple[Shape, int], ...]

_MAX_SHAPES = 1024  # This limits the time and memory of a pick. Rarer shapes are left out.
_MAX_CACHED = 200_000  # This many costs for one mix take about 50 MB with eight GPUs per host.


class _DeviceKind(NamedTuple):
    """One kind of device, and the columns that it takes in a host's state."""

    name: str
    models: tuple[str, ...]
    start: int
    width: int

    def free(self, states: Integers) -> Integers:
        return states[:, self.start : self.start + self.width]

    def codes(self, states: Integers) -> Integers:
        return states[:, self.start + self.width : self.start + 2 * self.width]

    def matching_models(self, request: DeviceRequest) -> NDArray[np.bool_]:
        wanted = {model.casefold() for model in request.models}
        return np.array([not wanted or model in wanted for model in self.models], bool)


def place(service: ServiceConfig, view: HostView, count: int) -> Iterator[int]:
    rows, mix = np.flatnonzero(view.room), view.mix
    load = HostLoad(*(column[rows] for column in view.load))
    columns = [load.total_cpu - load.used_cpu, load.total_memory - load.used_memory]
    kinds, start = [], len(columns)
    for name in _kinds_of(mix):
        free, (models, codes) = view.free_cards(name), view.card_models(name)
        kinds.append(_DeviceKind(name, models, start, free.shape[1]))
        columns += [free[rows], codes[rows]]
        start += 2 * free.shape[1]
    states, demand = np.maximum(np.column_stack(columns), 0), _demand(mix, tuple(kinds))
    shape = Shape(service.requested_millicores, service.requested_memory_bytes, service.devices)
    # An instance that reserves nothing strands nothing, so it goes to the least full host.
    spreads = service.counts_estimates and service.reserves_nothing and not service.devices

    def ranks(at: slice) -> Integers:
        part = HostLoad(*(column[at] for column in load))
        fits, fullness = score(service, part)
        tie_break = 0 if service.devices else spread_if_free(service, part)
        costs = demand.costs(shape, states[at]).T
        spreading = fullness if spreads else (1 - fits) * fullness
        return np.array(np.broadcast_arrays(-fits, spreading, tie_break, *costs, -fullness))

    # A pick changes only its own host's rank, so no more than `count` hosts can matter.
    first = ranks(slice(None))
    heap = [(first[:, n].tolist(), n) for n in _lowest(first, count)]
    while heap:
        _, n = heapq.heappop(heap)
        yield int(rows[n])
        view.room[rows[n]] -= 1
        if view.room[rows[n]]:
            at = slice(n, n + 1)
            states[at] = demand.add_instance(shape, states[at])
            load.used_cpu[n] += shape.cpu
            load.used_memory[n] += shape.memory
            load.instances[n] += 1
            heapq.heappush(heap, (ranks(at)[:, 0].tolist(), n))


def _lowest(ranks: Integers, count: int) -> list[int]:
    if count > 1:
        return [int(n) for n in np.lexsort(ranks[::-1])[:count]]
    best = np.arange(ranks.shape[1])
    for part in ranks:  # This is much faster than sorting.
        best = best[part[best] == part[best].min()]
    return [int(best[0])]


@lru_cache(maxsize=8)
def _kinds_of(mix: Mix) -> list[str]:
    return sorted({request.kind for shape, _ in mix for request in shape.devices})


class _Demand:
    """A mix as arrays, with a column for each shape."""

    def __init__(self, mix: Mix, kinds: tuple[_DeviceKind, ...]) -> None:
        common = sorted(mix, key=lambda entry: -entry[1])[:_MAX_SHAPES]
        shapes = [shape for shape, _ in common]
        counts = np.array([count for _, count in common], np.int64)
        self._kinds = kinds
        self._requests = [_Requests(kind, shapes) for kind in kinds]
        sizes = [[s.cpu for s in shapes], [s.memory for s in shapes]]
        self._sizes = np.array(sizes + [r.amounts for r in self._requests], np.int64)
        # Each kind of device is valued by the shapes that want it. CPU and memory are valued by the
        # shapes that want no device.
        wants = self._sizes[2:] > 0
        groups = np.vstack([wants, ~wants.any(axis=0) & self._sizes.any(axis=0)]) * counts
        self._groups, self._totals = groups, np.maximum(groups.sum(axis=1), 1)
        self._means = (groups[:, None] * self._sizes.astype(float)).sum(2) / self._totals[:, None]
        self._cached_costs: dict[Shape, dict[bytes, bytes]] = {}  # costs, by the host's state
        self._cached_count = 0

    def costs(self, shape: Shape, states: Integers) -> Integers:
        """Returns three costs of placing the shape, for each state.

        They are the usable devices lost, the devices that are free, and the usable CPU and memory
        lost.
        """
        if self._cached_count > _MAX_CACHED:
            self._cached_costs, self._cached_count = {}, 0
        keys, cached = _rows_to_bytes(states), self._cached_costs.setdefault(shape, {})
        if new := list(set(keys).difference(cached)):
            before = _rows_from_bytes(new)
            usable = self._usable(np.vstack([before, self.add_instance(shape, before)]))
            costs = np.zeros((len(new), 3), np.int64)
            costs[:, ::2] = (usable[:, : len(new)] - usable[:, len(new) :]).T.round()
            costs[:, 1] = sum(kind.free(before).sum(1) for kind in self._kinds)
            cached.update(zip(new, _rows_to_bytes(costs), strict=True))
            self._cached_count += len(new)
        return _rows_from_bytes([cached[key] for key in keys])

    def add_instance(self, shape: Shape, states: Integers) -> Integers:
        """Returns the states with one more instance of this shape.

        The instance takes the fullest devices that fit, as the device rule does.
        """
        states = states.copy()
        states[:, :2] = np.maximum(states[:, :2] - (shape.cpu, shape.memory), 0)
        for kind in self._kinds:
            for request in (r for r in shape.devices if r.kind == kind.name):
                free = kind.free(states)
                usable = kind.matching_models(request)[kind.codes(states)] & (free >= request.share)
                order = np.where(usable, free, WHOLE + 1).argsort(axis=1, kind="stable")
                taken = usable if request.every else order.argsort(axis=1) < request.count
                free -= request.share * taken
        return states

    def _usable(self, states: Integers) -> NDArray[np.float64]:
        """Returns the usable capacity of each state, in two rows.

        The first is in thousandths of a device. The second is in thousandths of an average instance
        that has no devices.
        """
        fits = (states[:, :1] >= self._sizes[0]) & (states[:, 1:2] >= self._sizes[1])
        usable_amounts = [requests.usable_amount(states) for requests in self._requests]
        for requests, usable_amount in zip(self._requests, usable_amounts, strict=True):
            fits &= (usable_amount > 0) | (requests.amounts == 0)
        free = np.column_stack([states[:, :2], *(k.free(states).sum(1) for k in self._kinds)])
        usable = np.zeros((2, len(states)))
        for n, (counts, mean) in enumerate(zip(self._groups, self._means, strict=True)):
            if not mean.any():
                continue
            instances = (free[:, mean > 0] / mean[mean > 0]).min(axis=1)
            if n < len(usable_amounts):
                supported = (instances * mean[2 + n]).round().astype(np.int64)[:, None]
                usable[0] += (
                    (fits * np.minimum(usable_amounts[n], supported)) @ counts / self._totals[n]
                )
            else:
                usable[1] = WHOLE * instances * (fits @ counts) / self._totals[n]
        return usable


_demand = lru_cache(maxsize=4)(_Demand)


class _Requests:
    """What the shapes ask of one kind of device. Equal requests are computed only once."""

    def __init__(self, kind: _DeviceKind, shapes: list[Shape]) -> None:
        nothing = DeviceRequest(kind.name, count=0)
        asked = [next((r for r in s.devices if r.kind == kind.name), nothing) for s in shapes]
        distinct = {request: n for n, request in enumerate(dict.fromkeys(asked))}
        self.amounts = np.array([request.count * request.share for request in asked])
        self._kind, self._of_shape = kind, np.array([distinct[request] for request in asked])
        self._counts = np.array([request.count for request in distinct])
        # For each model and request, this is the smallest share that a device must have free.
        least = [np.where(kind.matching_models(r), r.share, WHOLE + 1) for r in distinct]
        self._min_free = np.column_stack(least).astype(np.int16)

    def usable_amount(self, states: Integers) -> Integers:
        """Returns, by state and shape, what is free on the devices that the shape could use.

        It is 0 where the host has too few such devices.
        """
        free = self._kind.free(states).T[:, :, None].astype(np.int16)
        usable = free >= self._min_free[self._kind.codes(states).T]
        usable_amount: Integers = (usable * free).sum(0) * (usable.sum(0) >= self._counts)
        return usable_amount[:, self._of_shape]


def _rows_to_bytes(matrix: Integers) -> list[bytes]:
    """Returns each row as bytes, for use as a dictionary key."""
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"V{8 * matrix.shape[1]}")[:, 0].tolist()
    return rows


def _rows_from_bytes(rows: list[bytes]) -> Integers:
    return np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), -1)
