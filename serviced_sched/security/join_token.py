"""The text of a join token: one word that holds all that a new host needs."""

import struct
import zlib
from base64 import b64decode, urlsafe_b64encode
from typing import NamedTuple

from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import BadInput

PREFIX = "ssjoin1_"
ID_BYTES = 4
SECRET_BYTES = 16
_PIN_BYTES = 16  # of a CA's id; nobody can make another key whose hash starts with these

_ROLES: tuple[Role, ...] = ("worker", "scheduler")
_HEAD = struct.Struct(f">??I{ID_BYTES}s{SECRET_BYTES}sB")  # The last is the number of pins.
_CHECKSUM = struct.Struct(">I")
_SCHEME = "https://"


class Invitation(NamedTuple):
    """What a join token says. The schedulers go by their own record, and not by its role or end."""

    id: str
    secret: str
    role: Role
    expires: float
    pins: tuple[str, ...]  # There are several if it was made during a rotation.
    schedulers: tuple[str, ...]  # their URLs
    manages_zookeeper: bool = False  # so that a scheduler can check for Java before it joins

    def __repr__(self) -> str:
        return f"Invitation({self.id!r})"


def pin_of(ca_id: str) -> str:
    return ca_id[: 2 * _PIN_BYTES]


def format_join_token(token: Invitation) -> str:
    ids = bytes.fromhex(token.id), bytes.fromhex(token.secret)
    flags = _ROLES.index(token.role), token.manages_zookeeper
    data = _HEAD.pack(*flags, int(token.expires), *ids, len(token.pins))
    data += bytes.fromhex("".join(token.pins))
    data += ",".join(url.removeprefix(_SCHEME) for url in token.schedulers).encode()
    data += _CHECKSUM.pack(zlib.crc32(data))
    return PREFIX + urlsafe_b64encode(data).decode().rstrip("=")


def parse_join_token(text: str) -> Invitation:
    """Ignores white space, which a terminal or a mail may add. No error quotes the token."""
    word = "".join(text.split()).removeprefix("\N{BYTE ORDER MARK}")
    if not word.startswith(PREFIX):
        raise BadInput(
            f"this is not a join token, which starts with {PREFIX}; "
            "run `serviced-sched join-token` on a scheduler to make one"
        )
    try:
        return _unpack(b64decode(word.removeprefix(PREFIX) + "==", b"-_"))
    except (ValueError, struct.error):
        raise BadInput(
            "the join token is mistyped or cut short; copy it again whole, "
            "or make another with `serviced-sched join-token`"
        ) from None


def join_token_id(text: str) -> str:
    """Returns the id that the text is, or the id of the token that it is."""
    return text if len(text) <= 2 * ID_BYTES else parse_join_token(text).id


def _unpack(data: bytes) -> Invitation:
    data, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if _CHECKSUM.pack(zlib.crc32(data)) != checksum:
        raise ValueError("wrong checksum")
    role, is_managed, expires, token_id, secret, count = _HEAD.unpack_from(data)
    end = _HEAD.size + count * _PIN_BYTES
    pins = tuple(data[at : at + _PIN_BYTES].hex() for at in range(_HEAD.size, end, _PIN_BYTES))
    urls = tuple(_SCHEME + address for address in data[end:].decode().split(","))
    return Invitation(token_id.hex(), secret.hex(), _ROLES[role], expires, pins, urls, is_managed)
