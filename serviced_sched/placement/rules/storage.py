"""A sized volume takes a disk on a datastore that its host has, and keeps that disk."""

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
_MAX_COMBINATIONS = 1024  # of datastores for one instance's volumes


class StorageRule(ClaimingRule):
    name, stage = "storage", "room"

    def room(self, request: PlacementRequest) -> Vector | None:
        if not request.service.task.volumes or not (volumes := request.service.sized_volumes):
            return None
        fits = np.zeros(len(self.table), bool)
        for stores in _combinations([self._candidates(request, volume) for volume in volumes]):
            fits |= self._hosts_for(request, volumes, stores)
        return UNLIMITED * fits

    def refusal(self, request: PlacementRequest, row: int) -> str:
        host, book = self.table.names[row], self.ledger.disks
        for volume in request.service.sized_volumes:
            stores = self._candidates(request, volume)
            if any(self._hosts_for(request, [volume], [store])[row] for store in stores):
                continue
            at_hand = [s.name for s in self._suitable(request, volume) if book.hosts_with(s)[row]]
            if at_hand and not any(store.name in at_hand for store in stores):
                return (
                    f"{host} has only {format_list(at_hand)} for volume {volume.source}, "
                    f"which app {request.service.app} is not authorised to use"
                )
            if place := request.disks.get(volume.source):
                where = f" on {place.host}" * (not stores or not stores[0].shared)
                return f"{host} cannot reach volume {volume.source}, in {place.datastore}{where}"
            if not (own := [s for s in stores if self.ledger.disks.hosts_with(s)[row]]):
                meeting = f" that meets {volume.requires}" * bool(volume.requires)
                return f"{host} has no datastore{meeting} for volume {volume.source}"
            best = max(own, key=lambda store: self._free(store, row))
            lacking, size = (
                format_size(volume.size - self._free(best, row)),
                format_size(volume.size),
            )
            return (
                f"{host} lacks {lacking} of the {size} for volume {volume.source}, on {best.name}"
            )
        return f"{host} has room for each volume, but not for all together"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        volume, *others = request.service.sized_volumes
        own = [s for s in self._candidates(request, volume) if self.ledger.disks.hosts_with(s)[row]]
        most = max((self._free(store, row) for store in own), default=0)
        if others or request.disks or most <= 0:
            return None
        return f"with {format_size(volume.size - most)} less for volume {volume.source}"

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """The part of each new disk that is lacking, or 2 where no datastore suits it."""
        book, far = self.ledger.disks, np.zeros(len(self.table))
        for volume in request.service.sized_volumes:
            nearest = np.full(len(self.table), 2.0)
            for store in self._candidates(request, volume):
                if volume.source in request.disks:
                    nearest[self._hosts_for(request, [volume], [store])] = 0
                else:
                    lacking = (1 - book.free(store) / volume.size).clip(0, 1)
                    np.minimum(nearest, lacking, out=nearest, where=book.hosts_with(store))
            far += nearest
        return far

    def is_steady(self, service: Service) -> bool:
        return not service.sized_volumes

    def locality(self, service: Service) -> Locality:
        """Several hosts may share a datastore."""
        return "group" if service.task.volumes and service.sized_volumes else "fixed"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def related(self, service: Service) -> Collection[str]:
        """A disk on a shared datastore stays where it is when its instance moves."""
        return ()

    def requirement(self, service: Service) -> Hashable:
        return tuple(service.sized_volumes)

    def may_claim(self, service: Service) -> bool:
        return bool(service.task.volumes)

    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        if not request.service.task.volumes or not (volumes := request.service.sized_volumes):
            return ()
        ranked = [self._ranked(request, volume, row) for volume in volumes]
        fitting = (s for s in _combinations(ranked) if self._hosts_for(request, volumes, s)[row])
        # A snapshot's placement is a fact, so where nothing fits it takes the best anyway.
        stores = next(fitting, None) or [best[0] if best else None for best in ranked]
        return tuple(disk_claim(v.source, s) for v, s in zip(volumes, stores, strict=True) if s)

    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        for disk in disks_of(assignment):
            self.ledger.disks.hold(disk, assignment.host, sign)

    def _candidates(self, request: PlacementRequest, volume: Volume) -> list[Datastore]:
        book = self.ledger.disks
        return [
            s for s in self._suitable(request, volume) if book.is_granted(s, request.service.app)
        ]

    def _suitable(self, request: PlacementRequest, volume: Volume) -> list[Datastore]:
        stores = list(self.ledger.disks.datastores.values())
        if place := request.disks.get(volume.source):
            return [store for store in stores if store.name == place.datastore]
        return filter_datastores(stores, volume)

    def _ranked(self, request: PlacementRequest, volume: Volume, row: int) -> list[Datastore]:
        """Where none is granted the others are given, for a placement that is a fact already."""
        book = self.ledger.disks
        own = [store for store in self._suitable(request, volume) if book.hosts_with(store)[row]]
        own = [store for store in own if book.is_granted(store, request.service.app)] or own
        facts = DatastoreFacts(own, [self._free(store, row) for store in own])
        ranks = parse_ranking(RANK_PRESETS.get(volume.rank, volume.rank)).value(facts)
        return [own[position] for position in np.argsort(-ranks, kind="stable")]

    def _hosts_for(
        self, request: PlacementRequest, volumes: Sequence[Volume], stores: Sequence[Datastore]
    ) -> Mask:
        book, fits = self.ledger.disks, np.ones(len(self.table), bool)
        needed: Counter[str] = Counter()
        for volume, store in zip(volumes, stores, strict=True):
            fits &= book.hosts_with(store)
            if not (place := request.disks.get(volume.source)):
                needed[store.name] += volume.size
            elif not store.shared:
                fits &= np.arange(len(fits)) == self.table.row[place.host]
        for name, size in needed.items():
            fits &= book.free(book.datastores[name]) >= size
        return fits

    def _free(self, store: Datastore, row: int) -> int:
        return int(self.ledger.disks.free(store)[row])


def filter_datastores(stores: list[Datastore], volume: Volume) -> list[Datastore]:
    if not volume.requires:
        return stores
    # What is free differs by host, so it is for ranking only.
    facts = DatastoreFacts(stores, [store.size for store in stores])
    meets = parse_requirement(volume.requires).holds(facts)
    return [store for store, ok in zip(stores, meets, strict=True) if ok]


def disks_of(assignment: Assignment) -> list[Disk]:
    claims = claimed_disks(assignment.claims).items()
    return [
        Disk(assignment.service, assignment.index, volume, claim.datastore)
        for volume, claim in claims
    ]


def _combinations(choices: Sequence[Sequence[Datastore]]) -> Iterator[tuple[Datastore, ...]]:
    """Each volume's best may not fit beside the others', so they are tried together."""
    return islice(product(*choices), max(_MAX_COMBINATIONS, len(choices[0])))
