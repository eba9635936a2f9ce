"""Which instances might find no room after a loss, for all losses at once.

An instance is sure of a host if all else that is lost with it, however badly it were placed, could
not use up every host that suits it. That takes a few sums over the hosts, and leaves the search
only the rest. It holds whatever the search does with those, so they can be decided alone.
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

_MAX_CELLS = 100_000  # of losses by the groups of a spread
_MARGIN = 1 + 1e-9  # against rounding


class _Member(NamedTuple):
    """A service for which sums will do, with what the rules have declared about it."""

    service: Service
    barred: int  # the most hosts that its rivals and its own instances can keep it from
    takes_hosts: bool  # whether one instance may use up what it needs of a host, as with a port
    grouping: Rule | None  # that decides which group of hosts is next, as a hard spread does
    covered: list[Rule]  # those that `barred` and `grouping` stand for


class _Family:
    """Services that ask the same of a host, but for their size."""

    def __init__(self, members: list[_Member]) -> None:
        self.members, first = members, members[0]
        self.barred = max(member.barred for member in members)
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
        """Returns the room for one size of this family, by the rules that are the same for all."""
        rules = [r for r in ledger.rules if r not in self._covered] if self._covered else None
        with ledger.trial() as trial:
            trial.ignore_quotas()
            return ledger.room(PlacementRequest(service), rules)

    @cached_property
    def parts(self) -> list["_Family"]:
        """By magnitude, so that one large service does not cast doubt on the small ones."""
        return _families(
            self.members,
            lambda m: tuple(n.bit_length() for n in (m.service.cpu, m.service.memory, m.barred)),
        )


class _Profile(NamedTuple):
    """Of one pool's definitions."""

    families: list[_Family]
    intricate: list[Service]  # for which sums will not do
    paired: list[_Family]  # of those that name their few `hosts`, and rely on a standby
    supplies: set[Rule]  # the rules whose locality is the whole cluster
    cpu: int  # the most that any instance asks
    memory: int


def at_risk(
    state: PlanState, codes: Vector, pool: str | None = None, *, tied: bool = True
) -> dict[int, list[Assignment]]:
    """The copies in doubt, by the code of their host. Hosts that share a code are lost together.

    Without `tied`, services that can never move are passed over.
    """
    ledger, found = state.ledger, defaultdict[int, list[Assignment]](list)
    for name, profile in _profiles_of(state).items():
        if pool not in (None, name):
            continue
        for services, unsure in _unsure(ledger, profile, codes):
            for service in (s for s in services if tied or not _never_moves(s)):
                for assignment in ledger.assignments_of(service.key):
                    if (code := int(codes[ledger.table.row[assignment.host]])) and unsure[code]:
                        found[code].append(assignment)
        for family in profile.paired:
            for assignment in _without_takeover(ledger, family, codes):
                found[int(codes[ledger.table.row[assignment.host]])].append(assignment)
    return dict(sorted(found.items()))


def likenesses(state: PlanState) -> dict[str, Hashable]:
    """By service. Two that are alike could swap placements, whichever hosts are lost."""
    return state.step_cache.get(_likenesses, state)


def assured_total(state: PlanState, wanted: int) -> int:
    """Returns how many of so many repairs are sure to get what all hosts share, like addresses."""
    rules = {rule for profile in _profiles_of(state).values() for rule in profile.supplies}
    return min((rule.guaranteed_repairs(wanted) for rule in rules), default=wanted)


def _likenesses(state: PlanState) -> dict[str, Hashable]:
    found: dict[str, Hashable] = {}
    for profile in _profiles_of(state).values():
        members = [member for family in profile.families for member in family.members]
        services = (*profile.intricate, *(member.service for member in members))
        if profile.paired or any(service.standby for service in services):
            continue  # the room that takeovers leave differs from loss to loss
        for number, family in enumerate(profile.families):
            if family.grouping:
                continue
            for service, barred, *_ in family.members:
                shape = service.pool, number, service.cpu, service.memory, service.oversubscribe
                found[service.key] = service.key if barred else shape
    return found


def _profiles_of(state: PlanState) -> dict[str, _Profile]:
    return state.step_cache.get(_profiles, state.ledger)


def _never_moves(service: Service) -> bool:
    return bool(service.host) or (service.has_local_mount and not service.disposable_data)


def _unsure(
    ledger: Ledger, profile: _Profile, codes: Vector
) -> Iterator[tuple[Iterable[Service], Mask]]:
    yield profile.intricate, np.ones(codes.max(initial=0) + 1, bool)
    for family in profile.families if len(codes) else ():
        if not _is_sure(ledger, profile, family, codes)[1:].all():
            for part in family.parts:
                if not (sure := _is_sure(ledger, profile, part, codes))[1:].all():
                    yield (member.service for member in part.members), ~sure


def _without_takeover(ledger: Ledger, family: _Family, codes: Vector) -> Iterator[Assignment]:
    """The copies whose standby is not sure to have room. Room is held for one lost host only."""
    table = ledger.table
    room = family.room(ledger, replace(family.largest, cpu=0, memory=0))
    room = (room * (table.free_cpu >= 0) * (table.free_memory >= 0) * ~table.burst).tolist()
    is_alone = np.bincount(codes)[codes] == 1
    for service, *_ in family.members:
        assignments = ledger.unordered_assignments(service.key)
        spares = {
            c.index: c.host for c in assignments if c.goal == "standby" and c.host in service.hosts
        }
        for assignment in assignments:
            row, spare = table.row[assignment.host], spares.get(assignment.index)
            if assignment.goal == "standby" or not codes[row]:
                continue
            is_sure = spare and is_alone[row] and room[table.row[spare]] >= table.instances[row]
            if not is_sure or len(assignments) > 2 * len(spares):
                yield assignment


def _is_sure(ledger: Ledger, profile: _Profile, family: _Family, codes: Vector) -> Mask:
    """For each loss. It prices the shutting of each host, and what is lost cannot pay for all."""
    table, service, losses = ledger.table, family.largest, int(codes.max()) + 1
    room = family.room(ledger, service)
    groups, counted = table.zeros(), np.ones(len(table), bool)
    if family.grouping:  # it may be sent to any one group, so each must do by itself
        if not (found := family.grouping.host_groups(service)):
            return np.zeros(losses, bool)
        groups, counted, room = found.group, found.counted, room * found.allowed
    width = int(groups.max()) + 1
    if width > 1 and losses * width > _MAX_CELLS:
        return np.zeros(losses, bool)

    def left(amounts: NDArray[np.generic]) -> NDArray[np.float64]:
        cells = np.bincount(codes * width + groups, amounts, losses * width).reshape(losses, width)
        return np.asarray(cells.sum(axis=0) - cells, float)

    remaining = left(counted) > 0

    def exceeds(prices: NDArray[np.generic], means: NDArray[Any]) -> Mask:
        costs = np.asarray(prices, float) * (room > 0)
        free = np.sort(costs)[-family.barred :].sum() if family.barred else 0
        least = np.where(remaining, left(costs), np.inf).min(axis=1)
        sure: Mask = remaining.any(axis=1) & (least > (means + free) * _MARGIN)
        return sure

    lost = np.bincount(codes, table.instances, losses)
    largest_loss = int(lost[1:].max(initial=0))
    for rule in profile.supplies:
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
    sure = exceeds(np.minimum.reduce([room, *arrivals]), lost - 0.5)
    if sure[1:].all() or not room.any():
        return sure
    # By volume, which is the better bound where sizes differ much.
    slack = [(free - asked + 1, used) for free, used, asked, _ in resources]
    ceiling = ledger.snapshot.pool(service.pool).max_instances_per_host
    slack.append((ceiling - table.instances, table.instances))
    totals = [spare[room > 0].sum(dtype=float) for spare, _ in slack]
    prices = [spare / total for (spare, _), total in zip(slack, totals, strict=True)]
    shares = [used / total for (_, used), total in zip(slack, totals, strict=True)]
    return sure | exceeds(np.minimum.reduce(prices), np.bincount(codes, sum(shares), losses))


def _families(members: list[_Member], key: Callable[[_Member], Hashable]) -> list[_Family]:
    alike: dict[Hashable, list[_Member]] = defaultdict(list)
    for member in members:
        alike[key(member)].append(member)
    return [_Family(each) for each in alike.values()]


def _profiles(ledger: Ledger) -> dict[str, _Profile]:
    services = list(
        filter(is_replaced_when_lost, map(ledger.service, sorted(ledger.snapshot.services)))
    )
    closed = {rule: rule.count_closed_hosts(services) for rule in ledger.complex_rules}
    pools = defaultdict[str, list[Service]](list)
    for service in services:
        pools[service.pool].append(service)

    def demands(member: _Member) -> Hashable:
        return ledger.requirements(member.service), member.takes_hosts, member.grouping

    profiles = {}
    for name, own in pools.items():
        members, intricate, paired, supplies = [], [], [], set[Rule]()
        for service in own:
            member = _describe(ledger, service, closed, supplies)
            if member and not service.hosts:
                members.append(member)
            elif member and _needs_only_room(member):
                paired.append(member)
            else:
                intricate.append(service)
        largest = max(s.cpu for s in own), max(s.memory for s in own)
        profiles[name] = _Profile(
            _families(members, demands), intricate, _families(paired, demands), supplies, *largest
        )
    return profiles


def _describe(
    ledger: Ledger, service: Service, closed: Mapping[Rule, Mapping[str, int]], supplies: set[Rule]
) -> _Member | None:
    """Returns None unless every rule declares enough for the sums. Adds to `supplies`."""
    traits, volumes = ledger.traits(service), ledger.volumes
    if service.host or not traits.accepts_any_host:
        return None
    if volumes.may_have_data(service) and volumes.stays_with_data(service):
        return None
    barred = ledger.most_instances(service.key) if traits.separation == "require" else 0
    takes_hosts, grouping, covered = False, None, []
    for rule, counts in closed.items():
        if (locality := rule.locality(service)) == "fixed":
            continue
        if locality == "cluster":
            supplies.add(rule)
        elif locality == "host" and service.key in counts:
            barred += counts[service.key]
            covered.append(rule)
        elif locality == "host":
            takes_hosts = True
        elif locality == "group" and not grouping and rule in ledger.rules_with(Rule.host_groups):
            grouping = rule
            covered.append(rule)
        else:
            return None
    return _Member(service, barred, takes_hosts, grouping, covered)


def _needs_only_room(member: _Member) -> bool:
    return member.service.standby and not (member.barred or member.takes_hosts or member.grouping)
