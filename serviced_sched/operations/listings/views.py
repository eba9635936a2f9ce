"""`Views` gives every listing and count of one snapshot."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.names import split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.hosts import host_states, list_hosts, short_hosts
from serviced_sched.operations.listings.index import AssignmentsByService, ListingIndex
from serviced_sched.operations.listings.instances import (
    count_instances,
    datastores_of,
    list_instances,
    waiting_reasons,
)
from serviced_sched.operations.listings.query import EVERYTHING, WHOLE_LIST, Page, Paging, Selection
from serviced_sched.operations.listings.rows import brake_report, sort_counts
from serviced_sched.operations.listings.services import list_services
from serviced_sched.planning.slots import Vacancy, compute_demand, slots_of
from serviced_sched.planning.state import PlanState


class Views:
    """The listings and counts of one snapshot. They share one index."""

    def __init__(self, snapshot: Snapshot, by_service: AssignmentsByService | None = None) -> None:
        self.snapshot, self._by_service = snapshot, by_service

    @cached_property
    def state(self) -> PlanState:
        """Returns the whole cluster's `PlanState`, which is too slow to make for a listing."""
        return PlanState(self.snapshot)

    @cached_property
    def index(self) -> ListingIndex:
        if self._by_service:
            return ListingIndex(self.snapshot, self._by_service)
        snapshot = self.snapshot.fork()
        # A snapshot that was written by hand may omit claims, so the ledger fills them in.
        if any(assignment.claims is None for assignment in snapshot.assignments()):
            for host in snapshot.host_assignments.keys() & snapshot.hosts.keys():
                claiming = self.state.ledger.assignments_on(host)
                snapshot.host_assignments[host] = replace(
                    snapshot.host_assignments[host], assignments=claiming
                )
        return ListingIndex(
            snapshot, AssignmentsByService().with_documents(snapshot.host_assignments)
        )

    def instances(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.InstanceRow]:
        return list_instances(self.index, selection, paging)

    def services(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.ServiceRow]:
        return list_services(self.index, selection, paging)

    def hosts(
        self, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
    ) -> Page[api.HostRow]:
        return list_hosts(self.index, selection, paging)

    def counts(self, apps: Collection[str] = ()) -> api.StateCounts:
        snapshot = self.snapshot
        services = [each for each in snapshot.services.values() if not apps or each.app in apps]
        hosts = host_states(snapshot, snapshot.hosts.values())
        counted = count_instances(self.index, services)
        return {
            "brake": brake_report(snapshot),
            "hosts": sort_counts(Counter(state for _, state in hosts)),
            "short_hosts": short_hosts(snapshot),
            "services": sort_counts(counted.services),
            "instances": sort_counts(counted.states),
        }

    def sorted_services(self) -> list[Service]:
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
        return compute_demand(self.state, service, slots_of(self.state, service)).vacancies

    def reasons(self, service: Service) -> dict[int, str]:
        return waiting_reasons(self.snapshot, service.key)


class ViewsFactory:
    """Makes an agent's `Views`, updating the last index of assignments to save a rebuild."""

    def __init__(self) -> None:
        self._by_service = AssignmentsByService()

    def make_views(self, snapshot: Snapshot) -> Views:
        self._by_service = by_service = self._by_service.with_documents(snapshot.host_assignments)
        return Views(snapshot, by_service)
