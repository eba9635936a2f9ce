"""Runs a strategy, in whichever form it offers, over the hosts that the rules allow."""

import dataclasses
import heapq
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.adapters import StrategyHost
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.refusals import why_no_room
from serviced_sched.placement.registry import (
    PLUGIN_ERRORS,
    Strategy,
    StrategyFailure,
    find_strategy,
)
from serviced_sched.placement.scoring import HostLoad
from serviced_sched.placement.table import Vector

_MAX_FAILURE_LENGTH = 200


class Choice(NamedTuple):
    hosts: list[str]  # one for each instance that found a place, in order
    failure: str = ""  # set if the strategy, not the cluster, is why some did not


def choose(ledger: Ledger, service: Service, count: int, only: str | None = None) -> Choice:
    """Hosts for up to `count` new instances. The ledger is left as it was."""
    room = ledger.room(service)
    if only is not None:
        room *= np.arange(len(room)) == ledger.table.row[only]
    if not room.any():
        return Choice([])
    name = ledger.service_adapter(service).host_policy
    hosts: list[str] = []
    try:
        for row in picks(find_strategy(name), ledger, service, room, count):
            hosts.append(ledger.table.names[row])
    except StrategyFailure as failure:
        return Choice(hosts, str(failure)[:_MAX_FAILURE_LENGTH])
    except PLUGIN_ERRORS as error:
        return Choice(hosts, f"strategy {name} raised {error!r}"[:_MAX_FAILURE_LENGTH])
    return Choice(hosts)


def why_not(ledger: Ledger, service: Service, choice: Choice, only: str | None = None) -> str:
    """Why a choice fell short. Ask once its hosts have been entered in the ledger."""
    name = ledger.service_adapter(service).host_policy
    return (
        choice.failure
        or why_no_room(ledger, service, only)
        or f"strategy {name} accepts none of the hosts that have room"
    )


def picks(
    strategy: Strategy, ledger: Ledger, service: Service, room: Vector, count: int
) -> Iterator[int]:
    if strategy.select_hosts:
        return _from_batch(strategy.select_hosts, _Candidates(ledger, service, room), count)
    if strategy.rank:
        return _from_heap(strategy.rank, strategy.accepts, ledger, service, room, count)
    assert strategy.select_host
    return _one_by_one(strategy.select_host, _Candidates(ledger, service, room), count)


def _from_heap(
    rank: Callable[..., Any],
    accepts: Callable[..., Any] | None,
    ledger: Ledger,
    service: Service,
    room: Vector,
    count: int,
) -> Iterator[int]:
    """Rank all hosts once. A pick changes only its own host's rank, so only that is redone."""
    table, config = ledger.table, ledger.service_adapter(service)
    totals = (table.total_cpu, table.total_memory)
    columns = (
        *totals,
        table.used_cpu,
        table.used_memory,
        table.instances,
        ledger.siblings(service),
    )

    def loads_of(rows: Vector) -> HostLoad:
        return HostLoad(*(column[rows] for column in columns))

    rows = np.flatnonzero(room)
    if accepts:
        rows = rows[np.broadcast_to(accepts(config, loads_of(rows)), rows.shape).astype(bool)]
    ranks = [np.broadcast_to(part, rows.shape) for part in rank(config, loads_of(rows))]
    # Each pick brings in at most one new host, so no more than `count` can matter.
    best = np.lexsort((rows, *reversed(ranks)))[:count]
    rows = rows[best]
    heap = list(  # sorted, and so a heap already
        zip(
            zip(*(part[best].tolist() for part in ranks), strict=True),
            rows.tolist(),
            room[rows].tolist(),
            zip(*(column.tolist() for column in loads_of(rows)), strict=True),
            strict=True,
        )
    )
    for _ in range(count):
        if not heap:
            return
        _, row, left, (cores, size, cpu, memory, instances, siblings) = heap[0]
        yield row
        load = HostLoad(
            cores, size, cpu + service.cpu, memory + service.memory, instances + 1, siblings + 1
        )
        if left > 1 and (not accepts or accepts(config, load)):
            heapq.heapreplace(heap, (tuple(rank(config, load)), row, left - 1, load))
        else:
            heapq.heappop(heap)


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
