"""The steps of a search for the fewest hosts: pack afresh, add items, and empty hosts.

Each step leaves the packing as it was or better, so a caller may stop after any of them.
"""

from collections.abc import Callable, Sequence
from math import inf
from random import Random

import numpy as np

from serviced_sched.analysis.packing import bounds
from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.exchange import ExchangeSearch
from serviced_sched.analysis.packing.greedy import STYLES, pack_greedily
from serviced_sched.analysis.packing.problem import NO_HOST, Numbers, Packing
from serviced_sched.placement.table import Mask

# Judges a packing that has every item on a host. It returns the items that must go elsewhere, so
# an empty list accepts the packing. None rejects it.
Review = Callable[[], list[int] | None]

_SEED = 0
_FIRST_STEPS = 60  # An attempt starts with this many steps, and gets more after each failure.
_GROWTH = 1.3
_MAX_STEPS_TO_ADD = 5000
_STEPS_PER_LEFTOVER = 10
_MAX_REVIEWS = 30  # of one packing
_STEPS_PER_REVIEW = 300


class Search:
    def __init__(self, packing: Packing, budget: Budget, patience: int | None = None) -> None:
        self._packing, self._problem, self._budget = packing, packing.problem, budget
        self._random = Random(_SEED)
        self._exchange = ExchangeSearch(packing, budget, self._random)
        # After this many steps with no gain, the search ends. A small problem has few packings.
        self._patience = max(patience or self._problem.item_count**3, _FIRST_STEPS)
        self._room: Numbers = self._problem.scale @ self._problem.capacity

    @property
    def bound(self) -> int:
        """No packing of the items that have a host now uses fewer hosts."""
        by_region = self._find_bounds()
        elsewhere = self._problem.in_use & ~np.isin(self._problem.region, list(by_region))
        return sum(by_region.values()) + int(elsewhere.sum())

    def pack_afresh(self, items: Sequence[int], review: Review = list) -> None:
        """Packs these items greedily, and keeps that if it places more or needs fewer hosts.

        One greedy packing is made even if the budget is spent.
        """
        packing, clock = self._packing, self._budget.clock
        best = first = packing.save()
        best_rank = first_rank = self._rank()
        for style in STYLES:
            work, began = self._budget.work, clock()
            packing.clear()
            pack_greedily(packing, items, style, self._budget)
            left = [item for item in items if packing.host_of[item] == NO_HOST]
            steps = min(_STEPS_PER_LEFTOVER * len(left), self._patience)
            self._exchange.place(left, self._problem.usable, steps)
            self._exchange.forget()
            if (rank := self._rank()) < best_rank:
                best, best_rank = packing.save(), rank
            # The next style may take twice as long, and emptying hosts should get as much again.
            if not self._budget.allows(4 * (work - self._budget.work), 4 * (clock() - began)):
                break
        packing.restore(best)
        is_accepted = best_rank[:2] < first_rank[:2] and self._pass_review(
            review, may_add_hosts=True
        )
        if not (is_accepted and self._rank()[:2] < first_rank[:2]):
            packing.restore(first)
        self._exchange.forget()

    def add(self, groups: Sequence[list[int]]) -> None:
        """Adds as many of these groups of items as it can, each as a whole or not at all."""
        problem, steps = self._problem, 0
        waiting = sorted(groups, key=lambda group: problem.volume[group].mean())
        while waiting and steps <= min(self._patience, _MAX_STEPS_TO_ADD):
            failed, left = set[tuple[int, int]](), []
            for group in waiting:
                like = int(problem.kind[group[0]]), len(group)
                if like in failed or not self._add_group(group, steps):
                    failed.add(like)
                    left.append(group)
            waiting, steps = left, max(3 * steps, _FIRST_STEPS)

    def empty_hosts(self, review: Review = list, enough: int = 0) -> None:
        """Empties one host after another, until only `enough` are in use or it can do no more."""
        packing, fewest = self._packing, self._find_bounds()
        packing.commit()
        for host in self._rank_hosts(fewest, np.zeros(len(self._room))):
            if self._budget.is_spent or packing.hosts_used <= enough:
                return
            self._attempt([host], [], 0, review)
        failures, steps, idle = np.zeros(len(self._room)), float(_FIRST_STEPS), 0
        while idle < self._patience and packing.hosts_used > enough and not self._budget.is_spent:
            if not (ranked := self._rank_hosts(fewest, failures)):
                return
            closed, opened = self._choose_trade(ranked) if failures.sum() % 2 else (ranked[:1], [])
            began = self._exchange.steps
            if self._attempt(closed, opened, int(steps), review):
                steps, idle = max(steps / _GROWTH, _FIRST_STEPS), 0
                continue
            failures[ranked[0]] += 1
            if taken := self._exchange.steps - began:
                steps *= _GROWTH
            # Attempts that fail at once count too, but each host gets several turns.
            idle += taken or max(self._patience // (8 * len(ranked)), 1)

    def _rank(self) -> tuple[int, int, float]:
        """Returns a sort key. Of two packings on as many hosts, the less even is better."""
        packing = self._packing
        loads = self._room - self._problem.scale @ packing.free
        return -len(packing.placed), packing.hosts_used, -float(loads @ loads)

    def _find_bounds(self) -> dict[int, int]:
        return bounds.fewest_hosts(self._problem, self._packing.host_of, self._packing.placed)

    def _add_group(self, group: list[int], steps: int) -> bool:
        packing, problem = self._packing, self._problem
        allowed = problem.allowed(group[0])
        if not allowed.any() or (steps and self._budget.is_spent):
            return False
        hosts = problem.region == problem.region[allowed.argmax()]
        if steps and not self._totals_fit(group, hosts):
            return False
        packing.commit()
        if not (is_added := self._exchange.place(list(group), hosts, steps)):
            packing.roll_back()
        if steps:
            self._exchange.forget()
        return is_added

    def _totals_fit(self, items: list[int], hosts: Mask) -> bool:
        return bool((self._problem.sizes[:, items].sum(1) <= self._packing.free @ hosts).all())

    def _rank_hosts(self, fewest: dict[int, int], failures: Numbers) -> list[int]:
        """Returns the hosts that might be emptied, the most promising first.

        Small hosts go first, as large ones are worth keeping. Data that would be copied counts
        before that.
        """
        packing, problem = self._packing, self._problem
        self._budget.spend(10 + (problem.item_count + problem.host_count) / 100)
        used = packing.used
        counts = np.bincount(problem.region, used)
        regions = [region for region, bound in fewest.items() if counts[region] > bound]
        hosts = np.flatnonzero(used & ~problem.in_use & np.isin(problem.region, regions))
        sticky = problem.is_sticky & (packing.host_of != NO_HOST)
        cost = np.bincount(packing.host_of[sticky], problem.move_cost[sticky], len(used))
        keys = -(problem.scale @ packing.free), self._room, cost, failures
        ranked: list[int] = hosts[np.lexsort([key[hosts] for key in keys])].tolist()
        return ranked

    def _choose_trade(self, ranked: list[int]) -> tuple[list[int], list[int]]:
        """Returns two hosts to empty and an empty one to use instead, if one has more to offer."""
        problem, first = self._problem, ranked[0]
        near = problem.region == problem.region[first]
        others = [host for host in ranked[1:] if near[host]]
        if not others:
            return [first], []
        closed = [first, others[int(len(others) * self._random.random() ** 3)]]
        is_better = near & problem.usable & ~self._packing.used
        for host in closed:
            has_more = (problem.capacity > problem.capacity[:, host, None]).any(0)
            is_better &= has_more | (problem.masks & ~problem.masks[:, host, None]).any(0)
        if not is_better.any():
            return [first], []
        hosts = np.flatnonzero(is_better).tolist()
        return closed, self._random.choices(hosts, (self._room[hosts] ** 4 + 1e-9).tolist())

    def _attempt(self, closed: list[int], opened: list[int], steps: int, review: Review) -> bool:
        """Tries to empty the `closed` hosts. If it fails, the packing is as before."""
        packing, problem, exchange = self._packing, self._problem, self._exchange
        self._budget.spend(5 + (problem.item_count + problem.host_count) / 500)
        hosts = packing.used & (problem.region == problem.region[closed[0]])
        hosts[closed], hosts[opened] = False, True
        pool = [item for host in closed for item in packing.items_on[host]]
        may_leave = (problem.allowed(item)[hosts].any() for item in pool)
        if not (pool and self._totals_fit(pool, hosts) and all(may_leave)):
            return False
        for item in pool:
            packing.take(item)
        is_done = exchange.place(pool, hosts, steps) and self._pass_review(review)
        if not is_done:
            packing.roll_back()
        packing.commit()
        exchange.forget()
        return is_done

    def _pass_review(self, review: Review, *, may_add_hosts: bool = False) -> bool:
        """Finds other hosts for the items that the review names, until it names none."""
        packing, exchange = self._packing, self._exchange
        for _ in range(_MAX_REVIEWS):
            if not (pool := review()):
                return pool is not None
            hosts = packing.used
            for item in pool:
                exchange.forbid(item, int(packing.host_of[item]), inf)
                packing.take(item)
            if not exchange.place(pool, hosts, min(_STEPS_PER_REVIEW, self._patience)) and not (
                may_add_hosts and exchange.place(pool, self._problem.usable, 0)
            ):
                return False
        return False
