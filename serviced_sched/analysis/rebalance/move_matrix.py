"""Rates many possible moves at once, for the greedy search and for simulated annealing.

The matrix knows the free memory and CPU exactly. It knows the other rules only as they were when it
was built. So a move that it rates well is only a suggestion, until a trial plan has made it.
"""

from collections import defaultdict
from copy import deepcopy

import numpy as np

from serviced_sched.analysis.rebalance.evenness import Numbers
from serviced_sched.analysis.rebalance.score import SlotId
from serviced_sched.analysis.rebalance.trial_plan import TrialPlan
from serviced_sched.placement.rules.interface import UNLIMITED, LoadRule
from serviced_sched.placement.table import Mask, Vector

# A move must gain at least this share of the effect that a typical instance of its pool has on the
# score. That amount is the move's price.
_MIN_GAIN = 0.02
# An instance with data is down while it moves, so its price is this many times as high.
_PAUSE_FACTOR = 5
_MIN_PRICE = 1e-7  # This is larger than any rounding error.
# In a pair of moves, each source loses an instance and each target gains one.
_SIGNS = np.array([-1.0, 1.0, -1.0, 1.0])[:, None]


class MoveMatrix:
    """The instances that may move to even out the load, as arrays that are fast to search.

    An instance is a position in `slots`, and a host is a row of the host table. `current` and
    `original` give each instance's host now and before the plan. A group that shares data counts as
    one instance, and `counts` has the number of its members.
    """

    def __init__(self, plan: TrialPlan) -> None:
        scorecard, table = plan.scorecard, plan.table
        self.evenness = deepcopy(scorecard.evenness)
        self.evenness.recount()
        self.limit = self.evenness.used + plan.expected_free()
        movable = [
            s for s in plan.assignments if plan.is_cheap_to_move(s) and plan.wants_even_load(s)
        ]
        if plan.groups:
            movable = [s for s in movable if plan.members(s)[0] == s and not plan.is_broken(s)]
        self.slots = [
            s for s in movable if scorecard.counted[plan.row(s)] and not scorecard.is_broken(s)
        ]
        sizes = [plan.ledger.expected_size(plan.service(slot)) for slot in self.slots]
        self.sizes: Numbers = np.array([[s.memory for s in sizes], [s.cpu for s in sizes]], float)
        self.counts: Vector = np.ones(len(self.slots), np.int64)
        with_data = [n for n, slot in enumerate(self.slots) if plan.keeps_data(slot)]
        for n in with_data:
            self.sizes[:, n] = plan.load(self.slots[n])
            self.counts[n] = len(plan.members(self.slots[n]))
        self.current: Vector = np.array([plan.row(slot) for slot in self.slots], np.int64)
        self.original: Vector = np.array(
            [table.row[plan.original[s].host] for s in self.slots], np.int64
        )
        self._by_pool = np.argsort(self.evenness.pool, kind="stable")
        self._pool_sizes = np.bincount(self.evenness.pool)
        self._pool_starts = self._pool_sizes.cumsum() - self._pool_sizes
        self.typical_effect = self._compute_typical_effects()
        self.price: Numbers = np.maximum(_MIN_GAIN * self.typical_effect, _MIN_PRICE)
        self.price[with_data] *= _PAUSE_FACTOR * self.counts[with_data]
        self.price[with_data] += [plan.copy_price(self.slots[n]) for n in with_data]
        self._read_rules(plan)

    def __len__(self) -> int:
        return len(self.slots)

    def place(self, instances: Vector, rows: Vector) -> None:
        for used, sizes in zip(self.evenness.used, self.sizes[:, instances], strict=True):
            np.subtract.at(used, self.current[instances], sizes)
            np.add.at(used, rows, sizes)
        self.current[instances] = rows
        self.evenness.recount()

    def prefer_low_prices(self) -> None:
        """Gives the moves of instances that differ only in their price to the cheapest of them.

        Annealing cannot tell prices apart that differ by much less than its last temperature.
        """
        alike, rows = defaultdict[object, list[int]](list), self.current.copy()
        traits = np.array([*self.sizes, self.counts, self.mask_of, self.original]).T.tolist()
        for n in self.price.argsort(kind="stable").tolist():
            alike[*traits[n], self.family[n]].append(n)
        for same in alike.values():
            is_home = self.current[same] == self.original[same]
            rows[same] = self.current[same][is_home.argsort(kind="stable")]
        self.place(np.arange(len(self)), rows)

    def pick_hosts_in_pool(self, instances: Vector, fractions: Numbers) -> Vector:
        """Returns a host from each instance's pool. A fraction from 0 to 1 says which host."""
        pools = self.evenness.pool[self.current[instances]]
        places = self._pool_starts[pools] + (fractions * self._pool_sizes[pools]).astype(int)
        rows: Vector = self._by_pool[places]
        return rows

    def rate_moves(self, instances: Vector) -> Numbers:
        """Returns the change in the score if each of these instances moved to each host.

        The change is infinite where the instance cannot go.
        """
        sizes, sources = self.sizes[:, instances], self.current[instances]
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = self.masks[self.mask_of[instances]] & (sizes[:, :, None] <= free[:, None]).all(0)
        allowed[np.arange(len(instances)), sources] = False
        return np.where(allowed, self.evenness.change_from_moves(sizes, sources), np.inf)

    def rate_pairs(self, one: Vector, to: Vector, other: Vector, other_to: Vector) -> Numbers:
        """Returns the change in the score for each pair of moves, or infinity if not allowed.

        Either move of a pair may be to the host where the instance is already.
        """
        rows = np.array([self.current[one], to, self.current[other], other_to])
        amounts = self.sizes.take([one, one, other, other], 1) * _SIGNS
        net = np.einsum("klb,rlb->rkb", (rows[:, None] == rows).astype(float), amounts)
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = (net[:, 1::2] <= free.take(rows[1::2], 1)).all((0, 1)) & (one != other)
        allowed &= self.masks[self.mask_of[one], to] & self.masks[self.mask_of[other], other_to]
        return np.where(allowed, self.evenness.change_from_pairs(rows, amounts, net), np.inf)

    def _compute_typical_effects(self) -> Numbers:
        """Returns, for each instance, the rough effect of its pool's median one on the score."""
        pools, evenness = self.evenness.pool[self.current], self.evenness
        scale = (evenness.mean_total > 0) / np.maximum(evenness.mean_total, 1) / evenness.hosts
        weights = (self.sizes * scale[:, pools]).sum(0)
        for pool in np.unique(pools):
            weights[pools == pool] = np.median(weights[pools == pool])
        return np.asarray(weights)

    def _read_rules(self, plan: TrialPlan) -> None:
        """Records the hosts that the rules allow for each instance, and the instance's `family`.

        Instances of one family may affect each other on a host. An instance that affects no other
        has an empty family.
        """
        checker = plan.scorecard.checker
        known = dict[object, tuple[int, str]]()
        mask_numbers = dict[bytes, int]()
        found = []
        for slot in self.slots:
            service, assignment = plan.service(slot), plan.assignments[slot]
            related = checker.related(service)
            apart = checker.wants_separation(service)
            host_matters = related or apart or service.max_per_host or assignment.claims
            if (
                key := (checker.kind(assignment), assignment.host if host_matters else "")
            ) not in known:
                mask, is_limited = _find_allowed_hosts(plan, slot)
                family = related[0] if related else service.key if apart or is_limited else ""
                known[key] = mask_numbers.setdefault(mask.tobytes(), len(mask_numbers)), family
            found.append(known[key])
        self.mask_of: Vector = np.array([number for number, _ in found], np.int64)
        self.family = [family for _, family in found]
        self.masks = np.frombuffer(b"".join(mask_numbers), bool).reshape(
            len(mask_numbers), len(plan.table)
        )


def _find_allowed_hosts(plan: TrialPlan, slot: SlotId) -> tuple[Mask, bool]:
    """Returns the hosts that the instance could use if they had room.

    The second value says whether any of them can take only a limited number of such instances.
    """
    ledger = plan.ledger
    checker = plan.scorecard.checker
    service = plan.service(slot)
    row = plan.row(slot)
    plan.scorecard.work += 2 * checker.query_cost(service)
    with ledger.trial() as trial:
        plan.take_out(trial, slot)
        rules = (rule for rule in ledger.rules if not isinstance(rule, LoadRule))
        room = ledger.room(plan.request(slot), rules)
        mask = (room > 0) & plan.scorecard.counted & checker.find_no_worse_hosts(service, row)
        if group := plan.groups.get(slot):
            mask &= plan.find_hosts_for_group(group)
    mask[plan.too_busy_for(slot)] = False
    mask[row] = True
    return mask, bool((room[mask] < UNLIMITED).any())
