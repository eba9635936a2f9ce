"""Runs a strategy, in whichever form it offers, over the hosts that it is offered."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.adapters import StrategyHost
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.ranking import Ranking
from serviced_sched.placement.registry import Strategy, StrategyFailure
from serviced_sched.placement.table import Vector
from serviced_sched.placement.view import HostView

Picker = Callable[[Vector, int], Iterator[int]]  # from the hosts offered, up to so many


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


def _one_by_one(select: Callable[..., Any], candidates: _Candidates, count: int) -> Iterator[int]:
    for _ in range(count):
        hosts = candidates.hosts()
        if not hosts or (answer := select(candidates.service, hosts)) is None:
            return
        yield candidates.take(answer)


def _from_batch(select: Callable[..., Any], candidates: _Candidates, count: int) -> Iterator[int]:
    for answer in islice(select(candidates.service, candidates.hosts(), count), count):
        yield candidates.take(answer)
