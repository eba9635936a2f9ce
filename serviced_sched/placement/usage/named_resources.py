"""How much of each named resource the hosts have, and how much of it their instances take."""

from collections import defaultdict

from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Vector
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
        self.names = {name for host in table.hosts for name in host.resources}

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

    def count(self, service: Service, row: int, sign: int) -> None:
        """Adds one instance (`sign` 1) or removes it (-1)."""
        for name, amount in service.resources.items():
            self._used[name][row] += sign * amount
