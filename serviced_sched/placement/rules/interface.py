"""The interface of a placement rule, and the base classes for common kinds of rule.

To add a rule, subclass `Rule`, `FixedRule` or `HostLocalRule` in a new file of this package, and
add one line to `rules/__init__.py`. tests/placement/rules/test_new_rule.py has a worked example.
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

# `explain` applies the rules stage by stage in this order, and shows how many hosts are left after
# each. "pool" is for the service's pool and pin, "allowed" for whether it may use the host, "room"
# for resources, and "matching" for the constraints that the service sets.
Stage = Literal["pool", "allowed", "room", "matching"]

# Says which assignments can change a rule's answer for one host. See `Rule.locality`.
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
    """A cost for each host. The strategy is offered the hosts with the lowest cost first."""

    what: str  # completes "the best of 5 for ...", as in "spread over zone"
    cost: Vector  # for each host
    is_soft_affinity: bool = False  # If true, a strategy may ask to weigh this cost itself.


class HostGroups(NamedTuple):
    """Groups of hosts, such as racks. A rule may send the next instance to any one group."""

    group: Vector  # each host's group, numbered from 0
    counted: Mask  # the hosts whose groups take part
    allowed: Mask  # the hosts that may take an instance when it is their group's turn


class AvoidedServices(NamedTuple):
    """Services whose instances a rule keeps an instance away from."""

    keys: Sequence[str]
    # The label whose value the instances must not share, or BY_HOST. None means that they may
    # matter wherever they are.
    per: str | None
    is_hard: bool = True


class Rule(ABC):
    """Says which hosts may take an instance, and why the others may not.

    A rule must define `name`, `stage`, `room` and `refusal`. Everything else has a default that
    assumes the worst, so placement, `check`, rebalancing, preemption and the solver all obey a new
    rule. Overriding a default makes them faster, or lets them find more placements. An override is
    a promise: if it is untrue, they give wrong answers. Start with `locality`, and return "fixed"
    for the services that the rule does not apply to.

    These hold for all methods:
    - Every array has one value for each host, in the order of `self.table.names`. A `row` is a
      position in that order.
    - A rule reads the cluster through `self.ledger` and `self.table`. The ledger includes the
      temporary changes of any open trial, so do not cache an answer that depends on assignments.
    - A rule must not read the clock or do I/O, and must give the same answer for the same ledger.
      Only a `ClaimingRule` changes the ledger's usage counts, in `count_claims`.
    - The instance that a request asks about is not in the ledger. To ask about a running instance,
      the caller first removes it in a trial.
    """

    # The name that `explain`, `capacity` and `rebalance` show for the rule.
    name: ClassVar[str]
    # The stage of `explain` in which the rule refuses hosts.
    stage: ClassVar[Stage]
    defines_scope: ClassVar[bool] = False  # The default answer of `is_scope`.
    # Set it to False if the rule only refuses new instances, as a cordon does. Rebalancing then
    # does not count a running instance as breaking the rule.
    applies_to_running: ClassVar[bool] = True
    # Set it to False if the rule need only hold once a replacement is complete, and not while the
    # old and the new instance both run.
    applies_during_overlap: ClassVar[bool] = True
    # Set it to True if instances of unrelated services on a host never change the rule's answer for
    # that host. See `related`.
    ignores_neighbours: ClassVar[bool] = False
    # Set it to True if the rule keeps instances on the host that holds their shared data.
    follows_data: ClassVar[bool] = False
    # Set it to True if the rule limits where data may be moved even while nothing runs on it.
    limits_data: ClassVar[bool] = False
    # Set it to True if an instance of a per-host service must stop as soon as this rule puts its
    # host out of scope. Otherwise it runs until it is replaced.
    stops_per_host_instances: ClassVar[bool] = False
    # Set it to True if the rule allows every host that has the `amounts` free. The packing search
    # then need not ask it.
    is_only_amounts: ClassVar[bool] = False

    def __init__(self, ledger: LedgerView) -> None:
        """Sets up the rule for one host table.

        The ledger builds new rules when a host joins, leaves or changes its size, labels, devices,
        pool or network. So a rule may cache anything that depends only on those.
        """
        self.ledger, self.table = ledger, ledger.table

    @classmethod
    def is_needed(cls, ledger: LedgerView) -> bool:
        """Returns False if the rule can never apply in this ledger, which then leaves it out.

        The ledger asks only when it builds its rules, and not when a service changes.
        """
        return True

    # Where an instance may go.

    @abstractmethod
    def room(self, request: PlacementRequest) -> Vector | None:
        """Returns how many more instances of the service each host can take.

        Use 0 to refuse a host, and UNLIMITED for a host with no limit. No value may be negative.
        Return None if the rule limits no host for this request, which is the fastest answer.

        Answer for every host, even if the request has `only_host`. Callers do not change the array,
        so it may be cached. Unless the rule `is_steady`, it is asked again after each instance, so
        only "none or some" has to be exact.
        """

    def total(self, request: PlacementRequest) -> int:
        """Returns how many more instances all hosts together can take, as under a quota.

        It limits a batch of instances. When it is 0, `room` must refuse every host too.
        """
        return UNLIMITED

    def is_scope(self, service: Service) -> bool:
        """Returns whether the rule says which hosts the service is meant for.

        A pool does that. Free memory does not, as it only says which hosts can take an instance
        now. A per-host service wants one instance on each host that all such rules allow.
        """
        return self.defines_scope

    def is_steady(self, service: Service) -> bool:
        """Returns whether the rule is steady for this service, so one `room` serves a batch.

        Steady means that placing an instance lowers its own host's room by one (unlimited room
        stays unlimited), and changes no other host's room. A rule that is not steady is asked again
        after each instance.
        """
        return False

    # Where an instance should go.

    def preferences(self, service: Service) -> list[Preference]:
        """Returns the rule's preferences among the hosts that have room, most important first.

        A preference never refuses a host. The preferences of an earlier rule in `rules/__init__.py`
        outrank those of a later one.
        """
        return []

    def has_steady_preferences(self, service: Service) -> bool:
        """Returns whether `preferences` stays the same while the service's instances are placed."""
        return self.is_steady(service)

    def running_costs(self, service: Service) -> list[Vector]:
        """Returns the costs of the preferences that are worth moving a running instance for.

        Rebalancing uses them. Leave out a preference that should guide only a first placement.
        """
        return [preference.cost for preference in self.preferences(service)]

    def spread_costs(self, service: Service) -> list[Vector]:
        """Returns the costs that an update should not raise just to start a successor first.

        Each array has a cost for every host, and lower is better.
        """
        return []

    def unmet_affinity(self, service: Service) -> Vector:
        """Returns how many soft affinities an instance would violate on each host.

        Strategies read the sum over all rules as `HostView.unmet_affinity`.
        """
        return self.table.zeros()

    def removal_order(
        self,
        service: Service,
        assignments: Sequence[Assignment],
        first: Callable[[Assignment], Any],
    ) -> Iterable[Assignment] | None:
        """Returns all the assignments in the order in which scaling down should remove them.

        Among assignments that the rule rates equally, the one with the lowest `first(assignment)`
        goes first. Return None if the rule does not care. The first rule that returns an order
        decides.
        """
        return None

    def services_to_join(self, service: Service, *, only_hard: bool = False) -> Collection[str]:
        """Returns the keys of the services that this service wants to run near.

        The planner tries to place those first. With `only_hard`, leave out soft terms.
        """
        return ()

    # Explanations.

    @abstractmethod
    def refusal(self, request: PlacementRequest, row: int) -> str:
        """Says why this host has no room, in a sentence that starts with the host's name.

        It is called only for a row where `room` is 0. Users read it in pending reasons and in
        `explain`. Leave out the full stop, as in "host-1 is cordoned".
        """

    def why_no_host(self, request: PlacementRequest) -> str:
        """Returns one reason that rules out every host, or an empty string if there is none.

        The pending reason is then this text, in place of the refusals of single hosts.
        """
        return ""

    def why_chosen(self, service: Service, hosts: Collection[str]) -> Mapping[str, str]:
        """Returns, by host name, why this rule sent an instance to each of these chosen hosts.

        Leave out a host if the rule had no part in choosing it.
        """
        return {}

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        """Says what change would make the rule allow this host, or returns None if none would.

        It is called only for a row where `room` is 0. The words follow "fits on HOST", as in "with
        1G less memory".
        """
        return None

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """Returns how far each refused host is from having room: 0 is very near, and 1 is far.

        Explanations show the nearest host first. Values for hosts that have room are ignored.
        """
        return np.ones(len(self.table))

    # What the searches (`check`, rebalancing, preemption and the solver) may assume. Each default
    # is slow but correct.

    def locality(self, service: Service) -> Locality:
        """Says which assignments can change the rule's answer for this service on one host.

        - "fixed": none. Return this also for a service that the rule does not apply to.
        - "host": those on that host.
        - "group": also those on some other hosts, such as the rest of its rack.
        - "cluster": those on any host, but only by using up one shared supply. See
          `guaranteed_repairs`.
        - "unknown": any assignment, and also workers' reports.

        With "unknown", `check` searches every loss of a host, and the solver leaves the service as
        the ordinary plan has it. Unless the answer is "fixed", the solver also needs a formulation
        of the rule in analysis/solver/constraints.py to place the service.
        """
        return "unknown"

    def why_unknown(self, service: Service) -> str:
        """Says why the locality is unknown, for the solver's notes."""
        return f"rule {self.name} does not say what it depends on"

    def can_gain_room(self, service: Service) -> bool:
        """Returns whether placing another instance, of any service, can give a host more room.

        An affinity can do that. If no rule can, a search may skip the hosts that have no room now.
        """
        return self.locality(service) != "fixed"

    def amounts(self, service: Service) -> Mapping[str, int]:
        """Returns, by name, how much an instance takes of things that each host has a supply of.

        The packing search never gives a host more than its `free_amount` of each. Without amounts
        it obeys the rule too, but only by trial and error.
        """
        return {}

    def free_amount(self, name: str) -> Vector:
        """Returns what each host has left of one of the `amounts`. It may be negative."""
        return self.table.unlimited

    def related(self, service: Service) -> Collection[str]:
        """Returns the keys of the services that can change the rule's answer from a distance.

        A service is related if moving one of its instances between two other hosts can change this
        service's room on a host. The relation must hold both ways: if A is related to B, then B is
        related to A. Rebalancing checks related services again after a move.
        """
        return () if self.locality(service) in ("fixed", "host") else self.ledger.snapshot.services

    def avoided_services(self, service: Service) -> Iterable[AvoidedServices]:
        """Returns the services whose instances keep this service off some hosts.

        Removing one of those instances may give this service room, so preemption considers them.
        Leave out services that only compete with it for resources.
        """
        related = self.related(service)
        return [AvoidedServices(sorted(related), None)] if related else []

    def can_be_broken(self, service: Service) -> bool:
        """Returns whether a running instance breaks the rule if its host would be refused now.

        Rebalancing tries to move such an instance. This is `applies_to_running` for a single
        service.
        """
        return True

    def requirement(self, service: Service) -> Hashable:
        """Returns a value that stands for what the service asks of a host, apart from its size.

        Two services of a pool with equal values must get the same room from this rule, unless
        `count_closed_hosts` covers them. The redundancy check then asks about only one of them. The
        default is different for every service.
        """
        return service.key

    def count_closed_hosts(self, services: Sequence[Service]) -> Mapping[str, int]:
        """Returns, by service key, the most hosts that the rule can ever refuse to the service.

        It is used only for "host" locality. Leave out a service if the number is not known. The
        redundancy check then assumes that each lost instance uses up one host.
        """
        return {}

    def host_groups(self, service: Service) -> HostGroups | None:
        """Returns the groups of hosts over which the rule distributes the service, or None.

        It is used only for "group" locality. With None, the redundancy check searches every loss
        that affects the service.
        """
        return None

    def guaranteed_repairs(self, wanted: int) -> int:
        """Returns how many of `wanted` repairs the rule's shared supply is sure to cover.

        It is used only for "cluster" locality. A repair replaces an instance of a lost host.
        """
        return 0

    def host_signature(self, service: Service, *, is_related: bool) -> list[Vector | Mask] | None:
        """Returns arrays that tell rebalancing which hosts this rule treats alike.

        If two hosts have equal values in all the arrays, a move between other hosts must affect
        both in the same way. Rebalancing then asks about only one of them. An empty list means that
        all hosts are alike, and None makes rebalancing ask about each host.

        `is_related` says whether any rule has `related` services for this service.
        """
        return [] if self.is_steady(service) and not self.related(service) else None

    # Notifications from the ledger.

    def count_service(self, service: Service, sign: int) -> None:  # noqa: B027
        """Called when a service's definition is added (`sign` 1) or removed (-1).

        An update removes the old definition and then adds the new one. A newly built rule is told
        of every service.
        """

    def condition_changed(self) -> None:  # noqa: B027
        """Called when a host becomes reachable or unreachable, or its faults change.

        Drop any cached answer that depends on those.
        """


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
    """A rule for memory, CPU or the number of instances on a host.

    Do not use it for any other rule. The searches compute these three limits themselves, and so
    skip a `LoadRule`.
    """

    is_only_amounts = True

    def requirement(self, service: Service) -> Hashable:
        return None


class ClaimingRule(Rule):
    """A rule that gives each instance specific things, such as ports, devices or disks.

    Each thing is a claim: a string that is stored in the assignment.
    """

    @abstractmethod
    def may_claim(self, service: Service) -> bool:
        """Returns whether the service's instances may claim anything from this rule."""

    @abstractmethod
    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        """Returns the claims that a new instance would take on this host, without taking them.

        It may be called for a service that claims nothing from this rule. It is also called for a
        host with no room, when a snapshot has an assignment there that lists no claims.
        """

    @abstractmethod
    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        """Called when an assignment that has claims is added (`sign` 1) or removed (-1).

        The assignment holds the claims of all rules, so ignore those of other rules.
        """


class Restriction(FixedRule):
    """A temporary limit on the hosts for one decision, such as the host with a slot's data."""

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
    """Names an assignment in a message. One that a trial has placed has no index yet."""
    if assignment.index < 0:
        return f"a new {assignment.service}"
    return f"{assignment.service}/{assignment.index}"
