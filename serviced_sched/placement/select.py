"""Where new instances go: the rules' room, then their preferences, then the strategy."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.pending_reasons import why_no_room
from serviced_sched.placement.picking import Picker, picker, picks
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Preference, Rule
from serviced_sched.placement.strategies import (
    PLUGIN_ERRORS,
    Strategy,
    StrategyFailure,
    find_strategy,
    strategy_of,
)
from serviced_sched.placement.table import Vector

_MAX_FAILURE_LENGTH = 200


class Choice(NamedTuple):
    hosts: list[str]  # one for each instance that found a place, in order
    failure: str = ""  # set if the strategy, not the cluster, is why some did not
    reasons: Sequence[str] = ()  # why each host won


def choose(ledger: Ledger, request: PlacementRequest, count: int) -> Choice:
    """Hosts for up to `count` new instances. The ledger is left as it was."""
    name, names = strategy_of(ledger.snapshot, request.service)[0], ledger.table.names
    hosts: list[str] = []
    reasons: list[str] = []
    try:
        for rows, why in _rounds(ledger, request, name, count):
            hosts += map(names.__getitem__, rows)
            reasons += [why] * len(rows)
    except StrategyFailure as failure:
        return Choice(hosts, str(failure)[:_MAX_FAILURE_LENGTH], reasons)
    return Choice(hosts, "", reasons)


def _rounds(
    ledger: Ledger, request: PlacementRequest, name: str, count: int
) -> Iterator[tuple[list[int], str]]:
    """Steady rules are asked once. While there are others, each round places one instance."""
    service, only = request.service, request.only_host
    unsteady = [rule for rule in ledger.rules if not rule.is_steady(service)] if count > 1 else []
    steady = [rule for rule in ledger.rules if rule not in unsteady] if unsteady else ledger.rules
    if count > 1:
        count = min(count, *(rule.total(request) for rule in ledger.rules))
    left = ledger.room(request, steady)
    if only is not None:
        left *= ledger.table.only(only)
    wishes: dict[Rule, list[Preference]] = {}
    asked = ledger.rules_with(Rule.preferences)
    pick: Picker | None = None
    with ledger.trial() as trial:
        while count > 0:
            room = ledger.room(request, unsteady, within=left) if unsteady else left
            if not np.count_nonzero(room):
                return
            rows: list[int] = []
            why = ""
            try:
                strategy = find_strategy(name)
                for rule in asked:
                    wishes[rule] = rule.preferences(service)
                if not pick:
                    asked = [r for r in asked if unsteady and not r.has_steady_preferences(service)]
                    each = partial(picks, strategy, ledger, service)
                    pick = picker(strategy, ledger, service, left) if unsteady else each
                heeded = _heeded(ledger, strategy, service, wishes.values())
                for offered, why in _offers(room, heeded, name):  # noqa: B007
                    rows += pick(offered, 1 if unsteady else count)
                    if rows:
                        break
            except PLUGIN_ERRORS as error:
                yield rows, why  # what it picked before it failed stands
                if isinstance(error, StrategyFailure):
                    raise
                raise StrategyFailure(f"strategy {name} raised {error!r}") from error
            if not rows:
                return
            yield rows, why
            count -= len(rows)
            for row in rows if count else ():
                left[row] -= 1
                trial.place(request, ledger.table.names[row])


def preferences(ledger: Ledger, strategy: Strategy, service: Service) -> list[Preference]:
    """The weightiest first."""
    by_rule = (rule.preferences(service) for rule in ledger.rules_with(Rule.preferences))
    return _heeded(ledger, strategy, service, by_rule)


def _heeded(
    ledger: Ledger, strategy: Strategy, service: Service, by_rule: Iterable[list[Preference]]
) -> list[Preference]:
    found = [preference for own in by_rule for preference in own]
    if (
        found
        and strategy.weighs_affinity
        and strategy.weighs_affinity(ledger.service_adapter(service))
    ):
        return [preference for preference in found if not preference.is_soft_affinity]
    return found


def _offers(room: Vector, wishes: list[Preference], strategy: str) -> Iterator[tuple[Vector, str]]:
    """The most preferred hosts; then, should the strategy decline them all, the next best."""
    best = room > 0
    total = size = int(np.count_nonzero(best))
    while size:
        deciding = []
        for what, cost, _ in wishes:
            costs = cost[best]
            best &= cost == costs[costs.argmin()]
            size = int(np.count_nonzero(best))
            if size < len(costs):
                deciding.append(what)
        why = f"chosen by {strategy} from {counted(size, 'host')}"
        if total == 1:
            why = "the only host that could take it"
        elif deciding:
            why += f", the best of {total} for {' and '.join(deciding)}"
        yield room * best if deciding else room, sys.intern(why)  # copies keep it
        room = room * ~best
        best = room > 0
        size = int(np.count_nonzero(best))


def why_unplaced(ledger: Ledger, request: PlacementRequest, choice: Choice) -> str:
    """Why a choice fell short. Ask once its hosts have been entered in the ledger."""
    name = strategy_of(ledger.snapshot, request.service)[0]
    return (
        choice.failure
        or why_no_room(ledger, request)
        or f"strategy {name} accepts none of the hosts that have room"
    )
