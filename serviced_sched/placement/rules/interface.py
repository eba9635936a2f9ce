"""What a rule answers, how it describes itself to the searches, and what it may read.

A rule needs only `name`, `stage`, `room` and `refusal`. Every other method has a default that
assumes the worst, so placement, `check`, rebalancing, preemption and the solver all obey a new
rule. Overriding a default only makes them faster, or lets them find more.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.strategies import StrategyTraits
from serviced_sched.placement.table import UNLIMITED as UNLIMITED
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.placement.usage.disks import DiskUsage
from serviced_sched.placement.usage.interface import AssignmentView
from serviced_sched.placement.usage.quotas import QuotaUsage
from serviced_sched.placement.usage.subnets import SubnetUsage
from serviced_sched.placement.usage.volumes import VolumeIndex

SomeRule = TypeVar("SomeRule", bound="Rule")

# The steps of the funnel that an explanation shows, in order.
Stage = Literal["pool", "allowed", "room", "matching"]

# Which assignments can change a rule's answer for one host:
#   fixed    None. Use it too for a service to which the rule does not apply.
#   host     Those on that host.
#   group    Those on some other hosts too, such as the rest of its rack.
#   cluster  Those anywhere, but only by using up one supply. See `Rule.guaranteed_repairs`.
#   unknown  Any, and so may workers' reports.
Locality = Literal["fixed", "host", "group", "cluster", "unknown"]


class LedgerView(AssignmentView, Protocol):
    """What a rule may read. `Ledger` documents each method."""

    rules: list["Rule"]
    vacated: Mask | None
    disks: DiskUsage
    volumes: VolumeIndex
    quotas: QuotaUsage
    subnets: SubnetUsage

    def rule(self, kind: type[SomeRule]) -> SomeRule: ...

    def scope(self, service: Service) -> Mask: ...

    def most_instances(self, service: str) -> int: ...

    def traits(self, service: Service) -> StrategyTraits: ...

    def is_one_per_host(self, service: Service) -> bool: ...


class Preference(NamedTuple):
    """The strategy is offered the hosts with the lowest cost first."""

    what: str
    cost: Vector
    is_soft_affinity: bool = False  # a strategy may ask to weigh it itself


class HostGroups(NamedTuple):
    """Groups of hosts, of which a rule may send the next instance to any one."""

    group: Vector  # of each host, numbered from 0
    counted: Mask  # the hosts whose groups take part
    allowed: Mask  # the hosts that may take an instance when it is their group's turn


class AvoidedServices(NamedTuple):
    """Services whose instances a rule keeps an instance away from."""

    keys: Sequence[str]
    per: str | None  # the label over which they count, or BY_HOST; None for any distance
    is_hard: bool = True


class Rule(ABC):
    name: ClassVar[str]
    stage: ClassVar[Stage]
    defines_scope: ClassVar[bool] = False  # see `is_scope`
    # False if it only turns new instances away, as a cordon does.
    applies_to_running: ClassVar[bool] = True
    # False if it need hold only once a replacement is complete, not while both instances run.
    applies_during_overlap: ClassVar[bool] = True
    # True if unrelated services on the same host never change its answer.
    ignores_neighbours: ClassVar[bool] = False
    # True if it keeps instances on the host that holds their shared data.
    follows_data: ClassVar[bool] = False
    # True if a per-host instance stops as soon as this rule puts its host out of scope.
    stops_per_host_instances: ClassVar[bool] = False

    def __init__(self, ledger: LedgerView) -> None:
        """The ledger makes its rules anew when a host joins, leaves or changes its size."""
        self.ledger, self.table = ledger, ledger.table

    @classmethod
    def is_needed(cls, ledger: LedgerView) -> bool:
        """A ledger leaves out a rule that can never apply in it, which then costs nothing."""
        return True

    # Where an instance may go.

    @abstractmethod
    def room(self, request: PlacementRequest) -> Vector | None:
        """Returns how many more instances each host can take, or None if it sets no limit."""

    def total(self, request: PlacementRequest) -> int:
        """Returns how many more instances all hosts together can take."""
        return UNLIMITED

    def is_scope(self, service: Service) -> bool:
        """Whether it says which hosts the service is meant for, rather than which can take it now.

        A per-host service wants an instance on each host within all such rules.
        """
        return self.defines_scope

    def is_steady(self, service: Service) -> bool:
        """Whether an instance takes one from its own host's room, and changes nothing else.

        A rule that is not steady is asked again after each instance.
        """
        return False

    # Where an instance should go.

    def preferences(self, service: Service) -> list[Preference]:
        return []

    def has_steady_preferences(self, service: Service) -> bool:
        return self.is_steady(service)

    def running_costs(self, service: Service) -> list[Vector]:
        """Returns the costs of the preferences that are worth moving a running instance for."""
        return [preference.cost for preference in self.preferences(service)]

    def spread_costs(self, service: Service) -> list[Vector]:
        """Returns the costs that an update should not raise just to start a successor first."""
        return []

    def unmet_affinity(self, service: Service) -> Vector:
        """Returns how many soft affinities each host would go against."""
        return self.table.zeros()

    def removal_order(
        self,
        service: Service,
        assignments: Sequence[Assignment],
        first: Callable[[Assignment], Any],
    ) -> Iterable[Assignment] | None:
        """Returns the order in which to scale down, with ties to the lowest `first`, or None."""
        return None

    def services_to_join(self, service: Service, *, only_hard: bool = False) -> Collection[str]:
        """Returns the keys of the services that it would join, which are best placed before it."""
        return ()

    # Explanations.

    @abstractmethod
    def refusal(self, request: PlacementRequest, row: int) -> str:
        """Says why a host with no room has none, in a sentence that starts with the host's name."""

    def why_no_host(self, request: PlacementRequest) -> str:
        """Gives a reason that rules out every host at once, or an empty string."""
        return ""

    def why_chosen(self, service: Service, hosts: Collection[str]) -> Mapping[str, str]:
        """Says for any of these chosen hosts why this rule sent an instance there."""
        return {}

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        """Says what would overcome a refusal, in words that follow "fits on HOST"."""
        return None

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """Returns how far each host that it refuses is from having room; 1 is far."""
        return np.ones(len(self.table))

    # What the searches may assume. Each default is slow but correct.

    def locality(self, service: Service) -> Locality:
        return "unknown"

    def why_unknown(self, service: Service) -> str:
        """Says why the locality is unknown, for the solver's notes."""
        return f"rule {self.name} does not say what it depends on"

    def can_gain_room(self, service: Service) -> bool:
        """Whether placing another instance, of any service, can give a host more room."""
        return self.locality(service) != "fixed"

    def related(self, service: Service) -> Collection[str]:
        """Returns the services whose moves between two other hosts can change its answer for one.

        It must hold both ways: if A is related to B, then B is related to A.
        """
        return () if self.locality(service) in ("fixed", "host") else self.ledger.snapshot.services

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        """Returns the services whose leaving may give it room, other than by freeing resources."""
        related = self.related(service)
        return [AvoidedServices(sorted(related), None)] if related else []

    def can_be_broken(self, service: Service) -> bool:
        """Whether a running instance should move off a host that this rule would now refuse it."""
        return True

    def requirement(self, service: Service) -> Hashable:
        """Returns what the service asks of a host, apart from its size.

        Two services of a pool with equal requirements must get the same room, unless
        `count_closed_hosts` covers them. The redundancy check then asks about only one.
        """
        return service.key

    def count_closed_hosts(self, services: Sequence[Service]) -> Mapping[str, int]:
        """Returns by key the most hosts that it can ever close to each service, where it can tell.

        Only for `host` locality. Without a count, each lost instance is assumed to close a host.
        """
        return {}

    def host_groups(self, service: Service) -> HostGroups | None:
        """Only for `group` locality. Without groups, every loss of the service is searched."""
        return None

    def guaranteed_repairs(self, wanted: int) -> int:
        """Only for `cluster` locality: how many of so many repairs its supply is sure to cover."""
        return 0

    def host_signature(self, service: Service, *, is_related: bool) -> list[Vector | Mask] | None:
        """Returns columns such that a move elsewhere affects hosts with equal values alike.

        None makes rebalancing ask about each host. `is_related` is whether any rule has `related`
        services for this one.
        """
        return [] if self.is_steady(service) and not self.related(service) else None

    # What the ledger tells it.

    def count_service(self, service: Service, sign: int) -> None:  # noqa: B027
        """Called for each definition as it comes (1) and goes (-1)."""

    def condition_changed(self) -> None:  # noqa: B027
        """Called when a host has come or gone out of reach, or its faults have changed."""


class FixedRule(Rule):
    """A rule whose answer depends on the host and the service, but not on any assignment."""

    ignores_neighbours = True

    def locality(self, service: Service) -> Locality:
        return "fixed"

    def is_steady(self, service: Service) -> bool:
        return True


class HostLocalRule(Rule):
    """A rule under which an instance uses up something of its own host, and of no other."""

    def locality(self, service: Service) -> Locality:
        return "host"

    def is_steady(self, service: Service) -> bool:
        return True

    def can_gain_room(self, service: Service) -> bool:
        return False


class LoadRule(HostLocalRule):
    """Memory, CPU or the number of instances. Only for these, as searches do their sums too."""

    def requirement(self, service: Service) -> Hashable:
        return None


class ClaimingRule(Rule):
    """A rule that hands out things of its own."""

    @abstractmethod
    def may_claim(self, service: Service) -> bool:
        """Whether its instances may claim anything."""

    @abstractmethod
    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        """Returns what a new instance takes on this host. It is stored in the assignment."""

    @abstractmethod
    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        """Called for each assignment with claims as it is placed (1) and removed (-1)."""


class Restriction(FixedRule):
    """What one decision asks beyond the rules, such as the host that holds a slot's data."""

    name = "data"
    stage: ClassVar[Stage] = "allowed"

    def __init__(self, ledger: LedgerView, allowed: Mask, why: str) -> None:
        super().__init__(ledger)
        self._room, self.why = UNLIMITED * allowed, why

    def room(self, request: PlacementRequest) -> Vector:
        return self._room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return f"{self.table.names[row]} {self.why}"


def holder_name(assignment: Assignment) -> str:
    """A trial's copies have no index yet."""
    return (
        f"{assignment.service}/{assignment.index}"
        if assignment.index >= 0
        else f"a new {assignment.service}"
    )
