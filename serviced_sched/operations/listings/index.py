"""Indexes assignments by service, since a snapshot holds them by host.

The index can also ask the planner about a few services or hosts. It gives the planner only their
part of the cluster, so that a short listing stays fast in a large cluster.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.names import is_run_key, parent_key, run_name, run_number
from serviced_sched.model.run import RunStatus
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.runs.order import current_runs
from serviced_sched.planning.slots import Vacancy, compute_demand, slots_of
from serviced_sched.planning.state import PlanState

_FIRST_BATCH_SIZE = 8
_BATCH_GROWTH = 4


def assignment_order(assignment: Assignment) -> tuple[int, int, str, int]:
    return assignment.index, assignment.since, assignment.host, assignment.serial


class ServiceAssignments:
    """The assignments of one service. They never change, so computed values are cached."""

    def __init__(self, by_host: Mapping[str, tuple[Assignment, ...]]) -> None:
        self.by_host = by_host  # a host that has only the service's data has an empty tuple

    @cached_property
    def assignments(self) -> list[Assignment]:
        return sorted(chain.from_iterable(self.by_host.values()), key=assignment_order)

    @cached_property
    def occupied(self) -> int:
        """Returns how many slots have an assignment that runs or is about to run."""
        assignments = chain.from_iterable(self.by_host.values())
        return len(
            {
                assignment.index
                for assignment in assignments
                if assignment.is_active or assignment.is_successor
            }
        )


_NO_ASSIGNMENTS = ServiceAssignments({})


class AssignmentsByService:
    """The assignments of every service. It never changes, so requests share it without a lock."""

    def __init__(self) -> None:
        self.services: dict[str, ServiceAssignments] = {}  # includes services with no definition
        self._documents: dict[str, HostAssignments] = {}

    def of(self, service: str) -> ServiceAssignments:
        return self.services.get(service, _NO_ASSIGNMENTS)

    def with_documents(self, documents: Mapping[str, HostAssignments]) -> "AssignmentsByService":
        """Returns the index for these documents. It reads only those that have been replaced."""
        known = self._documents
        hosts = [host for host, document in documents.items() if known.get(host) is not document]
        hosts += known.keys() - documents.keys()
        if not hosts:
            return self
        edited: dict[str, dict[str, tuple[Assignment, ...]]] = {}
        for host in hosts:
            before, after = (
                _group_by_service(known.get(host)),
                _group_by_service(documents.get(host)),
            )
            for key in before.keys() | after.keys():
                if before.get(key) == after.get(key):
                    continue
                if key not in edited:
                    edited[key] = dict(self.of(key).by_host)
                if key in after:
                    edited[key][host] = tuple(after[key])
                else:
                    del edited[key][host]
        updated = AssignmentsByService()
        updated._documents, updated.services = dict(documents), dict(self.services)
        for key, by_host in edited.items():
            if by_host:
                updated.services[key] = ServiceAssignments(by_host)
            else:
                del updated.services[key]
        return updated


class SlotSummary(NamedTuple):
    """Says how a service's assignments differ from what its definition asks for."""

    wanted: int = 0
    surplus: int = 0
    vacancies: Collection[Vacancy] = ()


class ListingIndex:
    """A snapshot with its assignments by service, from which the listings are made."""

    def __init__(self, snapshot: Snapshot, by_service: AssignmentsByService) -> None:
        self.snapshot, self.by_service = snapshot, by_service
        self._addresses: dict[str, dict[int, str]] = {}  # by host and serial

    def address_of(self, assignment: Assignment) -> str | None:
        """Returns the assignment's address on the cluster network."""
        if assignment.host not in self._addresses:
            document = self.snapshot.host_assignments[assignment.host]
            self._addresses[assignment.host] = document.addresses()
        return self._addresses[assignment.host].get(assignment.serial)

    @cached_property
    def lost(self) -> set[str]:
        absent = (name for name, host in self.snapshot.hosts.items() if not host.reachable)
        return set(filter(self.snapshot.is_lost, absent))

    def run_status(self, key: str) -> RunStatus:
        service = self.snapshot.services.get(key)
        return self.snapshot.run_status(service) if service else self.snapshot.runs[key]

    @cached_property
    def runs(self) -> dict[str, list[str]]:
        """The keys of each service's runs, oldest first, by the service's key."""
        keys = {*self.snapshot.runs, *filter(is_run_key, self.snapshot.services)}
        by_service = defaultdict(list)
        for key in sorted(keys, key=run_number):
            by_service[parent_key(key)].append(key)
        return dict(by_service)

    def runs_of(self, service: Service) -> list[str]:
        """Returns the keys of the service's runs, oldest first, without its one-off runs."""
        keys = self.runs.get(service.key, ())
        return [key for key in keys if self.run_status(key).run.trigger != "one-off"]

    def decisive_run(self, service: Service) -> str | None:
        """Returns the latest run of a batch service's current task. A scheduled one has none."""
        runs = current_runs(service, map(self.run_status, self.runs.get(service.key, ())))
        return run_name(service.key, runs[-1].run.number) if runs else None

    def task_counts(self, service: Service) -> tuple[int, int]:
        """Returns how many tasks a batch service wants, and how many of them have succeeded."""
        if service.state not in ("running", "paused") or not (key := self.decisive_run(service)):
            return 0, 0
        status = self.run_status(key)
        return status.tasks, status.succeeded_count

    def summarise_slots(self, services: Iterable[Service]) -> Iterator[tuple[Service, SlotSummary]]:
        """Yields each service with the summary of its slots.

        It works in growing batches. A short page then computes few summaries, and a long list
        seldom asks the planner.
        """
        remaining, size = iter(services), _FIRST_BATCH_SIZE
        while batch := list(islice(remaining, size)):
            size *= _BATCH_GROWTH
            obvious = [self._summarise_if_obvious(service) for service in batch]
            rest = [each for each, known in zip(batch, obvious, strict=True) if known is None]
            computed = self._summarise_with_planner(rest) if rest else {}
            for service, known in zip(batch, obvious, strict=True):
                yield service, known or computed[service.key]

    def make_partial_state(
        self, services: Collection[str], others: dict[str, list[Assignment]]
    ) -> PlanState:
        """Returns the planner's state for a part of the cluster.

        The part holds `services` with all their assignments, and the hosts in `others` with the
        assignments that are listed for them.
        """
        whole, assignments = self.snapshot, defaultdict(list, others)
        keys = {
            *services,
            *(assignment.service for listed in others.values() for assignment in listed),
        }
        for key in services:
            for host, listed in self.by_service.of(key).by_host.items():
                assignments[host] += listed
        hosts = {name: whole.hosts[name] for name in assignments if name in whole.hosts}
        part = Snapshot(
            pools=whole.pools,
            datastores=whole.datastores,
            grants=whole.grants,
            settings=whole.settings,
            reports=whole.reports,
            runs={key: whole.runs[key] for key in keys if key in whole.runs},
            format=whole.format,
            hosts=hosts,
            services={key: whole.services[key] for key in keys if key in whole.services},
            host_assignments={
                name: replace(whole.host_assignments[name], assignments=tuple(assignments[name]))
                for name in hosts
                if name in whole.host_assignments
            },
        )
        return PlanState(part)

    def _summarise_if_obvious(self, service: Service) -> SlotSummary | None:
        """Returns the summary if it is obvious, or None if the planner must compute it.

        It is nearly always obvious, since most services have exactly what they ask for.
        """
        if service.state not in ("running", "paused"):
            return SlotSummary()
        assigned = self.by_service.of(service.key)
        if (
            service.run
            or assigned.occupied != service.instances
            or not assigned.by_host.keys().isdisjoint(self.lost)
        ):
            return None
        depends_on_instance_zero = "restartAllOnInstanceZeroDown" in service.change_options
        return None if depends_on_instance_zero else SlotSummary(assigned.occupied)

    def _summarise_with_planner(self, services: list[Service]) -> dict[str, SlotSummary]:
        needs_all_hosts = any(service.instances == PER_HOST for service in services)
        hosts = self.snapshot.hosts if needs_all_hosts else ()
        state = self.make_partial_state(
            [service.key for service in services], {host: [] for host in hosts}
        )
        return {service.key: _summarise_service(state, service) for service in services}


def _summarise_service(state: PlanState, service: Service) -> SlotSummary:
    slots = slots_of(state, service)
    surplus, vacancies = compute_demand(state, service, slots)
    taken = {index: slot.occupant for index, slot in slots.items() if slot.occupant}
    wanted = len(taken.keys() | {vacancy.slot for vacancy in vacancies}) - len(surplus)
    if service.state != "running":
        return SlotSummary(wanted, len(surplus))
    if service.instances == PER_HOST:  # A lost host does not need an instance.
        wanted -= sum(assignment.host in state.lost for assignment in taken.values())
    return SlotSummary(wanted, len(surplus), vacancies)


def _group_by_service(document: HostAssignments | None) -> dict[str, list[Assignment]]:
    """Groups a host's assignments by service. A service with only data there gets no items."""
    found: dict[str, list[Assignment]] = defaultdict(list)
    if document:
        for assignment in document.assignments:
            found[assignment.service].append(assignment)
        users = (user for record in document.volumes for user in record.users)
        owners = (record.disk.service for record in document.volumes if record.datastore)
        old = (*(key for key, _ in document.homes), *(disk.service for disk in document.disks))
        for key in (*(key for key, _ in users), *owners, *old):
            found.setdefault(key, [])
    return found
