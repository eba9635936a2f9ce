"""Keeps a standby host for each instance of a `standby` service.

The standby holds room on a second host. When the primary host is lost, the instance starts there.
"""

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, primary_claim, primary_of
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.storage import DiskPlace, claimed_disks
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import Choice, choose, why_unplaced
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.host_loss import is_gone
from serviced_sched.planning.slots import Slot, has_completed, is_current
from serviced_sched.planning.state import PlanState

_MAX_HOSTS_TRIED = 8  # If the strategy declines the best host, up to this many hosts are tried.


def find_standby_host(
    ledger: Ledger, request: PlacementRequest, primary: str, kept: str = ""
) -> Choice:
    """Chooses a host that could take the instance if `primary` were lost.

    The instance itself must not be in the ledger.
    """
    table, gone = ledger.table, ledger.table.only(primary)
    service, request = request.service, _request_away_from(ledger, request.on_host(None), primary)
    held = table.held_memory.copy(), table.held_cpu.copy()
    held_named = {name: ledger.named_resources.held(name).copy() for name in service.resources}
    with ledger.trial() as trial:
        trial.restrict(~gone)
        trial.empty_hosts(gone)
        trial.hold_standby_room_for(primary)
        costs = [table.burst]
        for label in ledger.snapshot.pool(service.pool).failure_domains:
            codes = table.domains(label).codes
            costs.append((codes == codes[table.row[primary]]) | (codes == 0))
        costs.append(~table.only(kept) if kept else gone)
        # A standby costs nothing where it can share room that is already held for other standbys.
        for name, amount in service.resources.items():
            needed = ledger.named_resources.held(name) + amount
            costs.append(np.maximum(needed - held_named[name], 0))
        costs.append(np.maximum(table.held_memory + service.memory - held[0], 0))
        costs.append(np.maximum(table.held_cpu + service.cpu - held[1], 0))
        costs.append((table.used_memory + held[0]) / np.maximum(table.total_memory, 1))
        rows = np.lexsort(costs[::-1])
        choice = Choice([])
        for row in rows[ledger.room(request)[rows] > 0][:_MAX_HOSTS_TRIED].tolist():
            if (choice := choose(ledger, request.on_host(table.names[row]), 1)).hosts:
                return choice
        return Choice([], why_unplaced(ledger, request, choice))


def _request_away_from(ledger: Ledger, request: PlacementRequest, primary: str) -> PlacementRequest:
    """Returns the request as it would be on a host other than `primary`.

    It needs the primary's disks, unless their data is disposable.
    """
    service = request.service
    if not service.sized_volumes:
        return request
    claimed = {} if request.disks else claimed_disks(ledger.claims(request, primary))
    disks = request.disks or {v: DiskPlace(c.datastore, primary) for v, c in claimed.items()}
    if service.disposable_data:
        shared = {name for name, store in ledger.snapshot.datastores.items() if store.shared}
        disks = {volume: place for volume, place in disks.items() if place.datastore in shared}
    return replace(request, disks=disks)


def _standby_request(
    ledger: Ledger, service: Service, index: int, primary: str
) -> PlacementRequest:
    return _request_away_from(ledger, ledger.request(service, index), primary)


def reconcile_standby(state: PlanState, service: Service, slot: Slot) -> Reason | None:
    """Gives a slot the standby that it should have. Returns the reason if it cannot."""
    primary, old = slot.active or slot.successor, slot.standby
    service = version_to_start(state, service)
    if service.held:
        return None
    if not primary or primary.host in state.lost or (slot.active and slot.successor):
        return None
    # A standby could take the room that is needed by the moves that make room for the primary.
    if "displacing" in primary.marks:
        return None
    if data_host := state.tied_host(service, slot.index):
        if old:
            state.forget(old, f"its data is on {data_host}")
        return Reason("tied", f"it can have no standby, as its data is only on {data_host}")
    is_paired = old and primary_of(old) == primary.host and old.host not in state.lost
    is_valid = is_paired and old and is_current(old, service)
    if old and is_valid and not _needs_recheck(state.ledger, service, old):
        return None
    with state.ledger.trial() as trial:
        trial.remove([primary, *filter(None, [old])])
        request = _standby_request(state.ledger, service, slot.index, primary.host)
        choice = find_standby_host(state.ledger, request, primary.host, old.host if old else "")
        if old and is_valid and choice.hosts == [old.host]:
            return None
        if choice.hosts:
            why = f"standby for {primary.host}"
            new = state.new_assignment(request, choice.hosts[0], "standby", why)
    if old and (choice.hosts or not is_paired):
        state.forget(old, "it is no longer a suitable standby")
    if not choice.hosts:
        needed = "a new standby" if is_paired else "a standby"
        return Reason("no_room", f"it needs {needed}, but {choice.failure}")
    claims = (*(new.claims or ()), primary_claim(primary.host))
    state.assign(replace(new, claims=claims), "standby", new.why)
    return None


def _needs_recheck(ledger: Ledger, service: Service, standby: Assignment) -> bool:
    """Returns whether a standby's host may no longer be suitable.

    A standby only reserves room, so other placements can break its other requirements.
    """
    table, row = ledger.table, ledger.table.row[standby.host]
    if not table.reachable[row]:
        return False  # A standby gets the grace period, like any other assignment.
    is_kept_apart = service.max_per_host or ledger.traits(service).separation == "require"
    return bool(
        table.cordoned[row]
        or table.short[row]
        or min(table.free_memory[row], table.free_cpu[row]) < 0
        or any(ledger.named_resources.free(name)[row] < 0 for name in service.resources)
        or (is_kept_apart and ledger.siblings(service)[row])
        or ledger.snapshot.grant(service.app)
        or service.requires
        or service.affinity
        or any(rule.avoided_services(service) for rule in ledger.complex_rules)
    )


def can_take_over(ledger: Ledger, service: Service, standby: Assignment) -> bool:
    """Returns whether the instance can start on its standby's host.

    The standby and its lost primary must not be in the ledger.
    """
    if not service.disposable_data and ledger.volumes.last_host(service, standby.index):
        return False
    with ledger.trial() as trial:
        trial.hold_standby_room_for(primary_of(standby))
        request = _standby_request(ledger, service, standby.index, primary_of(standby))
        return bool(choose(ledger, request.on_host(standby.host), 1).hosts)


def take_over(state: PlanState, service: Service, slot: Slot) -> None:
    """Starts a lost instance on its standby's host. If it cannot, the slot is placed as usual."""
    old, standby = slot.active, slot.standby
    if not (old and standby and is_gone(state, old)) or slot.successor or service.held:
        return
    if service.is_exclusive and slot.stopping:
        return
    service = version_to_start(state, service)
    with state.ledger.trial() as trial:
        trial.remove([old, standby])
        if not can_take_over(state.ledger, service, standby):
            return
    why = f"{old.host} is lost; this host was its standby"
    state.forget(standby, "it takes over")
    request = _standby_request(state.ledger, service, slot.index, old.host)
    new = state.new_assignment(request, standby.host, "run", why)
    state.assign(replace(new, completed=has_completed(state, service, old)), "start", why, old.host)
    state.forget(old, f"{old.host} is lost")
