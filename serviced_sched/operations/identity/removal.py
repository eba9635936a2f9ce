"""The part of `remove-host` that ends the access of a host that has joined."""

from serviced_sched.model.errors import Blocked
from serviced_sched.operations.identity.authorities import scheduler_identities
from serviced_sched.operations.identity.rotation import start_rotation
from serviced_sched.operations.operation import Change, ClusterView
from serviced_sched.store.records import AUTHORITIES, IDENTITIES, JOIN_TOKENS, TOKENS


def has_identity(cluster: ClusterView, name: str) -> bool:
    """Returns whether the host has an identity, even an unreadable one."""
    if not cluster.has_store:
        return False
    with cluster.cache.current(fresh=False) as cache:
        return IDENTITIES.key(name) in cache.versions


def can_be_locked_out(cluster: ClusterView, name: str) -> bool:
    """Returns whether deleting the host's identity keeps its agent from registering again."""
    if not has_identity(cluster, name):
        return False
    with cluster.cache.current(fresh=False) as cache:
        return name not in cache.agents or cache.agents[name].has_identity


def end_access(cluster: ClusterView, name: str) -> Change[list[str]]:
    """Returns the change that takes every credential from a host. Its answer is the warnings."""
    if not cluster.has_store:
        return Change([])
    with cluster.cache.current(fresh=False) as cache:
        tokens = [token.id for token in cache.table(JOIN_TOKENS).values() if token.host == name]
        deletions = list(map(JOIN_TOKENS.key, tokens))
        if IDENTITIES.key(name) in cache.versions:
            deletions.append(IDENTITIES.key(name))
        identity = cache.table(IDENTITIES).get(name)
        if not identity or identity.role != "scheduler":
            return Change([], deletions=deletions)
        if scheduler_identities(cache) == [identity]:
            raise Blocked(
                f"{name} is the last scheduler; add another first, with a token from "
                "`join-token --role scheduler`"
            )
        rotation = start_rotation(cache, cluster.keyring, cluster.now, removed=[identity.id])
        is_external = "zookeeper" not in cache.table(AUTHORITIES)
    passwords = ", and ZooKeeper's passwords" if is_external else ""
    warnings = [
        f"{name} held the CA's key, so a rotation has started; `ca status` follows it",
        *rotation.answer,
        f"if {name} may be in the wrong hands, also change the secrets, their key{passwords}",
    ]
    deletions += [TOKENS.key(identity.token_name), *rotation.deletions]
    return Change(warnings, rotation.records, rotation.events, deletions)
