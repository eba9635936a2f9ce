"""The mix of each pool: the sizes of its running and pending instances, with their counts."""

from collections import Counter, defaultdict

from serviced_sched.model.service import Service
from serviced_sched.placement.strategy_api import Shape
from serviced_sched.placement.table import HostTable


class Mix:
    def __init__(self, table: HostTable) -> None:
        self._hosts_in = Counter(host.pool for host in table.hosts)
        self._counts: dict[str, Counter[Shape]] = defaultdict(Counter)
        self._sorted: dict[str, tuple[tuple[Shape, int], ...]] = {}

    def count(self, service: Service, sign: int) -> None:
        if service.state in ("running", "paused"):
            wanted = service.instances
            number = wanted if isinstance(wanted, int) else self._hosts_in[service.pool]
            shape = Shape(service.cpu, service.memory, service.task.devices)
            self._counts[service.pool][shape] += sign * number
            self._sorted.pop(service.pool, None)

    def of_pool(self, pool: str) -> tuple[tuple[Shape, int], ...]:
        """Returns each size with its count, in an order that does not depend on history."""
        if pool not in self._sorted:
            self._sorted[pool] = tuple(sorted((+self._counts[pool]).items(), key=repr))
        return self._sorted[pool]
