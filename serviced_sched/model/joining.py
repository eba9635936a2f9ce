"""What a host and a scheduler send each other when the host joins, or renews its certificate."""

from typing import Annotated, Final

from msgspec import Meta

from serviced_sched.model.cluster import Role
from serviced_sched.model.ensemble import ZooKeeperAccess
from serviced_sched.model.identity import Directory
from serviced_sched.model.value import Value

JOIN_ROUTE: Final = "/internal/join"
RENEWAL_ROUTE: Final = "/internal/renew"

_Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
_Names = Annotated[tuple[str, ...], Meta(max_length=32)]


class Proof(Value, frozen=True):
    """Shows that the caller holds a private key."""

    public_key: str  # PEM
    signature: bytes


class JoinRequest(Value, frozen=True):
    token_id: _Id
    secret: str
    name: str
    request: str  # a signing request for its new key, in PEM
    addresses: _Names = ()
    urls: _Names = ()
    pool: str = ""
    installation: str = ""  # as in `Member`; empty if no agent has run from its data folder
    cluster: str = ""  # the cluster that it has joined before
    proof: Proof | None = None  # made with the key that it had before

    def __repr__(self) -> str:
        return f"JoinRequest({self.name!r})"


class JoinAnswer(Value, frozen=True):
    role: Role
    pool: str
    certificate: str  # PEM
    directory: Directory
    # Only a scheduler gets the rest.
    token: str = ""  # the host's own administrator's token
    secret_keys: tuple[str, ...] = ()
    zookeeper: ZooKeeperAccess | None = None

    def __repr__(self) -> str:
        return f"JoinAnswer({self.role!r})"


class RenewalRequest(Value, frozen=True):
    trusted: Annotated[tuple[_Id, ...], Meta(max_length=32)]  # the CAs that the host trusts now
    request: str = ""  # a signing request, if it wants a new certificate


class Renewal(Value, frozen=True):
    directory: Directory
    certificate: str = ""
    spread: float = 0.0  # Hosts take up to this long to act on news, so that not all ask at once.
