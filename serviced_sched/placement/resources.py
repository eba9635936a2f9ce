"""Arithmetic on CPU and memory, shared by the rules and the searches.

An array here has a row for memory and then one for CPU. serviced's own score and the solver's
constraints do their own arithmetic, because they round in their own ways.
"""

from collections.abc import Iterable

import numpy as np

from serviced_sched.model.host import Size
from serviced_sched.model.service import Service
from serviced_sched.placement.table import HostTable, Mask, Vector


def size(service: Service) -> Vector:
    """Returns what one instance reserves."""
    return np.array((service.memory, service.cpu), np.int64)


def total_size(services: Iterable[Service]) -> Vector:
    """Returns the total that one instance of each service reserves. A service may be repeated."""
    return sum(map(size, services), np.zeros(2, np.int64))


def free(table: HostTable) -> Vector:
    """Returns what each host has left, which is negative where the host is overfull."""
    return np.array((table.free_memory, table.free_cpu))


def expected(expected_size: Size) -> Vector:
    """Returns the result of `Ledger.expected_size` as an array."""
    return np.array((expected_size.memory, expected_size.cpu), np.int64)


def estimated(table: HostTable) -> Vector:
    """Returns the sum of the estimates on each host."""
    return np.array((table.estimated_memory, table.estimated_cpu))


def expected_free(table: HostTable) -> Vector:
    """Returns what each host has left once estimates count too. It steers, and never refuses."""
    return free(table) - estimated(table)


def total_free(table: HostTable, hosts: Mask) -> Vector:
    """Returns what these hosts have left together. An overfull host counts as having 0."""
    total: Vector = np.maximum(free(table)[:, hosts], 0).sum(axis=1)
    return total


def room(available: Vector, amount: int) -> Vector:
    """Returns how many times a positive amount of one resource fits on each host."""
    return np.maximum(available // amount, 0)


def shortfall(table: HostTable, wanted: Vector) -> Vector:
    """Returns what each host lacks for this size. It is 0 for a resource that is not wanted."""
    column = wanted[:, None]
    lacking: Vector = np.maximum(column - free(table), 0) * (column > 0)
    return lacking


def fits(table: HostTable, service: Service) -> Mask:
    """Returns the hosts that can take one more instance without being oversubscribed."""
    has_memory: Mask = (table.free_memory >= service.memory) | (not service.memory)
    return has_memory & ((table.free_cpu >= service.cpu) | (not service.cpu))


def totals_fit(table: HostTable, hosts: Mask, wanted: Vector) -> bool:
    """Returns whether these hosts have this much left in total, however it is divided."""
    return bool((wanted <= total_free(table, hosts)).all())


def burst_cost(table: HostTable, service: Service) -> Vector:
    """Ranks hosts for a service that may burst: ordinary hosts, burst hosts, then full hosts.

    Full hosts need a rank because CPU and memory refuse no host to a service that oversubscribes.
    """
    is_full = (table.used_cpu + service.cpu > table.total_cpu) & (service.cpu > 0)
    is_full |= (table.used_memory + service.memory > table.total_memory) & (service.memory > 0)
    cost: Vector = table.burst + 2 * is_full
    return cost
