"""Indexes assignments by service, since a snapshot holds them by host.

It also asks the planner about a few services or hosts, using only their part of the cluster.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.state import PlanState


def assignment_order(assignment: Assignment) -> tuple[int, int, str, int]:
    return assignment.index, assignment.since, assignment.host, assignment.serial


class Holdings:
    """One service's. It never changes, so what is worked out from it is kept."""

    def __init__(self, by_host: Mapping[str, tuple[Assignment, ...]]) -> None:
        self.by_host = by_host  # with the hosts that only have its data

    @cached_property
    def assignments(self) -> list[Assignment]:
        return sorted(chain.from_iterable(self.by_host.values()), key=assignment_order)

    @cached_property
    def occupied(self) -> int:
        """How many slots have a copy that runs, or is to."""
        assignments = chain.from_iterable(self.by_host.values())
        return len(
            {
                assignment.index
                for assignment in assignments
                if assignment.is_active or assignment.is_successor
            }
        )


_NOTHING = Holdings({})


class AssignmentsByService:
    """Immutable, so requests share one without a lock."""

    def __init__(self) -> None:
        self.services: dict[str, Holdings] = {}  # also those that have no definition
        self._documents: dict[str, HostAssignments] = {}

    def of(self, service: str) -> Holdings:
        return self.services.get(service, _NOTHING)

    def revised(self, documents: Mapping[str, HostAssignments]) -> "AssignmentsByService":
        """Only the documents that have been replaced are read."""
        known = self._documents
        hosts = [host for host, document in documents.items() if known.get(host) is not document]
        hosts += known.keys() - documents.keys()
        if not hosts:
            return self
        edited: dict[str, dict[str, tuple[Assignment, ...]]] = {}
        for host in hosts:
            before, after = _by_service(known.get(host)), _by_service(documents.get(host))
            for key in before.keys() | after.keys():
                if before.get(key) == after.get(key):
                    continue
                if key not in edited:
                    edited[key] = dict(self.of(key).by_host)
                if key in after:
                    edited[key][host] = tuple(after[key])
                else:
                    del edited[key][host]
        roster = AssignmentsByService()
        roster._documents, roster.services = dict(documents), dict(self.services)
        for key, by_host in edited.items():
            if by_host:
                roster.services[key] = Holdings(by_host)
            else:
                del roster.services[key]
        return roster


def _by_service(document: HostAssignments | None) -> dict[str, list[Assignment]]:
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


_FIRST_BATCH, _BATCH_GROWTH = 8, 4


class Standing(NamedTuple):
    """How a service's copies differ from what it asks for."""

    wanted: int = 0
    surplus: int = 0
    vacancies: Collection[Vacancy] = ()


class ListingIndex:
    def __init__(self, snapshot: Snapshot, roster: AssignmentsByService) -> None:
        self.snapshot, self.roster = snapshot, roster
        self._addresses: dict[str, dict[int, str]] = {}  # by host and serial

    def address_of(self, assignment: Assignment) -> str | None:
        """On the cluster network."""
        if assignment.host not in self._addresses:
            self._addresses[assignment.host] = self.snapshot.host_assignments[
                assignment.host
            ].addresses()
        return self._addresses[assignment.host].get(assignment.serial)

    @cached_property
    def lost(self) -> set[str]:
        absent = (name for name, host in self.snapshot.hosts.items() if not host.reachable)
        return set(filter(self.snapshot.is_lost, absent))

    def standings(self, services: Iterable[Service]) -> Iterator[tuple[Service, Standing]]:
        """In growing batches, so that a short page pays for few and a long list seldom."""
        remaining, size = iter(services), _FIRST_BATCH
        while batch := list(islice(remaining, size)):
            size *= _BATCH_GROWTH
            plain = [self._plain_standing(service) for service in batch]
            rest = [each for each, known in zip(batch, plain, strict=True) if known is None]
            worked_out = self._worked_out(rest) if rest else {}
            for service, known in zip(batch, plain, strict=True):
                yield service, known or worked_out[service.key]

    def part(self, services: Collection[str], others: dict[str, list[Assignment]]) -> PlanState:
        """The cluster with only these services, and these hosts with these other copies."""
        whole, assignments = self.snapshot, defaultdict(list, others)
        keys = {*services, *(assignment.service for own in others.values() for assignment in own)}
        for key in services:
            for host, own in self.roster.of(key).by_host.items():
                assignments[host] += own
        hosts = {name: whole.hosts[name] for name in assignments if name in whole.hosts}
        part = Snapshot(
            pools=whole.pools,
            datastores=whole.datastores,
            grants=whole.grants,
            settings=whole.settings,
            reports=whole.reports,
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

    def _plain_standing(self, service: Service) -> Standing | None:
        """Nearly every service has just what it asks for, which takes no planner to see."""
        if service.state not in ("running", "paused"):
            return Standing()
        own = self.roster.of(service.key)
        if own.occupied != service.instances or not own.by_host.keys().isdisjoint(self.lost):
            return None
        needs_zero = "restartAllOnInstanceZeroDown" in service.change_options
        return None if needs_zero else Standing(own.occupied)

    def _worked_out(self, services: list[Service]) -> dict[str, Standing]:
        needs_all = any(service.instances == PER_HOST for service in services)
        hosts = self.snapshot.hosts if needs_all else ()
        state = self.part([service.key for service in services], {host: [] for host in hosts})
        return {service.key: _standing(state, service) for service in services}


def _standing(state: PlanState, service: Service) -> Standing:
    slots = slots_of(state, service)
    surplus, vacancies = demand(state, service, slots)
    taken = {index: slot.occupant for index, slot in slots.items() if slot.occupant}
    wanted = len(taken.keys() | {vacancy.slot for vacancy in vacancies}) - len(surplus)
    if service.state != "running":
        return Standing(wanted, len(surplus))
    if service.instances == PER_HOST:  # a lost host is owed no instance
        wanted -= sum(assignment.host in state.lost for assignment in taken.values())
    return Standing(wanted, len(surplus), vacancies)
