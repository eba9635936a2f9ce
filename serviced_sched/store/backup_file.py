"""A backup, and its file. docs/backup.md gives the format, which every later release must read."""

import codecs
import re
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import msgspec

from serviced_sched.model.errors import BadInput
from serviced_sched.model.limits import BACKUP_SIZE

FILE_FORMAT = 1

_START = re.compile(rb'\{"serviced_sched_backup": ?(\d{1,9})\b')
_MAX_HEADER_BYTES = 4096

T = TypeVar("T")


class Backup(NamedTuple):
    records: dict[str, bytes]  # by key
    epoch: int  # of the latest leader; 0 if there has been none
    taken: str  # ISO 8601
    version: str  # of the program that took it


class _Header(msgspec.Struct):
    serviced_sched_backup: int
    taken: str
    version: str
    epoch: Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    key: str
    data: bytes  # as base64, since a corrupt record may hold anything


class _Trailer(msgspec.Struct):
    sha256: str


def encode(backup: Backup) -> bytes:
    header = _Header(FILE_FORMAT, backup.taken, backup.version, backup.epoch)
    entries = (_Entry(key, data) for key, data in sorted(backup.records.items()))
    body = b"".join(msgspec.json.encode(value) + b"\n" for value in (header, *entries))
    return body + msgspec.json.encode(_Trailer(sha256(body).hexdigest())) + b"\n"


def decode(file: BinaryIO, name: str) -> Backup:
    first = _first_line(file)
    if not (start := _START.match(first)):
        raise BadInput(
            f"{name}: is not a backup; give a file as `backup` wrote it, neither compressed nor "
            "re-encoded. Definitions and snapshots are for `apply`"
        )
    if int(start[1]) > FILE_FORMAT:
        raise BadInput(
            f"{name}: is in backup format {int(start[1])}, and this version knows only up to "
            f"{FILE_FORMAT}; upgrade serviced-sched"
        )
    rest = file.read(BACKUP_SIZE.most + 1)
    BACKUP_SIZE.check(len(rest), name)
    *lines, last = filter(bytes.strip, (first + rest).splitlines())
    trailer = _decoded(last, _Trailer, f"{name}: is cut short, as it does not end in its checksum")
    altered = f"{name}: has been altered or damaged"
    if not lines or sha256(b"\n".join(lines) + b"\n").hexdigest() != trailer.sha256:
        raise BadInput(f"{altered}, as its checksum does not match; use another copy")
    header = _decoded(lines[0], _Header, altered)
    entries = (_decoded(line, _Entry, altered) for line in lines[1:])
    records = {entry.key: entry.data for entry in entries}
    return Backup(records, header.epoch, header.taken, header.version)


def looks_like_one(file: BinaryIO) -> bool:
    """In any format, whole or not."""
    return _START.match(_first_line(file)) is not None


def find_record(file: BinaryIO, key: str) -> bytes | None:
    """Also in a file that is damaged elsewhere, since that may be the only backup there is."""
    for line in file:
        with suppress(BadInput):
            if key.encode() in line and (entry := _decoded(line, _Entry, "")).key == key:
                return entry.data
    return None


def _first_line(file: BinaryIO) -> bytes:
    return file.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)


def _decoded(line: bytes, kind: type[T], problem: str) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{problem}; use another copy") from None
