"""Rules for memory, CPU, the number of instances, and a pool's limits on size.

The memory and CPU rules do not limit a service that oversubscribes. Its strategy decides instead.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.host import NO_SIZE
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted, format_size, to_cores
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    FixedRule,
    HostLocalRule,
    LoadRule,
    Locality,
)
from serviced_sched.placement.table import Vector


class _ResourceRule(LoadRule):
    @abstractmethod
    def amount(self, service: Service) -> int: ...

    @abstractmethod
    def free(self) -> Vector: ...

    def room(self, request: PlacementRequest) -> Vector | None:
        amount = self.amount(request.service)
        if request.service.oversubscribe or not amount:
            return None
        return resources.room(self.free(), amount)

    def amounts(self, service: Service) -> Mapping[str, int]:
        return {self.name: self.amount(service)}

    def free_amount(self, name: str) -> Vector:
        return self.free()

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        return 1 - self.free() / self.amount(request.service)

    def shortfall(self, service: Service, row: int) -> int:
        return self.amount(service) - int(self.free()[row])


class MemoryRule(_ResourceRule):
    name, stage = "memory", "room"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        fits = self.free()[row] > 0
        return (
            f"with {format_size(self.shortfall(request.service, row))} less memory"
            if fits
            else None
        )

    def amount(self, service: Service) -> int:
        return service.memory

    def free(self) -> Vector:
        return self.table.free_memory

    def refusal(self, request: PlacementRequest, row: int) -> str:
        free, memory = int(self.free()[row]), request.service.memory
        lacking, needed = format_size(memory - max(free, 0)), format_size(memory)
        return (
            f"{self.table.names[row]} lacks {lacking} of the {needed} of memory needed"
            + _describe_excess(format_size, free)
            + _describe_held(format_size, self.table.held_memory[row])
        )


class CpuRule(_ResourceRule):
    name, stage = "cpu", "room"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        fits = self.free()[row] > 0
        return f"with {to_cores(self.shortfall(request.service, row))} less cpu" if fits else None

    def amount(self, service: Service) -> int:
        return service.cpu

    def free(self) -> Vector:
        return self.table.free_cpu

    def refusal(self, request: PlacementRequest, row: int) -> str:
        free, cpu = int(self.free()[row]), request.service.cpu
        lacking, needed = to_cores(cpu - max(free, 0)), to_cores(cpu)
        return (
            f"{self.table.names[row]} lacks {lacking} of the {needed} cpu needed"
            + _describe_excess(to_cores, free)
            + _describe_held(to_cores, self.table.held_cpu[row])
        )


def _describe_excess(format_amount: Callable[[int], object], free: int) -> str:
    return f", and is already {format_amount(-free)} over its capacity" if free < 0 else ""


def _describe_held(format_amount: Callable[[int], object], amount: int) -> str:
    return f", as it holds {format_amount(int(amount))} for standbys" if amount else ""


class InstanceCeilingRule(LoadRule):
    name, stage = "instances", "room"

    def room(self, request: PlacementRequest) -> Vector:
        return np.maximum(self._ceiling(request.service) - self.table.instances, 0)

    def refusal(self, request: PlacementRequest, row: int) -> str:
        limit = counted(self._ceiling(request.service), "instance")
        return f"{self.table.names[row]} is at the limit of {limit}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"with a higher max_instances_per_host for pool {request.service.pool}"

    def amounts(self, service: Service) -> Mapping[str, int]:
        return {self.name: 1}

    def free_amount(self, name: str) -> Vector:
        pools = self.table.pools
        ceilings = self.table.column(lambda host: pools[host.pool].max_instances_per_host)
        return ceilings - self.table.instances

    def _ceiling(self, service: Service) -> int:
        return self.ledger.snapshot.pool(service.pool).max_instances_per_host


class MaxPerHostRule(HostLocalRule):
    name, stage = "max_per_host", "matching"
    ignores_neighbours = True

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if service.max_per_host is None:
            return None
        return np.maximum(service.max_per_host - self.ledger.siblings(service), 0)

    def refusal(self, request: PlacementRequest, row: int) -> str:
        has = counted(int(self.ledger.siblings(request.service)[row]), "instance")
        most = request.service.max_per_host
        return f"{self.table.names[row]} has {has} of this service, and max_per_host is {most}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"with max_per_host: {self.ledger.siblings(request.service)[row] + 1}"

    def locality(self, service: Service) -> Locality:
        return "fixed" if service.max_per_host is None else "host"

    def requirement(self, service: Service) -> Hashable:
        return None

    def count_closed_hosts(self, services: Sequence[Service]) -> Mapping[str, int]:
        """Counts 0 if the strategy requires separation, which closes those hosts already."""
        return {
            service.key: 0
            if self.ledger.traits(service).separation == "require"
            else -(-self.ledger.most_instances(service.key) // service.max_per_host)
            for service in services
            if service.max_per_host
        }


class SizePolicyRule(FixedRule):
    name, stage = "size", "allowed"

    def room(self, request: PlacementRequest) -> Vector | None:
        return self.table.zeros() if self._describe_violation(request.service) else None

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host, service = self.table.names[row], request.service
        return f"{host} is in pool {service.pool}, which takes {self._describe_violation(service)}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"with {self._describe_violation(request.service)}"

    def requirement(self, service: Service) -> Hashable:
        return self._describe_violation(service)

    def _describe_violation(self, service: Service) -> str:
        """Says which size limits of its pool the service breaks, or returns an empty string."""
        pool = self.ledger.snapshot.pool(service.pool)
        if pool.min_size == pool.max_size == NO_SIZE:
            return ""
        bounds = []
        for resource, format_amount in (("cpu", to_cores), ("memory", format_size)):
            asked, low, high = (
                getattr(s, resource) for s in (service, pool.min_size, pool.max_size)
            )
            if asked < low or 0 < high < asked:
                word, bound = ("least", low) if asked < low else ("most", high)
                bounds.append(
                    f"at {word} {format_amount(bound)} {resource}, not {format_amount(asked)}"
                )
        return " and ".join(bounds)
