"""The history of what a service's instances use, from which `recommend` proposes reservations.

A reservation is the same for all instances of a service, so the history follows the busiest one.
It has one span for each of the last 24 hours, and one for each day of the week before them.
"""

from collections.abc import Iterable
from itertools import groupby

from serviced_sched.model.value import Value

HOUR, DAY = 3600, 86400
LONGEST_HISTORY = 7 * DAY  # The oldest day goes as a whole, so up to a day more is kept.
MAX_SPANS = 24 + 8


class Level(Value, frozen=True, array_like=True, gc=False):
    """The use of one resource, in millicores or bytes."""

    mean: int
    peak: int


class Span(Value, frozen=True, array_like=True, gc=False):
    """What was measured in one period."""

    start: int
    seconds: int  # for how long an instance was measured, which may be far less than the period
    cpu: Level | None  # None if it was not measured
    memory: Level | None
    kills: int  # how often an instance was killed for running out of memory
    killed_at: int  # the most memory that was too little for one of those; 0 if that is not known


class UseHistory(Value, frozen=True):
    spans: tuple[Span, ...] = ()  # oldest first

    @property
    def seconds(self) -> int:
        return sum(span.seconds for span in self.spans)

    @property
    def total(self) -> Span:
        return _merge(self.spans[0].start if self.spans else 0, self.spans)

    def with_span(self, new: Span) -> "UseHistory":
        """Returns the history with a further measurement, from which all ages are counted."""
        this_hour = new.start - new.start % HOUR
        too_old = this_hour - LONGEST_HISTORY - DAY

        def period_of(span: Span) -> int:
            start = min(span.start, this_hour)  # It is later only if the clock has been set back.
            return start - start % (HOUR if this_hour - start < DAY else DAY)

        kept = (span for span in (*self.spans, new) if period_of(span) > too_old)
        periods = groupby(kept, period_of)
        return UseHistory(tuple(_merge(start, tuple(spans)) for start, spans in periods))


NO_HISTORY = UseHistory()


def _merge(start: int, spans: tuple[Span, ...]) -> Span:
    if len(spans) == 1 and spans[0].start == start:
        return spans[0]
    return Span(
        start,
        sum(span.seconds for span in spans),
        _merge_levels((span.cpu, span.seconds) for span in spans),
        _merge_levels((span.memory, span.seconds) for span in spans),
        sum(span.kills for span in spans),
        max((span.killed_at for span in spans), default=0),
    )


def _merge_levels(levels: Iterable[tuple[Level | None, int]]) -> Level | None:
    """Takes each level with the seconds for which it was measured."""
    known = [(level, max(seconds, 1)) for level, seconds in levels if level]
    if not known:
        return None
    mean = sum(level.mean * weight for level, weight in known) / sum(w for _, w in known)
    return Level(round(mean), max(level.peak for level, _ in known))
