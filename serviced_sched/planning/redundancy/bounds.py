"""Finds the instances that might have no room after a loss, for all losses at once.

An instance is sure to find a host if the other lost instances cannot use up every host that suits
it, however badly they are placed. A few sums over the hosts show that, so the search only has to
handle the remaining instances, which are "at risk". The proof holds wherever the search puts those,
so the search can ignore the safe ones.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.redundancy.losses import is_replaced_when_lost
from serviced_sched.planning.state import PlanState

_MAX_CELLS = 100_000  # This limits the number of losses times the number of groups in a spread.
_MARGIN = 1 + 1e-9  # This allows for rounding errors.


class _Member(NamedTuple):
    """A service that the sums can handle, with what the rules have declared about it."""

    service: Service
    # Its own instances and those that it must avoid can block at most this many hosts.
    blocked_hosts: int
    takes_hosts: bool  # True if one instance may use up what it needs on a host, such as a port.
    # This rule decides which group of hosts comes next, as a hard spread does.
    grouping: Rule | None
    covered: list[Rule]  # `blocked_hosts` and `grouping` stand in for these rules.


class _Family:
    """Services that have the same requirements for a host, apart from their size."""

    def __init__(self, members: list[_Member]) -> None:
        self.members, first = members, members[0]
        self.blocked_hosts = max(member.blocked_hosts for member in members)
        self.takes_hosts, self.grouping = first.takes_hosts, first.grouping
        self._covered = first.covered
        self.largest = replace(
            first.service,
            cpu=max(member.service.cpu for member in members),
            memory=max(member.service.memory for member in members),
            hosts=(),
            oversubscribe=False,
        )

    def room(self, ledger: Ledger, service: Service) -> Vector:
        """Returns each host's room for one size of this family, by the rules that all share."""
        rules = [r for r in ledger.rules if r not in self._covered] if self._covered else None
        with ledger.trial() as trial:
            trial.ignore_quotas()
            return ledger.room(PlacementRequest(service), rules)

    @cached_property
    def parts(self) -> list["_Family"]:
        """Splits the family by size, so that one large service does not put small ones at risk."""
        return _group_families(
            self.members,
            lambda m: tuple(
                n.bit_length() for n in (m.service.cpu, m.service.memory, m.blocked_hosts)
            ),
        )


class _Profile(NamedTuple):
    """The services of one pool, grouped for the sums."""

    families: list[_Family]
    complex_services: list[Service]  # The sums cannot handle these, so they are always at risk.
    standby_families: list[_Family]  # These services list their few `hosts`, and rely on a standby.
    cluster_rules: set[Rule]  # The locality of these rules is the whole cluster.
    cpu: int  # `cpu` and `memory` are the most that any one instance requests.
    memory: int


def at_risk(
    state: PlanState, codes: Vector, pool: str | None = None, *, tied: bool = True
) -> dict[int, list[Assignment]]:
    """Returns the assignments that are at risk, by the code of their host.

    Hosts that share a code are lost together. If `tied` is false, services that can never move are
    left out.
    """
    ledger, found = state.ledger, defaultdict[int, list[Assignment]](list)
    for name, profile in _profiles_of(state).items():
        if pool not in (None, name):
            continue
        for services, is_at_risk in _services_at_risk(ledger, profile, codes):
            for service in (s for s in services if tied or not _never_moves(s)):
                for assignment in ledger.assignments_of(service.key):
                    if (code := int(codes[ledger.table.row[assignment.host]])) and is_at_risk[code]:
                        found[code].append(assignment)
        for family in profile.standby_families:
            for assignment in _with_unsafe_standby(ledger, family, codes):
                found[int(codes[ledger.table.row[assignment.host]])].append(assignment)
    return dict(sorted(found.items()))


def swap_keys(state: PlanState) -> dict[str, Hashable]:
    """Returns a key for each service that can reuse a solution.

    Instances with equal keys could swap placements, whichever hosts are lost.
    """
    return state.step_cache.get(_find_swap_keys, state)


def assured_total(state: PlanState, wanted: int) -> int:
    """Returns how many of `wanted` repairs are sure to get shared resources, like addresses."""
    rules = {rule for profile in _profiles_of(state).values() for rule in profile.cluster_rules}
    return min((rule.guaranteed_repairs(wanted) for rule in rules), default=wanted)


def _find_swap_keys(state: PlanState) -> dict[str, Hashable]:
    found: dict[str, Hashable] = {}
    for profile in _profiles_of(state).values():
        members = [member for family in profile.families for member in family.members]
        services = (*profile.complex_services, *(member.service for member in members))
        if profile.standby_families or any(service.standby for service in services):
            continue  # The room that is left after standbys take over differs for each loss.
        for number, family in enumerate(profile.families):
            if family.grouping:
                continue
            for service, blocked_hosts, *_ in family.members:
                shape = service.pool, number, service.cpu, service.memory, service.oversubscribe
                found[service.key] = service.key if blocked_hosts else shape
    return found


def _profiles_of(state: PlanState) -> dict[str, _Profile]:
    return state.step_cache.get(_build_profiles, state.ledger)


def _never_moves(service: Service) -> bool:
    return bool(service.host) or (service.has_local_mount and not service.disposable_data)


def _services_at_risk(
    ledger: Ledger, profile: _Profile, codes: Vector
) -> Iterator[tuple[Iterable[Service], Mask]]:
    """Yields groups of services, each with a mask of the losses that put it at risk."""
    yield profile.complex_services, np.ones(codes.max(initial=0) + 1, bool)
    if not len(codes):
        return
    for family in profile.families:
        if not _is_safe(ledger, profile, family, codes)[1:].all():
            for part in family.parts:
                if not (safe := _is_safe(ledger, profile, part, codes))[1:].all():
                    yield (member.service for member in part.members), ~safe


def _with_unsafe_standby(ledger: Ledger, family: _Family, codes: Vector) -> Iterator[Assignment]:
    """Yields the assignments whose standby is not sure to have room.

    Room is held for the loss of only one host at a time.
    """
    table = ledger.table
    room = family.room(ledger, replace(family.largest, cpu=0, memory=0))
    room = (room * (table.free_cpu >= 0) * (table.free_memory >= 0) * ~table.burst).tolist()
    is_alone = np.bincount(codes)[codes] == 1
    for service, *_ in family.members:
        assignments = ledger.unordered_assignments(service.key)
        standby_hosts = {
            each.index: each.host
            for each in assignments
            if each.goal == "standby" and each.host in service.hosts
        }
        for assignment in assignments:
            row, spare = table.row[assignment.host], standby_hosts.get(assignment.index)
            if assignment.goal == "standby" or not codes[row]:
                continue
            is_safe = spare and is_alone[row] and room[table.row[spare]] >= table.instances[row]
            if not is_safe or len(assignments) > 2 * len(standby_hosts):
                yield assignment


def _is_safe(ledger: Ledger, profile: _Profile, family: _Family, codes: Vector) -> Mask:
    """Returns, for each loss, whether the family is sure to find room.

    Each host gets a price: what other instances must use to leave no room on it. The family is safe
    if all that is lost is less than the total price of the surviving hosts.
    """
    table, service, losses = ledger.table, family.largest, int(codes.max()) + 1
    room = family.room(ledger, service)
    groups, counted = table.zeros(), np.ones(len(table), bool)
    # An instance may be sent to any one group, so each group must have enough room by itself.
    if family.grouping:
        if not (found := family.grouping.host_groups(service)):
            return np.zeros(losses, bool)
        groups, counted, room = found.group, found.counted, room * found.allowed
    width = int(groups.max()) + 1
    if width > 1 and losses * width > _MAX_CELLS:
        return np.zeros(losses, bool)

    def surviving(amounts: NDArray[np.generic]) -> NDArray[np.float64]:
        cells = np.bincount(codes * width + groups, amounts, losses * width).reshape(losses, width)
        return np.asarray(cells.sum(axis=0) - cells, float)

    remaining = surviving(counted) > 0

    def exceeds(prices: NDArray[np.generic], displaced: NDArray[Any]) -> Mask:
        costs = np.asarray(prices, float) * (room > 0)
        free = np.sort(costs)[-family.blocked_hosts :].sum() if family.blocked_hosts else 0
        least = np.where(remaining, surviving(costs), np.inf).min(axis=1)
        safe: Mask = remaining.any(axis=1) & (least > (displaced + free) * _MARGIN)
        return safe

    lost = np.bincount(codes, table.instances, losses)
    largest_loss = int(lost[1:].max(initial=0))
    for rule in profile.cluster_rules:
        if (assured := rule.guaranteed_repairs(largest_loss)) < largest_loss:
            remaining[lost > assured] = False
    if family.takes_hosts:
        return exceeds(room > 0, lost - 0.5)
    resources = [
        (table.free_cpu, table.used_cpu, service.cpu, profile.cpu),
        (table.free_memory, table.used_memory, service.memory, profile.memory),
    ]
    resources = [each for each in resources if each[2]]
    arrivals = [(free - asked) // most + 1 for free, _, asked, most in resources]
    safe = exceeds(np.minimum.reduce([room, *arrivals]), lost - 0.5)
    if safe[1:].all() or not room.any():
        return safe
    # Try again with amounts instead of counts. That bound is better when sizes differ a lot.
    slack = [(free - asked + 1, used) for free, used, asked, _ in resources]
    ceiling = ledger.snapshot.pool(service.pool).max_instances_per_host
    slack.append((ceiling - table.instances, table.instances))
    totals = [spare[room > 0].sum(dtype=float) for spare, _ in slack]
    prices = [spare / total for (spare, _), total in zip(slack, totals, strict=True)]
    shares = [used / total for (_, used), total in zip(slack, totals, strict=True)]
    return safe | exceeds(np.minimum.reduce(prices), np.bincount(codes, sum(shares), losses))


def _group_families(members: list[_Member], key: Callable[[_Member], Hashable]) -> list[_Family]:
    alike: dict[Hashable, list[_Member]] = defaultdict(list)
    for member in members:
        alike[key(member)].append(member)
    return [_Family(each) for each in alike.values()]


def _build_profiles(ledger: Ledger) -> dict[str, _Profile]:
    services = list(
        filter(is_replaced_when_lost, map(ledger.service, sorted(ledger.snapshot.services)))
    )
    closed = {rule: rule.count_closed_hosts(services) for rule in ledger.complex_rules}
    pools = defaultdict[str, list[Service]](list)
    for service in services:
        pools[service.pool].append(service)

    def requirements_of(member: _Member) -> Hashable:
        return ledger.requirements(member.service), member.takes_hosts, member.grouping

    profiles = {}
    for name, in_pool in pools.items():
        members, complex_services, standby_families, cluster_rules = [], [], [], set[Rule]()
        for service in in_pool:
            member = _describe(ledger, service, closed, cluster_rules)
            if member and not service.hosts:
                members.append(member)
            elif member and _needs_only_room(member):
                standby_families.append(member)
            else:
                complex_services.append(service)
        largest = max(s.cpu for s in in_pool), max(s.memory for s in in_pool)
        profiles[name] = _Profile(
            _group_families(members, requirements_of),
            complex_services,
            _group_families(standby_families, requirements_of),
            cluster_rules,
            *largest,
        )
    return profiles


def _describe(
    ledger: Ledger,
    service: Service,
    closed: Mapping[Rule, Mapping[str, int]],
    cluster_rules: set[Rule],
) -> _Member | None:
    """Describes a service for the sums, or returns None if a rule declares too little.

    Adds the service's cluster-wide rules to `cluster_rules`.
    """
    traits, volumes = ledger.traits(service), ledger.volumes
    if service.host or not traits.accepts_any_host:
        return None
    if volumes.may_have_data(service) and volumes.stays_with_data(service):
        return None
    blocked_hosts = ledger.most_instances(service.key) if traits.separation == "require" else 0
    takes_hosts, grouping, covered = False, None, []
    for rule, counts in closed.items():
        if (locality := rule.locality(service)) == "fixed":
            continue
        if locality == "cluster":
            cluster_rules.add(rule)
        elif locality == "host" and service.key in counts:
            blocked_hosts += counts[service.key]
            covered.append(rule)
        elif locality == "host":
            takes_hosts = True
        elif locality == "group" and not grouping and rule in ledger.rules_with(Rule.host_groups):
            grouping = rule
            covered.append(rule)
        else:
            return None
    return _Member(service, blocked_hosts, takes_hosts, grouping, covered)


def _needs_only_room(member: _Member) -> bool:
    return member.service.standby and not (
        member.blocked_hosts or member.takes_hosts or member.grouping
    )
