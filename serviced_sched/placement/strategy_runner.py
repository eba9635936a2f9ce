"""Runs a strategy over the hosts that have room, using whichever function the strategy offers."""

import dataclasses
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.service import Service
from serviced_sched.placement.host_view import HostView, host_loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.strategies import Strategy, StrategyFailure
from serviced_sched.placement.strategy_api import HostLoad, StrategyHost
from serviced_sched.placement.table import Vector

_Entry = tuple[Any, ...]  # the parts of a host's rank, and then its row
_MIN_HOSTS_TO_RANK_AHEAD = 9


# Takes each host's room and a number of instances, and yields a row for up to that many.
Picker = Callable[[Vector, int], Iterator[int]]


class _Ranking:
    """Ranks all hosts once. A pick changes only its own host's rank, so only that is updated."""

    def __init__(
        self, strategy: Strategy, ledger: Ledger, service: Service, room: Vector, most: int
    ) -> None:
        """Keeps the `most` best-ranked hosts among those that have room."""
        assert strategy.rank
        self._rank, self._accepts = strategy.rank, strategy.accepts
        self._config = config = ledger.service_adapter(service)
        self._cpu, self._memory = config.requested_millicores, config.requested_memory_bytes
        self._room, self._taken = room.copy().data, dict[int, int]()
        rows, self._loads = room.nonzero()[0], host_loads(ledger, service)
        rows, ranks = self._rank_hosts(rows, 0)
        best = _lowest_positions(ranks, len(rows), most)
        self._order = _make_entries([part[best] for part in ranks], rows := rows[best])
        # Most hosts are picked once. Computing all their next ranks together is faster than
        # computing each one after its pick.
        self._after_first_pick: dict[int, _Entry] | None = None
        if len(rows) >= _MIN_HOSTS_TO_RANK_AHEAD:
            rows, ranks = self._rank_hosts(rows, 1)
            self._after_first_pick = dict(
                zip(rows.tolist(), _make_entries(ranks, rows), strict=True)
            )
        # The last host picked is ranked again only when another pick needs it.
        self._last_picked: int | None = None

    def pick_hosts(self, room: Vector, count: int) -> Iterator[int]:
        order, room_left = self._order, room.copy().data
        for _ in range(count):
            if self._last_picked is not None:
                if new_entry := self._rank_again(self._last_picked):
                    insort(order, new_entry)
                self._last_picked = None
            for position, entry in enumerate(order):
                if room_left[row := entry[-1]]:
                    del order[position]
                    break
            else:
                return
            self._last_picked = row
            room_left[row] -= 1
            yield row

    def _rank_again(self, row: int) -> _Entry | None:
        """Counts one more pick of this host. Returns its new entry, or None if it takes no more."""
        self._taken[row] = taken = self._taken.get(row, 0) + 1
        if taken >= self._room[row]:
            return None
        if taken == 1 and self._after_first_pick is not None:
            return self._after_first_pick.get(row)
        load = self._add_instances(HostLoad(*[column.item(row) for column in self._loads]), taken)
        if self._accepts and not self._accepts(self._config, load):
            return None
        return *self._rank(self._config, load), row

    def _rank_hosts(self, rows: Vector, taken: int) -> tuple[Vector, list[NDArray[Any]]]:
        """Returns the rows that the strategy accepts, and their ranks, after `taken` picks each."""

        def loads_of(rows: Vector) -> HostLoad:
            # Usually every host has room, and then picking out the rows would only copy them.
            is_whole = len(rows) == len(self._room) and not taken
            load = HostLoad(*[c.copy() if is_whole else c[rows] for c in self._loads])
            return self._add_instances(load, taken) if taken else load

        if self._accepts:
            rows = rows[_as_column(self._accepts(self._config, loads_of(rows)), rows).astype(bool)]
        return rows, [_as_column(part, rows) for part in self._rank(self._config, loads_of(rows))]

    def _add_instances(self, load: HostLoad, more: int) -> HostLoad:
        cores, size, cpu, memory, instances, siblings = load
        cpu, memory = cpu + more * self._cpu, memory + more * self._memory
        return HostLoad(cores, size, cpu, memory, instances + more, siblings + more)


def pick_hosts(
    strategy: Strategy, ledger: Ledger, service: Service, room: Vector, count: int
) -> Iterator[int]:
    """Yields the row of a host for each of up to `count` new instances."""
    if strategy.place:
        return _run_place(strategy.place, ledger, service, room, count)
    if strategy.select_hosts:
        return _run_select_hosts(strategy.select_hosts, _Candidates(ledger, service, room), count)
    if strategy.rank:
        # Each pick uses at most one new host, so only the best `count` hosts can matter.
        return _Ranking(strategy, ledger, service, room, count).pick_hosts(room, count)
    assert strategy.select_host
    return _run_select_host(strategy.select_host, _Candidates(ledger, service, room), count)


def make_picker(strategy: Strategy, ledger: Ledger, service: Service, room: Vector) -> Picker:
    """Returns a function like `pick_hosts` that is faster when it is called many times.

    Each call must offer no more room than `room`. Add each pick to the ledger before the next call.
    """
    if strategy.rank and not (strategy.place or strategy.select_hosts):
        return _Ranking(strategy, ledger, service, room, len(room)).pick_hosts
    return partial(pick_hosts, strategy, ledger, service)


class _Candidates:
    """The hosts that still have room, in the form that `select_host` and `select_hosts` receive."""

    def __init__(self, ledger: Ledger, service: Service, room: Vector) -> None:
        self.service = ledger.service_adapter(service)
        self._row = ledger.table.row
        self._room = room.tolist()
        with_estimates = self.service.counts_estimates
        adapters = (ledger.host_adapter(r, with_estimates) for r in np.flatnonzero(room).tolist())
        self._hosts = {host.host_id: host for host in adapters}
        for row in ledger.too_busy_for(service) if with_estimates else ():
            if host := self._hosts.get(ledger.table.names[row]):
                self._hosts[host.host_id] = dataclasses.replace(host, is_busy=True)

    def hosts(self) -> list[StrategyHost]:
        return list(self._hosts.values())

    def take(self, answer: object) -> int:
        """Checks a strategy's answer, counts an instance on that host, and returns its row."""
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


def _make_entries(ranks: Sequence[NDArray[Any]], rows: Vector) -> list[_Entry]:
    return list(zip(*[part.tolist() for part in ranks], rows.tolist(), strict=True))


def _as_column(part: Any, rows: Vector) -> NDArray[Any]:
    """Returns one value for each row, since a strategy may return one value for all hosts."""
    is_column = isinstance(part, np.ndarray) and part.shape == rows.shape
    return part if is_column else np.broadcast_to(part, rows.shape)


def _lowest_positions(ranks: Sequence[NDArray[Any]], size: int, most: int) -> Vector:
    """Returns the positions of the `most` lowest ranks, in order.

    Sorting only those is much faster than sorting all ranks.
    """
    tied, ahead, wanted = np.arange(size), list[Vector](), most
    for part in ranks:
        if len(tied) <= most:
            break
        values = part if len(tied) == size else part[tied]
        last = values[values.argmin()] if most == 1 else np.partition(values, most - 1)[most - 1]
        if last != last:  # NaN, which sorts last but equals nothing
            return np.lexsort(ranks[::-1])[:wanted]
        is_tied = values == last
        if is_tied.all():  # This is common, as when the instance fits on every host.
            continue
        if most > 1:
            ahead.append(tied[values < last])
            most -= len(ahead[-1])
        tied = tied[is_tied]
    if not ahead and most == 1:
        return tied[:1]
    positions = np.concatenate([*ahead, tied[:most]])
    return positions[np.lexsort((positions, *[part[positions] for part in reversed(ranks)]))]


def _run_place(
    place: Callable[..., Any], ledger: Ledger, service: Service, room: Vector, count: int
) -> Iterator[int]:
    config, room_left = ledger.service_adapter(service), room.copy()
    for row in islice(place(config, HostView(ledger, service, room), count), count):
        if (
            not isinstance(row, int | np.integer)
            or not 0 <= row < len(room_left)
            or not room_left[row]
        ):
            raise StrategyFailure(
                f"strategy {config.host_policy} returned {row!r}, which is not a row with room"
            )
        room_left[row] -= 1
        yield int(row)


def _run_select_host(
    select: Callable[..., Any], candidates: _Candidates, count: int
) -> Iterator[int]:
    for _ in range(count):
        hosts = candidates.hosts()
        if not hosts or (answer := select(candidates.service, hosts)) is None:
            return
        yield candidates.take(answer)


def _run_select_hosts(
    select: Callable[..., Any], candidates: _Candidates, count: int
) -> Iterator[int]:
    for answer in islice(select(candidates.service, candidates.hosts(), count), count):
        yield candidates.take(answer)
