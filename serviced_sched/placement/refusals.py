"""Why no host can take an instance, in one line."""

import numpy as np

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.misspellings import unknown_names
from serviced_sched.placement.rules.grants import GrantRule, QuotaRule
from serviced_sched.placement.rules.interface import Restriction


def tied_by_pin(host: str) -> str:
    return f"it is pinned to {host}"


def tied_by_data(host: str, refusal: str = "") -> str:
    return f"its data is on {host}, but {refusal}" if refusal else f"its data is on {host}"


def why_no_room(ledger: Ledger, service: Service, only: str | None = None) -> str:
    """Each rule's nearest miss; empty if the rules do allow some host."""
    table = ledger.table
    if service.host and service.host not in table.row:
        hint = did_you_mean(service.host, table.names)
        return f"pinned to {service.host}, which is not in the cluster{hint}"
    if service.pool not in table.pools:
        return f"pool {service.pool} has no hosts{did_you_mean(service.pool, table.pools)}"
    if why := ledger.rule(GrantRule).why_none(service) or ledger.rule(QuotaRule).why_none(service):
        return why

    rows = np.arange(len(table)) if only is None else np.array([table.row[only]])
    for rule in ledger.rules:
        if isinstance(rule, Restriction) and not rule.why:
            rows = rows[rule.room(service)[rows] > 0]
    if not len(rows):
        return "there is no other host"
    sentences = []
    for rule in ledger.rules:
        room = rule.room(service)
        if room is None:
            continue
        refused, rows = rows[room[rows] == 0], rows[room[rows] > 0]
        # Hosts that the service was never meant for are noise, unless they are all there is.
        if len(refused) and not (rule.stage == "pool" and len(rows)):
            others = f" (likewise {counted(len(refused) - 1, 'more host')})" * (len(refused) > 1)
            nearest = int(refused[rule.distance(service)[refused].argmin()])
            sentences.append(rule.refusal(service, nearest) + others)
    if len(rows):
        return ""
    unknown = unknown_names(ledger, ledger.snapshot.services, service)
    return "; ".join([*sentences, *(str(name) for name in unknown if name.closest)])
