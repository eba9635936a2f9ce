"""Reads what the store says about the cluster's CAs and schedulers."""

from collections.abc import Collection

from serviced_sched.model.errors import Blocked
from serviced_sched.model.identity import Authority, Directory, HostIdentity
from serviced_sched.model.units import format_list
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.records import AUTHORITIES, IDENTITIES


def hosts_authority(cache: StoreCache) -> Authority:
    if authority := cache.table(AUTHORITIES).get("hosts"):
        return authority
    if problem := cache.corrupt.get(AUTHORITIES.key("hosts")):
        raise Blocked(f"the cluster's CA is unreadable: {problem}")
    raise Blocked("this cluster has no CA; run `serviced-sched bootstrap` on a scheduler first")


def check_can_sign(keyring: Keyring, authority: Authority) -> None:
    if missing := sorted({ca.key.key_id for ca in authority.cas} - keyring.ids):
        raise Blocked(
            f"the cluster's CA is encrypted with key {', '.join(missing)}, which {keyring.agent} "
            "lacks; give it the other schedulers' --secret-key-file"
        )


def check_schedulers_share_key(
    cache: StoreCache, keyring: Keyring, without: Collection[str] = ()
) -> None:
    """Raises Blocked if another scheduler could not decrypt what this agent encrypts."""
    lacking = [
        each.name
        for each in scheduler_identities(cache, without)
        if each.name != keyring.agent
        and each.secret_key_ids
        and keyring.sealing_id not in each.secret_key_ids
    ]
    if lacking:
        raise Blocked(
            f"{keyring.agent} encrypts with key {keyring.sealing_id}, which is missing on "
            f"{format_list(lacking)}; add it to the file NAME.identity/secret-key in the data "
            "folder there, and restart the agent"
        )


def scheduler_identities(cache: StoreCache, without: Collection[str] = ()) -> list[HostIdentity]:
    """Returns them in the order in which they joined. `without` names any that are leaving."""
    identities = cache.table(IDENTITIES).values()
    found = (each for each in identities if each.role == "scheduler" and each.name not in without)
    return sorted(found, key=lambda each: (each.joined, each.name))


def manages_zookeeper(cache: StoreCache) -> bool:
    return "zookeeper" in cache.table(AUTHORITIES)


def directory_of(cache: StoreCache, without: Collection[str] = ()) -> Directory:
    """Returns what the stored directory should be."""
    authority, schedulers = hosts_authority(cache), scheduler_identities(cache, without)
    return Directory(
        authority.bundle,
        authority.signing,
        tuple(dict.fromkeys(url for each in schedulers for url in each.urls)),
        cache.snapshot.settings.certificate_life,
        tuple(each.id for each in schedulers) if manages_zookeeper(cache) else (),
    )
