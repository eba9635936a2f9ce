"""Whether the leader would repair any one loss by itself, and the cluster after such a loss.

Deciding a loss exactly reads the clock, so this is no part of `plan`.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.repair_blockers import CLUSTER_CAUSES, Blocker, Blockers, Cause
from serviced_sched.analysis.solver.milp import TooLarge
from serviced_sched.analysis.solver.problem import Batch
from serviced_sched.analysis.solver.solve import fit
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, LIFETIME, Proposal, Suggestion
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import NotFound, did_you_mean
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.placement.feasibility import claims_if_allowed
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.select import Choice, why_unplaced
from serviced_sched.placement.table import HostTable, Mask
from serviced_sched.planning import repair, standbys
from serviced_sched.planning.host_loss import grace_of
from serviced_sched.planning.place import assign_placements, dry_run
from serviced_sched.planning.redundancy.backtrack import WorkLimit, decide, improve
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    accepted_rows,
    alternatives,
    arrange_greedily,
    group_by_kind,
    make_arrangement,
    request_with_room,
)
from serviced_sched.planning.redundancy.losses import (
    check_label,
    is_replaced_when_lost,
    lost_assignment,
    simulate_loss,
)
from serviced_sched.planning.redundancy.solved_losses import SolvedLosses
from serviced_sched.planning.slots import SlotReasons, demand, slots_of
from serviced_sched.planning.start_order import sort_services
from serviced_sched.planning.state import PlanState

MAX_NAMED = 20  # instances for one loss; `plan --without` names them all
_AS_PLACED = "counted where the leader would put them"


Verdict = Literal["stuck", "blocked", "unknown"]


class Failure(NamedTuple):
    lose: str
    verdict: Verdict
    unplaced: int  # by the best arrangement that was found
    reasons: dict[Assignment, str]  # for the first of those
    blocked_by: tuple[Cause, ...] = ()  # also where it is stuck


class Check(NamedTuple):
    losses: int
    failures: list[Failure]
    warnings: list[str]
    unreserved: dict[str, int]  # by service: the instances that reserve no memory


def check(
    snapshot: Snapshot, now: float, label: str, time_limit: float, schedulers: Collection[str] = ()
) -> Check:
    """Every loss is tried greedily. `time_limit` is for what that leaves open."""
    state = PlanState(snapshot)
    table = state.ledger.table
    check_label(table, label)
    warnings = list(settle(state, now))
    domains, cases = table.domains(label), {}
    if outside := int((domains.codes == 0).sum()):
        warnings.append(f"no loss includes the {counted(outside, 'host')} with no label {label}")
    precedents = SolvedLosses(state)
    for code, assignments in at_risk(state, domains.codes).items():
        if precedents.covers(gone := domains.codes == code, assignments):
            continue
        with simulate_loss(state, gone, assignments) as (requests, tied):
            precedents.add(best := arrange_greedily(state.ledger, requests))
        if tied or best.unplaced:
            cases[str(domains.values[code])] = _Case(gone, assignments, tied, best)
    _decide(state, cases, time.monotonic() + time_limit)
    failures = {
        name: _failure(state, name, case)
        for name, case in cases.items()
        if case.tied or case.best.unplaced
    }
    blockers, codes = Blockers(state, schedulers), set(domains.codes.tolist()) - {0}
    active = {assignment.service for assignment in snapshot.assignments() if assignment.is_active}
    for code in codes:
        found = blockers.of_loss(domains.codes == code)
        # A service that has yet to start, and that waits for another, loses nothing.
        found = {c: b for c, b in found.items() if b.cause != "dependency" or c.service in active}
        if found:
            name = str(domains.values[code])
            failures[name] = _blocked(name, found, failures.get(name))
    ordered = [failures[name] for name in sorted(failures)]
    return Check(len(codes), ordered, warnings, unreserved(state.ledger))


def after_losing(
    snapshot: Snapshot, names: Sequence[str], now: float, *, others: bool = True
) -> Snapshot:
    """Each is HOST or LABEL=VALUE. Any brake is taken to be released.

    With `others`, the grace of any other absent host has ended too.
    """
    table, after = HostTable(snapshot), snapshot.fork()
    gone = {host for name in names for host in _hosts(table, name)}
    for host in snapshot.hosts.values():
        if host.name in gone or (others and not host.reachable):
            since = now - grace_of(snapshot, host) - 1
            after.hosts[host.name] = replace(
                host, unreachable_since=since, ruling=host.ruling or "released"
            )
    if suggestions := solve_repairs(after, DEFAULT_TIME_LIMIT):
        after.proposals["supposed"] = Proposal(suggestions, now + LIFETIME)
    return after


def held_up(
    snapshot: Snapshot, names: Sequence[str], schedulers: Collection[str]
) -> dict[Assignment, str]:
    """The repairs that `after_losing` lets go ahead, but that would wait for an operator."""
    state = PlanState(snapshot)
    table = state.ledger.table
    gone = ~table.reachable
    gone[[table.row[host] for name in names for host in _hosts(table, name)]] = True
    found = Blockers(state, schedulers).of_loss(gone)
    return {
        assignment: each.reason
        for assignment, each in found.items()
        if each.cause in CLUSTER_CAUSES
    }


def prove(
    ledger: Ledger,
    requests: Sequence[PlacementRequest],
    best: Arrangement,
    deadline: float,
    *,
    is_last: bool = True,
) -> Arrangement:
    """The integer program may be looser than the rules, so its bound holds but its answer need not.

    Where the rules refuse that answer, the exhaustive search has the rest of the time. So it has
    where the program is too large, unless a later try may give the solver longer.
    """
    if best.is_best:
        return best
    batches = [
        Batch(_relaxed(kind[0]), False, [request.index for request in kind])
        for kind in group_by_kind(requests)
    ]
    try:
        suggestions, most = fit(ledger, batches, deadline)
    except TooLarge:
        if not is_last:
            return best
    else:
        found = make_arrangement(requests, _replay(ledger, requests, suggestions))
        least = max(best.min_unplaced, len(requests) - most)
        best = min(best, found, key=lambda each: len(each.unplaced))._replace(min_unplaced=least)
    return decide(ledger, requests, best, lambda _: time.monotonic() < deadline)


class _Case(NamedTuple):
    gone: Mask
    assignments: list[Assignment]  # in doubt
    tied: dict[Assignment, str]
    best: Arrangement

    @property
    def is_decided(self) -> bool:
        return bool(self.tied) or self.best.is_decided


def unreserved(ledger: Ledger) -> dict[str, int]:
    """Such instances fit on any host, so finding room for them proves nothing."""
    keys = (key for key in sorted(ledger.snapshot.services) if not ledger.service(key).memory)
    report = ledger.snapshot.report
    counts = {
        key: sum(
            assignment.is_active and not report(assignment).has_ended
            for assignment in ledger.unordered_assignments(key)
        )
        for key in keys
    }
    return {key: count for key, count in counts.items() if count}


def settle(state: PlanState, now: float) -> Iterator[str]:
    """Place what is about to be placed, as it too will take room and could be lost.

    An instance on a host that is down and that fits nowhere, or whose repair is blocked, stays
    there, so that loss fails.
    """
    ledger, table, state.now = state.ledger, state.ledger.table, now
    down = [host.name for host in table.hosts if not host.reachable]
    blocked = Blockers(state).of_loss(~table.reachable)
    for name in down:
        state.set_lost(name, True)
    unsettled = sort_services(
        state, [k for k in state.snapshot.services if _is_unsettled(ledger, k)]
    )
    surplus = [slot for s in unsettled for slot in demand(state, s, slots_of(state, s)).surplus]
    for slot in surplus:
        for assignment in filter(None, (slot.standby, slot.successor, slot.active)):
            state.forget(assignment, "it is surplus")
    if surplus:
        yield f"not counted: {counted(len(surplus), 'surplus instance')} that the leader would stop"
    keys = {assignment.service for name in down for assignment in ledger.assignments_on(name)}
    for service in sort_services(state, keys & state.snapshot.services.keys()):
        for slot in slots_of(state, service).values() if is_replaced_when_lost(service) else ():
            if slot.active not in blocked:
                standbys.take_over(state, service, slot)
    if keys:
        placements = repair.plan_repair(state, table.lost, repair.bounded_search).placements
        placements = [
            placement for placement in placements if placement.request.replaces not in blocked
        ]
        for placement in placements:
            assign_placements(state, [placement])
        if placements:
            yield f"{_AS_PLACED}: {counted(len(placements), 'instance')} on hosts that are down"
    placed = pending = 0
    for service in (service for service in unsettled if not service.held):
        wanted = demand(state, service, slots_of(state, service)).vacancies
        vacancies = [vacancy for vacancy in wanted if not vacancy.lost]
        picks = dry_run(state, service, vacancies, SlotReasons())
        assign_placements(state, picks)
        placed, pending = placed + len(picks), pending + len(vacancies) - len(picks)
    if placed:
        yield f"{_AS_PLACED}: {counted(placed, 'instance')} not yet placed"
    if pending:
        yield f"not counted: {counted(pending, 'instance')} that cannot be placed even now"
    for key in sorted(key for key, service in state.snapshot.services.items() if service.held):
        yield f"{key} is held, so it would not be repaired until it is released"
    state.step_cache.clear()


def exact_repair(
    state: PlanState, gone: Mask, time_limit: float, *, takeovers: bool = True
) -> repair.Repair:
    """As `repair.plan_repair`, with the solver for what the search leaves open."""
    deadline = time.monotonic() + time_limit

    def find(ledger: Ledger, requests: Sequence[PlacementRequest]) -> Arrangement:
        best = repair.bounded_search(ledger, requests)
        return best if best.is_decided else prove(ledger, requests, best, deadline)

    return repair.plan_repair(state, gone, find, takeovers=takeovers)


def solve_repairs(snapshot: Snapshot, time_limit: float) -> tuple[Suggestion, ...]:
    """For every host that is down, whether or not its grace has ended."""
    state = PlanState(snapshot)
    found = exact_repair(state, ~state.ledger.table.reachable, time_limit)
    return () if found.is_usual else repair.to_suggestions(found.placements)


def _relaxed(request: PlacementRequest) -> PlacementRequest:
    """The program cannot choose between keeping disks and giving them up, so it ignores them."""
    if len(alternatives(request)) == 1:
        return request
    service = request.service
    return PlacementRequest(replace(service, task=replace(service.task, volumes=())))


def _replay(
    ledger: Ledger, requests: Sequence[PlacementRequest], suggestions: list[Suggestion]
) -> list[Placement]:
    """Those that the rules allow, in rounds; and then whichever of the others fit."""
    waiting = {(request.service.key, request.index): request for request in requests}
    phases: dict[bool, list[Suggestion]] = defaultdict(list)
    for each in suggestions:
        phases[ledger.service(each.service).oversubscribe].append(each)
    placements: list[Placement] = []
    with ledger.trial() as trial:
        for due in (phases[False], [*phases[False], *phases[True]]):  # what needs no room is last
            before = -1
            while before < len(placements):
                before = len(placements)
                for each in (s for s in due if (s.service, s.index) in waiting):
                    asking, _ = request_with_room(ledger, waiting[each.service, each.index])
                    claims = claims_if_allowed(ledger, asking, each.host, each.claims)
                    rows = accepted_rows(ledger, asking, [ledger.table.row[each.host]])
                    if claims is not None and list(rows):
                        trial.place(asking, each.host, claims)
                        del waiting[each.service, each.index]
                        placements.append(Placement(asking, each.host, claims))
        return placements + arrange_greedily(ledger, list(waiting.values())).placements


def _blocked(name: str, found: dict[Assignment, Blocker], lack: Failure | None) -> Failure:
    """A proved lack of room comes first, as lifting the blockers would not help."""
    causes = tuple(sorted({blocker.cause for blocker in found.values()}))
    if lack and lack.verdict == "stuck":
        return lack._replace(blocked_by=causes)
    reasons = {assignment: found[assignment].reason for assignment in list(found)[:MAX_NAMED]}
    return Failure(name, "blocked", len(found), reasons, causes)


def _is_unsettled(ledger: Ledger, key: str) -> bool:
    service = ledger.service(key)
    if service.state != "running" or service.instances == PER_HOST:
        return service.state == "running"
    occupants = {c.index for c in ledger.assignments_of(key) if c.is_active or c.is_successor}
    return len(occupants) != int(service.instances)


def _decide(state: PlanState, cases: dict[str, _Case], deadline: float) -> None:
    """Verdicts come before counts, and no hard loss takes the time of an easy one."""
    for stage in ("search", "share", "rest", "last", "count"):
        names = [
            name
            for name, case in cases.items()
            if not (case.best.is_best if stage == "count" else case.is_decided)
        ]
        for number, name in enumerate(names):
            if (left := deadline - time.monotonic()) <= 0:
                return
            case, ledger = cases[name], state.ledger
            with simulate_loss(state, case.gone, case.assignments) as (requests, _):
                if stage in ("search", "count"):
                    best = improve(ledger, requests, case.best, WorkLimit())
                else:
                    share = left / (len(names) - number) if stage == "share" else left
                    until = time.monotonic() + share
                    best = prove(ledger, requests, case.best, until, is_last=stage == "last")
            cases[name] = case._replace(best=best)


def _failure(state: PlanState, name: str, case: _Case) -> Failure:
    ledger, reasons = state.ledger, dict(list(case.tied.items())[:MAX_NAMED])
    if named := case.best.unplaced[: MAX_NAMED - len(reasons)]:
        with simulate_loss(state, case.gone, ()), ledger.trial() as trial:
            trial.place_all(case.best.placements)
            for request in named:
                asking, room = request_with_room(ledger, request)
                is_gang = asking.service.gang and room.any()
                why = (
                    "its gang would not fit"
                    if is_gang
                    else why_unplaced(ledger, asking, Choice([]))
                )
                reasons[lost_assignment(request)] = why
    unplaced = len(case.tied) + len(case.best.unplaced)
    return Failure(name, "stuck" if case.is_decided else "unknown", unplaced, reasons)


def _hosts(table: HostTable, name: str) -> list[str]:
    label, equals, value = name.partition("=")
    if not equals:
        if name not in table.row:
            hint = did_you_mean(name, table.names) or "; write HOST or LABEL=VALUE"
            raise NotFound(f"no host named {name!r}{hint}")
        return [name]
    check_label(table, label)
    domains = table.domains(label)
    if value not in domains.values:
        values = sorted(filter(None, domains.values))
        hint = did_you_mean(value, values) or f"; choose from {', '.join(values[:10])}"
        raise NotFound(f"no host has {label} {value!r}{hint}")
    code = domains.values.index(value)
    return [host for host, own in zip(table.names, domains.codes, strict=True) if own == code]
