"""Lets a scheduler give itself an identity, and keep it up to date.

It needs no other agent, because it can write to the store and has the key that opens the CA.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TypeVar

from msgspec.structs import replace

from serviced_sched.agent.membership import Refused
from serviced_sched.agent.system import installation_of
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.identity import Authority, Directory, HostIdentity, renewal_time
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.operations.commit import Committer
from serviced_sched.operations.identity.admission import as_held, check_addresses, new_identity
from serviced_sched.operations.identity.authorities import (
    check_can_sign,
    directory_of,
    hosts_authority,
)
from serviced_sched.operations.operation import Change
from serviced_sched.operations.secrets import check_has_keys
from serviced_sched.security import certificates, tokens
from serviced_sched.security.certificates import Holder
from serviced_sched.security.identity_folder import Enrolment, IdentityFolder
from serviced_sched.security.keyring import Keyring
from serviced_sched.security.private_files import write_private
from serviced_sched.store import records, upgrade
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Store, StoreUnavailable
from serviced_sched.store.transactions import Record

log = logging.getLogger(__name__)

T = TypeVar("T")

_EXPIRY_MARGIN = 4.0  # how long a dead agent's record may outlast its session timeout
_NAME_CHECK_INTERVAL = 0.2


def enrol_scheduler(
    store: Store,
    folder: IdentityFolder,
    keyring: Keyring,
    name: str,
    addresses: Sequence[str],
    urls: Sequence[str],
    *,
    manages_zookeeper: bool,
    pool: str = DEFAULT_POOL,
) -> HostIdentity:
    """Makes this host a scheduler of the store's cluster, and creates the CA if there is none.

    Repeating it changes only what differs. Raises Refused if this scheduler has been removed.
    """
    check_addresses(addresses, urls)
    wanted = Enrolment(
        "scheduler",
        manages_zookeeper=manages_zookeeper,
        pool=pool,
        addresses=tuple(addresses),
        urls=tuple(urls),
    )
    check_not_removed(folder, name)
    with closing(StoreCache(store, time.time, lambda: None)) as cache:
        _wait_for_name(cache, name, installation_of(folder.path.parent, name))
        _raise_format_if_ready(store, cache)
        enroller = SelfEnrolment(store, cache, folder, keyring, name, time.time)
        enroller.refresh(wanted)
        with cache.current():
            return cache.table(records.IDENTITIES)[name]


def check_not_removed(folder: IdentityFolder, name: str) -> None:
    if folder.has_joined and folder.enrolment().is_removed:
        raise Refused(
            f"{name} has been removed from its cluster. Run `serviced-sched leave` to clean up "
            "this host, or `serviced-sched join` with a new token to add it again"
        )


class SelfEnrolment:
    """Makes a scheduler's records and its folder agree, whatever state either is in."""

    def __init__(
        self,
        store: Store,
        cache: StoreCache,
        folder: IdentityFolder,
        keyring: Keyring,
        name: str,
        clock: Callable[[], float],
        check_ca: Callable[[], None] = lambda: None,
    ) -> None:
        self._cache, self._folder, self._keyring = cache, folder, keyring
        self._name, self._clock, self._check_ca = name, clock, check_ca
        self._committer = Committer(store, cache, clock)

    def refresh(self, wanted: Enrolment | None = None) -> float:
        """Returns when to renew the certificate next. By default, it keeps its addresses."""
        with self._folder.lock():
            check_not_removed(self._folder, self._name)
            wanted = wanted or self._folder.enrolment()
            identity, authority, life = self._commit(lambda now: self._claim(wanted, now))
            self._folder.save_cas(authority.bundle)
            holder = self._renew_if_due(identity, authority, life)
            # This comes after the files, since a rotation goes on as soon as it is stored.
            directory = self._commit(lambda _: self._report(holder, authority.ids))
            self._folder.save_enrolment(
                replace(wanted, schedulers=directory.schedulers, callers=directory.callers)
            )
        return renewal_time(holder.issued, holder.expires, life)

    def _commit(self, decide: Callable[[float], Change[T]]) -> T:
        def check_and_decide(_: object, now: float) -> Change[T]:
            self._check_ca()
            return decide(now)

        return self._committer.commit(check_and_decide).answer

    def _claim(
        self, wanted: Enrolment, now: float
    ) -> Change[tuple[HostIdentity, Authority, float]]:
        """Stores the CA, the identity and the host's token, as far as they are missing."""
        cache, name, holder = self._cache, self._name, self._own_certificate()
        authority = self._find_or_create_authority(now)
        if holder and holder.identity in authority.removed:
            self._folder.save_enrolment(replace(wanted, is_removed=True))
            check_not_removed(self._folder, name)
        check_can_sign(self._keyring, authority)
        old = cache.table(records.IDENTITIES).get(name)
        is_own = old is not None and holder is not None and old.id == holder.identity
        if old and old.role == "worker" and not is_own:
            raise Blocked(f"a worker is named {name}; choose another --name, or `remove-host` it")
        if old and is_own and old.role == "scheduler":
            identity, events = old, []
        else:
            identity = new_identity(name, "scheduler", now)
            if holder:  # It keeps its id, so that one removal covers every backup that has it.
                identity = replace(identity, id=holder.identity)
            events = [Event(now, "join", "enrolled itself as a scheduler", host=name)]
        identity = replace(
            identity,
            addresses=wanted.addresses,
            urls=wanted.urls,
            pool=wanted.pool,
            secret_key_ids=tuple(sorted(self._keyring.ids)),
        )
        stored: list[Record] = [*self._missing_token(identity, now)]
        if identity != old or records.IDENTITIES.key(name) in cache.corrupt:
            stored.append(identity)
        deletions = []
        if old and not is_own:
            authority = authority.with_removed({old.id: now})
            deletions.append(records.TOKENS.key(old.token_name))
        if authority != cache.table(records.AUTHORITIES).get("hosts"):
            stored.append(authority)
        life = cache.snapshot.settings.certificate_life
        return Change((identity, authority, life), stored, events, deletions)

    def _find_or_create_authority(self, now: float) -> Authority:
        cache = self._cache
        if cache.cluster and cache.cluster.id == RESTORING:
            raise StoreUnavailable("the store is being restored; wait for that to finish")
        if records.AUTHORITIES.key("hosts") in cache.versions:
            return hosts_authority(cache)
        if self._folder.has_joined:  # A new CA would lock out every other host.
            raise Blocked(
                f"{self._name} belongs to a cluster whose CA is not in the store; check "
                "--zookeeper and --root, and if the store has lost its data, `restore` a backup. "
                "To start a new cluster instead, run `serviced-sched leave` first"
            )
        check_has_keys(self._keyring, cache.secrets.values())
        return certificates.new_authority("hosts", self._keyring, now)

    def _missing_token(self, identity: HostIdentity, now: float) -> list[Token]:
        """A lost or revoked token is replaced by a new one, so revoking it changes it."""
        stored, secret = self._cache.tokens.get(identity.token_name), ""
        with suppress(OSError):
            secret = self._folder.token_file.read_text("utf-8-sig", "replace").strip()
        if stored and stored.sha256 == tokens.digest(secret):
            return []
        secret = tokens.new_secret(identity.token_name)
        write_private(self._folder.token_file, f"{secret}\n")
        return [Token(tokens.digest(secret), identity.token_name, created=now)]

    def _renew_if_due(self, identity: HostIdentity, authority: Authority, life: float) -> Holder:
        holder, now = self._own_certificate(), self._clock()
        if (
            holder
            and (holder.identity, holder.issuer) == (identity.id, authority.signing)
            and holder.names == certificates.listed_names(identity)
            and holder.issued - certificates.CLOCK_SKEW <= now  # The clock may have been set back.
            and now < renewal_time(holder.issued, holder.expires, life)
        ):
            return holder
        key = certificates.new_private_key()
        certificate = certificates.issue_host_certificate(
            authority.signer, self._keyring, certificates.signing_request(key), identity, now, life
        )
        self._folder.save_certificate(key, certificate)
        log.debug("issued this host's certificate")
        return certificates.holder_of(certificate)

    def _report(self, holder: Holder, trusted: tuple[str, ...]) -> Change[Directory]:
        """Stores what this host now uses, and brings the workers' directory up to date."""
        cache, stored = self._cache, list[Record]()
        old = cache.table(records.IDENTITIES).get(self._name)
        if old and old.id == holder.identity and (new := as_held(old, holder, trusted)) != old:
            stored.append(new)
        directory = directory_of(cache)
        is_unreadable = records.DIRECTORY.path in cache.corrupt
        if is_unreadable or directory not in cache.table(records.DIRECTORY).values():
            stored.append(directory)
        return Change(directory, stored)

    def _own_certificate(self) -> Holder | None:
        with suppress(BadInput):  # It issues a new one.
            return self._folder.holder()
        return None


def _wait_for_name(cache: StoreCache, name: str, installation: str) -> None:
    """Raises Blocked if another agent has this name. One that has just died is waited for."""
    start = time.monotonic()
    while True:
        with cache.current():
            live = cache.agents.get(name)
        if not live or live.installation == installation:
            return
        if time.monotonic() - start > live.session_timeout + _EXPIRY_MARGIN:
            raise Blocked(
                f"an agent named {name} is already running, at {live.url}; "
                "stop it, or choose another --name"
            )
        time.sleep(_NAME_CHECK_INTERVAL)


def _raise_format_if_ready(store: Store, cache: StoreCache) -> None:
    """Does what the leader would, since no leader may be running."""
    with cache.current():
        is_ready = not hosts_to_upgrade(cache.snapshot, cache.agents)
        commits = upgrade.commits(cache, time.time()) if is_ready else []
    with suppress(Conflict):
        for commit in commits:
            store.commit(commit)
