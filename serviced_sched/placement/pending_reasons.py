"""Says why no host can take an instance."""

import numpy as np

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Restriction, Rule
from serviced_sched.placement.unknown_names import find_unknown_names


def describe_pin(host: str) -> str:
    """Says that an instance can run only on the host to which it is pinned."""
    return f"it is pinned to {host}"


def describe_data_host(host: str, refusal: str = "") -> str:
    """Says that an instance needs the host with its data, and why that host refuses it, if so."""
    return f"its data is on {host}, but {refusal}" if refusal else f"its data is on {host}"


def why_no_room(ledger: Ledger, request: PlacementRequest) -> str:
    """Says why no host has room, or returns an empty string if the rules allow some host.

    For each rule that refuses hosts, the text names the host that comes closest to fitting.
    """
    table, service, only_host = ledger.table, request.service, request.only_host
    if service.host and service.host not in table.row:
        hint = did_you_mean(service.host, table.names)
        return f"pinned to {service.host}, which is not in the cluster{hint}"
    if service.pool not in table.pools:
        return f"pool {service.pool} has no hosts{did_you_mean(service.pool, table.pools)}"
    for rule in ledger.rules_with(Rule.why_no_host):
        if why := rule.why_no_host(request):
            return why

    rows = np.arange(len(table)) if only_host is None else np.array([table.row[only_host]])
    for rule in ledger.rules:
        if isinstance(rule, Restriction) and not rule.why:
            rows = rows[rule.room(request)[rows] > 0]
    if not len(rows):
        return "there is no other host"
    sentences = []
    for rule in ledger.rules:
        room = rule.room(request)
        if room is None:
            continue
        refused, rows = rows[room[rows] == 0], rows[room[rows] > 0]
        # Hosts that the service is not meant for are mentioned only if there are no others.
        if len(refused) and not (rule.stage == "pool" and len(rows)):
            more = len(refused) - 1
            others = f" (likewise {counted(more, 'more host')})" if more else ""
            nearest = int(refused[rule.distance(request)[refused].argmin()])
            sentences.append(rule.refusal(request, nearest) + others)
    if len(rows):
        return ""
    unknown = find_unknown_names(ledger.inventory, service)
    return "; ".join([*sentences, *(str(name) for name in unknown if name.closest)])
