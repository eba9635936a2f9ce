"""Chooses the host for a group, where all its members fit together and its data has room."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.storage import DiskClaim, Instance, VolumeId, claimed_disks
from serviced_sched.placement.ledger import Trial
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Restriction, Rule
from serviced_sched.placement.table import Mask
from serviced_sched.planning.data_moves.groups import DataGroup, name_of, version_of
from serviced_sched.planning.place import find_hosts, why_no_host
from serviced_sched.planning.replace.successors import find_waivers
from serviced_sched.planning.slots import is_finished
from serviced_sched.planning.state import PlanState

_MAX_HOSTS_TRIED = 32
_NO_OTHER_HOST = Reason("no_room", "there is no other host")


class Leniency(NamedTuple):
    """The soft limits that a move may break."""

    ignores_redundancy: bool = False
    ignores_cpu: bool = False


class MemberPlace(NamedTuple):
    old: Assignment
    request: PlacementRequest
    claims: tuple[str, ...]
    waivers: tuple[str, ...]


class Target(NamedTuple):
    host: str
    why: str
    members: list[MemberPlace]
    disks: dict[VolumeId, DiskClaim]  # the datastore for each of the group's disks


def choose_target(
    state: PlanState,
    group: DataGroup,
    wanted: str = "",
    *,
    avoided: Mapping[str, str] | None = None,
    ignore_soft: bool = False,
) -> Target | Reason:
    """Returns the group's place on the `wanted` host, or on any other. Edits nothing.

    `avoided` has the hosts not to use, each with words that follow its name.
    """
    table = state.ledger.table
    if wanted and wanted not in table.row:
        return Reason("no_room", f"{wanted} is not in the cluster")
    refusals = dict(avoided or {})
    for volume in group.volumes:
        for host in state.ledger.volumes.locations(volume):
            refusals[host] = f"has a {volume} of its own, which a move would hide"
    for transfer in state.ledger.volumes.transfers():
        for host, record in state.ledger.volumes.in_move(transfer.number):
            if record.id.move and record.id.live in group.volumes:
                refusals[host] = f"is receiving another {record.id}"
    found: Target | Reason = _NO_OTHER_HOST
    with state.ledger.trial() as trial:
        allowed = ~table.only(group.host) & (table.only(wanted) if wanted else True)
        trial.restrict(allowed)
        for host, why in sorted(refusals.items()):
            if host in table.row and allowed[table.row[host]]:
                trial.restrict(~table.only(host), why)
        _take_out(state, trial, group, group.members)
        for leniency in _leniencies(ignore_soft):
            if isinstance(found := _search(state, group, leniency), Target):
                break
    return found


def place_more_members(
    state: PlanState,
    group: DataGroup,
    members: Collection[Assignment],
    host: str,
    disks: Mapping[VolumeId, DiskClaim],
    *,
    ignore_soft: bool,
) -> Target | Reason:
    """Places members that lack a successor on the host to which their data is being copied."""
    found: Target | Reason = _NO_OTHER_HOST
    with state.ledger.trial() as trial:
        _take_out(state, trial, group, members)
        for leniency in _leniencies(ignore_soft):
            if isinstance(found := _fit(state, group, members, host, leniency, disks), Target):
                break
    return found


def _leniencies(ignore_soft: bool) -> list[Leniency]:
    every = [Leniency(*each) for each in product((False, True), repeat=2)]
    return every if ignore_soft else every[:1]


def _take_out(
    state: PlanState, trial: Trial, group: DataGroup, members: Collection[Assignment]
) -> None:
    ledger = state.ledger
    for each in members:
        trial.remove([each, *ledger.standbys_of(ledger.service(each.service), each.index)])
    for volume in group.volumes:
        trial.put_volume(group.host, volume, None)


def _search(state: PlanState, group: DataGroup, leniency: Leniency) -> Target | Reason:
    """Tries hosts in the order in which the largest member's strategy picks them."""
    ledger, refusals = state.ledger, list[Reason]()
    untried = np.ones(len(ledger.table), bool)
    while len(refusals) < _MAX_HOSTS_TRIED:
        with ledger.trial() as trial:
            trial.restrict(untried)
            trial.ignore_where_data_is()
            picked = _pick(state, group, leniency)
        if isinstance(picked, Reason):
            return refusals[0] if refusals else picked
        host, why = picked
        found = _fit(state, group, group.members, host, leniency, None)
        if isinstance(found, Target):
            return found._replace(why=why)
        refusals.append(found)
        untried[ledger.table.row[host]] = False
    return refusals[0]


def _pick(state: PlanState, group: DataGroup, leniency: Leniency) -> tuple[str, str] | Reason:
    """Returns a host to try, and why it was chosen."""
    ledger, size = state.ledger, _size_on_volumes(state, group)
    running = [each for each in group.members if not is_finished(state, each)]
    if not running:
        request = _request(state, group.users[0], size)
        hosts = _hosts_for_data(state, request)
        if isinstance(hosts, Reason):
            return hosts
        row = int(np.argmax(np.where(hosts, ledger.table.free_memory, -np.inf)))
        return ledger.table.names[row], "it has the most free memory"
    old = max(running, key=lambda each: leading_rank(ledger.service(each.service)))
    request = _lenient(_request(state, (old.service, old.index), size), leniency)
    choice = find_hosts(state, request, 1, guarded=not leniency.ignores_redundancy, leaving=old)
    if not choice.hosts:
        return _about(state, group, (old.service, old.index), why_no_host(state, request, choice))
    return choice.hosts[0], choice.reasons[0]


def _fit(
    state: PlanState,
    group: DataGroup,
    members: Iterable[Assignment],
    host: str,
    leniency: Leniency,
    begun: Mapping[VolumeId, DiskClaim] | None,
) -> Target | Reason:
    """Asks the rules about each user, as if the data were on the host already.

    `begun` has the disks of a move that is under way, whose data has its room already.
    """
    ledger, places, disks = state.ledger, list[MemberPlace](), dict(begun or {})
    size = _size_on_volumes(state, group) if begun is None else None
    users: dict[Instance, Assignment | None] = {(m.service, m.index): m for m in members}
    users |= dict.fromkeys(group.idle_users if begun is None else ())
    with ledger.trial() as trial:
        trial.restrict(ledger.table.only(host))
        for record in group.records:
            # A disk with no record is a new one to the storage rule, which finds it a datastore.
            if record.id.kind != "disk" or record.id in disks:
                datastore = disks[record.id].datastore if record.id in disks else ""
                trial.put_volume(
                    host, record.id, replace(record, datastore=datastore, transfer=None)
                )
        waiting, refusals = deque(users.items()), list[Reason]()
        while waiting:
            user, old = waiting.popleft()
            request = _request(state, user, size)
            if old and not is_finished(state, old):
                outcome = _fit_running(state, request, old, host, leniency)
            else:
                outcome = why if isinstance(why := _hosts_for_data(state, request), Reason) else ()
            if isinstance(outcome, Reason):
                refusals.append(_about(state, group, user, outcome))
                if len(refusals) > len(waiting):
                    return refusals[0]
                waiting.append((user, old))  # It may have an affinity for a later member.
                continue
            refusals.clear()
            claims = ledger.claims(request, host)
            disks |= _new_disks(group, user, claims)
            if old:
                places.append(MemberPlace(old, request, claims, outcome))
            _occupy(state, trial, request, host, claims, old)
    if lacking := [v for v in group.volumes if v.kind == "disk" and v not in disks]:
        return Reason("no_room", f"{host} has no datastore for {lacking[0]}")
    return Target(host, "its data is moving there", places, disks)


def _fit_running(
    state: PlanState, request: PlacementRequest, old: Assignment, host: str, leniency: Leniency
) -> tuple[str, ...] | Reason:
    """Returns the soft limits that the instance would break on the host, or why it cannot go."""
    lenient, guarded = _lenient(request, leniency), not leniency.ignores_redundancy
    choice = find_hosts(state, lenient, 1, guarded=guarded, leaving=old)
    if not choice.hosts:
        return why_no_host(state, lenient, choice)
    return find_waivers(state, request, old, host, guarded)


def _occupy(
    state: PlanState,
    trial: Trial,
    request: PlacementRequest,
    host: str,
    claims: tuple[str, ...],
    old: Assignment | None,
) -> None:
    """Takes the user's room. One that does not run takes only that of its disks."""
    is_running = old is not None and not is_finished(state, old)
    if not is_running:
        claims = tuple(claim for claim in claims if claimed_disks([claim]))
    service, serial = request.service, state.ledger.temporary_serial()
    new = Assignment(service.key, request.index, host, serial, service.revision, claims=claims)
    if is_running or claims:
        trial.add([replace(new, is_freed=not is_running)])


def _hosts_for_data(state: PlanState, request: PlacementRequest) -> Mask | Reason:
    """Returns the hosts for a user that does not run now, and so needs no CPU or memory."""
    ledger = state.ledger

    def applies(rule: Rule) -> bool:
        is_about_host = rule.stage == "allowed" and rule.locality(request.service) == "fixed"
        return rule.limits_data or is_about_host or rule.is_scope(request.service)

    hosts = np.ones(len(ledger.table), bool)
    # A restriction with no text only says which hosts are being asked about, so it goes first.
    rules = sorted(ledger.rules, key=lambda r: not isinstance(r, Restriction) or bool(r.why))
    for rule in filter(applies, rules):
        if (room := rule.room(request)) is None:
            continue
        if not (hosts & (room > 0)).any():
            if isinstance(rule, Restriction) and not rule.why:
                return _NO_OTHER_HOST
            return Reason("no_room", rule.refusal(request, int(hosts.argmax())))
        hosts &= room > 0
    return hosts


def _request(state: PlanState, user: Instance, size: int | None) -> PlacementRequest:
    return replace(state.ledger.request(version_of(state, user[0]), user[1]), brings=size)


def _lenient(request: PlacementRequest, leniency: Leniency) -> PlacementRequest:
    if not leniency.ignores_cpu:
        return request
    return replace(request, service=replace(request.service, cpu=0))


def leading_rank(service: Service) -> tuple[bool, int, int]:
    """The highest member picks the host. One that must join another may find none on its own."""
    return all(term.soft for term in service.affinity), service.memory, service.cpu


def _size_on_volumes(state: PlanState, group: DataGroup) -> int:
    volumes = [volume for volume in group.volumes if volume.kind != "disk"]
    return state.ledger.volumes.size_of(group.host, volumes).size


def _new_disks(
    group: DataGroup, user: Instance, claims: Iterable[str]
) -> dict[VolumeId, DiskClaim]:
    claimed = claimed_disks(claims)
    own = (r.id for r in group.records if r.id.kind == "disk" and user in r.users)
    return {volume: claimed[volume.name] for volume in own if volume.name in claimed}


def _about(state: PlanState, group: DataGroup, user: Instance, why: Reason) -> Reason:
    if len(group.users) == 1:
        return why
    return why.with_prefix(f"{name_of(state, user)} must move with {group}, but ")
