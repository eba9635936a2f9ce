"""All hosts as columns. Rows are in name order, so the lowest row is the lowest name."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.host import Host
from serviced_sched.model.snapshot import Snapshot

Vector: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


class HostTable:
    def __init__(self, snapshot: Snapshot) -> None:
        self.names = sorted(snapshot.hosts)
        self.hosts = [snapshot.hosts[name] for name in self.names]
        self.row = {name: row for row, name in enumerate(self.names)}
        self.total_cpu = self.column(lambda host: host.cpu_capacity(snapshot.pool(host.pool)))
        self.total_memory = self.column(lambda host: host.memory_capacity(snapshot.pool(host.pool)))
        self.used_cpu = self.zeros()
        self.used_memory = self.zeros()
        self.instances = self.zeros()

    def __len__(self) -> int:
        return len(self.names)

    def column(self, value: Callable[[Host], int]) -> Vector:
        return np.fromiter(map(value, self.hosts), np.int64, len(self))

    def zeros(self) -> Vector:
        return np.zeros(len(self), np.int64)
