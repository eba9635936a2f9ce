"""A second implementation of the placement rules, which shares no code with the scheduler's.

It is simple and slow on purpose: it answers every question from the list of instances.
"""

from collections import Counter
from ipaddress import ip_address, ip_network
from itertools import combinations, product
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.storage import claimed_disks


class Instance(NamedTuple):
    service: str
    index: int
    host: str
    devices: dict  # the share of each device, by id
    stores: dict  # the datastore of each volume

    @classmethod
    def of(cls, assignment):
        stores = {
            volume: claim.datastore for volume, claim in claimed_disks(assignment.claims).items()
        }
        return cls(
            assignment.service,
            assignment.index,
            assignment.host,
            claimed_devices(assignment.claims),
            stores,
        )


class Checker:
    """Checks placements. `meanings` maps each requirement's text to a predicate over labels."""

    def __init__(self, snapshot, meanings):
        self.snapshot, self.meanings = snapshot, meanings
        self.instances = [Instance.of(assignment) for assignment in snapshot.assignments()]
        self.disks = {
            (disk.service, disk.index, disk.volume): (disk.datastore, host)
            for host, document in snapshot.host_assignments.items()
            for disk in (record.disk for record in document.volumes if record.datastore)
        }

    def add(self, new):
        self.instances.append(new)
        for volume, store in new.stores.items():
            self.disks[new.service, new.index, volume] = store, new.host

    def broken(self, new):
        """Returns the names of the rules that adding this instance would break."""
        service, host = self.snapshot.services[new.service], self.snapshot.hosts[new.host]
        results = self._host_results(service, host) | {
            "devices": new.devices in self._device_choices(service, host),
            "storage": new.stores in self._store_choices(service, new.index, host),
            "burst": not host.burst
            or (service.burst and not self._places_without_burst(service, new.index)),
        }
        results["quota"] = self._within_quota(service, new.index)
        return {rule for rule, holds in results.items() if not holds}

    def places(self, service, index):
        """Returns every way in which the slot could be filled now."""
        burst = [host for host in self.snapshot.hosts.values() if host.burst and service.burst]
        return self._places_without_burst(service, index) or self._places_on(burst, service, index)

    def all_fit(self, service, indexes):
        """Returns whether all the slots fit, by trying every placement for each in order."""
        if not indexes:
            return True
        for place in self.places(service, indexes[0]):
            before = list(self.instances), dict(self.disks)
            self.add(place)
            fits = self.all_fit(service, indexes[1:])
            self.instances, self.disks = before
            if fits:
                return True
        return False

    def _places_without_burst(self, service, index):
        hosts = [host for host in self.snapshot.hosts.values() if not host.burst]
        return self._places_on(hosts, service, index)

    def _places_on(self, hosts, service, index):
        return [
            Instance(service.key, index, host.name, devices, stores)
            for host in hosts
            if self._within_quota(service, index)
            if all(self._host_results(service, host).values())
            for devices in self._device_choices(service, host)
            for stores in self._store_choices(service, index, host)
        ]

    def _host_results(self, service, host):
        pool = self.snapshot.pool(host.pool)
        here = [self.snapshot.services[i.service] for i in self.instances if i.host == host.name]
        own = sum(other.key == service.key for other in here)
        return {
            "scope": self._in_scope(service, host),
            "grant": self._granted(service, pools=host.pool, hosts=host.name),
            "requires": self._meets(service.requires, self._labels(host)),
            "cpu": self._has_room("cpu", host, service, here),
            "memory": self._has_room("memory", host, service, here),
            "size": all(self._size_allowed(service, resource) for resource in ("cpu", "memory")),
            "ceiling": len(here) < pool.max_instances_per_host,
            "max_per_host": service.max_per_host is None or own < service.max_per_host,
            "separate": (service.strategy or pool.strategy) != "require-separate" or not own,
            "ports": not any(_share_a_port(service, other, host) for other in here),
            "network": not (_is_bridged(service) and "network" in host.faults),
            "address": self._has_address(service, host),
            "anti_affinity": self._keeps_apart(service, host),
            "affinity": self._joins_targets(service, host) and self._joins_owners(service, host),
            "spread": self._keeps_spread(service, host),
        }

    def _has_address(self, service, host):
        """Returns whether an address is free.

        It handles only a /24 range that holds every subnet.
        """
        network = ip_network(self.snapshot.settings.network_range)
        if not (host.network and _is_bridged(service)) or network.prefixlen < 24:
            return True
        singles = [ip_address(record.address) for record in self.snapshot.endpoints.values()]
        subnets = list(network.subnets(new_prefix=29))[4:]
        usable = sum(not any(single in subnet for single in singles) for subnet in subnets)
        held = Counter(
            (name, _bridge_group(self.snapshot.services[assignment.service]))
            for name, document in self.snapshot.host_assignments.items()
            for subnet in document.subnets or ()
            for assignment in document.assignments
            if assignment.serial == max(subnet.serials)
        )
        counts = Counter(
            (each.host, _bridge_group(self.snapshot.services[each.service]))
            for each in self.instances
            if self.snapshot.hosts[each.host].network
            if _is_bridged(self.snapshot.services[each.service])
        )
        counts[host.name, _bridge_group(service)] += 1
        return sum(max(held[key], (counts[key] + 4) // 5) for key in {*held, *counts}) <= usable

    def _in_scope(self, service, host):
        return (
            host.reachable
            and host.pool == service.pool
            and service.host in ("", host.name)
            and host.name in (service.hosts or [host.name])
            and service.task.runtime in host.runtimes
        )

    def _grant(self, service):
        return self.snapshot.grants.get(service.app, self.snapshot.grants.get("*"))

    def _granted(self, service, **names):
        """Returns whether the grant allows these names.

        The only glob that it handles is a final star.
        """
        lists = {kind: getattr(self._grant(service), kind, None) for kind in names}
        return all(
            any(p == names[kind] or (p[-1] == "*" and names[kind].startswith(p[:-1])) for p in own)
            for kind, own in lists.items()
            if own is not None
        )

    def _within_quota(self, service, index):
        slots, grant = {(i.service, i.index) for i in self.instances}, self._grant(service)
        if not grant or (service.key, index) in slots:
            return True
        others = (self.snapshot.services[key] for key, _ in slots)
        own = [service, *(other for other in others if other.app == service.app)]
        for resource in ("cpu", "memory", "instances"):
            sizes = [1 if resource == "instances" else self._size(each, resource) for each in own]
            limit = getattr(grant.quota, resource)
            if limit is not None and sizes[0] and sum(sizes) > limit:
                return False
        return True

    def _labels(self, host):
        return self.snapshot.pool(host.pool).labels | host.labels

    def _meets(self, text, labels):
        return not text or self.meanings[text](labels)

    def _size(self, service, resource):
        default = self.snapshot.pool(service.pool).default_size
        return getattr(service, resource) or getattr(default, resource)

    def _size_allowed(self, service, resource):
        pool, size = self.snapshot.pool(service.pool), self._size(service, resource)
        return (
            getattr(pool.min_size, resource) <= size <= (getattr(pool.max_size, resource) or size)
        )

    def _has_room(self, resource, host, service, here):
        ratio = getattr(self.snapshot.pool(host.pool), f"{resource}_overcommit")
        capacity = getattr(host, resource) * ratio - getattr(host, f"reserve_{resource}")
        return sum(self._size(each, resource) for each in [*here, service]) <= capacity

    def _device_choices(self, service, host):
        def free(device):
            here = (i for i in self.instances if i.host == host.name)
            return 1000 - sum(i.devices.get(device.id, 0) for i in here)

        per_request = []
        for request in service.task.devices:
            suitable = [
                device
                for device in host.devices
                if device.kind == request.kind
                and (not request.models or device.model in request.models)
            ]
            devices = [
                (device.id, request.share) for device in suitable if free(device) >= request.share
            ]
            count = len(suitable) if request.every and suitable else request.count
            per_request.append(combinations(devices, count))
        return [dict(sum(choice, ())) for choice in product(*per_request)]

    def _store_choices(self, service, index, host):
        volumes = [volume for volume in service.task.volumes if volume.size]
        stores = self.snapshot.datastores.values()
        available = [store for store in stores if self._meets(store.hosts, self._labels(host))]
        available = [store for store in available if self._granted(service, datastores=store.name)]
        return [
            {volume.source: store.name for volume, store in zip(volumes, choice, strict=True)}
            for choice in product(available, repeat=len(volumes))
            if self._disks_fit(service, index, host, zip(volumes, choice, strict=True))
        ]

    def _disks_fit(self, service, index, host, pairs):
        taken = {}
        for volume, store in pairs:
            if known := self.disks.get((service.key, index, volume.source)):
                if known[0] != store.name or not (store.shared or known[1] == host.name):
                    return False
                continue
            taken[store.name] = taken.get(store.name, self._used(store, host)) + volume.size
            if taken[store.name] > store.size or not self._meets(volume.requires, store.labels):
                return False
        return True

    def _used(self, store, host):
        return sum(
            volume.size
            for (key, _, name), (on, at) in self.disks.items()
            if on == store.name and (store.shared or at == host.name)
            for volume in self.snapshot.services[key].task.volumes
            if volume.source == name
        )

    def _domain(self, host, per):
        return host.name if per == "host" else self._labels(host).get(per)

    def _hosts_of(self, keys):
        live = (i for i in self.instances if not self.snapshot.is_lost(i.host))
        return [self.snapshot.hosts[i.host] for i in live if i.service in keys]

    def _domains(self, keys, per):
        return {self._domain(host, per) for host in self._hosts_of(keys)} - {None}

    def _terms(self, kind):
        """Returns each hard term as its owner, its targets and its domain."""
        services = self.snapshot.services.values()
        return [
            (o.key, {s.key for s in services if s.name == t.service or t.tag in s.tags}, t.per)
            for o in services
            for t in getattr(o, kind)
            if not t.soft
        ]

    def _keeps_apart(self, service, host):
        return not any(
            service.key in one and self._domain(host, per) in {None, *self._domains(other, per)}
            for owner, targets, per in self._terms("anti_affinity")
            for one, other in (({owner}, targets), (targets, {owner}))
        )

    def _joins_targets(self, service, host):
        terms = self._terms("affinity")
        for owner, targets, per in terms:
            if owner != service.key:
                continue
            domain, wanted = self._domain(host, per), self._domains(targets, per)
            mutual = any(other in targets and owner in theirs for other, theirs, _ in terms)
            if not wanted and mutual:
                wanted = self._domains({owner}, per) or {domain}
            if domain is None or domain not in wanted:
                return False
        return True

    def _joins_owners(self, service, host):
        for owner, targets, per in self._terms("affinity"):
            alone = self._domains({owner}, per) - self._domains(targets, per)
            is_elsewhere = service.key in targets and alone and self._domain(host, per) not in alone
            if is_elsewhere and any(self._domain(h, per) in alone for h in self._open_to(service)):
                return False
        return True

    def _open_to(self, service):
        return [
            host
            for host in self.snapshot.hosts.values()
            if self._in_scope(service, replace(host, unreachable_since=None))
            and self._granted(service, pools=host.pool, hosts=host.name)
            and self._meets(service.requires, self._labels(host))
            and (service.burst or not host.burst)
            and self._keeps_apart(service, host)
            and self._joins_targets(service, host)
        ]

    def _keeps_spread(self, service, host):
        usable = [
            each
            for each in self.snapshot.hosts.values()
            if self._in_scope(service, each)
            and self._granted(service, pools=each.pool, hosts=each.name)
            and not each.burst
            and self._meets(service.requires, self._labels(each))
        ]
        for depth, level in enumerate(service.spread, 1):
            if level.max_skew is None:
                continue

            def group(each, levels=service.spread[:depth]):
                return tuple(self._domain(each, level.label) for level in levels)

            own, taken = group(host), [group(home) for home in self._hosts_of({service.key})]
            if own[-1] is None:
                return False
            siblings = [g for g in map(group, usable) if g[:-1] == own[:-1] and g[-1] is not None]
            if any(taken.count(own) + 1 - taken.count(g) > level.max_skew for g in siblings):
                return False
        return True


def _is_bridged(service):
    return service.task.image and service.task.network_mode == "bridge"


def _bridge_group(service):
    names = frozenset(use.name for use in service.task.networks)
    return service.app, names, service.task.container.hostname and service.name


def _share_a_port(service, other, host):
    def ports(each):
        is_forwarded = host.network and _is_bridged(each)
        return [port for port in each.task.ports if not (port.ingress and is_forwarded)]

    return any(
        a.host_ip == b.host_ip or {a.host_ip, b.host_ip} & {"", "0.0.0.0", "::"}
        for a, b in product(ports(service), ports(other))
        if a.published and (a.published, a.protocol) == (b.published, b.protocol)
    )
