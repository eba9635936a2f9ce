"""The whole cluster as arrays, for strategies that offer `place`."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions import parse_ranking
from serviced_sched.model.expressions.facts import Column
from serviced_sched.model.service import Service
from serviced_sched.model.units import MILLICORES
from serviced_sched.placement import resources
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.strategy_api import HostLoad, Shape
from serviced_sched.placement.table import HostTable, Mask, Vector
from serviced_sched.placement.usage.devices import DeviceMatrix


class HostView:
    """The hosts as a strategy's `place` function sees them.

    Each array has a row for every host, in name order. The strategy may change the arrays that it
    gets.
    """

    def __init__(self, ledger: Ledger, service: Service, room: Vector) -> None:
        self._ledger, self._service = ledger, service
        self.room: Vector = room.copy()  # 0 for a host that may not be chosen now

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._ledger.table.names)

    @property
    def load(self) -> HostLoad:
        return host_loads(self._ledger, self._service)

    @property
    def mix(self) -> tuple[tuple[Shape, int], ...]:
        """Each size of instance that is running or pending in the pool, with its count."""
        return self._ledger.mix.of_pool(self._service.pool)

    @property
    def in_pool(self) -> Mask:
        """The pool's hosts that take new instances, whether or not this service fits on them."""
        return self._ledger.table.in_pool(self._service.pool) & self._ledger.table.is_open

    @property
    def unmet_affinity(self) -> Vector:
        """How many soft affinities and anti-affinities an instance would violate on each host."""
        counts = (
            r.unmet_affinity(self._service) for r in self._ledger.rules_with(Rule.unmet_affinity)
        )
        return sum(counts, self._ledger.table.zeros())

    def reserved_shares(self) -> tuple[NDArray[np.float64], NDArray[np.float64], Mask]:
        """Returns the figures that the cluster score uses, as three arrays.

        They hold each host's reserved share, what one more instance would add to that share, and
        whether the host counts in this pool's score. Each has a row for memory and a row for CPU,
        and a column for each host. The shares include estimates if `load` does.
        """
        ledger, table = self._ledger, self._ledger.table
        (used, totals), size = reservations(table), resources.size(self._service)
        if ledger.places_by_estimates(self._service):
            used += resources.estimated(table)
            size = resources.expected(ledger.expected_size(self._service))
        weights = (totals > 0) / np.maximum(totals, 1)
        return used * weights, size[:, None] * weights, (totals > 0) & self.in_pool & ~table.burst

    def evaluate(self, ranking: str) -> NDArray[np.float64]:
        """Returns each host's value of an arithmetic expression over host facts and labels."""
        return parse_ranking(ranking).value(RankingFacts(self._ledger, self._service))

    def free_cards(self, kind: str) -> Vector:
        """Returns the free thousandths of each device of this kind, such as "gpu".

        The matrix has a row for each host and a column for each device. Cells after a host's last
        device are 0.
        """
        return np.maximum(self._ledger.devices.of_kind(kind).free, 0)

    def card_models(self, kind: str) -> tuple[tuple[str, ...], Vector]:
        """Returns the casefolded names of the device models, and the model of each device.

        The second value has the same shape as `free_cards`. Each cell is an index into the names.
        """
        names, codes = _device_models(self._ledger.devices.of_kind(kind))
        return names, codes.copy()


class RankingFacts(HostFacts):
    """The facts that a strategy ranks by. Unlike those of `requires`, they may count estimates."""

    def __init__(self, ledger: Ledger, service: Service) -> None:
        super().__init__(ledger, service)
        self._table, self._counts_estimates = ledger.table, ledger.places_by_estimates(service)

    def column(self, name: str) -> Column | None:
        column, (kind, _, resource) = super().column(name), name.lower().partition("_")
        is_changed = kind in ("used", "free") and resource in ("cpu", "memory")
        if not (self._counts_estimates and is_changed and isinstance(column, np.ndarray)):
            return column
        table = self._table
        estimated = (
            table.estimated_cpu / MILLICORES if resource == "cpu" else table.estimated_memory
        )
        return column + estimated if kind == "used" else column - estimated


@lru_cache(maxsize=8)  # The models in a matrix never change.
def _device_models(matrix: DeviceMatrix) -> tuple[tuple[str, ...], Vector]:
    models = [device.model.casefold() for on_host in matrix.devices for device in on_host]
    names, codes = sorted(set(models)), np.zeros_like(matrix.free)
    codes[matrix.present] = [names.index(model) for model in models]
    return tuple(names), codes


def reservations(table: HostTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns what is reserved on each host, including its own reserve, and its total.

    Each of the two arrays has a row for memory and a row for CPU.
    """
    reserves, totals = _reserves_and_totals(table)
    return reserves + np.array([table.used_memory, table.used_cpu]), totals.copy()


@lru_cache(maxsize=4)  # The hosts in a table never change.
def _reserves_and_totals(table: HostTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    reserves = table.column(lambda h: h.reserve_memory), table.column(lambda h: h.reserve_cpu)
    memory = table.column(lambda h: round(h.memory * table.pools[h.pool].memory_overcommit))
    return np.array(reserves, float), np.array([memory, table.real_cpu], float)


def host_loads(ledger: Ledger, service: Service) -> HostLoad:
    """Returns the load of all hosts as the service's strategy sees it, in new arrays."""
    table = ledger.table
    if ledger.places_by_estimates(service):
        cpu, memory = table.expected_cpu, table.expected_memory
        # The instances still count on a busy host, so that busy hosts too fill evenly.
        if busy := ledger.too_busy_for(service):
            cpu[busy] += table.total_cpu[busy]
    else:
        cpu, memory = table.used_cpu.copy(), table.used_memory.copy()
    counts = table.instances.copy(), ledger.siblings(service).copy()
    return HostLoad(table.total_cpu.copy(), table.total_memory.copy(), cpu, memory, *counts)
