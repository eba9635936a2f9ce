"""The operations that show and replace the cluster's CAs. The leader takes the later steps."""

from collections.abc import Collection

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority, HostIdentity, Trust, holds_up_rotation
from serviced_sched.model.units import counted, format_list
from serviced_sched.operations.identity.authorities import (
    check_can_sign,
    check_schedulers_share_key,
    hosts_authority,
)
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.security.certificates import new_ca
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.records import AUTHORITIES, IDENTITIES, JOIN_TOKENS

_BACKUP_ADVICE = "take a new backup once the rotation has ended; earlier ones hold only the old CA"


class RotateRequest(CommandRequest, frozen=True):
    force: bool = False  # go on without the hosts that are away


@query("viewer")
def ca_status(cluster: ClusterView, _request: None) -> api.CAStatus:
    with cluster.cache.current() as cache:
        signing = hosts_authority(cache).signing
        rows = [_authority_row(cache, each, cluster.now) for each in _authorities(cache)]
        return {
            "certificate": hosts_authority(cache).bundle,
            "rotating": any(row["step"] for row in rows),
            "authorities": rows,
            "hosts": [
                {
                    "name": name,
                    "role": each.role,
                    "expires": each.expires,
                    "expired": cluster.now > each.expires,
                    "current": each.trust.issuer == signing,
                    "live": name in cache.agents,
                }
                for name, each in sorted(cache.table(IDENTITIES).items())
            ],
        }


@command("admin")
def rotate_ca(cluster: ClusterView, request: RotateRequest) -> Change[api.RotationResult]:
    """Starts a rotation. During one it starts no other, and can only stop the wait for hosts."""
    cache, now, hosts = cluster.cache, cluster.now, hosts_authority(cluster.cache)
    warnings = _warn_of_absent_hosts(cache, now) if request.force else []
    if not any(each.is_rotating for each in _authorities(cache)):
        change = start_rotation(cache, cluster.keyring, now, skips_absent=request.force)
        result: api.RotationResult = {"started": True, "warnings": warnings + change.answer}
        return Change(result, change.records, change.events, change.deletions)
    result = {"started": False, "warnings": [*warnings, _BACKUP_ADVICE]}
    if not (request.force and hosts.is_rotating) or hosts.skips_absent:
        return Change(result)
    event = Event(now, "ca", "the rotation no longer waits for hosts that are away")
    return Change(result, [replace(hosts, skips_absent=True)], [event])


def start_rotation(
    cache: StoreCache,
    keyring: Keyring,
    now: float,
    *,
    skips_absent: bool = False,
    removed: Collection[HostIdentity] = (),
) -> Change[list[str]]:
    """Adds a new CA to each authority. Its answer is the warnings for the operator.

    `removed` holds the schedulers that the same change removes.
    """
    check_schedulers_share_key(cache, keyring, [each.name for each in removed])
    authorities = []
    for old in _authorities(cache):
        check_can_sign(keyring, old)
        # A CA that has signed nothing yet is dropped, and the others are still in use.
        in_use = old.cas[: old.ids.index(old.signing) + 1]
        cas = (*in_use, new_ca(old.purpose, keyring, now, old.signer))
        new = replace(old, cas=cas, rotations=old.rotations + 1)
        if old.purpose == "hosts":
            new = replace(new, skips_absent=skips_absent or old.skips_absent)
            new = new.with_removed({each.id: now for each in removed})
        authorities.append(new)
    # Whoever has the old CA's key could pass for a scheduler to a host with one of these tokens.
    tokens = cache.table(JOIN_TOKENS)
    warnings = [_BACKUP_ADVICE]
    if valid := sum(now < token.expires for token in tokens.values()):
        warnings.append(f"a rotation revokes {counted(valid, 'join token')} of the old CA")
    event = Event(now, "ca", "a rotation has started")
    return Change(warnings, authorities, [event], [JOIN_TOKENS.key(name) for name in tokens])


def holders_of(cache: StoreCache, authority: Authority, now: float) -> dict[str, Trust]:
    """Returns what is used by each host that the authority's rotation must wait for."""
    if authority.purpose == "zookeeper":
        ensemble = cache.ensemble
        if not ensemble:  # The members have not reported yet, as after a restore.
            return {"ZooKeeper": Trust()}
        return {member.host: member.trust for member in ensemble.members}
    return dict.fromkeys(cache.unreadable_names(IDENTITIES) & cache.agents.keys(), Trust()) | {
        name: each.trust
        for name, each in cache.table(IDENTITIES).items()
        # A host whose certificate has expired must join again in any case.
        if name in cache.agents or not (authority.skips_absent or now > each.expires)
    }


def _authorities(cache: StoreCache) -> list[Authority]:
    return [authority for _, authority in sorted(cache.table(AUTHORITIES).items())]


def _authority_row(cache: StoreCache, authority: Authority, now: float) -> api.AuthorityRow:
    holders = holders_of(cache, authority, now)
    step: api.RotationStep | None
    if authority.is_rotating:
        step = "renew" if authority.signing == authority.ids[-1] else "trust"
        awaited = [name for name, trust in holders.items() if holds_up_rotation(authority, trust)]
    else:  # An agent that is away drops the old CA when it returns.
        awaited = [
            name
            for name, trust in holders.items()
            if name in cache.agents and set(trust.trusted) > set(authority.ids)
        ]
        step = "drop" if awaited else None
    return {
        "purpose": authority.purpose,
        "signing": authority.signing,
        "trusted": list(authority.ids),
        "step": step,
        "waiting_for": sorted(awaited),
    }


def _warn_of_absent_hosts(cache: StoreCache, now: float) -> list[str]:
    absent = sorted(
        name
        for name, each in cache.table(IDENTITIES).items()
        if name not in cache.agents and each.role == "worker" and now <= each.expires
    )
    if not absent:
        return []
    return [
        f"workers that stay away until the rotation ends must join again: {format_list(absent)}"
    ]
