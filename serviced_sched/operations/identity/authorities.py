"""Reads what the store says about the cluster's CAs and schedulers."""

from serviced_sched.model.errors import Blocked
from serviced_sched.model.identity import Authority, Directory, HostIdentity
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


def scheduler_identities(cache: StoreCache) -> list[HostIdentity]:
    """Returns them in the order in which they joined."""
    found = (each for each in cache.table(IDENTITIES).values() if each.role == "scheduler")
    return sorted(found, key=lambda each: (each.joined, each.name))


def scheduler_urls(cache: StoreCache) -> tuple[str, ...]:
    return tuple(dict.fromkeys(url for each in scheduler_identities(cache) for url in each.urls))


def directory_of(cache: StoreCache) -> Directory:
    """Returns what the stored directory should be."""
    authority, life = hosts_authority(cache), cache.snapshot.settings.certificate_life
    return Directory(authority.bundle, authority.signing, scheduler_urls(cache), life)
