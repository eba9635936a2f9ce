"""What a solver or a search may assume of a service, and the check that its answers must pass."""

import numpy as np

from serviced_sched.model.devices import claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.placement.host_view import loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.affinity import AffinityRule
from serviced_sched.placement.rules.eligibility import BurstRule, RequiresRule
from serviced_sched.placement.rules.interface import UNLIMITED, Rule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy
from serviced_sched.placement.table import Vector

BALANCING = ("balance", "prefer-separate", "require-separate")
NEVER_REFUSING = ("rank", "weighted", "least-waste", "min-variance")
_KNOWN = (*BALANCING, "pack", *NEVER_REFUSING)


def strategy_of(ledger: Ledger, service: Service) -> str:
    return service.strategy or ledger.snapshot.pool(service.pool).strategy


def is_known(ledger: Ledger, service: Service) -> bool:
    """Whether its strategy takes any host that `offered` gives, so that it need not be asked."""
    return strategy_of(ledger, service) in _KNOWN


def why_kept(ledger: Ledger, service: Service) -> str:
    """Why it must stay as the ordinary plan has it; empty if it can be formulated."""
    if service.oversubscribe:
        return "it oversubscribes"
    if not ledger.rule(RequiresRule).is_steady(service):
        return "its `requires` depends on usage"
    if ledger.rule(VolumeRule).shares(service):
        return "it shares a local volume"
    if (strategy := strategy_of(ledger, service)) not in _KNOWN:
        return f"strategy {strategy} may refuse hosts"
    return ""


def most_room(ledger: Ledger, service: Service, ignoring: tuple[type[Rule], ...] = ()) -> Vector:
    """A bound that holds whatever else is placed. Affinity and spread may yet give more room."""
    room = np.full(len(ledger.table), UNLIMITED, np.int64)
    for rule in ledger.rules:
        asked = not isinstance(rule, (AffinityRule, SpreadRule, *ignoring))
        if asked and (allowed := rule.room(service)) is not None:
            np.minimum(room, allowed, out=room)
    if strategy_of(ledger, service) == "require-separate":
        np.minimum(room, ledger.siblings(service) == 0, out=room)
    return room


def offered(ledger: Ledger, service: Service, *, tied: bool = False) -> Vector:
    """Each host's room now, less the hosts that its strategy refuses, or that burst too soon."""
    room, strategy = ledger.room(service), strategy_of(ledger, service)
    try:
        if accepts := find_strategy(strategy).accepts:
            room = room * np.asarray(
                accepts(ledger.service_adapter(service), loads(ledger, service)), bool
            )
    except PLUGIN_ERRORS:  # the ordinary pass reports it
        return ledger.table.zeros()
    if strategy == "require-separate":
        np.minimum(room, 1, out=room)
    if service.burst and not tied and room.any():
        for _, cost in ledger.rule(BurstRule).preferences(service):
            room *= ~ledger.table.burst | (cost <= cost[room > 0].min())
    return room


def admitted(
    ledger: Ledger, service: Service, host: str, cards: tuple[str, ...], *, tied: bool
) -> tuple[str, ...] | None:
    """The claims of a new instance there; None if a rule or its strategy is against it now."""
    row = ledger.table.row[host]
    if not offered(ledger, service, tied=tied)[row]:
        return None
    claims, shares = ledger.claims(service, host), claimed_devices(cards)
    if not shares:
        return claims
    if not ledger.cards.grants(row, service.task.devices, shares):
        return None
    others = (claim for claim in claims if not claimed_devices([claim]))
    return (*others, *(device_claim(card, share) for card, share in shares.items()))
