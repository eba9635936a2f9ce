"""Decides whether a host may join, and renews its certificate.

These are no operations, because the caller has no API token. They run inside a `Committer`.
"""

import hmac
import re
import secrets
from collections.abc import Iterable, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from msgspec.structs import replace

from serviced_sched.model.access import Token
from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import (
    BadInput,
    Blocked,
    Denied,
    Forbidden,
    NameHeld,
    Problem,
    parsed_field,
)
from serviced_sched.model.events import Event
from serviced_sched.model.identity import (
    HostIdentity,
    JoinToken,
    Trust,
    is_reserved_name,
    not_a_member,
)
from serviced_sched.model.joining import JoinAnswer, JoinRequest, Renewal, RenewalRequest
from serviced_sched.model.names import DEFAULT_POOL, check_host_name, check_name, is_host_address
from serviced_sched.operations.identity.authorities import (
    check_can_sign,
    directory_of,
    hosts_authority,
    scheduler_identities,
)
from serviced_sched.operations.operation import Change
from serviced_sched.security import certificates, tokens
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.transactions import Record

_RENEWALS_PER_SECOND = 25
_URL = re.compile(r"https://(?:[\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\])(?::\d{1,5})?", re.ASCII)


def check_join_token(token: JoinToken | None, secret: str, now: float) -> JoinToken:
    is_known = token and hmac.compare_digest(tokens.digest(secret), token.sha256)
    if not token or not is_known or now >= token.expires:
        raise Denied(
            "the join token has expired or been revoked; "
            "run `serviced-sched join-token` on a scheduler to make another"
        )
    return token


def admit(
    cache: StoreCache, keyring: Keyring, request: JoinRequest, local_address: str, now: float
) -> Change[JoinAnswer]:
    """Gives a host its identity. `local_address` is the caller's, if it is on this machine."""
    stored_token = cache.table(records.JOIN_TOKENS).get(request.token_id)
    token = check_join_token(stored_token, request.secret, now)
    name = parsed_field("name", check_host_name, request.name)
    check_addresses(request.addresses, request.urls)
    if request.cluster and cache.cluster and request.cluster != cache.cluster.id:
        raise Blocked(
            f"this host belongs to cluster {request.cluster}, and the token is for cluster "
            f"{cache.cluster.id}; run `serviced-sched leave` first"
        )
    keys, old = _proven_keys(request), _identities(cache).get(name)
    is_same_host = old is not None and not set(keys).isdisjoint(old.keys)
    _check_name_is_free(cache, token, request, is_same_host)

    is_scheduler = token.role == "scheduler"
    keeps_identity = is_same_host and old and old.role == token.role
    identity = replace(
        old if old and keeps_identity else new_identity(name, token.role, now),
        addresses=request.addresses,
        urls=request.urls if is_scheduler else (),
        pool=_choose_pool(cache, token, request),
        join_token=token.id,
        secret_key_ids=tuple(sorted(keyring.ids)) if is_scheduler else (),
    )
    identity, certificate = _issue(cache, keyring, identity, request.request, local_address, now)
    authority = hosts_authority(cache)
    expires = certificates.holder_of(certificate).expires
    trust = Trust(authority.signing, authority.ids)
    identity = replace(identity, keys=keys, expires=expires, trust=trust)

    stored: list[Record] = [identity]
    deletions, admin_token = [], ""
    if is_scheduler:
        admin_token = tokens.new_secret(identity.token_name)
        stored.append(Token(tokens.digest(admin_token), identity.token_name, created=now))
    if old and old.id != identity.id:
        stored.append(authority.with_removed({old.id: now}))
        deletions.append(records.TOKENS.key(old.token_name))
    earlier = cache.table(records.JOIN_TOKENS).get(old.join_token) if old else None
    if earlier and earlier.host and earlier != token:  # Otherwise it would count as unused again.
        deletions.append(records.JOIN_TOKENS.key(earlier.id))
    directory = directory_of(cache)
    urls = tuple(dict.fromkeys((*directory.schedulers, *identity.urls)))
    answer = JoinAnswer(
        token.role, identity.pool, certificate, replace(directory, schedulers=urls), admin_token
    )
    how = "joined again" if is_same_host else "replaced its namesake" if old else "joined"
    event = Event(now, "join", f"{how} as a {token.role}, with join token {token.id}", host=name)
    return Change(answer, stored, [event], deletions)


def renew(
    cache: StoreCache,
    keyring: Keyring,
    holder: certificates.Holder,
    request: RenewalRequest,
    local_address: str,
    now: float,
) -> Change[Renewal]:
    """Records what a host is using, and gives it a new certificate if it asks for one.

    A new certificate counts only once the host has shown it, since this answer may be lost.
    """
    old = _identities(cache).get(holder.name)
    if not old or old.id != holder.identity:
        raise Forbidden(not_a_member(holder.name))
    identity, certificate = as_held(old, holder, request.trusted), ""
    if request.request:
        identity, certificate = _issue(
            cache, keyring, identity, request.request, local_address, now
        )
        new_key = certificates.requested_key_id(request.request)
        identity = replace(identity, keys=(holder.key, new_key))
    spread = len(_identities(cache)) / _RENEWALS_PER_SECOND
    renewal = Renewal(directory_of(cache), certificate, spread)
    return Change(renewal, [identity] if identity != old else [])


def as_held(
    identity: HostIdentity, holder: certificates.Holder, trusted: tuple[str, ...]
) -> HostIdentity:
    """Returns the record of a host that is using this certificate, and trusts these CAs."""
    trust = Trust(holder.issuer, trusted)
    return replace(identity, keys=(holder.key,), expires=holder.expires, trust=trust)


def new_identity(name: str, role: Role, now: float) -> HostIdentity:
    receipt_key = secrets.token_hex(16)
    return HostIdentity(name, secrets.token_hex(8), role, joined=now, receipt_key=receipt_key)


def check_addresses(addresses: Iterable[str], urls: Iterable[str]) -> None:
    for address in addresses:
        if not is_host_address(address) or is_reserved_name(address):
            why = "cannot be in a host's certificate; give one of its IP addresses or DNS names"
            raise BadInput(Problem(f"{address!r} {why}", "address"))
    for url in urls:
        if not _URL.fullmatch(url) or not is_host_address(_host_of(url)):
            raise BadInput(Problem(f"{url!r} is not like https://10.0.0.5:4980", "url"))


def worker_addresses(
    asked: Sequence[str], schedulers: Iterable[HostIdentity], local_address: str
) -> tuple[str, ...]:
    """Leaves out the schedulers' addresses, so that a worker cannot pass for one of them.

    A worker on a scheduler's machine may have the address that it calls from. From anywhere else,
    that address could be a proxy's.
    """
    taken = {
        _canonical(address)
        for each in schedulers
        for address in (*each.addresses, *map(_host_of, each.urls))
    } - {_canonical(local_address)}
    return tuple(address for address in asked if _canonical(address) not in taken)


def _issue(
    cache: StoreCache,
    keyring: Keyring,
    identity: HostIdentity,
    request: str,
    local_address: str,
    now: float,
) -> tuple[HostIdentity, str]:
    """Returns the identity with only the addresses that it may have, and its certificate."""
    if identity.role == "worker":
        allowed = worker_addresses(identity.addresses, scheduler_identities(cache), local_address)
        identity = replace(identity, addresses=allowed)
    authority, life = hosts_authority(cache), cache.snapshot.settings.certificate_life
    check_can_sign(keyring, authority)
    return identity, certificates.issue_host_certificate(
        authority.signer, keyring, request, identity, now, life
    )


def _proven_keys(request: JoinRequest) -> tuple[str, ...]:
    """Returns the ids of the keys that the caller has shown that it holds."""
    new_key = certificates.requested_key_id(request.request)
    if not request.proof:
        return (new_key,)
    return new_key, certificates.verify_proof(request.proof, request.token_id + request.request)


def _check_name_is_free(
    cache: StoreCache, token: JoinToken, request: JoinRequest, is_same_host: bool
) -> None:
    name = request.name
    if token.host and token.host != name:
        raise Forbidden(f"this join token is only for host {token.host}; pass --name {token.host}")
    old, live = _identities(cache).get(name), cache.agents.get(name)
    if old and old.role == "scheduler" and token.role != "scheduler":
        raise Blocked(
            f"{name} is a scheduler; use a token from `join-token --role scheduler`, or another "
            f"--name. To make it a worker, run `remove-host {name}` first"
        )
    if is_same_host:
        return
    may_replace = token.host and not (old and old.join_token == token.id)  # It works only once.
    if live and live.installation != request.installation:
        raise (NameHeld if may_replace else Blocked)(
            f"an agent named {name} is already running, at {live.url}; "
            "stop it, or choose another --name"
        )
    kinds = (records.IDENTITIES, records.AGENTS, records.HOSTS)
    if not may_replace and any(kind.key(name) in cache.versions for kind in kinds):
        role = " --role scheduler" if token.role == "scheduler" else ""
        raise Blocked(
            f"the name {name} is in use; choose another --name. If this is that host, or replaces "
            f"it, join with a new token from `serviced-sched join-token{role} --host {name}`"
        )


def _choose_pool(cache: StoreCache, token: JoinToken, request: JoinRequest) -> str:
    if not request.pool:
        known = _identities(cache).get(request.name) or cache.snapshot.hosts.get(request.name)
        return token.pool or (known.pool if known else DEFAULT_POOL)
    if token.pool not in ("", request.pool):
        raise Forbidden(f"this join token is only for pool {token.pool}; leave out --pool")
    return parsed_field("pool", check_name, request.pool)


def _identities(cache: StoreCache) -> dict[str, HostIdentity]:
    return cache.table(records.IDENTITIES)


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _canonical(address: str) -> str:
    try:
        return str(ip_address(address))
    except ValueError:
        return address.lower().rstrip(".")
