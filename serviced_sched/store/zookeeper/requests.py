"""Requests that kazoo lacks, or makes too slowly. They need ZooKeeper 3.6.

kazoo calls `deserialize` on the thread that reads the socket, so each `heard` is called in the
order in which the server spoke.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from kazoo.exceptions import EXCEPTIONS, NoAuthError, NoNodeError
from kazoo.security import ACL

from serviced_sched.store.interface import Record

_INT = struct.Struct("!i")
_HEADER = struct.Struct("!i?i")  # of one part: its type, whether it is the end, and its error
_REPLY = struct.Struct("!4xq")  # its zxid: that of the commit, if it answers one
_STAT = struct.Struct("!8xq16xi32x")  # the zxid of the last write, and the version
_END = _HEADER.pack(-1, True, -1)
_FAILED = -1
_CREATE, _DELETE, _GET, _SET, _CHECK = (_HEADER.pack(kind, False, -1) for kind in (1, 2, 4, 5, 13))
_PERSISTENT_AND_RECURSIVE = _INT.pack(1)

Reading = tuple[Record, int]  # with its write's zxid, as versions restart when a znode is remade
Readings = Mapping[str, Reading | None]

HIDDEN: Reading = Record(b"", 0), 0  # in place of a record that may not be read


def create(path: str, data: bytes, acl: Sequence[ACL], ephemeral: bool) -> bytes:
    entries = b"".join(map(_entry, acl))
    parts = _text(path), _INT.pack(len(data)), data, _INT.pack(len(acl)), entries
    return b"".join((_CREATE, *parts, _INT.pack(ephemeral)))


def replace(path: str, data: bytes, version: int) -> bytes:
    return b"".join((_SET, _text(path), _INT.pack(len(data)), data, _INT.pack(version)))


def delete(path: str, version: int) -> bytes:
    return _DELETE + _text(path) + _INT.pack(version)


def check(path: str, version: int) -> bytes:
    return _CHECK + _text(path) + _INT.pack(version)


class Failure(NamedTuple):
    position: int  # of the part that caused it
    error: Exception


class Commit:
    """Its reply lists its one Failure, if any: kazoo wants a list. Else `heard` gets its zxid."""

    type = 14

    def __init__(self, parts: Sequence[bytes], heard: Callable[[int], None]) -> None:
        self._parts, self._heard = parts, heard

    def serialize(self) -> bytes:
        return b"".join((*self._parts, _END))

    def deserialize(self, reply: bytes, at: int) -> list[Failure]:
        if _HEADER.unpack_from(reply, at)[0] != _FAILED:
            self._heard(_REPLY.unpack_from(reply)[0])
            return []
        size = _HEADER.size + _INT.size
        codes = (_HEADER.unpack_from(reply, at + n * size)[2] for n in range(len(self._parts)))
        return [next(Failure(n, EXCEPTIONS[code]()) for n, code in enumerate(codes) if code)]


class ReadMany:
    """Its reply has each key's reading, None or HIDDEN."""

    type = 22

    def __init__(self, root: str, keys: Sequence[str], heard: Callable[[Readings], None]) -> None:
        self._root, self._keys, self._heard = root, keys, heard

    def serialize(self) -> bytes:
        return b"".join(_GET + _text(f"{self._root}/{key}") + b"\0" for key in self._keys) + _END

    def deserialize(self, reply: bytes, at: int) -> Readings:
        records: dict[str, Reading | None] = {}
        for key in self._keys:
            kind, _, code = _HEADER.unpack_from(reply, at)
            (length,) = _INT.unpack_from(reply, at + _HEADER.size)
            at += _HEADER.size + _INT.size
            if kind != _FAILED:
                end = at + max(length, 0)  # -1 for a znode that was made with no data
                zxid, version = _STAT.unpack_from(reply, end)
                records[key] = Record(reply[at:end], version), zxid
                at = end + _STAT.size
            elif code in (NoNodeError.code, NoAuthError.code):
                records[key] = HIDDEN if code == NoAuthError.code else None
            else:
                raise EXCEPTIONS[code]()
        self._heard(records)
        return records


class Watch:
    """From its reply on, every change at or below the path makes an event. It need not exist."""

    type = 106

    def __init__(self, path: str) -> None:
        self._path = path

    def serialize(self) -> bytes:
        return _text(self._path) + _PERSISTENT_AND_RECURSIVE

    def deserialize(self, reply: bytes, at: int) -> bool:
        return True


class Sync:
    """After it, this server shows every commit that had been acknowledged to anyone."""

    type = 9

    def __init__(self, heard: Callable[[], None]) -> None:
        self._heard = heard

    def serialize(self) -> bytes:
        return _text("/")

    def deserialize(self, reply: bytes, at: int) -> bool:
        self._heard()
        return True


def _text(text: str) -> bytes:
    data = text.encode()
    return _INT.pack(len(data)) + data


@lru_cache(maxsize=32)
def _entry(entry: ACL) -> bytes:
    return _INT.pack(entry.perms) + _text(entry.id.scheme) + _text(entry.id.id)
