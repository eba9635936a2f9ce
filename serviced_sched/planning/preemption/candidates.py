"""What the two searches for room share: who is where, and bounds that rule most hosts out."""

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

# Work is counted in glances at one copy. These are the dearer steps, in the same unit.
ASK_RULE = 10
ASK_LEDGER = 100
CHOOSE = 400


class EvictionPlan(NamedTuple):
    # Several for a gang. Each has the claims that it will have once the others have left.
    placements: tuple[Placement, ...]
    moves: tuple[Move, ...] = ()
    victims: tuple[Assignment, ...] = ()


class Occupancy(NamedTuple):
    """The copies that take room, as columns."""

    services: list[Service]
    kind: Vector  # an index into `services`
    row: Vector
    sizes: Vector  # of each service: memory, cpu


class Candidates:
    """Good until the next edit, though a search may try things in the ledger meanwhile."""

    def __init__(self, state: PlanState) -> None:
        self.state, self.ledger, self.table = state, state.ledger, state.ledger.table
        self.work = 0
        self.jobs: list[Job] = [job for job in state.jobs.open() if job.traits.makes_room]
        self._assignments = [
            c for host in self.table.names for c in self.ledger.assignments_on(host)
        ]

    @cached_property
    def leaving(self) -> list[Assignment]:
        """Those whose room is about to be free."""
        moving = {(move.source, move.serial) for job in self.jobs for move in job.moves}
        going = (c for c in self._assignments if c.goal == "stop" or (c.host, c.serial) in moving)
        return list(filter(self.state.in_contact, going))

    @cached_property
    def crowd(self) -> Occupancy:
        assignments = [assignment for assignment in self._assignments if assignment.takes_room]
        kinds: dict[str, int] = {}
        kind = np.array([kinds.setdefault(c.service, len(kinds)) for c in assignments], np.int64)
        row = np.array([self.table.row[assignment.host] for assignment in assignments], np.int64)
        services = list(map(self.ledger.service, kinds))
        sizes = np.array([(s.memory, s.cpu) for s in services], np.int64).reshape(-1, 2)
        return Occupancy(services, kind, row, sizes)

    def freed_by(self, services: Mask) -> Vector:
        """The memory and CPU that these of the crowd's services take on each host."""
        crowd = self.crowd
        self.work += len(crowd.row) // 100 + ASK_RULE
        own = services[crowd.kind]
        sizes = crowd.sizes[crowd.kind[own]].T
        sums = [np.bincount(crowd.row[own], size, len(self.table)) for size in sizes]
        return np.array(sums).astype(np.int64)

    def freed_by_largest(self, services: Mask, most: int) -> Vector:
        """Like `freed_by`, for each number of copies from one up to `most`: a bound on any."""
        crowd = self.crowd
        self.work += len(crowd.row) // 5
        own = services[crowd.kind]
        rows, largest = crowd.row[own], np.zeros((most, 2, len(self.table)), np.int64)
        rank = np.arange(len(rows)) - np.searchsorted(rows, rows)  # the crowd is in row order
        for resource, sizes in enumerate(crowd.sizes[crowd.kind[own]].T):
            falling, kept = sizes[np.lexsort((-sizes, rows))], rank < most
            largest[rank[kept], resource, rows[kept]] = falling[kept]
        return largest.cumsum(axis=0)

    def lack(self, service: Service) -> Vector:
        """The memory and CPU that each host is short of."""
        return resources.shortfall(
            self.table, resources.size(service) * (not service.oversubscribe)
        )

    def scope(self, request: PlacementRequest) -> Mask:
        """The hosts that are worth clearing for it."""
        self.work += ASK_LEDGER
        scope = self.ledger.scope(request.service) & self.table.is_open
        for rule in self.ledger.rules:
            if rule.stage == "allowed" and (room := rule.room(request)) is not None:
                scope &= room > 0
        return scope & self.table.only(request.only_host) if request.only_host else scope

    def nearest(self, service: Service, hosts: Mask, freed: Vector) -> list[str]:
        """Those of the hosts where `freed` would be enough, the least short first."""
        lack = self.lack(service)
        rows = np.flatnonzero(hosts & (lack <= freed).all(axis=0))
        self.work += ASK_RULE + len(rows) // 10
        share = (lack[:, rows] / [[service.memory or 1], [service.cpu or 1]]).sum(axis=0)
        rows = rows[np.lexsort((share, self.table.burst[rows]))]
        return [self.table.names[row] for row in rows.tolist()]

    def in_the_way(self, service: Service, host: str) -> list[Assignment]:
        """Whatever might keep it off a host: what is there, and rivals elsewhere in its zone."""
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
                    others = [c for c in others if codes[self.table.row[c.host]] == codes[row] != 0]
                found |= dict.fromkeys(others)
        self.work += 3 * len(found) + ASK_RULE
        joining = ledger.rules_with(Rule.services_to_join)
        partners = {
            key for rule in joining for key in rule.services_to_join(service, only_hard=True)
        }
        # A search's own copies have negative serials.
        return [c for c in found if c.takes_room and c.serial > 0 and c.service not in partners]

    def refusing(
        self, request: PlacementRequest, host: str, rules: Iterable[Rule] | None = None
    ) -> list[Rule]:
        """Which of the rules, by default all, keep it off a host."""
        self.work += ASK_LEDGER if rules is None else ASK_RULE
        row = self.table.row[host]
        rooms = ((r, r.room(request)) for r in (self.ledger.rules if rules is None else rules))
        return [rule for rule, room in rooms if room is not None and not room[row]]

    def find_placement(self, request: PlacementRequest, host: str | None) -> Placement | None:
        """Returns one if the rules, its strategy and the pool's redundancy all allow it now."""
        self.work += CHOOSE
        hosts = find_hosts(self.state, request.on_host(host), 1, guarded=not request.replaces).hosts
        if not hosts:
            return None
        return Placement(request, hosts[0], self.ledger.claims(request, hosts[0]))
