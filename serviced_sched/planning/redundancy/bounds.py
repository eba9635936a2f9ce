"""Which instances might find no room after a loss, for all losses at once.

An instance is sure of a host if all else that is lost with it, however badly it were placed, could
not use up every host that suits it. That takes a few sums over the hosts, and leaves the search
only the rest. It holds whatever the search does with those, so they can be decided alone.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.ports import host_ports, port_claims
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.placement.feasibility import is_known, strategy_of
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.placement.rules.capacity import InstanceCeilingRule, SizePolicyRule
from serviced_sched.placement.rules.eligibility import RequiresRule
from serviced_sched.placement.rules.grants import GrantRule
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.redundancy.losses import is_owed
from serviced_sched.planning.state import PlanState

_MAX_CELLS = 100_000  # of losses by the groups of a spread
_MARGIN = 1 + 1e-9  # against rounding


class _Member(NamedTuple):
    service: Service
    barred: int  # the most hosts that its rivals and its own instances can keep it from


class _Family:
    """Services that ask the same of a host, but for their size."""

    def __init__(self, members: list[_Member]) -> None:
        self.members, first = members, members[0].service
        self.barred = max(member.barred for member in members)
        self.largest = Service(
            "",
            app=first.app,
            task=first.task,
            cpu=max(member.service.cpu for member in members),
            memory=max(member.service.memory for member in members),
            pool=first.pool,
            requires=first.requires,
            burst=first.burst,
        )
        self.spreading = (
            replace(self.largest, spread=first.spread) if first.has_hard_spread else None
        )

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
    """By service. Two that are alike could have each other's seat, whichever hosts are lost."""
    if "likenesses" not in state.step_memo:
        found = state.step_memo["likenesses"] = {}
        for profile in _profiles_of(state).values():
            members = [member for family in profile.families for member in family.members]
            services = (*profile.intricate, *(member.service for member in members))
            if profile.paired or any(service.standby for service in services):
                continue  # the room that takeovers leave differs from loss to loss
            for number, family in enumerate(profile.families):
                for service, barred in () if family.spreading else family.members:
                    shape = service.pool, number, service.cpu, service.memory, service.oversubscribe
                    found[service.key] = service.key if barred else shape
    likeness: dict[str, Hashable] = state.step_memo["likenesses"]
    return likeness


def _profiles_of(state: PlanState) -> dict[str, _Profile]:
    if "profiles" not in state.step_memo:
        state.step_memo["profiles"] = _profiles(state.ledger)
    profiles: dict[str, _Profile] = state.step_memo["profiles"]
    return profiles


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
    with ledger.quotas.lifted():
        room = ledger.room(replace(family.largest, cpu=0, memory=0))
    room = (room * (table.free_cpu >= 0) * (table.free_memory >= 0) * ~table.burst).tolist()
    is_alone = np.bincount(codes)[codes] == 1
    for service, _ in family.members:
        assignments = ledger.unordered(service.key)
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
    with ledger.quotas.lifted():
        room = ledger.room(service)
    groups, counted = table.zeros(), np.ones(len(table), bool)
    if family.spreading:  # it may be sent to any one group, so each must do by itself
        rule = ledger.rule(SpreadRule)
        levels, counted = rule.levels(family.spreading), rule.eligible(family.spreading)
        groups = levels[-1].group
        room = room * counted * np.logical_and.reduce([level.labelled for level in levels])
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
    if not ledger.subnets.has_spare(int(lost[1:].max(initial=0))):
        # The range is shared, so it is only sure to last if each could have a subnet of its own.
        remaining[lost > ledger.subnets.demand.free_subnets] = False
    if service.task.devices or ledger.rule(PortRule).room(service) is not None:
        return exceeds(room > 0, lost - 0.5)  # one instance may take what it needs of a host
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
    slack.append((ledger.rule(InstanceCeilingRule).room(service), table.instances))
    totals = [spare[room > 0].sum(dtype=float) for spare, _ in slack]
    prices = [spare / total for (spare, _), total in zip(slack, totals, strict=True)]
    shares = [used / total for (_, used), total in zip(slack, totals, strict=True)]
    return sure | exceeds(np.minimum.reduce(prices), np.bincount(codes, sum(shares), losses))


def _families(members: list[_Member], key: Callable[[_Member], Hashable]) -> list[_Family]:
    alike: dict[Hashable, list[_Member]] = defaultdict(list)
    for member in members:
        alike[key(member)].append(member)
    return [_Family(each) for each in alike.values()]


def _demands(grants: GrantRule, member: _Member) -> Hashable:
    service, task = member.service, member.service.task
    ports = port_claims(task.ports), port_claims(host_ports(task, is_networked=True))
    spread = service.spread if service.spread and service.has_hard_spread else ()
    reach = grants.reach(service)
    runtime = task.runtime, task.needs_address
    return service.requires, service.burst, runtime, ports, task.devices, spread, reach


def _profiles(ledger: Ledger) -> dict[str, _Profile]:
    services = [ledger.service(key) for key in sorted(ledger.snapshot.services)]
    rivalry, pools = _Rivalry(ledger, services), defaultdict[str, list[Service]](list)
    for service in filter(is_owed, services):
        pools[service.pool].append(service)
    requires, policy = ledger.rule(RequiresRule), ledger.rule(SizePolicyRule)
    profiles, demands = {}, partial(_demands, ledger.rule(GrantRule))
    for name, own in pools.items():
        members, intricate, paired = [], [], []
        for service in own:
            barred = rivalry.barred(service)
            if (
                barred is None
                or _depends_on_data(ledger, service)
                or service.host
                or (service.hosts and (barred or not _needs_only_room(service)))
                or not (requires.is_steady(service) and is_known(ledger, service))
                or policy.room(service) is not None
            ):
                intricate.append(service)
            elif service.hosts:
                paired.append(_Member(service, barred))
            else:
                members.append(_Member(service, barred))
        largest = max(s.cpu for s in own), max(s.memory for s in own)
        profiles[name] = _Profile(
            _families(members, demands), intricate, _families(paired, demands), *largest
        )
    return profiles


def _needs_only_room(service: Service) -> bool:
    task = service.task
    return service.standby and not (task.ports or task.devices or service.has_hard_spread)


def _depends_on_data(ledger: Ledger, service: Service) -> bool:
    if not ledger.volumes.may_have_data(service):
        return False
    rule = ledger.rule(VolumeRule)
    is_ruled = rule.shares(service) or rule.room(service) is not None
    return bool(service.sized_volumes) or is_ruled or ledger.volumes.stays_with_data(service)


class _Rivalry:
    """Hard terms, by the key or "#tag" that they name. The rules' own lookups are too slow here."""

    def __init__(self, ledger: Ledger, services: list[Service]) -> None:
        self._ledger = ledger
        self._bearers: dict[str, list[str]] = defaultdict(list)
        self._avoiders: dict[str, list[str]] = defaultdict(list)
        self._bound: set[str] = set()  # by more than not sharing a host
        self._counts: dict[tuple[tuple[str, ...], tuple[str, ...]], int] = {}
        for service in services:
            for tag in service.tags:
                self._bearers[f"#{tag}"].append(service.key)
            for term in service.affinity + service.anti_affinity:
                if term.soft:
                    continue
                if term.per != BY_HOST or term in service.affinity:
                    self._bound.update((service.key, target_of(service, term)))
                else:
                    self._avoiders[target_of(service, term)].append(service.key)

    def barred(self, service: Service) -> int | None:
        """None if its terms cannot be put as a number of hosts."""
        own = service.key
        names = [own, *[f"#{tag}" for tag in service.tags]]
        if not self._bound.isdisjoint(names):
            return None
        avoided = [target_of(service, term) for term in service.anti_affinity if not term.soft]
        key = tuple(avoided), tuple([name for name in names if name in self._avoiders])
        if key not in self._counts:
            rivals = {each for name in key[0] for each in self._bearers.get(name, [name])}
            rivals.update(each for name in key[1] for each in self._avoiders[name])
            self._counts[key] = sum(map(self._hosts_of, rivals))
        separate = strategy_of(self._ledger, service) == "require-separate"
        most = 1 if separate else service.max_per_host
        return self._counts[key] + (-(-self._hosts_of(own) // most) if most else 0)

    def _hosts_of(self, key: str) -> int:
        wanted = self._ledger.service(key).instances
        if not isinstance(wanted, int):
            return len(self._ledger.table)
        return max(wanted, len(self._ledger.assignments_of(key)))
