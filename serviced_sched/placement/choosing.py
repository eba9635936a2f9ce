"""Where new instances go: the rules' room, then their preferences, then the strategy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.placement.forms import picks
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.refusals import why_no_room
from serviced_sched.placement.registry import (
    PLUGIN_ERRORS,
    Strategy,
    StrategyFailure,
    find_strategy,
)
from serviced_sched.placement.rules.affinity import SOFT_AFFINITY
from serviced_sched.placement.rules.interface import Preference
from serviced_sched.placement.table import Vector

_MAX_FAILURE_LENGTH = 200


class Choice(NamedTuple):
    hosts: list[str]  # one for each instance that found a place, in order
    failure: str = ""  # set if the strategy, not the cluster, is why some did not
    reasons: Sequence[str] = ()  # why each host won


def choose(ledger: Ledger, service: Service, count: int, only: str | None = None) -> Choice:
    """Hosts for up to `count` new instances. The ledger is left as it was."""
    name = ledger.service_adapter(service).host_policy
    steady = all(rule.is_steady(service) for rule in ledger.rules)
    if count > 1:
        count = min(count, *(rule.total(service) for rule in ledger.rules))
    hosts: list[str] = []
    reasons: list[str] = []
    with ledger.trial() as place:
        while len(hosts) < count:
            room, before = ledger.room(service), len(hosts)
            if only is not None:
                room *= np.arange(len(room)) == ledger.table.row[only]
            if not room.any():
                break
            try:
                strategy = find_strategy(name)
                for offered, why in _offers(room, preferences(ledger, strategy, service), name):
                    for row in picks(
                        strategy, ledger, service, offered, count - before if steady else 1
                    ):
                        hosts.append(ledger.table.names[row])
                        reasons.append(why)
                    if len(hosts) > before:
                        break
                else:
                    break
            except StrategyFailure as failure:
                return Choice(hosts, str(failure)[:_MAX_FAILURE_LENGTH], reasons)
            except PLUGIN_ERRORS as error:
                return Choice(
                    hosts, f"strategy {name} raised {error!r}"[:_MAX_FAILURE_LENGTH], reasons
                )
            if len(hosts) < count:
                for host in hosts[before:]:
                    place(service, host)
    return Choice(hosts, "", reasons)


def preferences(ledger: Ledger, strategy: Strategy, service: Service) -> list[Preference]:
    """The weightiest first."""
    found = [preference for rule in ledger.rules for preference in rule.preferences(service)]
    if (
        found
        and strategy.weighs_affinity
        and strategy.weighs_affinity(ledger.service_adapter(service))
    ):
        return [preference for preference in found if preference.what != SOFT_AFFINITY]
    return found


def _offers(room: Vector, wishes: list[Preference], strategy: str) -> Iterator[tuple[Vector, str]]:
    """The most preferred hosts; then, should the strategy decline them all, the next best."""
    total = int(np.count_nonzero(room))
    while room.any():
        best, deciding = room > 0, []
        for what, cost in wishes:
            narrowed = best & (cost == cost[best].min())
            if np.count_nonzero(narrowed) < np.count_nonzero(best):
                deciding.append(what)
            best = narrowed
        why = f"chosen by {strategy} from {counted(int(np.count_nonzero(best)), 'host')}"
        if total == 1:
            why = "the only host that could take it"
        elif deciding:
            why += f", the best of {total} for {' and '.join(deciding)}"
        yield room * best, why
        room = room * ~best


def why_not(ledger: Ledger, service: Service, choice: Choice, only: str | None = None) -> str:
    """Why a choice fell short. Ask once its hosts have been entered in the ledger."""
    name = ledger.service_adapter(service).host_policy
    return (
        choice.failure
        or why_no_room(ledger, service, only)
        or f"strategy {name} accepts none of the hosts that have room"
    )
