"""The messages between a joined worker and a scheduler's gateway, and the errors that they carry.

Each WebSocket message holds one of these, as MessagePack. The worker begins with `Hello`.
"""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct, msgpack

from serviced_sched.store.interface import Check, Delete, Operation, Put, Record, StoreUnavailable

ROUTE = "/internal/gateway"
MAX_KEYS = 500  # in one request

_Text = Annotated[str, Meta(max_length=1000)]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class NotAllowed(StoreUnavailable):
    """The host may not do this. Its loops try again, as its assignments may just have changed."""


class HostRemoved(StoreUnavailable):
    """The host has been removed from the cluster, and will never be let in again."""


class CertificateExpired(StoreUnavailable):
    """No scheduler accepts the host until it has a new certificate."""


class NotCarriedOut(StoreUnavailable):
    """The connection ended before the request began, so it is safe to send it again."""


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Hello(_Message, frozen=True):
    client: Annotated[str, Meta(min_length=1, max_length=64)]  # tells apart a host's processes
    attempt: _Count  # rises with each connection, so that a delayed one displaces no later one
    session_timeout: Annotated[float, Meta(gt=0)]


class Ping(_Message, frozen=True):
    """Shows that the sender is there. The gateway answers one with another."""


class Read(_Message, frozen=True):
    keys: Annotated[tuple[_Text, ...], Meta(max_length=MAX_KEYS)]
    watch: bool = False  # asks for one `Stale` for each key, when it next changes


class Write(Struct, frozen=True, array_like=True):
    action: Literal["put", "put ephemeral", "delete", "check"]
    key: _Text
    version: _Count | None
    data: bytes = b""

    @classmethod
    def of(cls, operation: Operation) -> Self:
        if isinstance(operation, Put):
            key, data, version, ephemeral = operation
            return cls("put ephemeral" if ephemeral else "put", key, version, data)
        return cls("delete" if isinstance(operation, Delete) else "check", *operation)

    @property
    def operation(self) -> Operation:
        if self.action in ("delete", "check"):
            return (Delete if self.action == "delete" else Check)(self.key, self.version or 0)
        return Put(self.key, self.data, self.version, self.action == "put ephemeral")


class Commit(_Message, frozen=True):
    writes: Annotated[tuple[Write, ...], Meta(max_length=MAX_KEYS)]


class ReadSecret(_Message, frozen=True):
    name: _Text  # APP.NAME


class Goodbye(_Message, frozen=True):
    """Ends the session at once."""


Request = Read | Commit | ReadSecret | Goodbye


class Call(_Message, frozen=True):
    number: _Count
    request: Request


class Done(_Message, frozen=True):
    records: dict[str, Record] = {}
    withheld: tuple[str, ...] = ()  # keys that the host may not read now, but perhaps later


class Failed(_Message, frozen=True):
    kind: Literal["conflict", "not allowed", "unavailable", "not carried out", "removed"]
    text: str  # for a conflict, the key


Outcome = Done | Failed


class Answer(_Message, frozen=True):
    number: int  # of the call; 0 for the answer to `Hello`
    outcome: Outcome


class Stale(_Message, frozen=True):
    keys: tuple[str, ...]


class Closing(_Message, frozen=True):
    """The gateway's last message. It has answered every call that it began."""

    reason: str


ToGateway = Hello | Ping | Call
ToHost = Ping | Answer | Stale | Closing

encode = msgpack.encode
decode_from_host = msgpack.Decoder[ToGateway](ToGateway).decode
decode_from_gateway = msgpack.Decoder[ToHost](ToHost).decode
