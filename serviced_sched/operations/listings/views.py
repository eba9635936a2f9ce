"""Turns a snapshot into listings, and into the rows that several answers share."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.brake import brakes
from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.events import Event
from serviced_sched.model.job import Move
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.hosts import host_states, list_hosts
from serviced_sched.operations.listings.index import AssignmentsByService, ListingIndex
from serviced_sched.operations.listings.instances import (
    RESTORED,
    datastores_of,
    list_instances,
    tally_instances,
    waiting_reasons,
)
from serviced_sched.operations.listings.query import EVERYTHING, WHOLE_LIST, Page, Paging, Selection
from serviced_sched.operations.listings.services import list_services
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.state import PlanState

State = TypeVar("State", bound=str)


def slot(key: str, index: int) -> api.Slot:
    app, service = split_key(key)
    return {"app": app, "service": service, "index": index}


def slot_with_reason(key: str, index: int, reason: str) -> api.SlotWithReason:
    return {**slot(key, index), "reason": reason}


def move_row(move: Move) -> api.MoveRow:
    return {**slot(move.service, move.index), "from": move.source, "to": move.target or None}


def event_row(event: Event) -> api.EventRow:
    app, service = split_key(event.service)
    return {
        "time": event.time,
        "kind": event.kind,
        "app": app or None,
        "service": service or None,
        "index": event.index,
        "host": event.host or None,
        "message": event.message,
        "by": event.by or None,
    }


def brake_report(snapshot: Snapshot) -> list[api.BrakeRow]:
    """Returns a row for each reason why the brake is on, and none while it is off."""
    rows: list[api.BrakeRow] = []
    if snapshot.restored:
        rows.append({"cause": "restored", "pool": None, "hosts": [], "reason": RESTORED})
    for pool, brake in brakes(snapshot).items():
        rows.append(
            {"cause": "vanished", "pool": pool, "hosts": brake.hosts, "reason": brake.reason}
        )
    return rows


def sort_counts(counts: Counter[State]) -> dict[State, int]:
    """Orders the states by name. They are counted in an order that differs from run to run."""
    return dict(sorted(counts.items()))


class Views:
    """The listings and counts of one snapshot. They share one index."""

    def __init__(self, snapshot: Snapshot, roster: AssignmentsByService | None = None) -> None:
        self.snapshot, self._roster = snapshot, roster

    @cached_property
    def state(self) -> PlanState:
        """Returns the whole cluster's `PlanState`, which is too slow to make for a listing."""
        return PlanState(self.snapshot)

    @cached_property
    def survey(self) -> ListingIndex:
        if self._roster:
            return ListingIndex(self.snapshot, self._roster)
        snapshot = self.snapshot.fork()
        # A snapshot that was written by hand may omit claims, so the ledger fills them in.
        if any(assignment.claims is None for assignment in snapshot.assignments()):
            for host in snapshot.host_assignments.keys() & snapshot.hosts.keys():
                claiming = self.state.ledger.assignments_on(host)
                snapshot.host_assignments[host] = replace(
                    snapshot.host_assignments[host], assignments=claiming
                )
        return ListingIndex(snapshot, AssignmentsByService().revised(snapshot.host_assignments))

    def instances(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.InstanceRow]:
        return list_instances(self.survey, selection, paging)

    def services(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.ServiceRow]:
        return list_services(self.survey, selection, paging)

    def hosts(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.HostRow]:
        return list_hosts(self.survey, selection, paging)

    def counts(self, apps: Collection[str] = ()) -> api.StateCounts:
        snapshot = self.snapshot
        services = [each for each in snapshot.services.values() if not apps or each.app in apps]
        hosts = host_states(snapshot, snapshot.hosts.values())
        counted = tally_instances(self.survey, services)
        return {
            "brake": brake_report(snapshot),
            "hosts": sort_counts(Counter(state for _, state in hosts)),
            "services": sort_counts(counted.services),
            "instances": sort_counts(counted.states),
        }

    def select(self) -> list[Service]:
        services = self.snapshot.services
        return [services[key] for key in sorted(services, key=split_key)]

    def placements(self, service: Service) -> Iterator[api.PlacementRow]:
        assignments = self.state.ledger.assignments_of(service.key)
        standbys = {
            assignment.index: assignment.host
            for assignment in assignments
            if assignment.goal == "standby"
        }
        for assignment in assignments:
            if assignment.is_active and assignment.host not in self.state.lost:
                row: api.PlacementRow = {
                    "app": service.app,
                    "service": service.name,
                    "index": assignment.index,
                    "host": assignment.host,
                }
                if devices := list(claimed_devices(assignment.claims)):
                    row["devices"] = devices
                if datastores := datastores_of(assignment):
                    row["datastores"] = datastores
                if standby := standbys.get(assignment.index):
                    row["standby"] = standby
                yield row

    def vacancies(self, service: Service) -> list[Vacancy]:
        if service.state != "running":
            return []
        return demand(self.state, service, slots_of(self.state, service)).vacancies

    def reasons(self, service: Service) -> dict[int, str]:
        return waiting_reasons(self.snapshot, service.key)


class Viewer:
    """Makes an agent's `Views`, updating the last index of assignments to save a rebuild."""

    def __init__(self) -> None:
        self._roster = AssignmentsByService()

    def of(self, snapshot: Snapshot) -> Views:
        self._roster = roster = self._roster.revised(snapshot.host_assignments)
        return Views(snapshot, roster)
