"""What the search for moves and the search for victims have in common.

`Candidates` knows which instances take room on which host. Its sums of memory, CPU and named
resources rule out most hosts cheaply, so that a search asks the rules only about the rest. It also
counts the work.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Move
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.placement import resources
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.place import find_hosts
from serviced_sched.planning.state import PlanState

# One unit of work is one look at one assignment. These are the costs of more expensive steps.
RULE_COST = 10
LEDGER_COST = 100
CHOOSE_COST = 400


class EvictionPlan(NamedTuple):
    """The result of a search: where the new instances go, and what must move or stop."""

    # A gang has several. Each has the claims that it will have once the others have left.
    placements: tuple[Placement, ...]
    moves: tuple[Move, ...] = ()
    victims: tuple[Assignment, ...] = ()


class Occupancy(NamedTuple):
    """The assignments that take room, as arrays with one element for each."""

    services: list[Service]
    kind: Vector  # This is an index into `services`.
    row: Vector
    sizes: Vector  # This holds the memory and CPU of each service.


class Candidates:
    """The hosts and assignments that a search may choose from.

    It is valid until the next edit of the state. A search may run trials in the ledger meanwhile.
    """

    def __init__(self, state: PlanState) -> None:
        self.state, self.ledger, self.table = state, state.ledger, state.ledger.table
        self.work = 0
        self.jobs: list[Job] = [job for job in state.jobs.open() if job.traits.makes_room]
        self._assignments = [
            each for host in self.table.names for each in self.ledger.assignments_on(host)
        ]

    @cached_property
    def leaving(self) -> list[Assignment]:
        """Returns the assignments whose room will soon be free."""
        moving = {(move.source, move.serial) for job in self.jobs for move in job.moves}
        going = (
            each
            for each in self._assignments
            if each.goal == "stop" or (each.host, each.serial) in moving
        )
        return list(filter(self.state.in_contact, going))

    @cached_property
    def occupancy(self) -> Occupancy:
        assignments = [assignment for assignment in self._assignments if assignment.takes_room]
        kinds: dict[str, int] = {}
        kind = np.array(
            [kinds.setdefault(each.service, len(kinds)) for each in assignments], np.int64
        )
        row = np.array([self.table.row[assignment.host] for assignment in assignments], np.int64)
        services = list(map(self.ledger.service, kinds))
        sizes = np.array([(s.memory, s.cpu) for s in services], np.int64).reshape(-1, 2)
        return Occupancy(services, kind, row, sizes)

    def freed_by(self, services: Mask) -> Vector:
        """Returns the memory and CPU that some services take on each host.

        `services` is a mask over `occupancy.services`.
        """
        occupancy = self.occupancy
        self.work += len(occupancy.row) // 100 + RULE_COST
        selected = services[occupancy.kind]
        sizes = occupancy.sizes[occupancy.kind[selected]].T
        sums = [np.bincount(occupancy.row[selected], size, len(self.table)) for size in sizes]
        return np.array(sums).astype(np.int64)

    def could_free_named(self, service: Service, services: Mask) -> Mask:
        """Returns the hosts that would have a service's named resources if `services` left."""
        hosts, shortfall = np.ones(len(self.table), bool), self.ledger.named_resources.shortfall
        for name, lacking in zip(service.resources, shortfall(service), strict=True):
            occupancy = self.occupancy
            self.work += len(occupancy.row) // 100 + RULE_COST
            amounts = services * [each.resources.get(name, 0) for each in occupancy.services]
            hosts &= lacking <= np.bincount(occupancy.row, amounts[occupancy.kind], len(hosts))
        return hosts

    def freed_by_largest(self, services: Mask, most: int) -> Vector:
        """Returns the most that 1, 2, ... `most` of these services' instances free on each host."""
        occupancy = self.occupancy
        self.work += len(occupancy.row) // 5
        selected = services[occupancy.kind]
        rows, largest = occupancy.row[selected], np.zeros((most, 2, len(self.table)), np.int64)
        rank = np.arange(len(rows)) - np.searchsorted(rows, rows)  # The occupancy is sorted by row.
        for resource, sizes in enumerate(occupancy.sizes[occupancy.kind[selected]].T):
            descending, kept = sizes[np.lexsort((-sizes, rows))], rank < most
            largest[rank[kept], resource, rows[kept]] = descending[kept]
        return largest.cumsum(axis=0)

    def shortfall(self, service: Service) -> Vector:
        """Returns the memory and CPU that each host lacks for one instance."""
        return resources.shortfall(
            self.table, resources.size(service) * (0 if service.oversubscribe else 1)
        )

    def scope(self, request: PlacementRequest) -> Mask:
        """Returns the hosts on which it is worth making room for a request."""
        self.work += LEDGER_COST
        scope = self.ledger.scope(request.service) & self.table.in_service
        for rule in self.ledger.rules:
            if rule.stage == "allowed" and (room := rule.room(request)) is not None:
                scope &= room > 0
        return scope & self.table.only(request.only_host) if request.only_host else scope

    def closest_to_fitting(self, service: Service, hosts: Mask, freed: Vector) -> list[str]:
        """Returns the hosts where `freed` would be enough, those that lack the least first."""
        shortfall = self.shortfall(service)
        rows = np.flatnonzero(hosts & (shortfall <= freed).all(axis=0))
        self.work += RULE_COST + len(rows) // 10
        share = (shortfall[:, rows] / [[service.memory or 1], [service.cpu or 1]]).sum(axis=0)
        rows = rows[np.lexsort((share, self.table.burst[rows]))]
        return [self.table.names[row] for row in rows.tolist()]

    def in_the_way(self, service: Service, host: str) -> list[Assignment]:
        """Returns the assignments that might keep a service off a host.

        These are the ones on the host, and those that it must avoid elsewhere in the host's zone.
        """
        ledger, row = self.ledger, self.table.row[host]
        found = dict.fromkeys(ledger.assignments_on(host))
        for keys, per, is_hard in (
            each for r in ledger.complex_rules for each in r.avoided_services(service)
        ):
            if is_hard and per != BY_HOST:
                others = [assignment for key in keys for assignment in ledger.assignments_of(key)]
                self.work += len(others)
                if per:
                    codes = self.table.domains(per).codes
                    others = [
                        each
                        for each in others
                        if codes[self.table.row[each.host]] == codes[row] != 0
                    ]
                found |= dict.fromkeys(others)
        self.work += 3 * len(found) + RULE_COST
        joining = ledger.rules_with(Rule.services_to_join)
        partners = {
            key for rule in joining for key in rule.services_to_join(service, only_hard=True)
        }
        # A search's temporary assignments have negative serials.
        return [
            each
            for each in found
            if each.takes_room and each.serial > 0 and each.service not in partners
        ]

    def refusing_rules(
        self, request: PlacementRequest, host: str, rules: Iterable[Rule] | None = None
    ) -> list[Rule]:
        """Returns the rules that keep a request off a host. By default it asks all rules."""
        self.work += LEDGER_COST if rules is None else RULE_COST
        row = self.table.row[host]
        rooms = ((r, r.room(request)) for r in (self.ledger.rules if rules is None else rules))
        return [rule for rule, room in rooms if room is not None and not room[row]]

    def find_placement(self, request: PlacementRequest, host: str | None) -> Placement | None:
        """Returns a placement if the rules, the strategy and the pool's redundancy allow it now."""
        self.work += CHOOSE_COST
        hosts = find_hosts(self.state, request.on_host(host), 1, guarded=not request.replaces).hosts
        if not hosts:
            return None
        return Placement(request, hosts[0], self.ledger.claims(request, hosts[0]))
