"""Makes a first packing, by filling one host at a time.

A host starts with the largest item that is left. It then takes the item whose shape best matches
its free room, again and again. Its last items may be replaced by the pair that fills it best.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.problem import Numbers, Packing
from serviced_sched.placement.table import Vector

_MAX_KINDS = 1500  # A host chooses among at most this many kinds of item, evenly picked by size.
_MAX_PAIRED = 500  # The same for the search of a pair.
_MAX_REFUSALS = 8  # A host is given up when the rules refuse this many items in a row.
_MAX_SHAPES = 4  # This many different empty hosts are filled on trial, and the fullest is kept.


class Style(NamedTuple):
    shape_power: int  # The higher it is, the more an item's shape counts against its volume.
    with_pairs: bool


# Each is the best on some inputs. The first is the fastest.
STYLES = Style(3, False), Style(8, True), Style(3, True), Style(16, False)


def pack_greedily(packing: Packing, items: Iterable[int], style: Style, budget: Budget) -> None:
    """Adds as many of the items as it can. Once the budget is spent, it tries no alternatives."""
    _Greedy(packing, items, style, budget).run()


class _Greedy:
    def __init__(
        self, packing: Packing, items: Iterable[int], style: Style, budget: Budget
    ) -> None:
        self._packing, self._style, self._budget = packing, style, budget
        self._problem = problem = packing.problem
        by_kind: dict[int, list[int]] = defaultdict(list)
        for item in sorted(items, key=lambda item: -problem.volume[item]):
            by_kind[int(problem.kind[item])].append(item)
        # From here on, a kind is a position in these lists. The largest comes first.
        self._waiting = list(by_kind.values())
        first = np.array([each[0] for each in self._waiting], np.int64)
        self._left: Vector = np.array([len(each) for each in self._waiting], np.int64)
        self._sizes, self._mask_of = problem.sizes[:, first], problem.mask_of[first]
        self._volume = problem.volume[first]
        scaled = self._sizes * problem.scale[:, None]
        self._direction = scaled / np.maximum(np.linalg.norm(scaled, axis=0), 1e-12)
        # An item that may use few hosts takes them before others do.
        choices = problem.masks.sum(1)[self._mask_of]
        self._urgency = choices.max(initial=1) / np.maximum(choices, 1)

    def run(self) -> None:
        for host in np.flatnonzero(self._packing.used & self._problem.usable).tolist():
            self._fill(host)
        shapes = self._group_empty_hosts()
        while shapes and self._left.any():
            tried = list(self._pick_shapes(shapes))
            best = tried[0] if len(tried) == 1 else max(tried, key=self._rate_on_trial)
            if self._fill(best[-1]):
                best.pop()
            else:
                best.clear()
            shapes = [hosts for hosts in shapes if hosts]

    def _group_empty_hosts(self) -> list[list[int]]:
        """Returns lists of equal hosts, the largest first. Each list is used from its end."""
        problem, equal = self._problem, defaultdict[bytes, list[int]](list)
        empty = np.flatnonzero(problem.usable & ~self._packing.used)
        room = problem.scale @ problem.capacity[:, empty]
        for host in empty[np.argsort(-room, kind="stable")].tolist():
            key = problem.capacity[:, host].tobytes() + problem.masks[:, host].tobytes()
            equal[key].append(host)
        return [hosts[::-1] for hosts in equal.values()]

    def _pick_shapes(self, shapes: list[list[int]]) -> Iterator[list[int]]:
        """Yields the largest host, and others that have more of some resource than those before."""
        yield shapes[0]
        if len(shapes) == 1 or not self._style.with_pairs or self._budget.is_spent:
            return
        capacity = self._problem.capacity[:, [hosts[-1] for hosts in shapes]]
        is_better, picked = np.ones(len(shapes), bool), 0
        for _ in range(_MAX_SHAPES - 1):
            is_better &= (capacity > capacity[:, picked, None]).any(0)
            if not is_better.any():
                return
            yield shapes[picked := int(is_better.argmax())]

    def _rate_on_trial(self, hosts: list[int]) -> float:
        kinds = self._fill(hosts[-1])
        for kind, item in zip(kinds, list(self._packing.items_on[hosts[-1]]), strict=True):
            self._give_back(kind, item)
        return float(self._volume[kinds].sum())

    def _fill(self, host: int) -> list[int]:
        """Returns the kinds of the items that it has added, in order."""
        free = self._packing.free[:, host]
        kinds = np.flatnonzero((self._left > 0) & self._problem.masks[self._mask_of, host])
        kinds = _thin_out(self._fitting(kinds, free), _MAX_KINDS)
        added = self._add_singly(host, kinds)
        if self._style.with_pairs and len(added) > 1 and not self._budget.is_spent:
            self._end_with_pair(host, kinds, added)
        return added

    def _add_singly(self, host: int, kinds: Vector) -> list[int]:
        free, added = self._packing.free[:, host], list[int]()
        refusals = 0
        while len(kinds) and refusals < _MAX_REFUSALS:
            self._budget.spend(4 + len(kinds) / 300)
            if added:
                match = (free * self._problem.scale) @ self._direction.take(kinds, 1)
                rating = match**self._style.shape_power * self._volume[kinds]
            else:
                rating = self._volume[kinds]
            kind = int(kinds[(rating * self._urgency[kinds]).argmax()])
            if is_added := self._add(kind, host):
                added.append(kind)
            refusals = 0 if is_added else refusals + 1
            if not (is_added and self._left[kind]):
                kinds = kinds[kinds != kind]
            kinds = self._fitting(kinds, free)
        return added

    def _end_with_pair(self, host: int, kinds: Vector, added: list[int]) -> None:
        """Replaces the last one or two items by a pair, if that leaves less room unused."""
        packing, scale = self._packing, self._problem.scale
        dropped = added[max(len(added) - 2, 1) :]
        room = packing.free[:, host] + self._sizes[:, dropped].sum(1)
        left = self._left.copy()
        np.add.at(left, dropped, 1)
        kinds = _thin_out(self._fitting(kinds[left[kinds] > 0], room), _MAX_PAIRED)
        self._budget.spend(10 + len(kinds) ** 2 * (2 + len(room)) / 10_000)
        fits = np.ones((len(kinds), len(kinds)), bool)
        np.fill_diagonal(fits, left[kinds] > 1)
        for sizes, most in zip(self._sizes[:, kinds], room, strict=True):
            fits &= sizes[:, None] <= most - sizes
        volumes = self._volume[kinds]
        # The kinds are in order of volume, so the first partner that fits is the best.
        partners = fits.argmax(1)
        filled = (volumes + volumes[partners]) * fits.any(1)
        best = int(filled.argmax())
        if filled[best] <= scale @ (room - packing.free[:, host]) + 1e-12:
            return
        for _ in dropped:
            self._give_back(added.pop(), packing.items_on[host][-1])
        added += (k for k in kinds[[best, partners[best]]].tolist() if self._add(k, host))
        rest = kinds[self._left[kinds] > 0]
        added += self._add_singly(host, self._fitting(rest, packing.free[:, host]))

    def _fitting(self, kinds: Vector, room: Numbers) -> Vector:
        fitting: Vector = kinds[(self._sizes.take(kinds, 1) <= room[:, None]).all(0)]
        return fitting

    def _add(self, kind: int, host: int) -> bool:
        if not self._packing.put(self._waiting[kind][-1], host):
            return False
        self._waiting[kind].pop()
        self._left[kind] -= 1
        return True

    def _give_back(self, kind: int, item: int) -> None:
        self._packing.take(item)
        self._waiting[kind].append(item)
        self._left[kind] += 1


def _thin_out(kinds: Vector, most: int) -> Vector:
    return kinds[:: -(-len(kinds) // most)] if len(kinds) > most else kinds
