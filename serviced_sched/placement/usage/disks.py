"""The room that disks leave on each datastore."""

from collections import Counter, defaultdict

import numpy as np

from serviced_sched.model.access import covers
from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.storage import Datastore, Disk
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.placement.usage.interface import AssignmentView


class DiskUsage:
    """Counts the space that disks take on each datastore.

    A disk takes space while its service declares it, and either an assignment claims it or it has a
    volume record.
    """

    def __init__(self, ledger: AssignmentView) -> None:
        self._ledger = ledger
        self.datastores = dict(sorted(ledger.snapshot.datastores.items()))
        self._used = {name: ledger.table.zeros() for name in self.datastores}  # by row
        self._hosts: dict[str, Mask] = {}
        # A shared disk counts once, whichever hosts hold it, so its key has an empty host name.
        self._holds: dict[str, Counter[tuple[Disk, str]]] = defaultdict(Counter)  # by service

    def hosts_with(self, store: Datastore) -> Mask:
        """Returns the hosts that have this datastore."""
        if store.name not in self._hosts:
            facts = HostFacts(self._ledger)
            everywhere = np.ones(len(facts), bool)
            self._hosts[store.name] = (
                parse_requirement(store.hosts).holds(facts) if store.hosts else everywhere
            )
        return self._hosts[store.name]

    def is_granted(self, store: Datastore, app: str) -> bool:
        grant = self._ledger.snapshot.grant(app)
        return not grant or covers(grant.datastores, store.name)

    def free(self, store: Datastore) -> Vector:
        """Returns the free space of the datastore, as seen from each host."""
        used = self._used[store.name]
        return store.size - (np.full_like(used, used.sum()) if store.shared else used)

    def hold(self, disk: Disk, host: str, sign: int) -> None:
        store = self.datastores.get(disk.datastore)
        holds, key = self._holds[disk.service], (disk, "" if store and store.shared else host)
        holds[key] += sign
        if holds[key] == (sign > 0):  # This is the first hold, or the last release.
            self._count(*key, sign)
        if not holds[key]:
            del holds[key]

    def recount(self, service: str, sign: int) -> None:
        """Removes (-1) or adds (1) a service's disks around a change, which may resize them."""
        for key in self._holds.get(service, ()):
            self._count(*key, sign)

    def _count(self, disk: Disk, host: str, sign: int) -> None:
        volumes = self._ledger.service(disk.service).sized_volumes
        size = next((volume.size for volume in volumes if volume.source == disk.volume), 0)
        if disk.datastore in self._used:
            self._used[disk.datastore][self._ledger.table.row[host] if host else 0] += sign * size
