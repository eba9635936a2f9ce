"""A snapshot as the JSON that commands report. The API and `--cluster FILE` share these."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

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

Json = dict[str, Any]


def slot(key: str, index: int | None) -> Json:
    app, service = split_key(key)
    return {"app": app, "service": service, "index": index}


def move_row(move: Move) -> Json:
    return slot(move.service, move.index) | {"from": move.source, "to": move.target or None}


def event_row(event: Event) -> Json:
    subject = slot(event.service, event.index)
    return (
        {"time": event.time, "kind": event.kind}
        | {key: value if value != "" else None for key, value in subject.items()}
        | {"host": event.host or None, "message": event.message, "by": event.by or None}
    )


def brake_report(snapshot: Snapshot) -> list[Json]:
    """Empty while it is off."""
    rows: list[Json] = [
        {"cause": "vanished", "pool": pool, "hosts": brake.hosts, "reason": brake.reason}
        for pool, brake in brakes(snapshot).items()
    ]
    restored: Json = {"cause": "restored", "pool": None, "hosts": [], "reason": RESTORED}
    return [restored] * snapshot.restored + rows


class Views:
    def __init__(self, snapshot: Snapshot, roster: AssignmentsByService | None = None) -> None:
        self.snapshot, self._roster = snapshot, roster

    @cached_property
    def state(self) -> PlanState:
        """Of the whole cluster, which is too slow to make for a listing."""
        return PlanState(self.snapshot)

    @cached_property
    def survey(self) -> ListingIndex:
        if self._roster:
            return ListingIndex(self.snapshot, self._roster)
        snapshot = self.snapshot.fork()
        if any(
            assignment.claims is None for assignment in snapshot.assignments()
        ):  # written by hand
            for host in snapshot.host_assignments.keys() & snapshot.hosts.keys():
                claiming = self.state.ledger.assignments_on(host)
                snapshot.host_assignments[host] = replace(
                    snapshot.host_assignments[host], assignments=claiming
                )
        return ListingIndex(snapshot, AssignmentsByService().revised(snapshot.host_assignments))

    def instances(self, wanted: Selection = EVERYTHING, paging: Paging = WHOLE_LIST) -> Page:
        return list_instances(self.survey, wanted, paging)

    def services(self, wanted: Selection = EVERYTHING, paging: Paging = WHOLE_LIST) -> Page:
        return list_services(self.survey, wanted, paging)

    def hosts(self, wanted: Selection = EVERYTHING, paging: Paging = WHOLE_LIST) -> Page:
        return list_hosts(self.survey, wanted, paging)

    def counts(self, apps: Collection[str] = ()) -> Json:
        snapshot = self.snapshot
        services = [each for each in snapshot.services.values() if not apps or each.app in apps]
        hosts = host_states(snapshot, snapshot.hosts.values())
        tally = tally_instances(self.survey, services)
        return {
            "brake": brake_report(snapshot),
            "hosts": dict(Counter(state for _, state in hosts)),
            "services": dict(tally.services),
            "instances": dict(tally.states),
        }

    def select(self) -> list[Service]:
        services = self.snapshot.services
        return [services[key] for key in sorted(services, key=split_key)]

    def placements(self, service: Service) -> Iterator[Json]:
        assignments = self.state.ledger.assignments_of(service.key)
        standbys = {
            assignment.index: assignment.host
            for assignment in assignments
            if assignment.goal == "standby"
        }
        for assignment in assignments:
            if assignment.is_active and assignment.host not in self.state.lost:
                held = {
                    "devices": list(claimed_devices(assignment.claims)),
                    "datastores": datastores_of(assignment),
                    "standby": standbys.get(assignment.index),
                }
                row = slot(assignment.service, assignment.index) | {"host": assignment.host}
                yield row | {name: value for name, value in held.items() if value}

    def vacancies(self, service: Service) -> list[Vacancy]:
        if service.state != "running":
            return []
        return demand(self.state, service, slots_of(self.state, service)).vacancies

    def reasons(self, service: Service) -> dict[int, str]:
        return waiting_reasons(self.snapshot, service.key)


class Viewer:
    """Makes an agent's views. Each one's roster is the last one's, with what has changed."""

    def __init__(self) -> None:
        self._roster = AssignmentsByService()

    def of(self, snapshot: Snapshot) -> Views:
        self._roster = roster = self._roster.revised(snapshot.host_assignments)
        return Views(snapshot, roster)
