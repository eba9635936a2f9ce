"""How much of each named resource the hosts have, and how much of it their instances take."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Mask, Vector
from serviced_sched.placement.usage.standbys import StandbyUsage


class NamedResourceUsage:
    """Each answer has a value for every host. Do not change it.

    A name gets its arrays only when it is used, as every host may have names of its own.
    """

    def __init__(self, table: HostTable, standbys: StandbyUsage) -> None:
        self._table, self._standbys = table, standbys
        self._totals: dict[str, Vector] = {}
        self._used: dict[str, Vector] = defaultdict(table.zeros)
        self._nothing = table.zeros()

    @cached_property
    def names(self) -> set[str]:
        return {name for host in self._table.hosts for name in host.resources}

    def total(self, name: str) -> Vector:
        if name not in self.names:
            return self._nothing
        if name not in self._totals:
            self._totals[name] = self._table.column(lambda host: host.resources.get(name, 0))
        return self._totals[name]

    def used(self, name: str) -> Vector:
        return self._used.get(name, self._nothing)

    def held(self, name: str) -> Vector:
        """Returns what each host holds for standbys."""
        held = self._standbys.named.get(name)
        return self._nothing if held is None else held.amounts

    def free(self, name: str) -> Vector:
        """Returns what each host has left, which is negative where the host is overfull."""
        return self.total(name) - self.used(name) - self.held(name)

    def shortfall(self, service: Service) -> Vector:
        """Returns what each host lacks for one instance, with a row for each of its resources."""
        lacking = [amount - self.free(name) for name, amount in service.resources.items()]
        return np.array(lacking, np.int64).reshape(len(lacking), len(self._table)).clip(0)

    def totals_fit(self, service: Service, hosts: Mask, count: int = 1) -> bool:
        """Returns whether these hosts have enough left in total, however it is divided."""
        return all(
            int(self.free(name)[hosts].clip(0).sum()) >= count * amount
            for name, amount in service.resources.items()
        )

    def count(self, service: Service, row: int, sign: int) -> None:
        """Adds one instance (`sign` 1) or removes it (-1)."""
        for name, amount in service.resources.items():
            self._used[name][row] += sign * amount
