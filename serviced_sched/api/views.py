"""A snapshot as the JSON that commands report. The API and `--cluster FILE` share these."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from serviced_sched.api.listings.host_rows import host_states, list_hosts
from serviced_sched.api.listings.instance_rows import (
    RESTORED,
    datastores_of,
    list_instances,
    tally_instances,
    waiting_reasons,
)
from serviced_sched.api.listings.paging import WHOLE_LIST, Page, Paging
from serviced_sched.api.listings.roster import Roster
from serviced_sched.api.listings.selection import EVERYTHING, Selection
from serviced_sched.api.listings.service_rows import list_services
from serviced_sched.api.listings.survey import Survey
from serviced_sched.model.brake import brakes
from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.events import Event
from serviced_sched.model.job import Move
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.working import WorkingState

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
    def __init__(self, snapshot: Snapshot, roster: Roster | None = None) -> None:
        self.snapshot, self._roster = snapshot, roster

    @cached_property
    def state(self) -> WorkingState:
        """Of the whole cluster, which is too slow to make for a listing."""
        return WorkingState(self.snapshot)

    @cached_property
    def survey(self) -> Survey:
        if self._roster:
            return Survey(self.snapshot, self._roster)
        snapshot = self.snapshot.fork()
        if any(copy.claims is None for copy in snapshot.copies()):  # written by hand
            for host in snapshot.assignments.keys() & snapshot.hosts.keys():
                claiming = self.state.ledger.copies_on(host)
                snapshot.assignments[host] = replace(snapshot.assignments[host], copies=claiming)
        return Survey(snapshot, Roster().revised(snapshot.assignments))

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
        copies = self.state.ledger.copies_of(service.key)
        standbys = {copy.index: copy.host for copy in copies if copy.goal == "standby"}
        for copy in copies:
            if copy.is_active and copy.host not in self.state.lost:
                held = {
                    "devices": list(claimed_devices(copy.claims)),
                    "datastores": datastores_of(copy),
                    "standby": standbys.get(copy.index),
                }
                row = slot(copy.service, copy.index) | {"host": copy.host}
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
        self._roster = Roster()

    def of(self, snapshot: Snapshot) -> Views:
        self._roster = roster = self._roster.revised(snapshot.assignments)
        return Views(snapshot, roster)
