"""Checks that no two assignments share a cluster address, and that each keeps its own."""

from collections import Counter

from tests.simulation.invariants.documents import documents_in

_UNIQUE = "no two assignments have one address"


class Addresses:
    def __init__(self, world):
        self._world, self._fail = world, world.kernel.fail
        self._by_host = {}  # each assignment's address, by serial

    def on_commit(self, changes, sender):
        """Checks a commit, unless records are damaged.

        The leader may not know every address then, but must remove any duplicates later.
        """
        for host, document in documents_in(changes):
            old, new = self._by_host.get(host, {}), document.addresses()
            self._by_host[host] = new
            if not sender or self._world.damage:
                continue
            if twice := self._shared().intersection(new.values()).difference(old.values()):
                self._fail(_UNIQUE, f"{host} was given {min(twice)}")
            for assignment in document.assignments:
                if assignment.serial in old and old[assignment.serial] != new.get(
                    assignment.serial
                ):
                    self._fail(
                        "an assignment keeps its address",
                        f"{assignment.id} had {old[assignment.serial]}",
                    )
            if new:
                self._world.count_case("cluster address")

    def check_at_rest(self):
        if twice := self._shared():
            self._fail(_UNIQUE, f"{min(twice)} is still shared")

    def _shared(self):
        counts = Counter(address for own in self._by_host.values() for address in own.values())
        return {address for address, count in counts.items() if count > 1}
