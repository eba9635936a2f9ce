"""The leader's own use of the solver: briefly, on a copy, and off its loop.

Automatic rebalancing, and planning a rebalance that had to wait.

The search runs on a copy, off the leader's loop.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.rebalance.rebalance import Rebalance, moving_job, rebalance
from serviced_sched.analysis.rebalance.score import total
from serviced_sched.analysis.redundancy_check import solve_repairs
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, LIFETIME, Proposal, Suggestion
from serviced_sched.model.host import Host
from serviced_sched.model.job import PRIORITIES, Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.proposals import LEADER_BUDGET, REPAIR_BUDGET, is_repair_open
from serviced_sched.planning.state import PlanState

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


_INTERVAL = 10.0  # between looks at the cluster
_LEAST_PAUSE = 60.0  # after a rebalance that failed or was cancelled


class _Search(NamedTuple):
    answer: Future[Rebalance]
    snapshot: Snapshot


class Balancer:
    """For one term. A new leader cannot know how long a host has stood, so all settle anew."""

    def __init__(self, executor: Executor, wake: Callable[[], None]) -> None:
        self._executor, self._wake = executor, wake
        self._hosts: dict[str, Host] = {}
        self._since: dict[str, float] = {}  # when each host's state last changed
        self._search: _Search | None = None
        self._searched: object = None  # the situation
        self._looked = float("-inf")
        self._planning: dict[str, Future[Rebalance]] = {}  # by job

    def plans(self, state: PlanState, now: float) -> list[Job]:
        """The running rebalances whose moves have now been found, for storing."""
        due = [job for job in state.jobs.running() if job.needs_plan(state.jobs.status(job))]
        self._planning = {
            job.id: self._planning.get(job.id) or self._plan(state, job) for job in due
        }
        planned = []
        for job in (job for job in due if self._planning[job.id].done()):
            if error := self._planning[job.id].exception():
                log.error("the search for rebalance %s failed", job.id, exc_info=error)
                state.jobs.close(job, "failed", f"its moves could not be found: {error}", now)
            else:
                moves = self._planning[job.id].result().moves
                planned.append(replace(job, moves=moves, planned=now))
        return planned

    def _plan(self, state: PlanState, job: Job) -> Future[Rebalance]:
        left_out = self._unsettled(state.snapshot, state.now) if not job.by else ()
        search = partial(
            rebalance, consolidate=job.consolidate, pool=job.pool or None, left_out=left_out
        )
        answer = self._executor.submit(search, state.snapshot.fork(), state.now, job.max_moves)
        answer.add_done_callback(lambda _: self._wake())
        return answer

    def step(self, state: PlanState, now: float) -> list[Job]:
        """After the planner's step. Returns the job that it has submitted, for storing."""
        snapshot = state.snapshot
        if not self._search:
            if snapshot.settings.auto_rebalance and not 0 <= now - self._looked < _INTERVAL:
                self._looked = now
                self._begin(snapshot, now)
        elif self._search.answer.done():
            search, self._search, self._looked = self._search, None, now
            if job := self._conclude(search, snapshot, now):
                state.jobs.submit(job, now)
                return state.jobs.take_edits()[0]
        return []

    def notice(self, hosts: dict[str, Host], now: float) -> None:
        """All of them, whenever any has changed."""
        known = self._hosts
        steady = {n for n, host in hosts.items() if n in known and known[n].state == host.state}
        self._since = {name: self._since[name] if name in steady else now for name in hosts}
        self._hosts = dict(hosts)

    def _unsettled(self, snapshot: Snapshot, now: float) -> set[str]:
        settle = snapshot.settings.rebalance_settle
        return {name for name, since in self._since.items() if now - since < settle}

    def _begin(self, snapshot: Snapshot, now: float) -> None:
        left_out = self._unsettled(snapshot, now)
        if not _may_act(snapshot, now) or len(snapshot.hosts) - len(left_out) < 2:
            return
        own = snapshot.fork()
        ready = [own.report(assignment).ready for assignment in own.assignments()]
        tables = own.hosts, own.pools, own.services, own.host_assignments, own.datastores
        situation = *tables, own.settings, ready, left_out, len(own.open_jobs())
        if situation == self._searched:
            return
        try:
            answer = self._executor.submit(_search, own, now, left_out)
        except RuntimeError as error:  # no thread is to be had
            log.warning("the search for a rebalance could not be started: %s", error)
            return
        answer.add_done_callback(lambda _: self._wake())
        self._search, self._searched = _Search(answer, own), situation

    def _conclude(self, search: _Search, snapshot: Snapshot, now: float) -> Job | None:
        if error := search.answer.exception():
            log.error("the search for a rebalance failed", exc_info=error)
            return None
        plan = search.answer.result()
        if not plan.moves or plan.gain < snapshot.settings.rebalance_gain:
            return None
        self._searched = None  # whatever comes of it, there is reason to look again
        hosts = {host for move in plan.moves for host in (move.source, move.target)}
        then, latest = search.snapshot.host_assignments, snapshot.host_assignments
        changed = any(then.get(host) != latest.get(host) for host in hosts)
        if changed or hosts & self._unsettled(snapshot, now) or not _may_act(snapshot, now):
            return None
        reason = (
            f"automatic: the score falls from {total(plan.before):.4f} to {total(plan.after):.4f}"
        )
        most = snapshot.settings.rebalance_moves
        job = Job("rebalance", reason=reason, moves=plan.moves, max_moves=most, planned=now)
        return replace(job, priority=PRIORITIES["low"])  # or all work would queue behind its wait


def _search(snapshot: Snapshot, now: float, left_out: set[str]) -> Rebalance:
    return rebalance(snapshot, now, snapshot.settings.rebalance_moves, left_out=left_out)


def _may_act(snapshot: Snapshot, now: float) -> bool:
    """What has just failed, or been called off, is not tried again at once."""
    pause = max(snapshot.settings.rebalance_settle, _LEAST_PAUSE)
    ends = (snapshot.status(job) for job in snapshot.jobs.values() if job.traits.rebalances)
    setback = any(s.state != "done" and s.ended is not None and now - s.ended < pause for s in ends)
    return snapshot.settings.auto_rebalance and not setback and not moving_job(snapshot)
