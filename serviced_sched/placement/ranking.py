"""Hosts in the order of a strategy's `rank`, kept so while instances are added to them."""

from bisect import insort
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.registry import Strategy
from serviced_sched.placement.scoring import HostLoad
from serviced_sched.placement.table import Vector
from serviced_sched.placement.view import loads


class Ranking:
    """Ranks all hosts once. A pick changes only its own host's rank, so only that is redone."""

    def __init__(
        self, strategy: Strategy, ledger: Ledger, service: Service, room: Vector, most: int
    ) -> None:
        """Of the hosts that have room, it keeps the `most` that rank first."""
        assert strategy.rank
        self._rank, self._accepts = strategy.rank, strategy.accepts
        self._service, self._config = service, ledger.service_adapter(service)
        rows, columns = room.nonzero()[0], loads(ledger, service)

        def loads_of(rows: Vector) -> HostLoad:
            return HostLoad(*[column[rows] for column in columns])

        if self._accepts:
            rows = rows[_column(self._accepts(self._config, loads_of(rows)), rows).astype(bool)]
        ranks = [_column(part, rows) for part in self._rank(self._config, loads_of(rows))]
        best = _lowest(ranks, len(rows), most)
        rows = rows[best]
        parts = (*(part[best] for part in ranks), rows)
        self._order = list(zip(*[part.tolist() for part in parts], strict=True))  # ends in the row
        figures = zip(*[column[rows].tolist() for column in columns], strict=True)
        self._loads = dict(zip(rows.tolist(), figures, strict=True))
        self._left = room.copy().data
        self._picked: int | None = None  # and not yet ranked again, which may never be needed

    def picks(self, room: Vector, count: int) -> Iterator[int]:
        order, left = self._order, room.copy().data
        for _ in range(count):
            if self._picked is not None:
                self._rank_again(self._picked)
            for place, entry in enumerate(order):
                if left[row := entry[-1]]:
                    del order[place]
                    break
            else:
                return
            self._picked = row
            left[row] -= 1
            yield row

    def _rank_again(self, row: int) -> None:
        service, self._picked = self._service, None
        cores, size, cpu, memory, instances, siblings = self._loads[row]
        self._loads[row] = load = HostLoad(
            cores, size, cpu + service.cpu, memory + service.memory, instances + 1, siblings + 1
        )
        self._left[row] -= 1
        if self._left[row] and (not self._accepts or self._accepts(self._config, load)):
            insort(self._order, (*self._rank(self._config, load), row))


def _column(part: Any, rows: Vector) -> NDArray[Any]:
    """A strategy may give one figure for all hosts."""
    is_whole = isinstance(part, np.ndarray) and part.shape == rows.shape
    return part if is_whole else np.broadcast_to(part, rows.shape)


def _lowest(ranks: Sequence[NDArray[Any]], size: int, most: int) -> Vector:
    """The places of the first so many, in order. Sorting only those is far quicker than all."""
    tied, ahead, wanted = np.arange(size), list[Vector](), most
    for part in ranks:
        if len(tied) <= most:
            break
        values = part[tied]
        last = values[values.argmin()] if most == 1 else np.partition(values, most - 1)[most - 1]
        if last != last:  # NaN, which sorts last but equals nothing
            return np.lexsort(ranks[::-1])[:wanted]
        if most > 1:
            ahead.append(tied[values < last])
            most -= len(ahead[-1])
        tied = tied[values == last]
    if not ahead and most == 1:
        return tied[:1]
    places = np.concatenate([*ahead, tied[:most]])
    return places[np.lexsort((places, *[part[places] for part in reversed(ranks)]))]
