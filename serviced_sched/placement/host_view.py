"""The whole cluster as arrays, for strategies that offer `place`."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions import parse_ranking
from serviced_sched.model.service import Service
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.strategy_api import HostLoad, Shape
from serviced_sched.placement.table import HostTable, Mask, Vector
from serviced_sched.placement.usage.devices import DeviceMatrix


class HostView:
    """Each array has a row for every host, in name order, and is the strategy's own to change."""

    def __init__(self, ledger: Ledger, service: Service, room: Vector) -> None:
        self._ledger, self._service = ledger, service
        self.room: Vector = room.copy()  # 0 for a host that may not be chosen now

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._ledger.table.names)

    @property
    def load(self) -> HostLoad:
        return HostLoad(*(column.copy() for column in loads(self._ledger, self._service)))

    @property
    def mix(self) -> tuple[tuple[Shape, int], ...]:
        """Each size of instance that the pool runs or has pending, with how many there are."""
        return self._ledger.mix.of_pool(self._service.pool)

    @property
    def in_pool(self) -> Mask:
        """The hosts that the mix may use, whether or not they have room for this service."""
        return self._ledger.table.in_pool(self._service.pool) & self._ledger.table.is_open

    @property
    def unmet_affinity(self) -> Vector:
        """How many soft affinities and anti-affinities each host would go against."""
        counts = (
            r.unmet_affinity(self._service) for r in self._ledger.rules_with(Rule.unmet_affinity)
        )
        return sum(counts, self._ledger.table.zeros())

    def reserved_shares(self) -> tuple[NDArray[np.float64], NDArray[np.float64], Mask]:
        """As the cluster score has them, each with a row for memory and one for CPU: every host's
        share, what one more instance would add to it, and whether it counts in this pool's."""
        table = self._ledger.table
        used, totals = reservations(table)
        weights = (totals > 0) / np.maximum(totals, 1)
        size = np.array([[self._service.memory], [self._service.cpu]])
        return used * weights, size * weights, (totals > 0) & self.in_pool & ~table.burst

    def evaluate(self, ranking: str) -> NDArray[np.float64]:
        """An arithmetic expression over host facts and labels."""
        return parse_ranking(ranking).value(HostFacts(self._ledger, self._service))

    def free_cards(self, kind: str) -> Vector:
        """A matrix: the thousandths that are free of each host's cards, and 0 past its last."""
        return np.maximum(self._ledger.devices.of_kind(kind).free, 0)

    def card_models(self, kind: str) -> tuple[tuple[str, ...], Vector]:
        """The casefolded names of the models, and for each cell of that matrix an index of one."""
        names, codes = _models(self._ledger.devices.of_kind(kind))
        return names, codes.copy()


@lru_cache(maxsize=8)  # a set of cards never changes its models
def _models(cards: DeviceMatrix) -> tuple[tuple[str, ...], Vector]:
    models = [device.model.casefold() for own in cards.devices for device in own]
    names, codes = sorted(set(models)), np.zeros_like(cards.free)
    codes[cards.present] = [names.index(model) for model in models]
    return tuple(names), codes


def reservations(table: HostTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Of memory and of CPU: what is reserved, with a host's own reserve, and out of how much."""
    reserves, totals = _sizes(table)
    return reserves + np.array([table.used_memory, table.used_cpu]), totals.copy()


@lru_cache(maxsize=4)  # a table never changes its hosts
def _sizes(table: HostTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    reserves = table.column(lambda h: h.reserve_memory), table.column(lambda h: h.reserve_cpu)
    memory = table.column(lambda h: round(h.memory * table.pools[h.pool].memory_overcommit))
    return np.array(reserves, float), np.array([memory, table.real_cpu], float)


def loads(ledger: Ledger, service: Service) -> HostLoad:
    table = ledger.table
    used = table.used_cpu, table.used_memory, table.instances, ledger.siblings(service)
    return HostLoad(table.total_cpu, table.total_memory, *used)
