"""Runs the solver and the search for a rebalance for the leader.

Both are slow, so each works on a fork of the snapshot, on a background thread.
"""

import logging
from concurrent.futures import Future
from functools import partial
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.leader.controller import Background, Controller, LeaderContext
from serviced_sched.analysis.exact_repair import solve_repairs
from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.rebalance.rebalance import Rebalance, find_moving_job, rebalance
from serviced_sched.analysis.rebalance.score import total_score
from serviced_sched.analysis.relief import find_overfilled_hosts
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, LIFETIME, Proposal, Suggestion
from serviced_sched.model.estimates import BUSY_LOAD
from serviced_sched.model.host import Host
from serviced_sched.model.job import PRIORITIES, Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.proposals import LEADER_BUDGET, REPAIR_BUDGET, is_repair_open
from serviced_sched.planning.state import PlanState
from serviced_sched.store import records
from serviced_sched.store.changes import Changes

log = logging.getLogger(__name__)

_TIME_LIMIT = 0.8 * LEADER_BUDGET  # so that an answer at the solver's limit is still in time
_MAX_CACHED_ANSWERS = 256
_MIN_SLEEP = 0.01
_REBALANCE_INTERVAL = 10.0  # seconds between two checks for an automatic rebalance
_MIN_PAUSE_AFTER_FAILURE = 60.0  # after a rebalance that failed or was cancelled


class _SolverRun(NamedTuple):
    answer: Future[tuple[Suggestion, ...]]
    held: frozenset[str]  # the services that wait for it
    started: float
    problem: int  # a hash
    budget: float  # seconds


class _Search(NamedTuple):
    answer: Future[Rebalance]
    snapshot: Snapshot


class Optimizer:
    """Takes the planner's step, and asks the solver when it might place more instances.

    A placement cannot be rearranged once it is committed, so those instances wait for the solver.
    """

    def __init__(self, background: Background) -> None:
        self._background = background
        self._run: _SolverRun | None = None
        # These are by the hash of the problem. An answer is empty if the solver found nothing.
        self._answers: dict[int, tuple[Suggestion, ...]] = {}
        # This is true while it places what waited for the solver, which must not wait twice.
        self._is_catching_up = False

    def max_sleep(self, now: float) -> float:
        """Returns the time until the leader stops waiting for the solver."""
        return max(self._run.started + self._run.budget - now, _MIN_SLEEP) if self._run else inf

    def step(self, planner: Planner, now: float) -> tuple[Planner, Plan]:
        """Returns the planner to use from now on, and its plan, which the caller must commit."""
        if run := self._run:
            if not run.answer.done() and 0 <= now - run.started < run.budget:
                return planner, planner.step(now, run.held)
            self._run, self._is_catching_up = None, True
            if len(self._answers) >= _MAX_CACHED_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._answers[run.problem] = _take_answer(run.answer)
            _propose(planner, self._answers[run.problem], now)
        before = planner.state.snapshot.fork(
            sharing=("hosts", "reports", "services", "history", "estimates")
        )
        plan = planner.step(now)
        is_repair = is_repair_open(planner.state, plan.actions)
        if self._is_catching_up and not is_repair:
            self._is_catching_up = plan.has_more_work
            return planner, plan
        if not (held := planner.contested(plan)):
            return planner, plan
        if (problem := _hash_problem(planner, plan, held)) in self._answers:
            planner = Planner(before)
            _propose(planner, self._answers[problem], now)
            plan = planner.step(now)
            self._is_catching_up = plan.has_more_work
            return planner, plan
        try:
            answer = self._background.solver.submit(
                _solve_repairs if is_repair else _solve, before.fork(), now, held
            )
        except RuntimeError as error:  # The system could not start a thread.
            log.warning("the solver could not be started: %s", error)
            return planner, plan
        wake = self._background.wake
        answer.add_done_callback(lambda _: wake())
        budget = REPAIR_BUDGET if is_repair else LEADER_BUDGET
        self._run = _SolverRun(answer, held, now, problem, budget)
        planner = Planner(before)
        return planner, planner.step(now, held)


class _RebalanceController(Controller):
    """Tracks when each host last changed its state, since automatic moves avoid unsettled hosts.

    A new leader cannot know how long a host has been in its state, so all hosts settle again.
    """

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._changed_at = dict.fromkeys(leader.cache.snapshot.hosts, leader.now)

    def notice(self, changes: Changes) -> None:
        for name, new in changes.of(records.HOSTS).items():
            old = self.leader.view.snapshot.hosts.get(name)
            if not new:
                self._changed_at.pop(name, None)
            elif not old or _condition(old) != _condition(new) or name not in self._changed_at:
                self._changed_at[name] = self.leader.now

    def _unsettled_hosts(self, snapshot: Snapshot, now: float) -> set[str]:
        settle_time = snapshot.settings.rebalance_settle
        return {name for name, time in self._changed_at.items() if now - time < settle_time}

    def _wake_when_done(self, answer: Future[Rebalance]) -> None:
        wake = self.leader.background.wake
        answer.add_done_callback(lambda _: wake())


class AutoRebalancer(_RebalanceController):
    """Searches for a rebalance that is worth its moves, and adds its job to the cycle's plan."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._search: _Search | None = None
        self._last_searched: object = None  # everything that the last search depended on
        self._last_check = -inf

    def step(self, now: float) -> None:
        state, plan = self.leader.view.state, self.leader.plan
        assert plan, "this runs after PlanMaker"
        snapshot = state.snapshot
        if not self._search:
            is_due = not 0 <= now - self._last_check < _REBALANCE_INTERVAL
            if snapshot.settings.auto_rebalance and is_due:
                self._last_check = now
                self._start_search(snapshot, now)
        elif self._search.answer.done():
            search, self._search, self._last_check = self._search, None, now
            if job := self._make_job(search, snapshot, now):
                state.jobs.submit(job, now)
                plan.jobs.extend(state.jobs.take_edits()[0])

    def _start_search(self, snapshot: Snapshot, now: float) -> None:
        left_out = self._unsettled_hosts(snapshot, now)
        if not _may_rebalance(snapshot, now) or len(snapshot.hosts) - len(left_out) < 2:
            return
        fork = snapshot.fork()
        ready = [fork.report(assignment).ready for assignment in fork.assignments()]
        tables = fork.hosts, fork.pools, fork.services, fork.host_assignments, fork.datastores
        busy = {host for host, report in fork.reports.items() if report.load >= BUSY_LOAD}
        inputs = (
            *tables,
            fork.estimates,
            busy,
            fork.settings,
            ready,
            left_out,
            len(fork.open_jobs()),
        )
        if inputs == self._last_searched:
            return
        try:
            answer = self.leader.background.rebalancer.submit(_search, fork, now, left_out)
        except RuntimeError as error:  # The system could not start a thread.
            log.warning("the search for a rebalance could not be started: %s", error)
            return
        self._wake_when_done(answer)
        self._search, self._last_searched = _Search(answer, fork), inputs

    def _make_job(self, search: _Search, snapshot: Snapshot, now: float) -> Job | None:
        """Returns None if the search gained too little, or if its hosts have changed since."""
        if error := search.answer.exception():
            log.error("the search for a rebalance failed", exc_info=error)
            return None
        plan = search.answer.result()
        if not plan.moves or plan.gain < snapshot.settings.rebalance_gain:
            return None
        self._last_searched = None  # There is something to gain, so search again in any case.
        hosts = {host for move in plan.moves for host in (move.source, move.target)}
        searched, latest = search.snapshot.host_assignments, snapshot.host_assignments
        has_changed = any(searched.get(host) != latest.get(host) for host in hosts)
        # The score knows reservations and estimates, which may be far below one instance's use.
        overfilled = find_overfilled_hosts(plan.moves, self.leader.background.samples(hosts))
        self._changed_at |= dict.fromkeys(overfilled, now)  # The next searches leave them out.
        is_unsettled = bool(overfilled or hosts & self._unsettled_hosts(snapshot, now))
        if has_changed or is_unsettled or not _may_rebalance(snapshot, now):
            return None
        reason = (
            f"automatic: the score falls from {total_score(plan.before):.4f} "
            f"to {total_score(plan.after):.4f}"
        )
        max_moves = snapshot.settings.rebalance_moves
        job = Job("rebalance", reason=reason, moves=plan.moves, max_moves=max_moves, planned=now)
        # With a normal priority, all other jobs would queue behind this one while it waits.
        return replace(job, priority=PRIORITIES["low"])


class RebalancePlanner(_RebalanceController):
    """Finds the moves of a rebalance job that waited in the queue, and stores them in the job."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._searches: dict[str, Future[Rebalance]] = {}  # by job id

    def step(self, now: float) -> None:
        state = self.leader.view.state
        due = [job for job in state.jobs.running() if job.needs_plan(state.jobs.status(job))]
        self._searches = {
            job.id: self._searches.get(job.id) or self._start_search(state, job) for job in due
        }
        for job in due:
            if not (search := self._searches[job.id]).done():
                continue
            if error := search.exception():
                log.error("the search for rebalance %s failed", job.id, exc_info=error)
                state.jobs.close(job, "failed", f"its moves could not be found: {error}", now)
            else:
                found = search.result()
                planned = replace(job, moves=found.moves, planned=now, data_size=found.data_size)
                self.leader.commands.record_moves(planned)

    def _start_search(self, state: PlanState, job: Job) -> Future[Rebalance]:
        left_out = () if job.by else self._unsettled_hosts(state.snapshot, state.now)
        search = partial(
            rebalance,
            consolidate=job.consolidate,
            pool=job.pool or None,
            left_out=left_out,
            move_data=job.move_data,
        )
        executor = self.leader.background.rebalancer
        answer = executor.submit(search, state.snapshot.fork(), state.now, job.max_moves)
        self._wake_when_done(answer)
        return answer


def _condition(host: Host) -> tuple[str, bool]:
    return host.state, bool(host.pressure)


def _hash_problem(planner: Planner, plan: Plan, held: frozenset[str]) -> int:
    """Returns a hash of what the solver would be asked, so that it is not asked twice."""
    ledger, table = planner.state.ledger, planner.state.ledger.table
    starts = [(a.service, a.index, a.host) for a in plan.actions if a.kind == "start"]
    services = [repr(ledger.service(key)) for key in sorted(held)]
    names = sorted({name for key in held for name in ledger.service(key).resources})
    hosts = (
        *map(ledger.named_resources.free, names),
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


def _take_answer(answer: Future[tuple[Suggestion, ...]]) -> tuple[Suggestion, ...]:
    """Returns no suggestions if the solver is late or has failed."""
    if not answer.done():
        answer.cancel()
        log.warning("the solver took too long; going on with the ordinary plan")
    elif error := answer.exception():
        log.error("the solver failed; going on with the ordinary plan", exc_info=error)
    else:
        return answer.result()
    return ()


def _search(snapshot: Snapshot, now: float, left_out: set[str]) -> Rebalance:
    return rebalance(snapshot, now, snapshot.settings.rebalance_moves, left_out=left_out)


def _may_rebalance(snapshot: Snapshot, now: float) -> bool:
    """A rebalance that has just failed, or was just cancelled, is not tried again at once."""
    pause = max(snapshot.settings.rebalance_settle, _MIN_PAUSE_AFTER_FAILURE)
    statuses = (snapshot.status(job) for job in snapshot.jobs.values() if job.traits.rebalances)
    has_just_failed = any(
        status.state != "done" and status.ended is not None and now - status.ended < pause
        for status in statuses
    )
    return (
        snapshot.settings.auto_rebalance and not has_just_failed and not find_moving_job(snapshot)
    )
