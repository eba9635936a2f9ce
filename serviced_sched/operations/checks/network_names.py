"""Resolves the network names in a file to the networks that the cluster has.

Docker calls an app's own network APP_NETWORK, and another project joins it under that name. Apps
may be applied in either order, so the first app decides which network the name means:

- If the owner comes first, a service that uses the name as external joins the owner's network.
- If such a service comes first, it gets a shared network, and the owner joins that network.

Either way no other app's records change, and applying the same file again changes nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from serviced_sched.model.network import NetworkUse, distinct_uses
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import revision_of
from serviced_sched.model.usage import NetworkUser, Usage


def resolve_networks(snapshot: Snapshot, services: Sequence[Service]) -> list[Service]:
    """Returns the services with their network names resolved, ready to be stored."""
    usage = snapshot.usage()
    declared = [
        _with_networks(s, (_resolve_declared(usage, s.app, u) for u in s.task.network_uses))
        for s in services
    ]
    if not any(use.external for service in declared for use in service.task.networks):
        return declared
    # External names are resolved against what these services declare now, not what is stored.
    usage = usage.copy()
    for service in declared:
        usage.revise(snapshot.services.get(service.key), None)
    new_users: dict[str, set[NetworkUser]] = defaultdict(set)
    for service in declared:
        for use in service.task.network_uses:
            name = use.docker_name(service.app)
            if not use.external:
                new_users[name].add(NetworkUser.of(use, service.app))
            elif stored := _stored_external_user(snapshot, service.key, name):
                new_users[name].add(stored)

    def resolve(service: Service, use: NetworkUse) -> NetworkUse:
        if not use.external:
            return use
        name = use.shared_name
        users = {*usage.users(name), *new_users[name]}
        return _resolve_external(use, users, _stored_external_user(snapshot, service.key, name))

    return [_with_networks(s, (resolve(s, use) for use in s.task.network_uses)) for s in declared]


def internal_network_warnings(after: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warns about other apps' services that joined a network before it was declared internal."""
    uses = ((service.app, use) for service in services for use in service.task.networks)
    declared = {
        (use.docker_name(app), NetworkUser.of(use, app).owner)
        for app, use in uses
        if use.internal and not use.external
    }
    usage = after.usage() if declared else Usage()
    for name, owner in sorted(declared):
        if NetworkUser(owner, external=True, internal=False) in usage.users(name):
            yield (
                f"network {name} is internal, but services that joined it earlier as external "
                "can reach outside the cluster until their files are applied again"
            )


def _resolve_declared(usage: Usage, app: str, use: NetworkUse) -> NetworkUse:
    """Makes an app's own network a shared one, if other apps already use its name as shared."""
    if use.shared_name:
        return use
    name = use.docker_name(app)
    owners = {user.owner for user in usage.users(name)}
    return replace(use, name=name, shared=True) if "" in owners and app not in owners else use


def _resolve_external(
    use: NetworkUse, users: set[NetworkUser], stored: NetworkUser | None
) -> NetworkUse:
    """Chooses the network for an external name.

    A stored service stays on its current network. For others, a shared network is preferred to one
    that an app owns.
    """
    owner = stored.owner if stored else min((user.owner for user in users), default="")
    declarers = [user for user in users if user.owner == owner and not user.external]
    # An internal network must stay internal after the service that declared it is removed.
    internal = any(user.internal for user in declarers or filter(None, [stored]))
    return replace(
        use,
        name=use.shared_name.removeprefix(f"{owner}_") if owner else use.shared_name,
        shared=not owner,
        owner=owner,
        internal=use.internal or internal,
    )


def _stored_external_user(snapshot: Snapshot, key: str, name: str) -> NetworkUser | None:
    service = snapshot.services.get(key)
    if service and service.state != "removed":
        for use in service.task.networks:
            if use.external and use.shared_name == name:
                return NetworkUser.of(use, service.app)
    return None


def _with_networks(service: Service, uses: Iterable[NetworkUse]) -> Service:
    if (networks := tuple(uses)) == service.task.network_uses:
        return service
    task = replace(service.task, networks=distinct_uses(networks))
    return replace(service, task=task, revision=revision_of(task))
