"""The rule for sized volumes. Each takes a disk on a datastore of its host, and keeps that disk."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Datastore, Disk, claimed_disks, disk_claim
from serviced_sched.model.task import Volume
from serviced_sched.model.units import format_list, format_size
from serviced_sched.placement.facts import DatastoreFacts
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import UNLIMITED, ClaimingRule, Locality
from serviced_sched.placement.table import Mask, Vector

RANK_PRESETS = {"": "free", "striping": "free", "packing": "-free", "fixed": "priority"}
# At most this many combinations of datastores are tried for one instance's volumes.
_MAX_COMBINATIONS = 1024


class StorageRule(ClaimingRule):
    name, stage = "storage", "room"
    limits_data = True

    def room(self, request: PlacementRequest) -> Vector | None:
        if not request.service.task.volumes or not (volumes := request.service.sized_volumes):
            return None
        fits = np.zeros(len(self.table), bool)
        for stores in _combinations([self._granted_stores(request, volume) for volume in volumes]):
            fits |= self._hosts_for(request, volumes, stores)
        return UNLIMITED * fits

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host, disks = self.table.names[row], self.ledger.disks
        for volume in request.service.sized_volumes:
            stores = self._granted_stores(request, volume)
            if any(self._hosts_for(request, [volume], [store])[row] for store in stores):
                continue
            on_host = [
                s.name for s in self._suitable_stores(request, volume) if disks.hosts_with(s)[row]
            ]
            if on_host and not any(store.name in on_host for store in stores):
                return (
                    f"{host} has only {format_list(on_host)} for volume {volume.source}, "
                    f"which app {request.service.app} is not authorised to use"
                )
            if place := request.disks.get(volume.source):
                where = "" if stores and stores[0].shared else f" on {place.host}"
                return f"{host} cannot reach volume {volume.source}, in {place.datastore}{where}"
            if not (reachable := [s for s in stores if self.ledger.disks.hosts_with(s)[row]]):
                meeting = f" that meets {volume.requires}" if volume.requires else ""
                return f"{host} has no datastore{meeting} for volume {volume.source}"
            best = max(reachable, key=lambda store: self._free(store, row))
            free = self._free(best, row)
            lacking, size = format_size(volume.size - max(free, 0)), format_size(volume.size)
            return (
                f"{host} lacks {lacking} of the {size} for volume {volume.source}, on {best.name}"
            )
        return f"{host} has room for each volume, but not for all together"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        volume, *others = request.service.sized_volumes
        reachable = [
            s for s in self._granted_stores(request, volume) if self.ledger.disks.hosts_with(s)[row]
        ]
        most = max((self._free(store, row) for store in reachable), default=0)
        if others or request.disks or most <= 0:
            return None
        return f"with {format_size(volume.size - most)} less for volume {volume.source}"

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """Adds up the missing fraction of each new disk, or 2 where no datastore suits it."""
        disks, distance = self.ledger.disks, np.zeros(len(self.table))
        for volume in request.service.sized_volumes:
            nearest = np.full(len(self.table), 2.0)
            for store in self._granted_stores(request, volume):
                if volume.source in request.disks:
                    nearest[self._hosts_for(request, [volume], [store])] = 0
                else:
                    lacking = (1 - disks.free(store) / volume.size).clip(0, 1)
                    np.minimum(nearest, lacking, out=nearest, where=disks.hosts_with(store))
            distance += nearest
        return distance

    def is_steady(self, service: Service) -> bool:
        return not service.sized_volumes

    def locality(self, service: Service) -> Locality:
        """Returns "group" for sized volumes, because several hosts may share a datastore."""
        return "group" if service.task.volumes and service.sized_volumes else "fixed"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def related(self, service: Service) -> Collection[str]:
        """Returns no service, as a disk on a shared datastore stays when its instance moves."""
        return ()

    def requirement(self, service: Service) -> Hashable:
        return tuple(service.sized_volumes)

    def may_claim(self, service: Service) -> bool:
        return bool(service.task.volumes)

    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        if not request.service.task.volumes or not (volumes := request.service.sized_volumes):
            return ()
        ranked = [self._rank_stores(request, volume, row) for volume in volumes]
        fitting = (s for s in _combinations(ranked) if self._hosts_for(request, volumes, s)[row])
        # A placement in a snapshot cannot be refused, so if nothing fits, it takes the best stores.
        stores = next(fitting, None) or [best[0] if best else None for best in ranked]
        return tuple(disk_claim(v.source, s) for v, s in zip(volumes, stores, strict=True) if s)

    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        for disk in _claimed_disks_of(assignment):
            self.ledger.disks.hold(disk, assignment.host, sign)

    def _granted_stores(self, request: PlacementRequest, volume: Volume) -> list[Datastore]:
        disks = self.ledger.disks
        return [
            s
            for s in self._suitable_stores(request, volume)
            if disks.is_granted(s, request.service.app)
        ]

    def _suitable_stores(self, request: PlacementRequest, volume: Volume) -> list[Datastore]:
        stores = list(self.ledger.disks.datastores.values())
        if place := request.disks.get(volume.source):
            return [store for store in stores if store.name == place.datastore]
        return filter_datastores(stores, volume)

    def _rank_stores(self, request: PlacementRequest, volume: Volume, row: int) -> list[Datastore]:
        """Returns the host's suitable datastores that the app is granted, best first.

        If none is granted, it returns the others, for a placement that exists already.
        """
        disks = self.ledger.disks
        reachable = [
            store
            for store in self._suitable_stores(request, volume)
            if disks.hosts_with(store)[row]
        ]
        reachable = [
            store for store in reachable if disks.is_granted(store, request.service.app)
        ] or reachable
        facts = DatastoreFacts(reachable, [self._free(store, row) for store in reachable])
        ranks = parse_ranking(RANK_PRESETS.get(volume.rank, volume.rank)).value(facts)
        return [reachable[position] for position in np.argsort(-ranks, kind="stable")]

    def _hosts_for(
        self, request: PlacementRequest, volumes: Sequence[Volume], stores: Sequence[Datastore]
    ) -> Mask:
        """Returns the hosts where each volume fits on its datastore, all at the same time."""
        disks, fits = self.ledger.disks, np.ones(len(self.table), bool)
        needed: Counter[str] = Counter()
        for volume, store in zip(volumes, stores, strict=True):
            fits &= disks.hosts_with(store)
            if not (place := request.disks.get(volume.source)):
                needed[store.name] += volume.size
            elif not store.shared:
                fits &= np.arange(len(fits)) == self.table.row[place.host]
        for name, size in needed.items():
            fits &= disks.free(disks.datastores[name]) >= size
        return fits

    def _free(self, store: Datastore, row: int) -> int:
        return int(self.ledger.disks.free(store)[row])


def filter_datastores(stores: list[Datastore], volume: Volume) -> list[Datastore]:
    """Returns the datastores that meet the volume's `requires`."""
    if not volume.requires:
        return stores
    # Free space differs by host, so only ranking uses it. Here `free` is the whole size.
    facts = DatastoreFacts(stores, [store.size for store in stores])
    meets = parse_requirement(volume.requires).holds(facts)
    return [store for store, ok in zip(stores, meets, strict=True) if ok]


def _claimed_disks_of(assignment: Assignment) -> list[Disk]:
    claims = claimed_disks(assignment.claims).items()
    return [
        Disk(assignment.service, assignment.index, volume, claim.datastore)
        for volume, claim in claims
    ]


def _combinations(choices: Sequence[Sequence[Datastore]]) -> Iterator[tuple[Datastore, ...]]:
    """Yields ways to choose one datastore for each volume, up to a limit.

    The volumes are tried together, because each one's best datastore may not have room for the
    others too.
    """
    return islice(product(*choices), max(_MAX_COMBINATIONS, len(choices[0])))
