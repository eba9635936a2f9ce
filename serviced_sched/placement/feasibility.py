"""What a solver or a search may assume about a service, and the check of its placements."""

from collections.abc import Iterable

import numpy as np

from serviced_sched.model.devices import claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.host_view import host_loads
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.strategies import PLUGIN_ERRORS, find_strategy, strategy_of
from serviced_sched.placement.table import Vector


def why_unknown(ledger: Ledger, service: Service) -> str:
    """Says why a rule has `unknown` locality for the service, or returns an empty string."""
    for rule in ledger.complex_rules:
        if rule.locality(service) == "unknown":
            return rule.why_unknown(service)
    return ""


def why_unpredictable(ledger: Ledger, service: Service) -> str:
    """Says why a search cannot predict where the service fits, and has to try placing it.

    Returns an empty string if a search can predict it.
    """
    if service.oversubscribe:
        return "it oversubscribes"
    if why := why_unknown(ledger, service):
        return why
    if not ledger.traits(service).accepts_any_host:
        return f"strategy {strategy_of(ledger.snapshot, service)[0]} may refuse hosts"
    return ""


def can_gain_room(ledger: Ledger, service: Service) -> bool:
    """Returns whether placing another instance first could make some rule allow a host."""
    return any(rule.can_gain_room(service) for rule in ledger.complex_rules)


def most_room(ledger: Ledger, request: PlacementRequest) -> Vector:
    """Returns an upper bound on each host's room, which holds whatever else is placed."""
    gaining = [rule for rule in ledger.complex_rules if rule.can_gain_room(request.service)]
    return room_under(ledger, request, (rule for rule in ledger.rules if rule not in gaining))


def room_under(ledger: Ledger, request: PlacementRequest, rules: Iterable[Rule]) -> Vector:
    """Returns each host's room under these rules and the separation that the strategy requires."""
    room = ledger.room(request, rules)
    if ledger.traits(request.service).separation == "require":
        np.minimum(room, ledger.siblings(request.service) == 0, out=room)
    return room


def offered_room(ledger: Ledger, request: PlacementRequest) -> Vector:
    """Returns each host's room now, on the hosts that ordinary placement could choose.

    That leaves out hosts that the strategy refuses, and burst hosts while an ordinary host has
    room. A request for only one host may use a burst host, as it has no other choice.
    """
    service, room = request.service, room_under(ledger, request, ledger.rules)
    try:
        if accepts := find_strategy(strategy_of(ledger.snapshot, service)[0]).accepts:
            room *= np.asarray(
                accepts(ledger.service_adapter(service), host_loads(ledger, service)), bool
            )
    except PLUGIN_ERRORS:  # Ordinary placement reports the error.
        return ledger.table.zeros()
    if service.burst and not request.only_host and room.any():
        cost = resources.burst_cost(ledger.table, service)
        room *= ~ledger.table.burst | (cost <= cost[room > 0].min())
    return room


def claims_if_allowed(
    ledger: Ledger, request: PlacementRequest, host: str, device_claims: tuple[str, ...]
) -> tuple[str, ...] | None:
    """Returns the claims of a new instance on this host, or None if it is not allowed there now.

    The rules and the strategy must both allow the host. If `device_claims` names devices, the
    instance takes exactly those, and they must be free.
    """
    row = ledger.table.row[host]
    if not offered_room(ledger, request)[row]:
        return None
    claims, shares = ledger.claims(request, host), claimed_devices(device_claims)
    if not shares:
        return claims
    if not ledger.devices.can_provide(row, request.service.task.devices, shares):
        return None
    others = (claim for claim in claims if not claimed_devices([claim]))
    return (*others, *(device_claim(device_id, share) for device_id, share in shares.items()))
