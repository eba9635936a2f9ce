"""Chooses hosts for new instances.

The rules say which hosts have room, their preferences narrow those down, and the strategy picks
among the rest.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.pending_reasons import why_no_room
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Preference, Rule
from serviced_sched.placement.strategies import (
    PLUGIN_ERRORS,
    Strategy,
    StrategyFailure,
    find_strategy,
    strategy_of,
)
from serviced_sched.placement.strategy_runner import Picker, make_picker, pick_hosts
from serviced_sched.placement.table import Vector

_MAX_FAILURE_LENGTH = 200


class Choice(NamedTuple):
    hosts: list[str]  # a host for each instance that was placed, in order
    failure: str = ""  # set if some were not placed because the strategy failed
    reasons: Sequence[str] = ()  # why each host won


def choose(ledger: Ledger, request: PlacementRequest, count: int) -> Choice:
    """Chooses hosts for up to `count` new instances, and leaves the ledger unchanged."""
    name, names = strategy_of(ledger.snapshot, request.service)[0], ledger.table.names
    hosts: list[str] = []
    reasons: list[str] = []
    try:
        for rows, why in _pick_in_rounds(ledger, request, name, count):
            hosts += map(names.__getitem__, rows)
            reasons += [why] * len(rows)
    except StrategyFailure as failure:
        return Choice(hosts, str(failure)[:_MAX_FAILURE_LENGTH], reasons)
    return Choice(hosts, "", reasons)


def _pick_in_rounds(
    ledger: Ledger, request: PlacementRequest, name: str, count: int
) -> Iterator[tuple[list[int], str]]:
    """Yields the rows that each round picks, with the reason for picking them.

    Steady rules are asked once. If any rule is not steady, each round places one instance, and that
    rule is asked again.
    """
    service, only_host = request.service, request.only_host
    unsteady = [rule for rule in ledger.rules if not rule.is_steady(service)] if count > 1 else []
    steady = [rule for rule in ledger.rules if rule not in unsteady] if unsteady else ledger.rules
    if count > 1:
        count = min(count, *(rule.total(request) for rule in ledger.rules))
    steady_room = ledger.room(request, steady)
    if only_host is not None:
        steady_room *= ledger.table.only(only_host)
    by_rule: dict[Rule, list[Preference]] = {}
    rules_to_ask = ledger.rules_with(Rule.preferences)
    pick: Picker | None = None
    with ledger.trial() as trial:
        while count > 0:
            room = ledger.room(request, unsteady, within=steady_room) if unsteady else steady_room
            if not np.count_nonzero(room):
                return
            rows: list[int] = []
            why = ""
            try:
                strategy = find_strategy(name)
                for rule in rules_to_ask:
                    by_rule[rule] = rule.preferences(service)
                if not pick:
                    rules_to_ask = [
                        r
                        for r in rules_to_ask
                        if unsteady and not r.has_steady_preferences(service)
                    ]
                    pick_once = partial(pick_hosts, strategy, ledger, service)
                    pick = (
                        make_picker(strategy, ledger, service, steady_room)
                        if unsteady
                        else pick_once
                    )
                preferences = _merge_preferences(ledger, strategy, service, by_rule.values())
                for offered, why in _offer_hosts(room, preferences, name):  # noqa: B007
                    rows += pick(offered, 1 if unsteady else count)
                    if rows:
                        break
            except PLUGIN_ERRORS as error:
                yield rows, why  # The hosts that the strategy picked before it failed are kept.
                if isinstance(error, StrategyFailure):
                    raise
                raise StrategyFailure(f"strategy {name} raised {error!r}") from error
            if not rows:
                return
            yield rows, why
            count -= len(rows)
            if not count:
                return
            for row in rows:
                steady_room[row] -= 1
                trial.place(request, ledger.table.names[row])


def preferences_for(ledger: Ledger, strategy: Strategy, service: Service) -> list[Preference]:
    """Returns the preferences that narrow down the service's hosts, the most important first."""
    by_rule = (rule.preferences(service) for rule in ledger.rules_with(Rule.preferences))
    return _merge_preferences(ledger, strategy, service, by_rule)


def _merge_preferences(
    ledger: Ledger, strategy: Strategy, service: Service, by_rule: Iterable[list[Preference]]
) -> list[Preference]:
    """Joins the rules' preferences, without soft affinities if the strategy weighs those itself."""
    found = [preference for preferences in by_rule for preference in preferences]
    if (
        found
        and strategy.weighs_affinity
        and strategy.weighs_affinity(ledger.service_adapter(service))
    ):
        return [preference for preference in found if not preference.is_soft_affinity]
    return found


def _offer_hosts(
    room: Vector, preferences: list[Preference], strategy: str
) -> Iterator[tuple[Vector, str]]:
    """Yields the room on the most preferred hosts, and the reason to give if one is picked.

    If the strategy declines them all, the next item offers the next best hosts.
    """
    best = room > 0
    total = size = int(np.count_nonzero(best))
    while size:
        deciding = []
        for what, cost, _ in preferences:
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
        # The reason is interned because many assignments store it.
        yield room * best if deciding else room, sys.intern(why)
        room = room * ~best
        best = room > 0
        size = int(np.count_nonzero(best))


def why_unplaced(ledger: Ledger, request: PlacementRequest, choice: Choice) -> str:
    """Says why a choice has too few hosts. Add its hosts to the ledger before calling this."""
    name = strategy_of(ledger.snapshot, request.service)[0]
    return (
        choice.failure
        or why_no_room(ledger, request)
        or f"strategy {name} accepts none of the hosts that have room"
    )
