"""Searches for hosts for all the members of a gang.

The search runs when the members that the strategy placed first have left no room for the rest. It
goes depth first through the members and their hosts, and skips arrangements that differ only by
swapping equal members. The rules and the strategy must accept each placement.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose

# A gang that does not fit is tried again in every step, so the search has to stay small.
_MAX_MEMBERS = 16
_MAX_TRIES = 200

_MemberHost = tuple[int, str]  # This is a member's position in the gang, and its host.


def arrange_gang(
    ledger: Ledger, service: Service, members: Sequence[PlacementRequest]
) -> list[_MemberHost]:
    """Returns a host for each member, in the order of placement, or [] if none was found."""
    steady = [rule for rule in ledger.rules if rule.is_steady(service)]
    if len(members) > _MAX_MEMBERS or len(steady) == len(ledger.rules):
        return []  # If all rules are steady, no choice takes more room than another.
    if ledger.room(PlacementRequest(service), steady).sum() < len(members):
        return []
    return _GangSearch(ledger, members).extend([]) or []


class _GangSearch:
    def __init__(self, ledger: Ledger, members: Sequence[PlacementRequest]) -> None:
        self._ledger, self._members = ledger, members
        needs = [(member.disks, member.quota_slot, member.only_host) for member in members]
        self._kinds = list(map(needs.index, needs))  # Equal requests are of one kind.
        self._seen: set[tuple[_MemberHost, ...]] = set()
        self._tries = 0

    def extend(self, chosen: list[_MemberHost]) -> list[_MemberHost] | None:
        if len(chosen) == len(self._members):
            return chosen
        placed = {position for position, _ in chosen}
        waiting = (p for p in reversed(range(len(self._members))) if p not in placed)
        for position in sorted({self._kinds[p]: p for p in waiting}.values()):
            for host in self._hosts_to_try(chosen, position):
                with self._ledger.trial() as trial:
                    trial.place(self._members[position], host)
                    if found := self.extend([*chosen, (position, host)]):
                        return found
        return None

    def _hosts_to_try(self, chosen: list[_MemberHost], position: int) -> Iterator[str]:
        ledger, request = self._ledger, self._members[position]
        table, room, only = ledger.table, ledger.room(request), request.only_host
        if only is None and (room * ~table.burst).any() and table.burst.any():
            first = choose(ledger, request, 1).hosts
            if not (first and table.burst[table.row[first[0]]]):
                room = room * ~table.burst
        for row in [table.row[only]] if only else np.flatnonzero(room).tolist():
            host = table.names[row]
            state = tuple(sorted((self._kinds[p], h) for p, h in [*chosen, (position, host)]))
            if self._tries >= _MAX_TRIES:
                return
            if room[row] and state not in self._seen:
                self._tries += 1
                if choose(ledger, request.on_host(host), 1).hosts:
                    self._seen.add(state)
                    yield host
