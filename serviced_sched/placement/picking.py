"""Runs a strategy, in whichever form it offers, over the hosts that have room."""

import dataclasses
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.service import Service
from serviced_sched.placement.host_view import HostView, loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.strategies import Strategy, StrategyFailure
from serviced_sched.placement.strategy_api import HostLoad, StrategyHost
from serviced_sched.placement.table import Vector

_Entry = tuple[Any, ...]  # a rank, and then the row
_FEW = 8


Picker = Callable[[Vector, int], Iterator[int]]  # from the hosts offered, up to so many


class Ranking:
    """Ranks all hosts once. A pick changes only its own host's rank, so only that is redone."""

    def __init__(
        self, strategy: Strategy, ledger: Ledger, service: Service, room: Vector, most: int
    ) -> None:
        """Of the hosts that have room, it keeps the `most` that rank first."""
        assert strategy.rank
        self._rank, self._accepts = strategy.rank, strategy.accepts
        self._service, self._config = service, ledger.service_adapter(service)
        self._room, self._taken = room.copy().data, dict[int, int]()
        rows, self._loads = room.nonzero()[0], HostLoad(*[c.copy() for c in loads(ledger, service)])
        rows, ranks = self._ranked(rows, 0)
        best = _lowest(ranks, len(rows), most)
        self._order = _entries([part[best] for part in ranks], rows := rows[best])
        # Most hosts are picked once, and ranking them all for that is quicker than each in turn.
        self._second: dict[int, _Entry] | None = None
        if len(rows) > _FEW:
            rows, ranks = self._ranked(rows, 1)
            self._second = dict(zip(rows.tolist(), _entries(ranks, rows), strict=True))
        self._picked: int | None = None  # and not yet ranked again, which may never be needed

    def picks(self, room: Vector, count: int) -> Iterator[int]:
        order, left = self._order, room.copy().data
        for _ in range(count):
            if self._picked is not None:
                if again := self._after_taking(self._picked):
                    insort(order, again)
                self._picked = None
            for place, entry in enumerate(order):
                if left[row := entry[-1]]:
                    del order[place]
                    break
            else:
                return
            self._picked = row
            left[row] -= 1
            yield row

    def _after_taking(self, row: int) -> _Entry | None:
        self._taken[row] = taken = self._taken.get(row, 0) + 1
        if taken >= self._room[row]:
            return None
        if taken == 1 and self._second is not None:
            return self._second.get(row)
        load = self._with(HostLoad(*[column.item(row) for column in self._loads]), taken)
        if self._accepts and not self._accepts(self._config, load):
            return None
        return *self._rank(self._config, load), row

    def _ranked(self, rows: Vector, taken: int) -> tuple[Vector, list[NDArray[Any]]]:
        """Those that it accepts once they have so many more instances, and their ranks."""

        def loads_of(rows: Vector) -> HostLoad:
            load = HostLoad(*[column[rows] for column in self._loads])
            return self._with(load, taken) if taken else load

        if self._accepts:
            rows = rows[_column(self._accepts(self._config, loads_of(rows)), rows).astype(bool)]
        return rows, [_column(part, rows) for part in self._rank(self._config, loads_of(rows))]

    def _with(self, load: HostLoad, more: int) -> HostLoad:
        cores, size, cpu, memory, instances, siblings = load
        cpu, memory = cpu + more * self._service.cpu, memory + more * self._service.memory
        return HostLoad(cores, size, cpu, memory, instances + more, siblings + more)


def picks(
    strategy: Strategy, ledger: Ledger, service: Service, room: Vector, count: int
) -> Iterator[int]:
    if strategy.place:
        return _from_view(strategy.place, ledger, service, room, count)
    if strategy.select_hosts:
        return _from_batch(strategy.select_hosts, _Candidates(ledger, service, room), count)
    if strategy.rank:
        # Each pick brings in at most one new host, so no more than `count` can matter.
        return Ranking(strategy, ledger, service, room, count).picks(room, count)
    assert strategy.select_host
    return _one_by_one(strategy.select_host, _Candidates(ledger, service, room), count)


def picker(strategy: Strategy, ledger: Ledger, service: Service, room: Vector) -> Picker:
    """`picks`, for many offers in a row, all within `room`. Enter each pick in the ledger."""
    if strategy.rank and not (strategy.place or strategy.select_hosts):
        return Ranking(strategy, ledger, service, room, len(room)).picks
    return partial(picks, strategy, ledger, service)


class _Candidates:
    """The adapters of the hosts that still have room, which also check a strategy's answers."""

    def __init__(self, ledger: Ledger, service: Service, room: Vector) -> None:
        self.service = ledger.service_adapter(service)
        self._row = ledger.table.row
        self._room = room.tolist()
        adapters = map(ledger.host_adapter, np.flatnonzero(room).tolist())
        self._hosts = {host.host_id: host for host in adapters}

    def hosts(self) -> list[StrategyHost]:
        return list(self._hosts.values())

    def take(self, answer: object) -> int:
        name = answer.host_id if isinstance(answer, StrategyHost) else answer
        if not isinstance(name, str) or name not in self._hosts:
            raise StrategyFailure(
                f"strategy {self.service.host_policy} returned {name!r}, "
                "which is not among the hosts that have room"
            )
        row, host = self._row[name], self._hosts[name]
        self._room[row] -= 1
        if self._room[row]:
            running = (*host.running_services, self.service)
            self._hosts[name] = dataclasses.replace(host, running_services=running)
        else:
            del self._hosts[name]
        return row


def _entries(ranks: Sequence[NDArray[Any]], rows: Vector) -> list[_Entry]:
    return list(zip(*[part.tolist() for part in ranks], rows.tolist(), strict=True))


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
        values = part if len(tied) == size else part[tied]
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


def _from_view(
    place: Callable[..., Any], ledger: Ledger, service: Service, room: Vector, count: int
) -> Iterator[int]:
    config, left = ledger.service_adapter(service), room.copy()
    for row in islice(place(config, HostView(ledger, service, room), count), count):
        if not isinstance(row, int | np.integer) or not 0 <= row < len(left) or not left[row]:
            raise StrategyFailure(
                f"strategy {config.host_policy} returned {row!r}, which is not a row with room"
            )
        left[row] -= 1
        yield int(row)


def _one_by_one(select: Callable[..., Any], candidates: _Candidates, count: int) -> Iterator[int]:
    for _ in range(count):
        hosts = candidates.hosts()
        if not hosts or (answer := select(candidates.service, hosts)) is None:
            return
        yield candidates.take(answer)


def _from_batch(select: Callable[..., Any], candidates: _Candidates, count: int) -> Iterator[int]:
    for answer in islice(select(candidates.service, candidates.hosts(), count), count):
        yield candidates.take(answer)
