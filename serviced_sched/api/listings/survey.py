"""What the planner makes of some services or hosts, from just their part of the cluster."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.api.listings.roster import Roster
from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.working import WorkingState

_FIRST_BATCH, _BATCH_GROWTH = 8, 4


class Standing(NamedTuple):
    """How a service's copies differ from what it asks for."""

    wanted: int = 0
    surplus: int = 0
    vacancies: Collection[Vacancy] = ()


class Survey:
    def __init__(self, snapshot: Snapshot, roster: Roster) -> None:
        self.snapshot, self.roster = snapshot, roster
        self._addresses: dict[str, dict[int, str]] = {}  # by host and serial

    def address_of(self, copy: Copy) -> str | None:
        """On the cluster network."""
        if copy.host not in self._addresses:
            self._addresses[copy.host] = self.snapshot.assignments[copy.host].addresses()
        return self._addresses[copy.host].get(copy.serial)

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

    def part(self, services: Collection[str], others: dict[str, list[Copy]]) -> WorkingState:
        """The cluster with only these services, and these hosts with these other copies."""
        whole, copies = self.snapshot, defaultdict(list, others)
        keys = {*services, *(copy.service for own in others.values() for copy in own)}
        for key in services:
            for host, own in self.roster.of(key).by_host.items():
                copies[host] += own
        hosts = {name: whole.hosts[name] for name in copies if name in whole.hosts}
        part = Snapshot(
            pools=whole.pools,
            datastores=whole.datastores,
            grants=whole.grants,
            settings=whole.settings,
            reports=whole.reports,
            format=whole.format,
            hosts=hosts,
            services={key: whole.services[key] for key in keys if key in whole.services},
            assignments={
                name: replace(whole.assignments[name], copies=tuple(copies[name]))
                for name in hosts
                if name in whole.assignments
            },
        )
        return WorkingState(part)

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


def _standing(state: WorkingState, service: Service) -> Standing:
    slots = slots_of(state, service)
    surplus, vacancies = demand(state, service, slots)
    taken = {index: slot.occupant for index, slot in slots.items() if slot.occupant}
    wanted = len(taken.keys() | {vacancy.slot for vacancy in vacancies}) - len(surplus)
    if service.state != "running":
        return Standing(wanted, len(surplus))
    if service.instances == PER_HOST:  # a lost host is owed no instance
        wanted -= sum(copy.host in state.lost for copy in taken.values())
    return Standing(wanted, len(surplus), vacancies)
