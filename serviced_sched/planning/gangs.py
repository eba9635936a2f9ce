"""Another arrangement for a gang whose first members, as they were put, shut out the rest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.choosing import choose
from serviced_sched.placement.ledger import Ledger

# A gang that does not fit is tried again at every step, so the search has to stay small.
_MAX_MEMBERS = 16
_MAX_TRIES = 200

WHY = "it leaves room for the rest of its gang"


class Member(NamedTuple):
    service: Service  # as it asks for this slot
    only: str | None


Seat = tuple[int, str]  # a member's position, and its host


def arrange(ledger: Ledger, service: Service, members: Sequence[Member]) -> list[Seat]:
    """In the order in which to place them; empty if no way was found."""
    steady = [rule for rule in ledger.rules if rule.is_steady(service)]
    if len(members) > _MAX_MEMBERS or len(steady) == len(ledger.rules):
        return []  # under steady rules alone, no choice takes more room than another
    rooms = [room for rule in steady if (room := rule.room(service)) is not None]
    if np.minimum.reduce(rooms).sum() < len(members):
        return []
    return _Search(ledger, members).extend([]) or []


class _Search:
    def __init__(self, ledger: Ledger, members: Sequence[Member]) -> None:
        self._ledger, self._members = ledger, members
        self._kinds = [members.index(member) for member in members]  # equal ones are one kind
        self._seen: set[tuple[Seat, ...]] = set()
        self._tries = 0

    def extend(self, seats: list[Seat]) -> list[Seat] | None:
        if len(seats) == len(self._members):
            return seats
        seated = {position for position, _ in seats}
        waiting = (p for p in reversed(range(len(self._members))) if p not in seated)
        for position in sorted({self._kinds[p]: p for p in waiting}.values()):
            for host in self._hosts(seats, position):
                with self._ledger.trial() as place:
                    place(self._members[position].service, host)
                    if found := self.extend([*seats, (position, host)]):
                        return found
        return None

    def _hosts(self, seats: list[Seat], position: int) -> Iterator[str]:
        ledger, (service, only) = self._ledger, self._members[position]
        table, room = ledger.table, ledger.room(service)
        if only is None and (room * ~table.burst).any() and table.burst.any():
            first = choose(ledger, service, 1).hosts
            if not (first and table.burst[table.row[first[0]]]):
                room = room * ~table.burst
        for row in [table.row[only]] if only else np.flatnonzero(room).tolist():
            host = table.names[row]
            state = tuple(sorted((self._kinds[p], h) for p, h in [*seats, (position, host)]))
            if self._tries >= _MAX_TRIES:
                return
            if room[row] and state not in self._seen:
                self._tries += 1
                if choose(ledger, service, 1, host).hosts:
                    self._seen.add(state)
                    yield host
