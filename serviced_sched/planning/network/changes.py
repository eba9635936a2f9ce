"""An app whose services change networks keeps working while its containers are replaced.

Until an old container is replaced, its bridge also joins the app's own networks that its service
has moved to. That opens them to its neighbours on the bridge too. So there is one rule: a group's
bridges join a network only if every service in the group shares a network, in the old definitions
or in the new ones, with every service that it would meet there.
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
    def __init__(
        self, snapshot: Snapshot, assignments_of: Callable[[str], Iterable[Assignment]]
    ) -> None:
        self._snapshot, self._assignments_of = snapshot, assignments_of
        self._members: dict[str, dict[Group, set[str]]] = {}  # by app: each group's services
        self._open: dict[str, dict[Group, set[str]]] = {}  # by app: what each group may join

    def notice(self, key: str) -> None:
        """Told of a changed service, which may also have joined another app's network."""
        self._keys[split_key(key)[0]].add(key)
        self.forget()

    def forget(self) -> None:
        self._members.clear()
        self._open.clear()

    def wanted_by(self, group: Group, assignments: Iterable[Assignment]) -> set[str]:
        """The networks to which the services of these copies have moved."""
        wanted: set[str] = set()
        for assignment in assignments:
            service = self._snapshot.services.get(assignment.service)
            if service and service.revision != assignment.revision:
                wanted |= _own_networks(service)
        return wanted.difference(group.networks)

    def open_to(self, group: Group, keys: Collection[str]) -> set[str]:
        """The networks that a bridge of this group may join, if it holds these services."""
        if not self._groups(group.app).get(group, set()).issuperset(keys):
            return set()  # nothing is known of a service that cannot be read
        if group.app not in self._open:
            self._open[group.app] = self._decide(group.app)
        return self._open[group.app].get(group, set())

    def reaches(self, service: Service) -> list[set[str]]:
        """For each kind of container that it has or will have, the networks that it is sure of."""
        return [
            {*group.networks, *(_own_networks(service) & self.open_to(group, keys))}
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
                assignments = {
                    assignment.revision: assignment
                    for assignment in self._assignments_of(service.key)
                }
                tasks = [self._snapshot.task_of(assignment) for assignment in assignments.values()]
                tasks += [] if service.state == "removed" else [service.task]
                for task in tasks:
                    if task and task.needs_address:
                        members[task.group(app, service.name)].add(service.key)
        return self._members[app]

    def _decide(self, app: str) -> dict[Group, set[str]]:
        groups, services = self._groups(app), self._snapshot.services
        present: dict[str, set[str]] = defaultdict(set)  # services, by network
        for group, keys in groups.items():
            for network in group.networks:
                present[network] |= keys
        opened: dict[Group, set[str]] = defaultdict(set)
        closed = self._with_guests(app)
        for group in sorted(groups, key=lambda each: (each.networks, each.service, each.internal)):
            keys = groups[group]
            moved = [services[k] for k in keys if _networks(services[k]) != set(group.networks)]
            if not moved:
                continue
            may_meet = self._meeting_rule(max(self._left_at(each, group) for each in moved))
            wanted = {network for each in moved for network in _own_networks(each)}
            for network in wanted.difference(group.networks, closed):
                if all(may_meet(*pair) for pair in product(keys, present[network])):
                    opened[group].add(network)
                    present[network] |= keys  # a later group would meet these there too
        return opened

    def _left_at(self, service: Service, group: Group) -> float:
        """When the change was applied that took the service off the group's networks."""
        left = service.applied
        for version in reversed(self._snapshot.versions(service)):
            if _networks(version) == set(group.networks):
                return left
            left = version.applied
        return service.applied  # the history is too short, so only the last change counts

    def _meeting_rule(self, changed_at: float) -> Callable[[str, str], bool]:
        @cache
        def networks(key: str) -> tuple[set[str], set[str]]:
            service = self._snapshot.services[key]
            earlier = [v for v in self._snapshot.versions(service) if v.applied < changed_at]
            return _networks(earlier[-1]) if earlier else set(), _networks(service)

        return lambda a, b: any(x & y for x, y in zip(networks(a), networks(b), strict=True))

    def _with_guests(self, app: str) -> set[str]:
        """The networks that other apps are on, or still have containers on."""
        others = (s for s in self._snapshot.services.values() if s.app != app)
        joined = {use.id(s.app) for s in others for use in s.task.networks if use.owner == app}
        documents = self._snapshot.host_assignments.values()
        groups = (subnet.group for document in documents for subnet in document.subnets or ())
        return joined.union(*(group.networks for group in groups if group.app != app))


def interruptions(after: Snapshot, changes: Sequence[tuple[Service, Service]]) -> Iterator[str]:
    """Warns of services that share a network before and after, but not throughout the rollout."""
    before = {old.key: _networks(old) for old, new in changes if _networks(old) != _networks(new)}
    if not before or after.format < NETWORK_FORMAT:
        return
    assignments: dict[str, list[Assignment]] = defaultdict(list)
    for assignment in after.assignments():
        assignments[assignment.service].append(assignment)
    reaches = cache(lambda key: rule.reaches(after.services[key]))
    rule = NetworkChanges(after, assignments.__getitem__)
    now = {key: _networks(s) for key, s in after.services.items() if s.state != "removed"}
    for key in sorted(before.keys() & now.keys()):
        parted = [
            other
            for other, networks in now.items()
            if (other not in before or other > key)  # each pair is named once
            and networks & now[key]
            and before.get(other, networks) & before[key]
            and not all(a & b for a, b in product(reaches(key), reaches(other)))
        ]
        if parted:
            names = format_list(sorted(parted), _MAX_NAMED)
            yield (
                f"{key} will lose connections with {names} during the rollout, because their old "
                "and new containers share no network; to avoid that, apply in two steps: add the "
                "new network, wait for the rollout, then drop the old one"
            )


def _networks(service: Service) -> set[str]:
    uses = service.task.network_uses if service.task.needs_address else ()
    return {use.id(service.app) for use in uses}


def _own_networks(service: Service) -> set[str]:
    uses = service.task.network_uses if service.task.needs_address else ()
    return {use.id(service.app) for use in uses if not (use.shared or use.owner)}
