"""The host table, which holds each property of all hosts as one array."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.expressions.facts import Texts
from serviced_sched.model.host import Host
from serviced_sched.model.service import BY_HOST
from serviced_sched.model.snapshot import Snapshot

UNLIMITED = 2**40

Vector: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


class HostTable:
    """Each array has a row for every host. Rows are in name order, which breaks ties."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.names = sorted(snapshot.hosts)
        self.hosts = [snapshot.hosts[name] for name in self.names]
        self.row = {name: row for row, name in enumerate(self.names)}
        self.pools = {name: snapshot.pool(name) for name in {host.pool for host in self.hosts}}
        self.labels = [self.pools[host.pool].labels | host.labels for host in self.hosts]
        self.real_cpu = self.column(lambda host: host.cpu)
        self.total_cpu = self.column(lambda host: host.cpu_capacity(self.pools[host.pool]))
        self.total_memory = self.column(lambda host: host.memory_capacity(self.pools[host.pool]))
        self.reachable: Mask = self.column(lambda host: host.reachable) > 0
        self.short: Mask = self.column(lambda host: bool(host.pressure)) > 0  # of memory or disk
        self.burst: Mask = self.column(lambda host: host.burst) > 0
        self.lost: Mask = self.column(lambda host: snapshot.is_lost(host.name)) > 0
        # A host is cordoned by an operator, or by the leader while it avoids the host.
        self.cordoned: Mask = (
            self.column(lambda h: bool(h.cordon or snapshot.avoided_until(h.name))) > 0
        )
        self.emptying: Mask = np.zeros(len(self), bool)  # set within `Trial.empty_hosts`
        self.held_cpu = self.zeros()  # Hosts hold this CPU and memory for standbys.
        self.held_memory = self.zeros()
        self.used_cpu = self.zeros()
        self.used_memory = self.zeros()
        # These count the resources that instances do not reserve. No rule may read them.
        self.estimated_cpu = self.zeros()
        self.estimated_memory = self.zeros()
        self.instances = self.zeros()
        # This array is shared, so never change it.
        self.unlimited: Vector = np.full(len(self), UNLIMITED, np.int64)
        self._texts: dict[str, Texts] = {}
        self._label_texts: dict[str, Texts] = {}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def free_cpu(self) -> Vector:
        return self.total_cpu - self.used_cpu - self.held_cpu

    @property
    def free_memory(self) -> Vector:
        return self.total_memory - self.used_memory - self.held_memory

    @property
    def expected_cpu(self) -> Vector:
        """What the instances reserve, plus the estimates of those that reserve none."""
        return self.used_cpu + self.estimated_cpu

    @property
    def expected_memory(self) -> Vector:
        return self.used_memory + self.estimated_memory

    @property
    def in_service(self) -> Mask:
        """The hosts that are reachable, and neither cordoned nor being emptied."""
        return self.reachable & ~(self.cordoned | self.emptying)

    @property
    def is_open(self) -> Mask:
        """The hosts that take new work: those in service that have enough memory and disk."""
        return self.in_service & ~self.short

    def set_condition(self, host: Host) -> None:
        row = self.row[host.name]
        self.hosts[row], self.reachable[row] = host, host.reachable
        self.short[row] = bool(host.pressure)

    def keep_state_of(self, old: "HostTable") -> None:
        """Copies what the ledger and the planner have written, for the hosts that are in both."""
        shared = [name for name in old.names if name in self.row]
        rows, old_rows = [self.row[name] for name in shared], [old.row[name] for name in shared]
        amounts = "used_cpu", "used_memory", "estimated_cpu", "estimated_memory"
        for column in (*amounts, "instances", "lost", "cordoned"):
            getattr(self, column)[rows] = getattr(old, column)[old_rows]

    def room_if(self, admits: Callable[[Host], bool]) -> Vector:
        """Returns unlimited room on the hosts that pass the test, and none on the others."""
        admitted = self.column(admits)
        return self.unlimited if admitted.all() else UNLIMITED * admitted

    def only(self, host: str) -> Mask:
        """Returns a mask that is true for this host alone."""
        mask: Mask = np.arange(len(self)) == self.row[host]
        return mask

    def in_pool(self, pool: str) -> Mask:
        pools = self.texts("pool")
        mask: Mask = np.array([name == pool for name in pools.values])[pools.codes]
        return mask

    def column(self, value: Callable[[Host], int]) -> Vector:
        return np.fromiter(map(value, self.hosts), np.int64, len(self))

    def zeros(self) -> Vector:
        return np.zeros(len(self.names), np.int64)

    @cached_property
    def label_names(self) -> set[str]:
        return {name for labels in self.labels for name in labels}

    def texts(self, field: str) -> Texts:
        if field not in self._texts:
            self._texts[field] = Texts(getattr(host, field) for host in self.hosts)
        return self._texts[field]

    def label(self, name: str) -> Texts | None:
        return self._label(name) if name in self.label_names else None

    def domains(self, per: str) -> Texts:
        """Groups the hosts by a label, or each by itself if `per` is BY_HOST.

        Each group is a domain. Hosts that lack the label have code 0.
        """
        return self.texts("name") if per == BY_HOST else self._label(per)

    def _label(self, name: str) -> Texts:
        if name not in self._label_texts:
            self._label_texts[name] = Texts(labels.get(name) for labels in self.labels)
        return self._label_texts[name]


def per_domain(domains: Texts, amounts: Vector | Mask) -> Vector:
    """Returns the sum of the amounts over each domain's hosts, indexed by the domain's code."""
    return np.bincount(domains.codes, amounts, len(domains.values)).astype(np.int64)
