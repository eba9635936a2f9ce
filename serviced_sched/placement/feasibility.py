"""What a solver or a search may assume of a service, and the check that its answers must pass."""

from collections.abc import Iterable

import numpy as np

from serviced_sched.model.devices import claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.host_view import loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy, strategy_of
from serviced_sched.placement.table import Vector


def why_unknown(ledger: Ledger, service: Service) -> str:
    """Says why some rule's answers for the service cannot be foreseen; empty if all can."""
    for rule in ledger.complex_rules:
        if rule.locality(service) == "unknown":
            return rule.why_unknown(service)
    return ""


def why_unpredictable(ledger: Ledger, service: Service) -> str:
    """Says why only trying can tell where the service fits; empty if a search may reason on it."""
    if service.oversubscribe:
        return "it oversubscribes"
    if why := why_unknown(ledger, service):
        return why
    if not ledger.traits(service).accepts_any_host:
        return f"strategy {strategy_of(ledger.snapshot, service)[0]} may refuse hosts"
    return ""


def can_gain_room(ledger: Ledger, service: Service) -> bool:
    """Whether placing another instance first could make some rule allow a host."""
    return any(rule.can_gain_room(service) for rule in ledger.complex_rules)


def most_room(ledger: Ledger, request: PlacementRequest) -> Vector:
    """Returns an upper bound on each host's room, which holds whatever else is placed."""
    gaining = [rule for rule in ledger.complex_rules if rule.can_gain_room(request.service)]
    return room_under(ledger, request, (rule for rule in ledger.rules if rule not in gaining))


def room_under(ledger: Ledger, request: PlacementRequest, rules: Iterable[Rule]) -> Vector:
    """Returns each host's room under these rules and the separation that its strategy requires."""
    room = ledger.room(request, rules)
    if ledger.traits(request.service).separation == "require":
        np.minimum(room, ledger.siblings(request.service) == 0, out=room)
    return room


def offered_room(ledger: Ledger, request: PlacementRequest) -> Vector:
    """Returns each host's room now, less hosts that its strategy refuses or that burst too soon.

    A request for only one host may burst there, as it has no other choice.
    """
    service, room = request.service, room_under(ledger, request, ledger.rules)
    try:
        if accepts := find_strategy(strategy_of(ledger.snapshot, service)[0]).accepts:
            room *= np.asarray(
                accepts(ledger.service_adapter(service), loads(ledger, service)), bool
            )
    except PLUGIN_ERRORS:  # the ordinary pass reports it
        return ledger.table.zeros()
    if service.burst and not request.only_host and room.any():
        cost = resources.burst_cost(ledger.table, service)
        room *= ~ledger.table.burst | (cost <= cost[room > 0].min())
    return room


def claims_if_allowed(
    ledger: Ledger, request: PlacementRequest, host: str, cards: tuple[str, ...]
) -> tuple[str, ...] | None:
    """The claims of a new instance there; None if a rule or its strategy is against it now."""
    row = ledger.table.row[host]
    if not offered_room(ledger, request)[row]:
        return None
    claims, shares = ledger.claims(request, host), claimed_devices(cards)
    if not shares:
        return claims
    if not ledger.devices.grants(row, request.service.task.devices, shares):
        return None
    others = (claim for claim in claims if not claimed_devices([claim]))
    return (*others, *(device_claim(card, share) for card, share in shares.items()))
