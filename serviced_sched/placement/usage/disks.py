"""The room that disks leave on each datastore."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import numpy as np

from serviced_sched.model.access import covers
from serviced_sched.model.expressions import parse_requirement
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.storage import Datastore, Disk, DiskPlace
from serviced_sched.placement.facts import HostFacts
from serviced_sched.placement.table import Mask, Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class DiskUsage:
    """A disk takes room while a copy claims it or it is on record, and its service declares it."""

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self.datastores = dict(sorted(ledger.snapshot.datastores.items()))
        self._used = {name: ledger.table.zeros() for name in self.datastores}  # by row
        self._hosts: dict[str, Mask] = {}
        # A shared disk is one disk from whichever host it is held, so it has no host here.
        self._holds: dict[str, Counter[tuple[Disk, str]]] = defaultdict(Counter)  # by service

    def hosts_with(self, store: Datastore) -> Mask:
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
        """As seen from each host."""
        used = self._used[store.name]
        return store.size - (np.full_like(used, used.sum()) if store.shared else used)

    def hold(self, disk: Disk, host: str, sign: int) -> None:
        store = self.datastores.get(disk.datastore)
        holds, key = self._holds[disk.service], (disk, "" if store and store.shared else host)
        holds[key] += sign
        if holds[key] == (sign > 0):  # the first hold, or the last release
            self._count(*key, sign)
        if not holds[key]:
            del holds[key]

    def recount(self, service: str, sign: int) -> None:
        """Called before and after a service changes, as its sizes may."""
        for key in self._holds.get(service, ()):
            self._count(*key, sign)

    def of_slot(self, service: str, index: int) -> dict[str, DiskPlace]:
        """The disks that an instance has, by volume. Of two, the one that it used last."""
        places = {}
        for volume in self._ledger.service(service).task.volumes:
            wanted = volume_id(service, index, volume) if volume.size else None
            if wanted and (known := self._ledger.volumes.locations(wanted)):
                host = min(known, key=lambda name: (not known[name].users, name))
                places[volume.source] = DiskPlace(known[host].datastore, host)
        return places

    def _count(self, disk: Disk, host: str, sign: int) -> None:
        volumes = self._ledger.service(disk.service).sized_volumes
        size = next((volume.size for volume in volumes if volume.source == disk.volume), 0)
        if disk.datastore in self._used:
            self._used[disk.datastore][self._ledger.table.row[host] if host else 0] += sign * size
