"""Keeps an app connected while its services move to other networks.

Until an old container is replaced, its bridge also joins the networks of the same app that its
service has moved to. That opens those networks to the other containers on the bridge too. So a
group's bridges join a network only if every service in the group shares a network, in the old
definitions or in the new ones, with every service that it would meet there.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FORMAT, Group
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list

_MAX_NAMED = 5


class NetworkChanges:
    """Decides which extra networks each bridge may join."""

    def __init__(
        self, snapshot: Snapshot, assignments_of: Callable[[str], Iterable[Assignment]]
    ) -> None:
        self._snapshot, self._assignments_of = snapshot, assignments_of
        # This holds the services in each group, by app.
        self._members: dict[str, dict[Group, set[str]]] = {}
        # This holds the networks that each group may join, by app.
        self._allowed: dict[str, dict[Group, set[str]]] = {}

    def notice_service(self, key: str) -> None:
        """Notes a changed service.

        The cache is cleared for all apps, since the service may have joined another app's network.
        """
        self._keys[split_key(key)[0]].add(key)
        self.clear_cache()

    def clear_cache(self) -> None:
        self._members.clear()
        self._allowed.clear()

    def wanted_networks(self, group: Group, assignments: Iterable[Assignment]) -> set[str]:
        """Returns the networks to which the services of these assignments have moved."""
        wanted: set[str] = set()
        for assignment in assignments:
            service = self._snapshot.services.get(assignment.service)
            if service and service.revision != assignment.revision:
                wanted |= _private_networks(service)
        return wanted.difference(group.networks)

    def allowed_networks(self, group: Group, keys: Collection[str]) -> set[str]:
        """Returns the networks that a bridge of this group may join, if it holds these services."""
        if not self._groups(group.app).get(group, set()).issuperset(keys):
            return set()  # Nothing is known about a service that cannot be read.
        if group.app not in self._allowed:
            self._allowed[group.app] = self._find_allowed(group.app)
        return self._allowed[group.app].get(group, set())

    def reachable_networks(self, service: Service) -> list[set[str]]:
        """Returns the networks that the service's containers can reach for certain.

        There is one set for each group in which it has containers, or will have them.
        """
        return [
            {*group.networks, *(_private_networks(service) & self.allowed_networks(group, keys))}
            for group, keys in self._groups(service.app).items()
            if service.key in keys
        ]

    @cached_property
    def _keys(self) -> dict[str, set[str]]:
        keys: dict[str, set[str]] = defaultdict(set)
        for key, service in self._snapshot.services.items():
            keys[service.app].add(key)
        return keys

    def _groups(self, app: str) -> dict[Group, set[str]]:
        if app not in self._members:
            members = self._members[app] = defaultdict(set)
            for service in filter(None, map(self._snapshot.services.get, self._keys[app])):
                assignments = {each.revision: each for each in self._assignments_of(service.key)}
                tasks = [self._snapshot.task_of(assignment) for assignment in assignments.values()]
                tasks += [] if service.state == "removed" else [service.task]
                for task in tasks:
                    if task and task.needs_address:
                        members[task.group(app, service.name)].add(service.key)
        return self._members[app]

    def _find_allowed(self, app: str) -> dict[Group, set[str]]:
        groups, services = self._groups(app), self._snapshot.services
        # This holds the services on each network.
        present: dict[str, set[str]] = defaultdict(set)
        for group, keys in groups.items():
            for network in group.networks:
                present[network] |= keys
        opened: dict[Group, set[str]] = defaultdict(set)
        closed = self._networks_used_by_other_apps(app)
        for group in sorted(groups, key=lambda each: (each.networks, each.service, each.internal)):
            keys = groups[group]
            moved = [services[k] for k in keys if _networks(services[k]) != set(group.networks)]
            if not moved:
                continue
            may_meet = self._make_sharing_test(max(self._left_at(each, group) for each in moved))
            wanted = {network for each in moved for network in _private_networks(each)}
            for network in wanted.difference(group.networks, closed):
                if all(may_meet(*pair) for pair in product(keys, present[network])):
                    opened[group].add(network)
                    # A later group would meet these services there too.
                    present[network] |= keys
        return opened

    def _left_at(self, service: Service, group: Group) -> float:
        """Returns when the change was applied that took the service off the group's networks."""
        left = service.applied
        for version in reversed(self._snapshot.versions(service)):
            if _networks(version) == set(group.networks):
                return left
            left = version.applied
        return service.applied  # The history is too short, so only the last change counts.

    def _make_sharing_test(self, changed_at: float) -> Callable[[str, str], bool]:
        """Returns a test of whether two services share a network, before `changed_at` or now."""

        @cache
        def networks(key: str) -> tuple[set[str], set[str]]:
            service = self._snapshot.services[key]
            earlier = [v for v in self._snapshot.versions(service) if v.applied < changed_at]
            return _networks(earlier[-1]) if earlier else set(), _networks(service)

        return lambda a, b: any(x & y for x, y in zip(networks(a), networks(b), strict=True))

    def _networks_used_by_other_apps(self, app: str) -> set[str]:
        """Returns the networks that other apps are on, or still have containers on."""
        others = (s for s in self._snapshot.services.values() if s.app != app)
        joined = {use.id(s.app) for s in others for use in s.task.networks if use.owner == app}
        documents = self._snapshot.host_assignments.values()
        groups = (subnet.group for document in documents for subnet in document.subnets or ())
        return joined.union(*(group.networks for group in groups if group.app != app))


def connection_loss_warnings(
    after: Snapshot, changes: Sequence[tuple[Service, Service]]
) -> Iterator[str]:
    """Yields a warning for services that will lose contact with each other during a rollout.

    They share a network before and after the rollout, but not all through it.
    """
    before = {old.key: _networks(old) for old, new in changes if _networks(old) != _networks(new)}
    if not before or after.format < NETWORK_FORMAT:
        return
    assignments: dict[str, list[Assignment]] = defaultdict(list)
    for assignment in after.assignments():
        assignments[assignment.service].append(assignment)
    reachable = cache(lambda key: network_changes.reachable_networks(after.services[key]))
    network_changes = NetworkChanges(after, assignments.__getitem__)
    current = {key: _networks(s) for key, s in after.services.items() if s.state != "removed"}
    for key in sorted(before.keys() & current.keys()):
        cut_off = [
            other
            for other, networks in current.items()
            if (other not in before or other > key)  # Each pair is named once.
            and networks & current[key]
            and before.get(other, networks) & before[key]
            and not all(a & b for a, b in product(reachable(key), reachable(other)))
        ]
        if cut_off:
            names = format_list(sorted(cut_off), _MAX_NAMED)
            yield (
                f"{key} will lose connections with {names} during the rollout, because their old "
                "and new containers share no network; to avoid that, apply in two steps: add the "
                "new network, wait for the rollout, then drop the old one"
            )


def _networks(service: Service) -> set[str]:
    uses = service.task.network_uses if service.task.needs_address else ()
    return {use.id(service.app) for use in uses}


def _private_networks(service: Service) -> set[str]:
    uses = service.task.network_uses if service.task.needs_address else ()
    return {use.id(service.app) for use in uses if not (use.shared or use.owner)}
