"""Which network a name in a file stands for, given the networks that the cluster has.

Docker calls an app's own network APP_NETWORK, and another project joins it under that name. Apps
may be applied in either order, so whichever comes first decides which network that is:

- If the owner is first, an external use of the name joins the owner's network.
- If an external use is first, it is on a shared network, and the owner joins it there.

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
    """The services as they are to be stored."""
    usage = snapshot.usage()
    declared = [_on(s, (_declared(usage, s.app, u) for u in s.task.network_uses)) for s in services]
    if not any(use.external for service in declared for use in service.task.networks):
        return declared
    # An external use sees what these services declare now, and not what they declared before.
    usage = usage.copy()
    for service in declared:
        usage.revise(snapshot.services.get(service.key), None)
    fresh: dict[str, set[NetworkUser]] = defaultdict(set)
    for service in declared:
        for use in service.task.network_uses:
            name = use.docker_name(service.app)
            if not use.external:
                fresh[name].add(NetworkUser.of(use, service.app))
            elif stored := _stored_user(snapshot, service.key, name):
                fresh[name].add(stored)

    def resolved(service: Service, use: NetworkUse) -> NetworkUse:
        if not use.external:
            return use
        name = use.shared_name
        users = {*usage.users(name), *fresh[name]}
        return _external(use, users, _stored_user(snapshot, service.key, name))

    return [_on(s, (resolved(s, use) for use in s.task.network_uses)) for s in declared]


def _declared(usage: Usage, app: str, use: NetworkUse) -> NetworkUse:
    if use.shared_name:
        return use
    name = use.docker_name(app)
    owners = {user.owner for user in usage.users(name)}
    return replace(use, name=name, shared=True) if "" in owners and app not in owners else use


def _external(use: NetworkUse, users: set[NetworkUser], stored: NetworkUser | None) -> NetworkUse:
    """A service stays on the network that it is on. Otherwise a shared one comes first."""
    owner = stored.owner if stored else min((user.owner for user in users), default="")
    declarers = [user for user in users if user.owner == owner and not user.external]
    # When the declarer has been removed, the network must not open a way out.
    internal = any(user.internal for user in declarers or filter(None, [stored]))
    return replace(
        use,
        name=use.shared_name.removeprefix(f"{owner}_") if owner else use.shared_name,
        shared=not owner,
        owner=owner,
        internal=use.internal or internal,
    )


def _stored_user(snapshot: Snapshot, key: str, name: str) -> NetworkUser | None:
    service = snapshot.services.get(key)
    if service and service.state != "removed":
        for use in service.task.networks:
            if use.external and use.shared_name == name:
                return NetworkUser.of(use, service.app)
    return None


def _on(service: Service, uses: Iterable[NetworkUse]) -> Service:
    if (networks := tuple(uses)) == service.task.network_uses:
        return service
    task = replace(service.task, networks=distinct_uses(networks))
    return replace(service, task=task, revision=revision_of(task))


def internal_network_warnings(after: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warns of other apps' services that joined a network before these declared it internal."""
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
                "keep their way out of the cluster until their files are applied again"
            )
