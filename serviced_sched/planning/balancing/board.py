"""The instances that may move for evenness' sake, as arrays, where a search is fast.

It knows capacity exactly, and the other rules only as they stood when it was made. So what it finds
is only a suggestion, until a draft has made the moves.
"""

from copy import deepcopy

import numpy as np

from serviced_sched.placement.rules.capacity import CpuRule, InstanceCeilingRule, MemoryRule
from serviced_sched.placement.rules.interface import UNLIMITED
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.balancing.draft import Draft
from serviced_sched.planning.balancing.evenness import Numbers
from serviced_sched.planning.balancing.score import SlotId

# A move has to gain this part of what a typical instance of its pool weighs in the score.
_WORTH = 0.02
_LEAST_PRICE = 1e-7  # above rounding
_LOAD = MemoryRule, CpuRule, InstanceCeilingRule
_SIGNS = np.array([-1.0, 1.0, -1.0, 1.0])[:, None]


class Board:
    def __init__(self, draft: Draft) -> None:
        card, table = draft.card, draft.table
        self.evenness = deepcopy(card.evenness)
        self.evenness.recount()
        self.limit = self.evenness.used + np.array([table.free_memory, table.free_cpu])
        willing = [s for s in draft.copies if draft.is_light(s) and draft.seeks_evenness(s)]
        sized = [s for s in willing if draft.service(s).memory or draft.service(s).cpu]
        self.slots = [s for s in sized if card.counted[draft.row(s)] and not card.is_broken(s)]
        services = [draft.service(slot) for slot in self.slots]
        self.sizes: Numbers = np.array(
            [[s.memory for s in services], [s.cpu for s in services]], float
        )
        self.at: Vector = np.array([draft.row(slot) for slot in self.slots], np.int64)
        self.home: Vector = np.array(
            [table.row[draft.original[s].host] for s in self.slots], np.int64
        )
        self._by_pool = np.argsort(self.evenness.pool, kind="stable")
        self._pool_sizes = np.bincount(self.evenness.pool)
        self._pool_starts = self._pool_sizes.cumsum() - self._pool_sizes
        self.unit = self._units()
        self.price: Numbers = np.maximum(_WORTH * self.unit, _LEAST_PRICE)
        self._read_rules(draft)

    def __len__(self) -> int:
        return len(self.slots)

    def place(self, instances: Vector, rows: Vector) -> None:
        for used, sizes in zip(self.evenness.used, self.sizes[:, instances], strict=True):
            np.subtract.at(used, self.at[instances], sizes)
            np.add.at(used, rows, sizes)
        self.at[instances] = rows
        self.evenness.recount()

    def hosts_like(self, instances: Vector, fractions: Numbers) -> Vector:
        """For each instance, the host that is that far through its pool."""
        pools = self.evenness.pool[self.at[instances]]
        places = self._pool_starts[pools] + (fractions * self._pool_sizes[pools]).astype(int)
        rows: Vector = self._by_pool[places]
        return rows

    def singles(self, instances: Vector) -> Numbers:
        """The change in the score for each of these and each host; infinite where it cannot go."""
        sizes, sources = self.sizes[:, instances], self.at[instances]
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = self.masks[self.mask_of[instances]] & (sizes[:, :, None] <= free[:, None]).all(0)
        allowed[np.arange(len(instances)), sources] = False
        return np.where(allowed, self.evenness.after_moves(sizes, sources), np.inf)

    def pairs(self, one: Vector, to: Vector, other: Vector, other_to: Vector) -> Numbers:
        """The same for two moves at once. Either may be to where the instance is already."""
        rows = np.array([self.at[one], to, self.at[other], other_to])
        amounts = self.sizes.take([one, one, other, other], 1) * _SIGNS
        net = np.einsum("klb,rlb->rkb", (rows[:, None] == rows).astype(float), amounts)
        free = np.maximum(self.limit - self.evenness.used, 0)
        allowed = (net[:, 1::2] <= free.take(rows[1::2], 1)).all((0, 1)) & (one != other)
        allowed &= self.masks[self.mask_of[one], to] & self.masks[self.mask_of[other], other_to]
        return np.where(allowed, self.evenness.after_pairs(rows, amounts, net), np.inf)

    def _units(self) -> Numbers:
        """For each instance: about what the median one of its pool does to the score."""
        pools, evenness = self.evenness.pool[self.at], self.evenness
        scale = (evenness.mean_total > 0) / np.maximum(evenness.mean_total, 1) / evenness.hosts
        weights = (self.sizes * scale[:, pools]).sum(0)
        for pool in np.unique(pools):
            weights[pools == pool] = np.median(weights[pools == pool])
        return np.asarray(weights)

    def _read_rules(self, draft: Draft) -> None:
        """Instances of one `family` may mind each other's company; the rest have none."""
        judge, known, numbers = (
            draft.card.judge,
            dict[object, tuple[int, str]](),
            dict[bytes, int](),
        )
        found = []
        for slot in self.slots:
            service, copy = draft.service(slot), draft.copies[slot]
            ties = judge.related(service)
            apart = judge.minds_company(service)
            minds = ties or apart or service.max_per_host or copy.claims
            if (alike := (judge.kind(copy), copy.host if minds else "")) not in known:
                mask, is_limited = _allowed(draft, slot)
                family = ties[0] if ties else service.key if apart or is_limited else ""
                known[alike] = numbers.setdefault(mask.tobytes(), len(numbers)), family
            found.append(known[alike])
        self.mask_of: Vector = np.array([number for number, _ in found], np.int64)
        self.family = [family for _, family in found]
        self.masks = np.frombuffer(b"".join(numbers), bool).reshape(len(numbers), len(draft.table))


def _allowed(draft: Draft, slot: SlotId) -> tuple[Mask, bool]:
    """Where it could be if there were room, and whether a host could take only so many of it."""
    ledger, judge, service, row = (
        draft.ledger,
        draft.card.judge,
        draft.service(slot),
        draft.row(slot),
    )
    draft.card.work += 2 * judge.price(service)
    room = np.full(len(draft.table), UNLIMITED)
    with ledger.without([draft.copies[slot]]):
        for rule in ledger.rules:
            if type(rule) not in _LOAD and (allowed := rule.room(service)) is not None:
                np.minimum(room, allowed, out=room)
        mask = (room > 0) & draft.card.counted & judge.no_worse(service, row)
    mask[row] = True
    return mask, bool((room[mask] < UNLIMITED).any())
