"""Which copies would free enough memory and CPU between them. The rules have the last word."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service


class Sized(NamedTuple):
    copy: Copy
    memory: int  # that its leaving frees on the host in question
    cpu: int

    @classmethod
    def of(cls, service: Service, copy: Copy, host: str) -> "Sized":
        return cls(copy, service.memory, service.cpu) if copy.host == host else cls(copy, 0, 0)

    @property
    def likeness(self) -> object:
        return self.copy.service, self.copy.host, self.copy.claims


def could_cover(sized: list[Sized], size: int, memory: int, cpu: int) -> bool:
    return (
        size <= len(sized)
        and sum(sorted(each.memory for each in sized)[-size:]) >= memory
        and sum(sorted(each.cpu for each in sized)[-size:]) >= cpu
    )


def covers(
    sized: list[Sized], size: int, memory: int, cpu: int, spend: Callable[[int], bool]
) -> Iterator[tuple[Copy, ...]]:
    """Sets of so many, from a list that rises by memory. Each starts with its largest.

    The small sets come first. They end when `spend` says that no work is left.
    """
    if not size:
        yield from [()] * (memory <= 0 and cpu <= 0)
        return
    most_cpu = list(accumulate((each.cpu for each in sized), max))
    sums = [0, *accumulate(each.memory for each in sized)]
    for n, each in enumerate(sized):
        if not spend(1):
            return
        is_twin = n + 1 < len(sized) and sized[n + 1].likeness == each.likeness
        if is_twin or n + 1 < size or size * most_cpu[n] < cpu:
            continue
        if sums[n + 1] - sums[n + 1 - size] >= memory:
            for rest in covers(sized[:n], size - 1, memory - each.memory, cpu - each.cpu, spend):
                yield each.copy, *rest
