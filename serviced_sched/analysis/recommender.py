"""Proposes a service's reservations from its history of use.

A fixed margin above the peak wastes room on a steady service, and is too small for one that swings.
So the margin here grows with the swing. The constants were chosen on the tuning half of the traces
of `benchmarks/recommend.py`.
"""

from collections.abc import Iterable, Iterator
from math import ceil, sqrt
from typing import Literal, NamedTuple

from serviced_sched.model.host import Pool
from serviced_sched.model.service import Service
from serviced_sched.model.task import Limits
from serviced_sched.model.units import counted, format_duration
from serviced_sched.model.use_history import DAY, HOUR, Level, UseHistory
from serviced_sched.placement.usage.quotas import format_amount

Resource = Literal["cpu", "memory"]

ENOUGH_HISTORY = 12 * HOUR

_MARGIN, _SWING_MARGIN = 1.05, 0.45
_LEAST_ABOVE_PEAK = 1.03
_ABOVE_KILL = 1.25  # A kill hides how much more the instance wanted, so this is a guess.
_MIB = 1024**2
_LEAST_CPU, _LEAST_MEMORY = 10, 8 * _MIB
# A reservation within these shares of the need stays, or else every answer would change it.
_CLOSE_ENOUGH = 0.98, 1.1


class Amounts(NamedTuple):
    """Millicores and bytes for one instance. None means that nothing is known."""

    cpu: int | None
    memory: int | None


class Recommendation(NamedTuple):
    proposed: Amounts
    needed: Amounts  # what the history calls for, whatever the service's limits and pool allow
    is_provisional: bool  # The history is too short to act on.
    notes: list[str]


def recommend(
    service: Service,
    pool: Pool,
    history: UseHistory,
    now: float,
    min_history: float = ENOUGH_HISTORY,
) -> Recommendation:
    """`service` has its pool's default size where it reserves nothing."""
    needed, total = find_need(history), history.total
    limits = (service.task.limits if service.task.runtime != "process" else None) or Limits()
    length = _length_of(service, history)
    notes = list(_describe_history(service, history, needed, length, min_history, now))
    if total.kills:
        notes.append(f"it ran out of memory {counted(total.kills, 'time')}, so it may need more")

    def propose(resource: Resource, need: int | None, may_fall: bool = True) -> int | None:
        if need is None:
            return None
        reserved, limit = getattr(service, resource), getattr(limits, resource)
        if service.autoscale and isinstance(getattr(service.autoscale, resource), str):
            # Use then follows the reservation, so each proposal would lower the next one.
            notes.append(f"its {resource} stays, since autoscale aims at a share of it")
            return int(reserved)
        least, most = getattr(pool.min_size, resource), getattr(pool.max_size, resource)
        low, high = (share * need for share in _CLOSE_ENOUGH)
        amount = reserved if low <= reserved and (reserved <= high or not may_fall) else need
        for ceiling, name in ((limit, "its limit"), (most, "its pool's max_size")):
            if 0 < ceiling < need:
                allowed, wanted = (format_amount(resource, each) for each in (ceiling, need))
                notes.append(f"it should have {wanted}, but {name} is {allowed}")
            amount = min(amount, ceiling or amount)
        return int(max(amount, least))

    proposed = Amounts(
        propose("cpu", needed.cpu), propose("memory", needed.memory, may_fall=not total.kills)
    )
    return Recommendation(proposed, needed, not history.spans or length < min_history, notes)


def find_need(history: UseHistory) -> Amounts:
    """Returns what one instance should have, by its history alone."""
    total = history.total
    cpu = memory = None
    if total.cpu:
        # Too little CPU only slows an instance, so one busy period, such as its start, is ignored.
        usual = _recurring_peak(span.cpu for span in history.spans)
        cpu = max(ceil(_with_margin(usual, usual, total.cpu.mean)), _LEAST_CPU)
    size = _ABOVE_KILL * total.killed_at
    if total.memory:
        usual, peak = _recurring_peak(span.memory for span in history.spans), total.memory.peak
        size = max(size, _with_margin(usual, peak, total.memory.mean), _LEAST_ABOVE_PEAK * peak)
    if total.memory or size:
        memory = max(ceil(size / _MIB) * _MIB, _LEAST_MEMORY)
    return Amounts(cpu, memory)


def _recurring_peak(levels: Iterable[Level | None]) -> int:
    """Returns the highest use that two periods have reached, or the peak of the only period."""
    return sorted(level.peak for level in levels if level)[-2:][0]


def _with_margin(usual: int, peak: int, mean: int) -> float:
    """The root gives a small swing more than its share, since it is often a sign of larger ones."""
    return _MARGIN * usual + _SWING_MARGIN * sqrt(max(peak - mean, 0) * peak)


def _length_of(service: Service, history: UseHistory) -> int:
    """A batch service may run for minutes a day, so the time between its runs counts too."""
    if service.batch and history.spans:
        return max(history.spans[-1].start - history.spans[0].start, history.seconds)
    return history.seconds


def _describe_history(
    service: Service,
    history: UseHistory,
    needed: Amounts,
    length: int,
    min_history: float,
    now: float,
) -> Iterator[str]:
    if not history.seconds:
        yield "not measured yet"
        return
    if length < min_history:
        yield f"provisional until it has {format_duration(min_history)} of history"
    if needed.memory is None:
        yield "its hosts do not count memory"
    if not service.batch and (age := now - history.spans[-1].start) > DAY:
        yield f"last measured {format_duration(age)} ago"
