"""The leader's own use of the solver: briefly, on a copy, and off its loop."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from serviced_sched.model.action import Suggestion
from serviced_sched.model.proposal import DEFAULT_TIME_LIMIT, LIFETIME, Proposal
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.contention import LEADER_BUDGET, REPAIR_BUDGET, is_repair_open
from serviced_sched.planning.optimizing import optimize
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.redundancy.checking import solve_repairs

log = logging.getLogger(__name__)

_TIME_LIMIT = 0.8 * LEADER_BUDGET  # so that an answer at the limit is still in time
_REMEMBERED = 256


class _Attempt(NamedTuple):
    answer: Future[tuple[Suggestion, ...]]
    held: frozenset[str]
    began: float
    situation: int
    budget: float


class Optimizer:
    """Placements cannot be rearranged once committed, so contested ones wait for the solver."""

    def __init__(self, executor: Executor, wake: Callable[[], None]) -> None:
        self._executor, self._wake = executor, wake
        self._attempt: _Attempt | None = None
        self._answers: dict[int, tuple[Suggestion, ...]] = {}  # by situation; empty if in vain
        self._catching_up = False  # on what an attempt held back, which must not wait twice

    def rest(self, now: float, usual: float) -> float:
        """How long the loop may sleep."""
        left = self._attempt.began + self._attempt.budget - now if self._attempt else usual
        return min(usual, max(left, 0.01))

    def step(self, planner: Planner, now: float) -> tuple[Planner, Plan]:
        """The plan to commit, and the planner that has taken it as done."""
        if attempt := self._attempt:
            if not attempt.answer.done() and 0 <= now - attempt.began < attempt.budget:
                return planner, planner.step(now, attempt.held)
            self._attempt, self._catching_up = None, True
            if len(self._answers) >= _REMEMBERED:
                del self._answers[next(iter(self._answers))]
            self._answers[attempt.situation] = _answer(attempt.answer)
            _propose(planner, self._answers[attempt.situation], now)
        before = planner.state.snapshot.fork(sharing=("hosts", "reports", "services", "history"))
        plan = planner.step(now)
        is_repair = is_repair_open(planner.state, plan.actions)
        if self._catching_up and not is_repair:
            self._catching_up = plan.more
            return planner, plan
        if not (held := planner.contested(plan)):
            return planner, plan
        if (situation := _situation(planner, plan, held)) in self._answers:
            planner = Planner(before)
            _propose(planner, self._answers[situation], now)
            plan = planner.step(now)
            self._catching_up = plan.more
            return planner, plan
        try:
            answer = self._executor.submit(
                _solve_repairs if is_repair else _solve, before.fork(), now, held
            )
        except RuntimeError as error:  # no thread is to be had
            log.warning("the solver could not be started: %s", error)
            return planner, plan
        answer.add_done_callback(lambda _: self._wake())
        budget = REPAIR_BUDGET if is_repair else LEADER_BUDGET
        self._attempt = _Attempt(answer, held, now, situation, budget)
        planner = Planner(before)
        return planner, planner.step(now, held)


def _situation(planner: Planner, plan: Plan, held: frozenset[str]) -> int:
    ledger, table = planner.state.ledger, planner.state.ledger.table
    starts = [(a.service, a.index, a.host) for a in plan.actions if a.kind == "start"]
    services = [repr(ledger.service(key)) for key in sorted(held)]
    hosts = (
        table.total_cpu - table.used_cpu,
        table.total_memory - table.used_memory,
        table.reachable,
    )
    return hash((*starts, *services, *(column.tobytes() for column in hosts)))


def _propose(planner: Planner, suggestions: tuple[Suggestion, ...], now: float) -> None:
    if suggestions:
        planner.set_proposal("leader", Proposal(suggestions, now + LIFETIME))


def _solve(snapshot: Snapshot, now: float, held: frozenset[str]) -> tuple[Suggestion, ...]:
    return optimize(snapshot, now, _TIME_LIMIT, "ordinary", held).suggestions


def _solve_repairs(snapshot: Snapshot, now: float, held: frozenset[str]) -> tuple[Suggestion, ...]:
    return solve_repairs(snapshot, DEFAULT_TIME_LIMIT)


def _answer(answer: Future[tuple[Suggestion, ...]]) -> tuple[Suggestion, ...]:
    if not answer.done():
        answer.cancel()
        log.warning("the solver took too long; going on with the ordinary plan")
    elif error := answer.exception():
        log.error("the solver failed; going on with the ordinary plan", exc_info=error)
    else:
        return answer.result()
    return ()
