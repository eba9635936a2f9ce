"""An app that moves from its default network to networks of its own keeps working meanwhile.

Its old containers are on the default network alone, and its new ones are not on it at all. So until
an old container is replaced, its bridge is also on the networks that its service has moved to. That
opens them to its neighbours on the bridge too. It is therefore done only for a network whose
services all came from the default network in that same change: the neighbours could reach those.
"""

from collections import defaultdict
from collections.abc import Iterable

from serviced_sched.model.assignment import Copy
from serviced_sched.model.network import DEFAULT_NETWORK, Group, NetworkUse
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key

_DEFAULT = NetworkUse(DEFAULT_NETWORK)


class NetworkChanges:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._declaring: dict[str, set[str]] = defaultdict(set)  # by app: services with `networks`
        self._open: dict[str, frozenset[str]] = {}  # by app
        for service in snapshot.services.values():
            if service.task.networks:
                self._declaring[service.app].add(service.key)

    def notice(self, app: str, key: str) -> bool:
        """Told of a changed service. Returns whether that may concern its app's bridges."""
        service, was_declaring = self._snapshot.services.get(key), app in self._declaring
        self._open.clear()  # it may have joined another app's network
        if service and service.task.networks:
            self._declaring[app].add(key)
        elif was_declaring:
            self._declaring[app].discard(key)
            if not self._declaring[app]:
                del self._declaring[app]
        return was_declaring or app in self._declaring

    def may_concern(self, group: Group) -> bool:
        return group.app in self._declaring and group.networks == (_DEFAULT.id(group.app),)

    def wanted_by(self, copies: Iterable[Copy]) -> set[str]:
        """The networks to which the services of these copies on a default network have moved."""
        services = filter(None, (self._snapshot.services.get(copy.service) for copy in copies))
        return {network for service in services for network in _own_networks(service)}

    def open_networks(self, app: str) -> frozenset[str]:
        """Those that the app's old containers may join."""
        if app not in self._open:
            members: dict[str, list[Service]] = defaultdict(list)
            for service in map(self._snapshot.services.__getitem__, self._declaring[app]):
                for network in _own_networks(service):
                    members[network].append(service)
            self._open[app] = frozenset(
                network
                for network, own in members.items()
                if len({service.applied for service in own}) == 1
                and all(self._was_on_default_alone(service) for service in own)
                and not self._has_guests(network)
            )
        return self._open[app]

    def _was_on_default_alone(self, service: Service) -> bool:
        """A new service counts too, or the old containers could not find it."""
        if service.version == 1:
            return True
        earlier = self._snapshot.history.get(version_key(service.key, service.version - 1))
        ids = [use.id(service.app) for use in earlier.task.network_uses] if earlier else []
        return ids == [_DEFAULT.id(service.app)]

    def _has_guests(self, network: str) -> bool:
        """Whether another app has joined it."""
        keys = (key for own in self._declaring.values() for key in own)
        services = map(self._snapshot.services.__getitem__, keys)
        return any(u.owner and u.id(s.app) == network for s in services for u in s.task.networks)


def _own_networks(service: Service) -> list[str]:
    uses = (use for use in service.task.networks if not (use.shared or use.owner))
    return [use.id(service.app) for use in uses if use.name != DEFAULT_NETWORK]
