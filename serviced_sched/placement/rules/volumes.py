"""The rule that keeps instances that share a local volume or path on the host that holds it."""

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
from serviced_sched.placement.usage.shared_mounts import SharedMounts, common_mounts


class _HostLimit(NamedTuple):
    """The hosts that one mount allows."""

    volume: VolumeId
    hosts: Mask
    # This text follows a host's name. If empty, the refusal says where the volume is.
    refusal: str = ""
    may_grow: bool = False  # whether placing other instances may add hosts


class VolumeRule(Rule):
    """Keeps instances that share local data on the host that holds it.

    Two services that share a mount are partners, and a group is all services that are linked
    through partners. This rule does not cover an instance's own data, which limits its slot to one
    host before any rule is asked.
    """

    name, stage = "volumes", "allowed"
    follows_data = True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._shared_mounts = SharedMounts()
        self._groups: dict[str, list[str]] = {}

    def count_service(self, service: Service, sign: int) -> None:
        if service.task.volumes:
            self._shared_mounts.count_service(service, sign)
            self._groups.clear()

    def room(self, request: PlacementRequest) -> Vector | None:
        if not request.service.task.volumes or not (
            limits := list(self._host_limits(request.service))
        ):
            return None
        room: Vector = UNLIMITED * np.logical_and.reduce([limit.hosts for limit in limits])
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        limit = next(limit for limit in self._host_limits(request.service) if not limit.hosts[row])
        if limit.refusal:
            return f"{self.table.names[row]} {limit.refusal}"
        hosts = format_list(
            [self.table.names[each] for each in np.flatnonzero(limit.hosts).tolist()]
        )
        names = self._partner_names(request.service, limit.volume)
        shared = f", which it shares with {format_list(names)}" if names else ""
        return f"{self.table.names[row]} does not hold {limit.volume}{shared}; that is on {hosts}"

    def is_steady(self, service: Service) -> bool:
        """Returns False while the first instance has yet to choose the host of a shared volume."""
        if not service.task.volumes or service.instances == PER_HOST:
            return True
        if service.instances == 1 or service.disposable_data:
            return True
        if self.ledger.is_one_per_host(service):
            return not any(self._host_limits(service))
        return all(
            self._recorded_hosts(service, volume) for volume in self._shared_volumes(service)
        )

    def preferences(self, service: Service) -> list[Preference]:
        """Guides only the first instance of a group, which chooses the host for the whole group."""
        if not service.task.volumes or not (group := self._unplaced_group(service)):
            return []
        return self._prefer_leftover_data(group) + self._prefer_room_for_group(group)

    def _prefer_leftover_data(self, group: list[Service]) -> list[Preference]:
        """Sends an app that is applied under a new name to the folders that it wrote before."""
        paths = {
            v.name for member in group for v in self._shared_volumes(member) if v.kind == "bind"
        }
        leftover = filter(None, map(self.ledger.volumes.hosts_with_leftover_data, paths))
        missing = [(~self._mask(hosts)).astype(np.int64) for hosts in leftover]
        what = "the data that a removed service left at its paths"
        return [Preference(what, np.sum(missing, axis=0))] if missing else []

    def _prefer_room_for_group(self, group: list[Service]) -> list[Preference]:
        running = [member for member in group if member.state == "running"]
        counts = [self._count_on_one_host(member) for member in running]
        if sum(counts) < 2:
            return []
        sizes = np.array([resources.size(member) for member in running])
        is_short: Mask = np.logical_or.reduce(
            resources.free(self.table) < (counts @ sizes)[:, None]
        )
        return [
            Preference("room for all instances that share its volumes", is_short.astype(np.int64))
        ]

    def locality(self, service: Service) -> Locality:
        if not service.task.volumes:
            return "fixed"
        if self._is_shared(service):
            return "unknown"
        return "group" if any(self._host_limits(service)) else "fixed"

    def why_unknown(self, service: Service) -> str:
        return "it shares a local volume"

    def can_gain_room(self, service: Service) -> bool:
        return bool(service.task.volumes) and any(
            limit.may_grow for limit in self._host_limits(service)
        )

    def related(self, service: Service) -> Collection[str]:
        """Returns no service, as no instance may move away from those that share its data."""
        return ()

    def requirement(self, service: Service) -> Hashable:
        """Returns None, as the rule sets no limit for any service whose locality is fixed."""
        return None

    def _is_shared(self, service: Service) -> bool:
        """Returns whether the service's host may depend on where other instances are placed."""
        if not service.task.volumes or service.instances == PER_HOST:
            return False
        has_partner = any(any(self._partners(service, v)) for v in self._shared_volumes(service))
        return has_partner or not self.is_steady(service)

    def why_chosen(self, service: Service, hosts: Collection[str]) -> Mapping[str, str]:
        if not service.task.volumes or service.instances == PER_HOST:
            return {}
        return {host: self._why_there(service, host) for host in set(hosts)}

    def _why_there(self, service: Service, host: str) -> str:
        """Says which shared mounts sent the service to this host, or returns an empty string."""
        reasons = []
        for volume in self._shared_volumes(service):
            if names := self._partner_names(service, volume):
                reasons.append(f"it shares {volume} with {format_list(names)}")
            elif self._count_on_one_host(service) > 1 and not service.disposable_data:
                reasons.append(f"its instances share {volume}")
            elif (
                host
                in self._recorded_hosts(service, volume)
                | self.ledger.volumes.reported_locations(volume).keys()
            ):
                reasons.append(f"{volume} is there")
        return "; ".join(reasons)

    def _shared_volumes(self, service: Service) -> list[VolumeId]:
        """Returns the local volumes and paths that all the service's instances mount.

        A path that no service writes to is left out, since it is the same on any host.
        """
        mounts = (wanted for _, wanted in common_mounts(service))
        return [v for v in mounts if v.kind != "bind" or self._shared_mounts.is_written(v)]

    def _host_limits(self, service: Service) -> Iterator[_HostLimit]:
        yield from self._external_volume_limits(service)
        if service.instances == PER_HOST:
            return
        volumes = self._shared_volumes(service)
        if service.disposable_data:
            yield from filter(None, (self._limit_to_partners(service, v) for v in volumes))
        elif limits := [limit for v in volumes if (limit := self._limit_to_data(service, v))]:
            yield from limits
        elif volumes and not any(self._recorded_hosts(service, volume) for volume in volumes):
            yield from self._limit_to_group(service, volumes[0])

    def _external_volume_limits(self, service: Service) -> Iterator[_HostLimit]:
        """Yields the hosts that have each external volume.

        A host that has not reported its volumes is allowed too, and its worker then checks.
        """
        for volume in service.task.volumes:
            if volume.external and not volume.per_instance:
                wanted = VolumeId(service.app, "docker", volume.name)
                reports = map(self.ledger.snapshot.reports.get, self.table.names)
                storages = (report.storage if report else None for report in reports)
                unknown = np.array([not each or each.omits_found for each in storages], bool)
                hosts = unknown | self._mask(self.ledger.volumes.reported_locations(wanted))
                fix = f"create it with `docker volume create {volume.name}`"
                yield _HostLimit(wanted, hosts, f"has no external volume {volume.name} ({fix})")

    def _limit_to_data(self, service: Service, volume: VolumeId) -> _HostLimit | None:
        records = self._find_records(service, volume)
        own_hosts = {h for h, r in records if any(key == service.key for key, _ in r.users)}
        in_use = {host for host, record in records if record.users}
        hosts = (
            in_use
            or {host for host, _ in records}
            or set(self.ledger.volumes.reported_locations(volume))
        )
        if not self.ledger.is_one_per_host(service):
            return _HostLimit(volume, self._mask(own_hosts or hosts)) if hosts else None
        # Existing data that none of the service's instances uses yet comes before a new volume.
        vacant = self.ledger.staying_counts(service.key) == 0
        adopted = {host for host, record in records if record.adopted}
        untaken = self._mask((hosts | adopted) - own_hosts) & vacant
        is_wanted = not isinstance(service.instances, int) or len(own_hosts) < service.instances
        return (
            _HostLimit(volume, untaken | self._mask(own_hosts), may_grow=True)
            if untaken.any() and is_wanted
            else None
        )

    def _limit_to_partners(self, service: Service, volume: VolumeId) -> _HostLimit | None:
        """Keeps a service with disposable data beside its partners, to see the same files."""
        partners = list(self._partners(service, volume))
        keeping = {partner.key for partner in partners if not partner.disposable_data}
        stored = self._find_records(service, volume) if keeping else []
        kept = self._mask(h for h, r in stored if any(key in keeping for key, _ in r.users))
        hosts = kept if kept.any() else self._hosts_running(partners)
        return _HostLimit(volume, hosts, may_grow=not kept.any()) if hosts.any() else None

    def _limit_to_group(self, service: Service, volume: VolumeId) -> Iterator[_HostLimit]:
        """Sends a new volume to the hosts of its group, or else to hosts that suit all members."""
        group = self._group(service)
        if len(group) == 1 and self._count_on_one_host(service) == 1:
            return
        if (hosts := self._hosts_of(service, group)).any():
            yield _HostLimit(volume, hosts, may_grow=True)
            return
        common = np.logical_and.reduce([self.ledger.scope(member) for member in group])
        if common.any():
            others = format_list([member.name for member in group if member.key != service.key])
            refusal = f"does not suit {others}, with which it shares volumes"
            yield _HostLimit(volume, common, refusal, may_grow=True)

    def _unplaced_group(self, service: Service) -> list[Service]:
        volumes = self._shared_volumes(service) if service.instances != PER_HOST else []
        if not volumes or any(self._recorded_hosts(service, volume) for volume in volumes):
            return []
        return self._group(service)

    def _hosts_of(self, service: Service, group: list[Service]) -> Mask:
        is_apart = self.ledger.is_one_per_host(service)
        members = [member for member in group if not (is_apart and member.key == service.key)]
        stored = (
            s for m in members for v in self._shared_volumes(m) for s in self._find_records(m, v)
        )
        hosts = self._mask(host for host, record in stored if record.users)
        hosts |= self._hosts_running(members)
        if is_apart:
            hosts &= self.ledger.staying_counts(service.key) == 0
        return hosts

    def _group(self, service: Service) -> list[Service]:
        """Returns the service and all that share mounts with it, directly or through others."""
        if service.key not in self._groups:
            members, waiting, seen = {service.key}, [service], set[VolumeId]()
            while waiting:
                member = waiting.pop()
                for volume in self._shared_volumes(member):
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
        """Yields the other services that share this volume with the service.

        A per-host service is left out. It is on every host already, so it limits no other service.
        """
        for partner in map(self.ledger.service, self._shared_mounts.partners(service.key, volume)):
            if partner.instances != PER_HOST and not self._have_separate_hosts(
                service, partner, volume
            ):
                yield partner

    def _partner_names(self, service: Service, volume: VolumeId) -> list[str]:
        return sorted({partner.name for partner in self._partners(service, volume)})

    def _have_separate_hosts(self, service: Service, other: Service, volume: VolumeId) -> bool:
        """Returns whether the services are meant for different hosts, and the volume is a path.

        The same path then names different folders, so the services do not share it.
        """
        if volume.kind != "bind" or _scope_keys(service) == _scope_keys(other):
            return False
        scope, other_scope = self.ledger.scope(service), self.ledger.scope(other)
        return bool(scope.any() and other_scope.any() and not (scope & other_scope).any())

    def _find_records(self, service: Service, volume: VolumeId) -> list[tuple[str, VolumeRecord]]:
        index = self.ledger.volumes
        return [
            (host, record)
            for each in self._shared_mounts.overlapping(volume)
            for host, record in index.locations(each).items()
            if not self._is_unrelated_record(service, record)
        ]

    def _recorded_hosts(self, service: Service, volume: VolumeId) -> set[str]:
        return {host for host, _ in self._find_records(service, volume)}

    def _is_unrelated_record(self, service: Service, record: VolumeRecord) -> bool:
        """Returns whether the record is of a path that only services on other hosts use."""
        if record.id.kind != "bind" or not record.users:
            return False
        users = map(self.ledger.service, {key for key, _ in record.users})
        return all(
            _is_mounted_by(user, record.id) and self._have_separate_hosts(service, user, record.id)
            for user in users
        )

    def _count_on_one_host(self, service: Service) -> int:
        if isinstance(service.instances, str) or self.ledger.is_one_per_host(service):
            return 1
        return service.instances

    def _hosts_running(self, services: Iterable[Service]) -> Mask:
        counts = (self.ledger.staying_counts(service.key) for service in services)
        return sum(counts, self.table.zeros()) > 0

    def _mask(self, hosts: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.table), bool)
        mask[[self.table.row[host] for host in hosts if host in self.table.row]] = True
        return mask


def _scope_keys(service: Service) -> tuple[object, ...]:
    return service.host, service.hosts, service.pool, service.requires


def _is_mounted_by(service: Service, volume: VolumeId) -> bool:
    mounted = (volume_id(service.key, 0, each) for each in service.task.volumes)
    return service.state != "removed" and volume in mounted
