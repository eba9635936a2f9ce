"""Decides whether this host is short of memory or disk.

The answer is stored in the host's record, so it changes seldom. The exact figures, which the leader
needs to relieve a host, travel with the samples instead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import get_args

from serviced_sched.model.pressure import Resource, Supply, Thresholds
from serviced_sched.model.samples import Headroom
from serviced_sched.model.units import MAX_BYTES

BEGINS_AFTER = 3.0  # so that a brief peak closes no host
# A shortage ends after this long with enough free. The time doubles if the shortage returns soon.
ENDS_AFTER, LONGEST_END = 30.0, 480.0
_SOON = 600.0


@dataclass
class _Shortage:
    """The condition of one resource."""

    why: str = ""  # It is empty while the host has enough, and stays the same while it does not.
    changing_since: float | None = None  # since when every reading has called for a change
    ends_after: float = ENDS_AFTER
    ended: float = -inf

    def update(self, lacking: Supply | None, has_enough: bool, now: float, delay: float) -> None:
        if not (has_enough if self.why else lacking):
            self.changing_since = None
            return
        if self.changing_since is None:
            self.changing_since = now
        if now - self.changing_since < (self.ends_after if self.why else delay):
            return
        self.changing_since = None
        if lacking:
            self.why = lacking.describe()
            has_returned = now - self.ended < _SOON
            self.ends_after = min(2 * self.ends_after, LONGEST_END) if has_returned else ENDS_AFTER
        else:
            self.why, self.ended = "", now


class PressureMonitor:
    """`declared_memory` is the total that the agent was given, if any. Instances share that."""

    def __init__(
        self,
        measure: Callable[[], Sequence[Supply]],
        steady: Callable[[], float],
        thresholds: Thresholds,
        declared_memory: int | None = None,
    ) -> None:
        self.pressure: dict[str, str] = {}  # for `Host.pressure`; any thread may read it
        self._measure, self._steady = measure, steady
        self._thresholds, self._declared = thresholds, declared_memory
        self._shortages: dict[Resource, _Shortage] = {r: _Shortage() for r in get_args(Resource)}
        self._has_started = False

    def start(self, earlier: Mapping[str, str]) -> None:
        """Takes the first reading. Call it before the host registers, or a full one gets work.

        `earlier` is what the host's last agent reported. It ends only as any shortage does.
        """
        for resource, shortage in self._shortages.items():
            if getattr(self._thresholds, resource) != 0:
                shortage.why = earlier.get(resource, "")
        self._read(0, delay=0.0)
        self._has_started = True

    def step(self, memory_used: int) -> Headroom | None:
        """Takes a reading, given what all the host's instances use."""
        return self._read(memory_used, BEGINS_AFTER) if self._has_started else None

    def _read(self, memory_used: int, delay: float) -> Headroom | None:
        supplies, now, thresholds = list(self._measure()), self._steady(), self._thresholds
        if total := self._declared:
            supplies.append(Supply("memory", "of its declared total", total - memory_used, total))
        for resource, shortage in self._shortages.items():
            checked = [s for s in supplies if s.resource == resource and thresholds.minimum(s)]
            lacking = next((s for s in checked if s.free < thresholds.minimum(s)), None)
            has_enough = all(s.free >= thresholds.to_recover(s) for s in checked)
            shortage.update(lacking, has_enough, now, delay)
        self.pressure = {name: each.why for name, each in self._shortages.items() if each.why}
        return _headroom([s for s in supplies if s.kind == "memory"], thresholds)


def _headroom(memory: Sequence[Supply], thresholds: Thresholds) -> Headroom | None:
    if not memory:
        return None
    amounts = (
        max(thresholds.minimum(each) - each.free for each in memory),
        max(thresholds.to_recover(each) - each.free for each in memory),
        min(each.free - thresholds.after_a_move(each) for each in memory),
    )
    return Headroom(*(min(max(amount, 0), MAX_BYTES) for amount in amounts))
