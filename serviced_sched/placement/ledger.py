"""Which copies are where, and what room that leaves. Kept up to date one copy at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import MappingProxyType

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.placement.adapters import ServiceConfig, StrategyHost, to_percent
from serviced_sched.placement.rules import RULES
from serviced_sched.placement.rules.interface import UNLIMITED, ClaimingRule
from serviced_sched.placement.table import HostTable, Vector

_UNKNOWN_SERVICE = Service("unknown")  # its record is unreadable, so its size is too


class Ledger:
    """A copy reserves what its service asks for now, whichever revision it runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.table = HostTable(snapshot)
        self.rules = [rule(self.table) for rule in RULES]
        self._claiming = [rule for rule in self.rules if isinstance(rule, ClaimingRule)]
        self._on_host: list[dict[int, Copy]] = [{} for _ in self.table.names]
        self._of_service: dict[str, set[Copy]] = {}
        self._adapters: dict[int, StrategyHost] = {}
        for copy in snapshot.copies():
            if copy.claims is None:
                copy = replace(copy, claims=self.claims(self._service(copy), copy.host))
            self.add(copy)

    def add(self, copy: Copy) -> None:
        row = self.table.row[copy.host]
        self._on_host[row][copy.serial] = copy
        self._of_service.setdefault(copy.service, set()).add(copy)
        self._count(copy, row, 1)
        for rule in self._claiming:
            rule.placed(copy, row)

    def remove(self, copy: Copy) -> None:
        row = self.table.row[copy.host]
        del self._on_host[row][copy.serial]
        self._of_service[copy.service].remove(copy)
        if not self._of_service[copy.service]:
            del self._of_service[copy.service]
        self._count(copy, row, -1)
        for rule in self._claiming:
            rule.removed(copy, row)

    @contextmanager
    def without(self, copies: Collection[Copy]) -> Iterator[None]:
        """Look at the cluster as if these copies were gone."""
        for copy in copies:
            self.remove(copy)
        try:
            yield
        finally:
            for copy in copies:
                self.add(copy)

    def copies_on(self, host: str) -> tuple[Copy, ...]:
        copies = self._on_host[self.table.row[host]]
        return tuple(copies[serial] for serial in sorted(copies))

    def copies_of(self, service: str) -> list[Copy]:
        copies = self._of_service.get(service, ())
        return sorted(copies, key=lambda copy: (copy.index, copy.since, copy.host, copy.serial))

    def room(self, service: Service, *, scope_only: bool = False) -> Vector:
        """How many more instances each host can take."""
        room = np.full(len(self.table), UNLIMITED, np.int64)
        for rule in self.rules:
            if (rule.is_scope or not scope_only) and (allowed := rule.room(service)) is not None:
                np.minimum(room, allowed, out=room)
        return room

    def claims(self, service: Service, host: str) -> tuple[str, ...]:
        row = self.table.row[host]
        return tuple(claim for rule in self._claiming for claim in rule.claim(service, row))

    def siblings(self, service: Service) -> Vector:
        copies = self._of_service.get(service.key, ())
        rows = [self.table.row[copy.host] for copy in copies if copy.goal != "follow"]
        return np.bincount(np.array(rows, np.int64), minlength=len(self.table))

    def service_adapter(self, service: Service) -> ServiceConfig:
        policy = service.strategy or self._snapshot.pool(service.pool).strategy
        return ServiceConfig(service.key, to_percent(service.cpu), service.memory, policy)

    def host_adapter(self, row: int) -> StrategyHost:
        if row not in self._adapters:
            host = self.table.hosts[row]
            copies = [copy for copy in self.copies_on(host.name) if copy.goal != "follow"]
            self._adapters[row] = StrategyHost(
                host.name,
                to_cores(int(self.table.total_cpu[row])),
                int(self.table.total_memory[row]),
                tuple(self.service_adapter(self._service(copy)) for copy in copies),
                MappingProxyType(host.labels),
            )
        return self._adapters[row]

    def _service(self, copy: Copy) -> Service:
        return self._snapshot.services.get(copy.service, _UNKNOWN_SERVICE)

    def _count(self, copy: Copy, row: int, sign: int) -> None:
        if copy.goal == "follow":
            return
        service = self._service(copy)
        self.table.used_cpu[row] += sign * service.cpu
        self.table.used_memory[row] += sign * service.memory
        self.table.instances[row] += sign
        self._adapters.pop(row, None)
