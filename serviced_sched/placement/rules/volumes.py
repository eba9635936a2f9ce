"""Instances that share a local volume or path run on the host that holds it."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from serviced_sched.model.mounts import volume_id
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.storage import VolumeId, VolumeRecord
from serviced_sched.model.units import format_list
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    UNLIMITED,
    LedgerView,
    Locality,
    Preference,
    Rule,
)
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.placement.usage.shared_mounts import Sharing, common_mounts


class Tie(NamedTuple):
    """The hosts that one mount allows."""

    volume: VolumeId
    hosts: Mask
    refusal: str = ""  # follows a host's name; by default it says where the volume is
    may_grow: bool = False  # whether placing other instances may add hosts


class VolumeRule(Rule):
    """It covers what instances share. An instance's own data ties its slot before any rule."""

    name, stage = "volumes", "allowed"
    follows_data = True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self.sharing = Sharing()
        self._groups: dict[str, list[str]] = {}

    def count_service(self, service: Service, sign: int) -> None:
        if service.task.volumes:
            self.sharing.define(service, sign)
            self._groups.clear()

    def room(self, request: PlacementRequest) -> Vector | None:
        if not request.service.task.volumes or not (ties := list(self._ties(request.service))):
            return None
        room: Vector = UNLIMITED * np.logical_and.reduce([tie.hosts for tie in ties])
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        tie = next(tie for tie in self._ties(request.service) if not tie.hosts[row])
        if tie.refusal:
            return f"{self.table.names[row]} {tie.refusal}"
        hosts = format_list([self.table.names[each] for each in np.flatnonzero(tie.hosts).tolist()])
        names = self._partner_names(request.service, tie.volume)
        shared = f", which it shares with {format_list(names)}" if names else ""
        return f"{self.table.names[row]} does not hold {tie.volume}{shared}; that is on {hosts}"

    def is_steady(self, service: Service) -> bool:
        """The first instance chooses the host of a new volume for all the others."""
        if not service.task.volumes or service.instances == PER_HOST:
            return True
        if service.instances == 1 or service.disposable_data:
            return True
        if self.ledger.is_one_per_host(service):
            return not any(self._ties(service))
        return all(self._records(service, volume) for volume in self._volumes(service))

    def preferences(self, service: Service) -> list[Preference]:
        """They guide only the first instance of a group, which chooses the host for all of it."""
        if not service.task.volumes or not (group := self._unplaced_group(service)):
            return []
        return self._left_data(group) + self._room_for_all(group)

    def _left_data(self, group: list[Service]) -> list[Preference]:
        """An app that is applied under a new name goes to the folders that it wrote before."""
        paths = {v.name for member in group for v in self._volumes(member) if v.kind == "bind"}
        left = filter(None, map(self.ledger.volumes.hosts_of_left_path, paths))
        missing = [(~self._mask(hosts)).astype(np.int64) for hosts in left]
        what = "the data that a removed service left at its paths"
        return [Preference(what, np.sum(missing, axis=0))] if missing else []

    def _room_for_all(self, group: list[Service]) -> list[Preference]:
        running = [member for member in group if member.state == "running"]
        counts = [self._count_on_one_host(member) for member in running]
        if sum(counts) < 2:
            return []
        sizes = np.array([resources.size(member) for member in running])
        is_short: Mask = np.logical_or.reduce(
            resources.free(self.table) < (counts @ sizes)[:, None]
        )
        return [Preference("room for all that share its volumes", is_short.astype(np.int64))]

    def locality(self, service: Service) -> Locality:
        if not service.task.volumes:
            return "fixed"
        if self._is_shared(service):
            return "unknown"
        return "group" if any(self._ties(service)) else "fixed"

    def why_unknown(self, service: Service) -> str:
        return "it shares a local volume"

    def can_gain_room(self, service: Service) -> bool:
        return bool(service.task.volumes) and any(tie.may_grow for tie in self._ties(service))

    def related(self, service: Service) -> Collection[str]:
        """The rule lets no instance move away from the others that share its data."""
        return ()

    def requirement(self, service: Service) -> Hashable:
        """It sets no limit for any service whose locality is fixed."""
        return None

    def _is_shared(self, service: Service) -> bool:
        """Whether its host may depend on where other instances are placed."""
        if not service.task.volumes or service.instances == PER_HOST:
            return False
        has_partner = any(any(self._partners(service, v)) for v in self._volumes(service))
        return has_partner or not self.is_steady(service)

    def why_chosen(self, service: Service, hosts: Collection[str]) -> Mapping[str, str]:
        if not service.task.volumes or service.instances == PER_HOST:
            return {}
        return {host: self._why_there(service, host) for host in set(hosts)}

    def _why_there(self, service: Service, host: str) -> str:
        """Returns an empty string if no shared mount has to do with the host."""
        reasons = []
        for volume in self._volumes(service):
            if names := self._partner_names(service, volume):
                reasons.append(f"it shares {volume} with {format_list(names)}")
            elif self._count_on_one_host(service) > 1 and not service.disposable_data:
                reasons.append(f"its instances share {volume}")
            elif (
                host
                in self._records(service, volume)
                | self.ledger.volumes.reported_locations(volume).keys()
            ):
                reasons.append(f"{volume} is there")
        return "; ".join(reasons)

    def _volumes(self, service: Service) -> list[VolumeId]:
        """A path that nobody writes is the same to it on any host."""
        mounts = (wanted for _, wanted in common_mounts(service))
        return [v for v in mounts if v.kind != "bind" or self.sharing.is_written(v)]

    def _ties(self, service: Service) -> Iterator[Tie]:
        yield from self._external_ties(service)
        if service.instances == PER_HOST:
            return
        volumes = self._volumes(service)
        if service.disposable_data:
            yield from filter(None, (self._tie_to_partners(service, v) for v in volumes))
        elif ties := [tie for v in volumes if (tie := self._tie_to_data(service, v))]:
            yield from ties
        elif volumes and not any(self._records(service, volume) for volume in volumes):
            yield from self._ties_to_group(service, volumes[0])

    def _external_ties(self, service: Service) -> Iterator[Tie]:
        """A host that has not said which volumes it has is tried, and its worker then checks."""
        for volume in service.task.volumes:
            if volume.external and not volume.per_instance:
                wanted = VolumeId(service.app, "docker", volume.name)
                reports = map(self.ledger.snapshot.reports.get, self.table.names)
                unknown = np.array([not (report and report.storage) for report in reports], bool)
                hosts = unknown | self._mask(self.ledger.volumes.reported_locations(wanted))
                fix = f"create it with `docker volume create {volume.name}`"
                yield Tie(wanted, hosts, f"has no external volume {volume.name} ({fix})")

    def _tie_to_data(self, service: Service, volume: VolumeId) -> Tie | None:
        records = self._stored(service, volume)
        own = {h for h, r in records if any(key == service.key for key, _ in r.users)}
        in_use = {host for host, record in records if record.users}
        hosts = (
            in_use
            or {host for host, _ in records}
            or set(self.ledger.volumes.reported_locations(volume))
        )
        if not self.ledger.is_one_per_host(service):
            return Tie(volume, self._mask(own or hosts)) if hosts else None
        # Data that none of its instances has taken yet comes before a new, empty volume.
        vacant = self.ledger.staying_counts(service.key) == 0
        untaken = self._mask(hosts - own) & vacant
        is_wanted = not isinstance(service.instances, int) or len(own) < service.instances
        return (
            Tie(volume, untaken | self._mask(own), may_grow=True)
            if untaken.any() and is_wanted
            else None
        )

    def _tie_to_partners(self, service: Service, volume: VolumeId) -> Tie | None:
        """Its own data is disposable, but it must still see the same files as the others."""
        partners = list(self._partners(service, volume))
        keeping = {partner.key for partner in partners if not partner.disposable_data}
        stored = self._stored(service, volume) if keeping else []
        kept = self._mask(h for h, r in stored if any(key in keeping for key, _ in r.users))
        hosts = kept if kept.any() else self._standing(partners)
        return Tie(volume, hosts, may_grow=not kept.any()) if hosts.any() else None

    def _ties_to_group(self, service: Service, volume: VolumeId) -> Iterator[Tie]:
        """A new volume goes where the rest of its group is, or else where all of it may run."""
        group = self._group(service)
        if len(group) == 1 and self._count_on_one_host(service) == 1:
            return
        if (hosts := self._hosts_of(service, group)).any():
            yield Tie(volume, hosts, may_grow=True)
            return
        common = np.logical_and.reduce([self.ledger.scope(member) for member in group])
        if common.any():
            others = format_list([member.name for member in group if member.key != service.key])
            refusal = f"does not suit {others}, with which it shares volumes"
            yield Tie(volume, common, refusal, may_grow=True)

    def _unplaced_group(self, service: Service) -> list[Service]:
        volumes = self._volumes(service) if service.instances != PER_HOST else []
        if not volumes or any(self._records(service, volume) for volume in volumes):
            return []
        return self._group(service)

    def _hosts_of(self, service: Service, group: list[Service]) -> Mask:
        is_apart = self.ledger.is_one_per_host(service)
        members = [member for member in group if not (is_apart and member.key == service.key)]
        stored = (s for m in members for v in self._volumes(m) for s in self._stored(m, v))
        hosts = self._mask(host for host, record in stored if record.users)
        hosts |= self._standing(members)
        if is_apart:
            hosts &= self.ledger.staying_counts(service.key) == 0
        return hosts

    def _group(self, service: Service) -> list[Service]:
        """It and all that are linked to it by shared mounts, directly or through others."""
        if service.key not in self._groups:
            members, waiting, seen = {service.key}, [service], set[VolumeId]()
            while waiting:
                member = waiting.pop()
                for volume in self._volumes(member):
                    partners = () if volume in seen else self._partners(member, volume)
                    seen.add(volume)
                    for partner in partners:
                        if partner.key not in members and not self.ledger.is_one_per_host(partner):
                            waiting.append(partner)
                        members.add(partner.key)
            self._groups[service.key] = sorted(members)
        keys = self._groups[service.key]
        return [service if key == service.key else self.ledger.service(key) for key in keys]

    def _partners(self, service: Service, volume: VolumeId) -> Iterator[Service]:
        """A per-host service is on every host already, so it draws no other to one."""
        for partner in map(self.ledger.service, self.sharing.partners(service.key, volume)):
            if partner.instances != PER_HOST and not self._are_apart(service, partner, volume):
                yield partner

    def _partner_names(self, service: Service, volume: VolumeId) -> list[str]:
        return sorted({partner.name for partner in self._partners(service, volume)})

    def _are_apart(self, service: Service, other: Service, volume: VolumeId) -> bool:
        """Services that are meant for different hosts name different folders by one path."""
        if volume.kind != "bind" or _scope_keys(service) == _scope_keys(other):
            return False
        own, others = self.ledger.scope(service), self.ledger.scope(other)
        return bool(own.any() and others.any() and not (own & others).any())

    def _stored(self, service: Service, volume: VolumeId) -> list[tuple[str, VolumeRecord]]:
        index = self.ledger.volumes
        return [
            (host, record)
            for each in self.sharing.overlapping(volume)
            for host, record in index.locations(each).items()
            if not self._is_anothers(service, record)
        ]

    def _records(self, service: Service, volume: VolumeId) -> set[str]:
        return {host for host, _ in self._stored(service, volume)}

    def _is_anothers(self, service: Service, record: VolumeRecord) -> bool:
        if record.id.kind != "bind" or not record.users:
            return False
        users = map(self.ledger.service, {key for key, _ in record.users})
        return all(
            _mounts(user, record.id) and self._are_apart(service, user, record.id) for user in users
        )

    def _count_on_one_host(self, service: Service) -> int:
        if isinstance(service.instances, str) or self.ledger.is_one_per_host(service):
            return 1
        return service.instances

    def _standing(self, services: Iterable[Service]) -> Mask:
        counts = (self.ledger.staying_counts(service.key) for service in services)
        return sum(counts, self.table.zeros()) > 0

    def _mask(self, hosts: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.table), bool)
        mask[[self.table.row[host] for host in hosts if host in self.table.row]] = True
        return mask


def _scope_keys(service: Service) -> tuple[object, ...]:
    return service.host, service.hosts, service.pool, service.requires


def _mounts(service: Service, volume: VolumeId) -> bool:
    mounted = (volume_id(service.key, 0, each) for each in service.task.volumes)
    return service.state != "removed" and volume in mounted
