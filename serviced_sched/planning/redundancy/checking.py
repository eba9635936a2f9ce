"""Whether the leader would repair any one loss by itself."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from serviced_sched.model.action import Suggestion
from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.placement.choosing import Choice, why_not
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.table import Mask
from serviced_sched.planning import standbys
from serviced_sched.planning.filling import Pick, Reasons, occupy, rehearse
from serviced_sched.planning.ordering import in_order
from serviced_sched.planning.redundancy import repairing
from serviced_sched.planning.redundancy.blockers import Blocker, Blockers, Cause
from serviced_sched.planning.redundancy.doubts import doubts
from serviced_sched.planning.redundancy.losses import Need, check_label, is_owed, losing
from serviced_sched.planning.redundancy.precedents import Precedents
from serviced_sched.planning.redundancy.proving import prove
from serviced_sched.planning.redundancy.searching import Work, improve
from serviced_sched.planning.redundancy.seating import Arrangement, greedily, options, seated
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.working import WorkingState

MAX_NAMED = 20  # instances for one loss; `plan --without` names them all
_AS_PLACED = "counted where the leader would put them"


Verdict = Literal["stuck", "blocked", "unknown"]


class Failure(NamedTuple):
    lose: str
    verdict: Verdict
    unplaced: int  # by the best arrangement that was found
    reasons: dict[Copy, str]  # for the first of those
    blocked_by: tuple[Cause, ...] = ()  # also where it is stuck


class Check(NamedTuple):
    losses: int
    failures: list[Failure]
    warnings: list[str]
    unreserved: dict[str, int]  # by service: the instances that reserve no memory


class _Case(NamedTuple):
    gone: Mask
    copies: list[Copy]  # in doubt
    tied: dict[Copy, str]
    best: Arrangement

    @property
    def is_decided(self) -> bool:
        return bool(self.tied) or self.best.is_decided


def check(
    snapshot: Snapshot, now: float, label: str, time_limit: float, schedulers: Collection[str] = ()
) -> Check:
    """Every loss is tried greedily. `time_limit` is for what that leaves open."""
    state = WorkingState(snapshot)
    table = state.ledger.table
    check_label(table, label)
    warnings = list(settle(state, now))
    domains, cases = table.domains(label), {}
    if outside := int((domains.codes == 0).sum()):
        warnings.append(f"no loss includes the {counted(outside, 'host')} with no label {label}")
    precedents = Precedents(state)
    for code, copies in doubts(state, domains.codes).items():
        if precedents.cover(gone := domains.codes == code, copies):
            continue
        with losing(state, gone, copies) as (needs, tied):
            precedents.add(best := greedily(state.ledger, needs))
        if tied or best.left:
            cases[str(domains.values[code])] = _Case(gone, copies, tied, best)
    _decide(state, cases, time.monotonic() + time_limit)
    failures = {
        name: _failure(state, name, case)
        for name, case in cases.items()
        if case.tied or case.best.left
    }
    blockers, codes = Blockers(state, schedulers), set(domains.codes.tolist()) - {0}
    active = {copy.service for copy in snapshot.copies() if copy.is_active}
    for code in codes:
        found = blockers.of_loss(domains.codes == code)
        # A service that has yet to start, and that waits for another, loses nothing.
        found = {c: b for c, b in found.items() if b.cause != "dependency" or c.service in active}
        if found:
            name = str(domains.values[code])
            failures[name] = _blocked(name, found, failures.get(name))
    ordered = [failures[name] for name in sorted(failures)]
    return Check(len(codes), ordered, warnings, unreserved(state.ledger))


def unreserved(ledger: Ledger) -> dict[str, int]:
    """Such instances fit on any host, so finding room for them proves nothing."""
    keys = (key for key in sorted(ledger.snapshot.services) if not ledger.service(key).memory)
    report = ledger.snapshot.report
    counts = {
        key: sum(copy.is_active and not report(copy).has_ended for copy in ledger.unordered(key))
        for key in keys
    }
    return {key: count for key, count in counts.items() if count}


def _blocked(name: str, found: dict[Copy, Blocker], lack: Failure | None) -> Failure:
    """A proved lack of room comes first, as lifting the blockers would not help."""
    causes = tuple(sorted({blocker.cause for blocker in found.values()}))
    if lack and lack.verdict == "stuck":
        return lack._replace(blocked_by=causes)
    reasons = {copy: found[copy].reason for copy in list(found)[:MAX_NAMED]}
    return Failure(name, "blocked", len(found), reasons, causes)


def settle(state: WorkingState, now: float) -> Iterator[str]:
    """Place what is about to be placed, as it too will take room and could be lost.

    An instance on a host that is down and that fits nowhere, or whose repair is blocked, stays
    there, so that loss fails.
    """
    ledger, table, state.now = state.ledger, state.ledger.table, now
    down = [host.name for host in table.hosts if not host.reachable]
    blocked = Blockers(state).of_loss(~table.reachable)
    for name in down:
        state.set_lost(name, True)
    unsettled = in_order(state, [k for k in state.snapshot.services if _is_unsettled(ledger, k)])
    surplus = [slot for s in unsettled for slot in demand(state, s, slots_of(state, s)).surplus]
    for slot in surplus:
        for copy in filter(None, (slot.standby, slot.successor, slot.active)):
            state.forget(copy, "it is surplus")
    if surplus:
        yield f"not counted: {counted(len(surplus), 'surplus instance')} that the leader would stop"
    keys = {copy.service for name in down for copy in ledger.copies_on(name)}
    for service in in_order(state, keys & state.snapshot.services.keys()):
        for slot in slots_of(state, service).values() if is_owed(service) else ():
            if slot.active not in blocked:
                standbys.take_over(state, service, slot)
    if keys:
        seats = repairing.repair(state, table.lost, repairing.bounded).seats
        seats = [seat for seat in seats if seat.need.copy not in blocked]
        for (copy, _), asking, host, claims in seats:
            occupy(state, [Pick(asking, Vacancy(copy.index, lost=copy), host, "", claims)])
        if seats:
            yield f"{_AS_PLACED}: {counted(len(seats), 'instance')} on hosts that are down"
    placed = pending = 0
    for service in (service for service in unsettled if not service.held):
        wanted = demand(state, service, slots_of(state, service)).vacancies
        vacancies = [vacancy for vacancy in wanted if not vacancy.lost]
        picks = rehearse(state, service, vacancies, Reasons())
        occupy(state, picks)
        placed, pending = placed + len(picks), pending + len(vacancies) - len(picks)
    if placed:
        yield f"{_AS_PLACED}: {counted(placed, 'instance')} not yet placed"
    if pending:
        yield f"not counted: {counted(pending, 'instance')} that cannot be placed even now"
    for key in sorted(key for key, service in state.snapshot.services.items() if service.held):
        yield f"{key} is held, so it would not be repaired until it is released"
    state.step_memo.clear()


def exact_repair(
    state: WorkingState, gone: Mask, time_limit: float, *, takeovers: bool = True
) -> repairing.Repair:
    """As `repairing.repair`, with the solver for what the search leaves open."""
    deadline = time.monotonic() + time_limit

    def find(ledger: Ledger, needs: Sequence[Need]) -> Arrangement:
        best = repairing.bounded(ledger, needs)
        return best if best.is_decided else prove(ledger, needs, best, deadline)

    return repairing.repair(state, gone, find, takeovers=takeovers)


def solve_repairs(snapshot: Snapshot, time_limit: float) -> tuple[Suggestion, ...]:
    """For every host that is down, whether or not its grace has ended."""
    state = WorkingState(snapshot)
    found = exact_repair(state, ~state.ledger.table.reachable, time_limit)
    return () if found.is_usual else repairing.suggestions(found.seats)


def _is_unsettled(ledger: Ledger, key: str) -> bool:
    service = ledger.service(key)
    if service.state != "running" or service.instances == PER_HOST:
        return service.state == "running"
    occupants = {c.index for c in ledger.copies_of(key) if c.is_active or c.is_successor}
    return len(occupants) != int(service.instances)


def _decide(state: WorkingState, cases: dict[str, _Case], deadline: float) -> None:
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
            with losing(state, case.gone, case.copies) as (needs, _):
                if stage in ("search", "count"):
                    best = improve(ledger, needs, case.best, Work())
                else:
                    share = left / (len(names) - number) if stage == "share" else left
                    until = time.monotonic() + share
                    best = prove(ledger, needs, case.best, until, is_last=stage == "last")
            cases[name] = case._replace(best=best)


def _failure(state: WorkingState, name: str, case: _Case) -> Failure:
    ledger, reasons = state.ledger, dict(list(case.tied.items())[:MAX_NAMED])
    if named := case.best.left[: MAX_NAMED - len(reasons)]:
        with losing(state, case.gone, ()), seated(ledger, case.best.seats):
            for need in named:
                asking, room = options(ledger, need)
                is_gang = asking.gang and room.any()
                why = "its gang would not fit" if is_gang else why_not(ledger, asking, Choice([]))
                reasons[need.copy] = why
    unplaced = len(case.tied) + len(case.best.left)
    return Failure(name, "stuck" if case.is_decided else "unknown", unplaced, reasons)
