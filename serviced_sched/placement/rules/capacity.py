"""Exact room. An oversubscribing service leaves CPU and memory to its strategy instead."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.host import NO_SIZE
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted, format_size, to_cores
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Vector


class _ResourceRule(Rule):
    @abstractmethod
    def request(self, service: Service) -> int: ...

    @abstractmethod
    def free(self) -> Vector: ...

    def room(self, service: Service) -> Vector | None:
        request = self.request(service)
        if service.oversubscribe or not request:
            return None
        return np.maximum(self.free() // request, 0)

    def distance(self, service: Service) -> NDArray[np.float64]:
        return 1 - self.free() / self.request(service)

    def shortfall(self, service: Service, row: int) -> int:
        return self.request(service) - int(self.free()[row])


class MemoryRule(_ResourceRule):
    name, stage = "memory", "room"

    def fix(self, service: Service, row: int) -> str | None:
        fits = self.free()[row] > 0
        return f"with {format_size(self.shortfall(service, row))} less memory" if fits else None

    def request(self, service: Service) -> int:
        return service.memory

    def free(self) -> Vector:
        return self.table.free_memory

    def refusal(self, service: Service, row: int) -> str:
        lacking, needed = format_size(self.shortfall(service, row)), format_size(service.memory)
        return f"{self.table.names[row]} lacks {lacking} of the {needed} of memory needed" + _held(
            format_size, self.table.held_memory[row]
        )


class CpuRule(_ResourceRule):
    name, stage = "cpu", "room"

    def fix(self, service: Service, row: int) -> str | None:
        fits = self.free()[row] > 0
        return f"with {to_cores(self.shortfall(service, row))} less cpu" if fits else None

    def request(self, service: Service) -> int:
        return service.cpu

    def free(self) -> Vector:
        return self.table.free_cpu

    def refusal(self, service: Service, row: int) -> str:
        lacking, needed = to_cores(self.shortfall(service, row)), to_cores(service.cpu)
        return f"{self.table.names[row]} lacks {lacking} of the {needed} cpu needed" + _held(
            to_cores, self.table.held_cpu[row]
        )


def _held(shown: Callable[[int], object], amount: int) -> str:
    return f", as it holds {shown(int(amount))} for standbys" if amount else ""


class InstanceCeilingRule(Rule):
    name, stage = "instances", "room"

    def room(self, service: Service) -> Vector:
        return np.maximum(self._ceiling(service) - self.table.instances, 0)

    def refusal(self, service: Service, row: int) -> str:
        limit = counted(self._ceiling(service), "instance")
        return f"{self.table.names[row]} is at the limit of {limit}"

    def fix(self, service: Service, row: int) -> str:
        return f"with a higher max_instances_per_host for pool {service.pool}"

    def _ceiling(self, service: Service) -> int:
        return self.ledger.snapshot.pool(service.pool).max_instances_per_host


class MaxPerHostRule(Rule):
    name, stage = "max_per_host", "matching"

    def room(self, service: Service) -> Vector | None:
        if service.max_per_host is None:
            return None
        return np.maximum(service.max_per_host - self.ledger.siblings(service), 0)

    def refusal(self, service: Service, row: int) -> str:
        has = self.ledger.siblings(service)[row]
        return (
            f"{self.table.names[row]} has {has} of it, and max_per_host is {service.max_per_host}"
        )

    def fix(self, service: Service, row: int) -> str:
        return f"with max_per_host: {self.ledger.siblings(service)[row] + 1}"


class SizePolicyRule(Rule):
    name, stage = "size", "allowed"

    def room(self, service: Service) -> Vector | None:
        return self.table.zeros() if self._breach(service) else None

    def refusal(self, service: Service, row: int) -> str:
        host = self.table.names[row]
        return f"{host} is in pool {service.pool}, which takes {self._breach(service)}"

    def fix(self, service: Service, row: int) -> str:
        return f"with {self._breach(service)}"

    def _breach(self, service: Service) -> str:
        pool = self.ledger.snapshot.pool(service.pool)
        if pool.min_size == pool.max_size == NO_SIZE:
            return ""
        bounds = []
        for resource, shown in (("cpu", to_cores), ("memory", format_size)):
            asked, low, high = (
                getattr(s, resource) for s in (service, pool.min_size, pool.max_size)
            )
            if asked < low or 0 < high < asked:
                word, bound = ("least", low) if asked < low else ("most", high)
                bounds.append(f"at {word} {shown(bound)} {resource}, not {shown(asked)}")
        return " and ".join(bounds)
