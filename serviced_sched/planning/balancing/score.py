"""The cluster score, kept up to date one move at a time. Lower is better."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from serviced_sched.model.assignment import Copy
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.balancing import work
from serviced_sched.planning.balancing.evenness import RESOURCES, Evenness, size_of
from serviced_sched.planning.balancing.judging import Faults, Judge

# So far apart that rules come before preferences, and preferences before evenness.
WEIGHTS = {"evenness": 1, "preference": 10, "rule": 1000}

SlotId = tuple[str, int]
_WHOLE_SERVICE = -1  # in place of an index
_NONE = Faults()
_FEW = 4  # copies of a service, which are sooner asked about than sorted into likes


class Term(NamedTuple):
    pool: str
    kind: str  # a key of WEIGHTS
    name: str
    amount: float

    @property
    def score(self) -> float:
        return WEIGHTS[self.kind] * self.amount


def total(terms: Iterable[Term]) -> float:
    return sum(term.score for term in terms)


def slot_of(copy: Copy) -> SlotId:
    return copy.service, copy.index


class Scorecard:
    """Hosts that are `left_out` count for nothing, like those that do not answer."""

    def __init__(self, ledger: Ledger, left_out: Collection[str] = ()) -> None:
        self._ledger, table = ledger, ledger.table
        self.present = table.reachable & (table.column(lambda host: host.name in left_out) == 0)
        self.usable = self.present & table.is_open
        self.counted = self.usable & ~table.burst
        self.evenness = Evenness(table, self.counted)
        self.judge = Judge(ledger, self.usable)
        self.faults: dict[SlotId, Faults] = {}  # only those that have any
        self.broken = self.unmet = 0
        self.work = 0  # in the units of `work`
        every = [copy for host in table.names for copy in ledger.copies_on(host)]
        self._replaced = {slot_of(copy) for copy in every if copy.is_successor}
        self._judge(every, {copy.service for copy in every}, lambda copy: copy.host)

    @property
    def penalty(self) -> int:
        return WEIGHTS["rule"] * self.broken + WEIGHTS["preference"] * self.unmet

    @property
    def value(self) -> float:
        return self.penalty + self.evenness.total()

    def is_broken(self, slot: SlotId) -> bool:
        return bool(self.faults.get(slot, _NONE).broken)

    def blame(self, slot: SlotId) -> int:
        """Its own part of the penalty."""
        broken, unmet = self.faults.get(slot, _NONE)
        return WEIGHTS["rule"] * len(broken) + WEIGHTS["preference"] * sum(n for _, n in unmet)

    def terms(self) -> list[Term]:
        deviations = self.evenness.deviations().T.tolist()
        amounts: dict[tuple[str, str, str], float] = defaultdict(int)
        for pool, own in zip(self.evenness.pools, deviations, strict=True):
            for name, amount in zip(RESOURCES, own, strict=True):
                amounts[pool, "evenness", name] = round(amount, 12)
        for (key, _), faults in self.faults.items():
            pool = self._ledger.service(key).pool
            for name in faults.broken:
                amounts[pool, "rule", name] += 1
            for name, amount in faults.unmet:
                amounts[pool, "preference", name] += amount
        return sorted(Term(*key, amount) for key, amount in amounts.items())

    def moved(self, old: Copy, new: Copy, hosts: Collection[str]) -> dict[SlotId, Faults]:
        """Once the ledger has it. `hosts` are all whose room changed. Returns what undoes it.

        A move that the rules allow gives no fault to an unrelated neighbour that had none.
        """
        ledger, judge = self._ledger, self.judge
        self._shift(old, new)
        service = ledger.service(new.service)
        related = judge.related(service)
        copies = [new, *(copy for key in related for copy in ledger.copies_of(key))]
        counts = Counter(copy.service for copy in copies)
        likeness = {k: judge.likeness(ledger.service(k)) for k, n in counts.items() if n > _FEW}
        self.work += sum(judge.price(ledger.service(key)) for key in likeness)
        for host in hosts if self.faults else ():
            for copy in ledger.copies_on(host):
                own = self.faults.get(slot_of(copy))
                if own and (copy.service == new.service or judge.turns_on_neighbours(own)):
                    copies.append(copy)

        def place(copy: Copy) -> object:
            if copy.host in hosts or not (marks := likeness.get(copy.service)):
                return copy.host
            return marks[ledger.table.row[copy.host]], self.faults.get(slot_of(copy), _NONE).broken

        return self._judge(copies, [new.service], place)

    def recall(self, old: Copy, new: Copy, faults: dict[SlotId, Faults]) -> dict[SlotId, Faults]:
        """Like `moved`, where the outcome is known."""
        self._shift(old, new)
        return {slot: self._set(slot, own) for slot, own in faults.items()}

    def _shift(self, old: Copy, new: Copy) -> None:
        size, row = size_of(self._ledger.service(new.service)), self._ledger.table.row
        self.evenness.add(row[old.host], -size)
        self.evenness.add(row[new.host], size)

    def _judge(
        self, copies: Collection[Copy], services: Iterable[str], place: Callable[[Copy], object]
    ) -> dict[SlotId, Faults]:
        """Of the copies of one kind whose `place` is equal, only one is asked about."""
        ledger, known = self._ledger, self._ledger.snapshot.services
        verdicts: dict[tuple[object, object], Faults] = {}
        found = {
            (key, _WHOLE_SERVICE): self.judge.crowding(ledger.service(key))
            for key in services
            if key in known
        }
        for copy in copies:
            stays = copy.is_active and copy.service in known and slot_of(copy) not in self._replaced
            if stays and self.present[ledger.table.row[copy.host]]:
                if (alike := (self.judge.kind(copy), place(copy))) not in verdicts:
                    verdicts[alike] = self.judge.faults(copy)
                    self.work += self.judge.price(known[copy.service])
                found[slot_of(copy)] = verdicts[alike]
        self.work += len(copies) // work.COPIES_PER_UNIT
        changed = {s: faults for s, faults in found.items() if faults != self.faults.get(s, _NONE)}
        return {slot: self._set(slot, faults) for slot, faults in changed.items()}

    def _set(self, slot: SlotId, faults: Faults) -> Faults:
        before = self.faults.pop(slot, _NONE)
        if faults != _NONE:
            self.faults[slot] = faults
        self.broken += len(faults.broken) - len(before.broken)
        self.unmet += sum(n for _, n in faults.unmet) - sum(n for _, n in before.unmet)
        return before
