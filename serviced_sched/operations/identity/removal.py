"""The part of `remove-host` that ends the access of a host that has joined."""

from msgspec.structs import replace

from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.errors import Blocked
from serviced_sched.model.identity import HostIdentity
from serviced_sched.model.units import counted
from serviced_sched.operations.identity.authorities import (
    directory_of,
    manages_zookeeper,
    scheduler_identities,
)
from serviced_sched.operations.identity.rotation import start_rotation
from serviced_sched.operations.operation import Change, ClusterView
from serviced_sched.planning.ensemble import next_voters, wanted_members, why_not_removable
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.records import (
    AUTHORITIES,
    IDENTITIES,
    JOIN_TOKENS,
    PEERS,
    TOKENS,
)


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
        identity = cache.table(IDENTITIES).get(name)
        if identity and identity.role == "scheduler":
            change = _remove_scheduler(cluster, cache, identity)
        else:
            change = _remove_worker(cluster, cache, name, identity)
        if IDENTITIES.key(name) in cache.versions:
            # In a restored store, the leader keeps the peers of the hosts that it does not know.
            kinds = (IDENTITIES, PEERS) if cache.snapshot.restored else (IDENTITIES,)
            change.deletions = [*change.deletions, *(kind.key(name) for kind in kinds)]
    return change


def _remove_worker(
    cluster: ClusterView, cache: StoreCache, name: str, identity: HostIdentity | None
) -> Change[list[str]]:
    """Also revokes the join token that the host still has, and any that was made for its name."""
    used, authority = identity and identity.join_token, cache.table(AUTHORITIES).get("hosts")
    tokens = [t for t in cache.table(JOIN_TOKENS).values() if t.host == name or t.id == used]
    warnings = [
        f"join token {token.id} is revoked too, as {name} could join again with it"
        for token in tokens
        if cluster.now < token.expires
    ]
    records = [authority.with_removed({identity.id: cluster.now})] if authority and identity else []
    return Change(warnings, records, [], [JOIN_TOKENS.key(token.id) for token in tokens])


def _remove_scheduler(
    cluster: ClusterView, cache: StoreCache, identity: HostIdentity
) -> Change[list[str]]:
    name, schedulers = identity.name, [each.name for each in scheduler_identities(cache)]
    if schedulers == [name]:
        raise Blocked(
            f"{name} is the last scheduler; add another first, with a token from "
            "`join-token --role scheduler`"
        )
    ensemble = cache.ensemble
    if ensemble and cache.snapshot.restored and any(m.host == name for m in ensemble.members):
        raise Blocked(  # Until then, a missing identity may only mean that the store has lost it.
            f"ZooKeeper keeps all its members while the store counts as restored; run "
            f"`brake release`, and then remove {name}"
        )
    if ensemble and (problem := why_not_removable(ensemble, schedulers, name)):
        raise Blocked(problem)
    rotation = start_rotation(cache, cluster.keyring, cluster.now, removed=[identity])
    passwords = "" if manages_zookeeper(cache) else "ZooKeeper's passwords, "
    warnings = [
        *(_warn_of_weaker_ensemble(ensemble, set(schedulers) - {name}) if ensemble else ()),
        f"{name} held the CA's key, so a rotation has started; `ca status` follows it",
        *rotation.answer,
        f"{name} still has the secrets' key. If it may be in the wrong hands, change {passwords}"
        "that key and the secrets, and then run `ca rotate` again",
    ]
    return Change(
        warnings,
        [*rotation.records, directory_of(cache, without=[name])],
        rotation.events,
        [TOKENS.key(identity.token_name), *rotation.deletions],
    )


def _warn_of_weaker_ensemble(before: Ensemble, schedulers: set[str]) -> list[str]:
    after = replace(before, voters=next_voters(before, wanted_members(before, schedulers)))
    if (survived := after.failures_survived) >= before.failures_survived:
        return []
    failures = f"only {counted(survived, 'failure')}" if survived else "no failure"
    return [f"ZooKeeper then survives {failures}; join another scheduler"]
