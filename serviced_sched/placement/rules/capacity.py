"""Exact room. An oversubscribing service leaves CPU and memory to its strategy instead."""

from abc import abstractmethod

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.model.units import format_size, to_cores
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Vector

MAX_INSTANCES_PER_HOST = 2000  # keeps a host's documents within one ZooKeeper request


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

    def nearest(self, rows: Vector) -> int:
        return int(rows[self.free()[rows].argmax()])

    def shortfall(self, service: Service, row: int) -> int:
        return self.request(service) - int(self.free()[row])


class MemoryRule(_ResourceRule):
    def request(self, service: Service) -> int:
        return service.memory

    def free(self) -> Vector:
        return self.table.total_memory - self.table.used_memory

    def refusal(self, service: Service, row: int) -> str:
        lacking, needed = format_size(self.shortfall(service, row)), format_size(service.memory)
        return f"{self.table.names[row]} lacks {lacking} of the {needed} of memory needed"


class CpuRule(_ResourceRule):
    def request(self, service: Service) -> int:
        return service.cpu

    def free(self) -> Vector:
        return self.table.total_cpu - self.table.used_cpu

    def refusal(self, service: Service, row: int) -> str:
        lacking, needed = to_cores(self.shortfall(service, row)), to_cores(service.cpu)
        return f"{self.table.names[row]} lacks {lacking} of the {needed} cpu needed"


class InstanceCeilingRule(Rule):
    def room(self, service: Service) -> Vector:
        return np.maximum(MAX_INSTANCES_PER_HOST - self.table.instances, 0)

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is at the limit of {MAX_INSTANCES_PER_HOST} instances"
