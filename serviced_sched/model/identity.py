"""The records that say which hosts belong to a cluster: its CAs, identities and join tokens."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Final, Literal

from msgspec import field
from msgspec.structs import replace

from serviced_sched.model.cluster import Role
from serviced_sched.model.names import DEFAULT_POOL, valid_name
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.value import Value

# Agents verify each other by these names, and not by their addresses. So a host may change its
# address or be behind a load balancer, and no worker can pass for a scheduler. Nobody can register
# a name under .invalid, and nothing looks these names up.
RESERVED_ZONE: Final = "serviced-sched.invalid"
SCHEDULER_NAME: Final = f"scheduler.{RESERVED_ZONE}"  # every scheduler's certificate lists it
DIRECTORY_ROUTE: Final = "/v1/directory"

# The managed ZooKeeper has a CA of its own, so that it accepts no worker's certificate.
Purpose = Literal["hosts", "zookeeper"]

_KEPT_REMOVALS = 1000


def ca_name_prefix(purpose: Purpose) -> str:
    """Returns how a CA's name starts. Clients tell a cluster's CA from any other by this."""
    return f"serviced-sched CA for {purpose} "


def tls_name(host: str) -> str:
    """Returns the name that only this host's certificate lists.

    It is a hash, because host names may differ only in case, or have letters that DNS forbids.
    """
    return f"{sha256(host.encode()).hexdigest()[:32]}.host.{RESERVED_ZONE}"


def is_reserved_name(name: str) -> bool:
    return f".{name.lower().rstrip('.')}".endswith(f".{RESERVED_ZONE}")


class CA(Value, frozen=True):
    id: str  # the SHA-256 of its public key, which join tokens pin
    certificate: str  # PEM
    key: SealedSecret  # encrypted with the secrets' key, which only schedulers have
    # Its certificate as signed by the CA before it, then that CA's own, and so on, in PEM. Agents
    # send these with their own, so that a client which knows only an earlier CA can verify them.
    cross_certificate: str = ""


class Authority(Value, frozen=True):
    """The CAs for one purpose. There are several only during a rotation."""

    purpose: Purpose
    cas: tuple[CA, ...]  # all are trusted; the newest comes last
    signing: str  # the id of the one that issues certificates
    rotations: int = 0  # how many have started
    skips_absent: bool = False  # The present rotation does not wait for hosts that are away.
    # When each of the latest identities was removed or replaced, by its id. These never return.
    removed: Mapping[str, float] = field(default_factory=dict)

    @property
    def signer(self) -> CA:
        return next(ca for ca in self.cas if ca.id == self.signing)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(ca.id for ca in self.cas)

    @property
    def bundle(self) -> str:
        """The certificates of all the trusted CAs, in PEM."""
        return "".join(ca.certificate for ca in self.cas)

    @property
    def is_rotating(self) -> bool:
        return len(self.cas) > 1

    @property
    def progress(self) -> tuple[int, ...]:
        """This only rises, so it tells which of two versions of the record has the later CAs."""
        return self.rotations, self.signing == self.ids[-1], -len(self.cas)

    def with_removed(self, removed: Mapping[str, float]) -> "Authority":
        by_time = sorted({**removed, **self.removed}.items(), key=lambda each: each[::-1])
        return replace(self, removed=dict(by_time[-_KEPT_REMOVALS:]))

    def merged_with(self, other: "Authority") -> "Authority":
        """Returns the later CAs of two versions of the record, with the removals of both."""
        later = max(self, other, key=lambda each: each.progress)
        return later.with_removed({**self.removed, **other.removed})


class Trust(Value, frozen=True):
    """What one agent or ZooKeeper member is known to be using, as ids of CAs."""

    issuer: str = ""  # the CA that signed its certificate
    trusted: tuple[str, ...] = ()


def advance_rotation(authority: Authority, holders: Iterable[Trust]) -> Authority:
    """Returns the authority after the next step of its rotation, or unchanged if that must wait.

    The newest CA starts to sign once everyone trusts it. The others are dropped once everyone has
    a certificate from it. So no connection is ever refused.
    """
    newest = authority.cas[-1]
    if any(holds_up_rotation(authority, each) for each in holders):
        return authority
    if authority.signing != newest.id:
        return replace(authority, signing=newest.id)
    return replace(authority, cas=(newest,), skips_absent=False)


def holds_up_rotation(authority: Authority, holder: Trust) -> bool:
    newest = authority.ids[-1]
    return holder.issuer != newest if authority.signing == newest else newest not in holder.trusted


def renewal_time(issued: float, expires: float, life: float) -> float:
    """Returns when to renew a certificate, given the life that a new one would have.

    It is after a third of its life, so that a host can be off for the other two thirds.
    """
    return issued + min(expires - issued, life) / 3


class Directory(Value, frozen=True):
    """What every host must know of its cluster. It holds no secret, so any host may read it."""

    cas: str  # the certificates of the hosts' trusted CAs, in PEM
    signing: str  # the id of the one that issues certificates
    schedulers: tuple[str, ...]  # their URLs
    certificate_life: float
    # The identities that may call other agents. It is empty with an external ensemble, where
    # agents that have no identity may do so too.
    callers: tuple[str, ...] = ()


class HostIdentity(Value, frozen=True):
    """A host that has joined. Its certificates are accepted only while this record has their id."""

    name: str
    id: str  # random; it changes unless a host that joins again proves who it is
    role: Role  # a scheduler may be a worker too
    addresses: tuple[str, ...] = ()  # the names and IP addresses that its certificate lists
    urls: tuple[str, ...] = ()  # where other hosts and clients reach a scheduler's API
    pool: str = DEFAULT_POOL  # the only pool that a worker may register in
    joined: float = 0.0
    expires: float = 0.0  # when its latest certificate does
    trust: Trust = Trust()
    keys: tuple[str, ...] = ()  # the ids of the public keys by which it can prove who it is
    receipt_key: str = ""  # random, and never shown to the host; see `receipts.py`
    join_token: str = ""  # the id of the one that it last joined with
    secret_key_ids: tuple[str, ...] = ()  # of the secrets' keys that a scheduler last had

    @property
    def token_name(self) -> str:
        """The name of the administrator's token that a scheduler's host has."""
        return f"host-{valid_name(self.name)[:48]}-{self.id[:8]}"


class JoinToken(Value, frozen=True):
    """Lets hosts join. The store holds only the hash of its secret."""

    id: str
    sha256: str
    role: Role
    created: float
    expires: float
    host: str = ""  # the only name that it admits; it may then replace a host of that name
    pool: str = ""  # the only pool that it admits hosts to


def not_a_member(host: str) -> str:
    """Returns the message for a host whose certificate belongs to no identity."""
    return (
        f"{host} is no longer a member of this cluster: it was removed or replaced, or it joined "
        f"after the backup that was restored. {way_back(host)}"
    )


def way_back(host: str) -> str:
    return (
        f"To bring it back, run `serviced-sched join-token --host {host}` on a scheduler, and "
        "`serviced-sched join TOKEN` here"
    )
