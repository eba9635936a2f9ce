"""Takes a backup while the cluster goes on working, and reads and writes backup files.

docs/backup.md describes the file format, which every later release must read.
"""

import codecs
import io
import re
import threading
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from types import MappingProxyType
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import msgspec

from serviced_sched import __version__
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.assignment import NO_REVISIONS, HostAssignments
from serviced_sched.model.cluster import FORMAT_VERSION, Cluster
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.limits import BACKUP_SIZE
from serviced_sched.security.passphrase import Encryption, WrongPassphrase, new_encryption
from serviced_sched.store import election, layout
from serviced_sched.store.interface import Record, Store, StoreUnavailable, folder_of
from serviced_sched.store.records import durable_folders, folders_where
from serviced_sched.store.staging import Overlay

FILE_FORMAT = 2  # It is for encrypted files.
PLAIN_FORMAT = 1  # Plain files stay in the format that every release reads.
# This is the cluster's id during a restore, so that no agent joins it or creates a new cluster.
RESTORING = "restoring"

_START = re.compile(rb'\{"serviced_sched_backup": ?(\d{1,9})\b')
_FILES = "files"  # An entry with the key files/APP/DIGEST is a bundle, and not a record.
_MAX_HEADER_BYTES = 4096
_MAX_POLLS = 50

T = TypeVar("T")


class Backup(NamedTuple):
    records: dict[str, bytes]  # by key
    epoch: int  # of the latest leader; 0 if there has been none
    taken: str  # ISO 8601
    version: str  # of the program that took it
    keys: tuple[str, ...] | None = None  # the secrets' keys; None unless the file was encrypted
    files: Mapping[Blob, bytes] = MappingProxyType({})  # projects' bundles, compressed with gzip


class _Header(msgspec.Struct):
    serviced_sched_backup: int
    taken: str
    version: str
    epoch: Annotated[int, msgspec.Meta(ge=0)]


class _EncryptedHeader(msgspec.Struct):
    serviced_sched_backup: int
    taken: str
    version: str
    encryption: Encryption


class _Ciphertext(msgspec.Struct):
    encrypted: bytes


class _Keys(msgspec.Struct):
    secret_keys: tuple[str, ...]


class _Entry(msgspec.Struct):
    key: str
    data: bytes  # as base64, since a corrupt record may hold anything


class _Trailer(msgspec.Struct):
    sha256: str


def encode(backup: Backup) -> bytes:
    """Returns a plain file, which never holds the keys."""
    header = _Header(PLAIN_FORMAT, backup.taken, backup.version, backup.epoch)
    files = {f"{_FILES}/{app}/{digest}": data for (app, digest), data in backup.files.items()}
    entries = (_Entry(key, data) for key, data in sorted((backup.records | files).items()))
    return _with_checksum(_as_lines(header, *entries))


def encrypt(backup: Backup, keys: Sequence[str], passphrase: str) -> bytes:
    """Returns an encrypted file, which holds the plain file and the keys.

    The cluster's record stays readable, so that no backup of another cluster replaces the file.
    """
    encryption = new_encryption()
    public = _as_lines(
        _EncryptedHeader(FILE_FORMAT, backup.taken, backup.version, encryption),
        _Entry(layout.CLUSTER, backup.records[layout.CLUSTER]),
    )
    # The keys are not compressed with the records, whose size would then say something about them.
    private = _as_lines(_Keys(tuple(keys))) + zlib.compress(encode(backup), 1)
    ciphertext = encryption.encrypt(passphrase, private, public)
    return _with_checksum(public + _as_lines(_Ciphertext(ciphertext)))


def decode(file: BinaryIO, name: str, passphrase: Callable[[], str] | None = None) -> Backup:
    """Reads a file of any format. It calls `passphrase` only for an undamaged, encrypted file."""
    first = _read_first_line(file)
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
    trailer = _decode_line(
        last, _Trailer, f"{name}: is cut short, as it does not end in its checksum"
    )
    altered = _altered(name)
    if not lines or sha256(b"\n".join(lines) + b"\n").hexdigest() != trailer.sha256:
        raise BadInput(f"{altered}, as its checksum does not match; use another copy")
    if int(start[1]) > PLAIN_FORMAT:
        return _decrypt(lines, name, passphrase)
    header = _decode_line(lines[0], _Header, altered)
    entries = (_decode_line(line, _Entry, altered) for line in lines[1:])
    records = {entry.key: entry.data for entry in entries}
    files = {}
    for key in list(records):
        match key.split("/"):
            case [folder, app, digest] if folder == _FILES:
                files[Blob(app, digest)] = records.pop(key)
    return Backup(records, header.epoch, header.taken, header.version, files=files)


def read_format(file: BinaryIO) -> int | None:
    """Returns the format of a file that starts like a backup. It may still be damaged."""
    start = _START.match(_read_first_line(file))
    return int(start[1]) if start else None


def find_record(file: BinaryIO, key: str) -> bytes | None:
    """Finds a record even in a file that is damaged elsewhere, which may be the only backup."""
    for line in file:
        with suppress(BadInput):
            if key.encode() in line and (entry := _decode_line(line, _Entry, "")).key == key:
                return entry.data
    return None


class RawRecords:
    """Follows some folders without decoding them. `refresh` brings `records` up to date."""

    def __init__(self, store: Store, folders: Collection[str], atomic: Collection[str]) -> None:
        self.records: dict[str, Record] = {}
        self._feed = store.feed(
            lambda: None, folders=folders, keys=(election.EPOCH, election.LOCK), atomic=atomic
        )

    @property
    def epoch(self) -> int:
        record = self.records.get(election.EPOCH)
        return record.version + 1 if record else 0

    def refresh(self) -> Collection[str]:
        """Returns the keys that have changed."""
        changed = self._feed.poll(fresh=True)
        for key, record in changed.items():
            if record:
                self.records[key] = record
            else:
                self.records.pop(key, None)
        return changed.keys()

    def close(self) -> None:
        self._feed.close()


class Copier:
    """Takes backups of one store.

    Make only one for each store. Its feed lasts as long as the store, so a later backup reads only
    what has changed.
    """

    def __init__(self, store: Store) -> None:
        self._folders = durable_folders()
        # These are read at one instant. A large cluster never leaves the others a quiet moment.
        atomic = folders_where(lambda kind: kind.consistency != "loose")
        self._stored = RawRecords(store, self._folders, atomic)
        self._lock = threading.Lock()

    def take(self) -> Backup:
        with self._lock:
            records, epoch = self._read(), self._stored.epoch
        if layout.CLUSTER not in records:
            raise Blocked("this store holds no cluster; check that it is the one the agents use")
        if (cluster := decode_cluster(records[layout.CLUSTER])) and cluster.id == RESTORING:
            raise Blocked("this store is being restored; let `restore` finish, or run it again")
        if cluster and cluster.format > FORMAT_VERSION:  # It may have folders unknown here.
            raise Blocked("a newer version has used this store; upgrade serviced-sched")
        taken = datetime.now(UTC).isoformat(timespec="seconds")
        return Backup(records, epoch, taken, __version__)

    def _read(self) -> dict[str, bytes]:
        """Returns the durable records, by key.

        Assignments are not read at the same instant as the records that they refer to. So one that
        refers to a missing record is read again. If it has not changed by then, the store itself
        lacks that record, and the backup is accurate.
        """
        suspects: set[str] = set()
        for _ in range(_MAX_POLLS):
            changed = self._stored.refresh()
            stored = self._stored.records.items()
            records = {key: r.data for key, r in stored if folder_of(key) in self._folders}
            confirmed, suspects = suspects.difference(changed), set(find_missing_records(records))
            if suspects <= confirmed:
                return records
        raise StoreUnavailable("the store is changing too fast to be read consistently")


def decode_cluster(data: bytes) -> Cluster | None:
    """Decodes the cluster's record. Returns None if it is unreadable."""
    with suppress(layout.CorruptRecord):
        return layout.decode(data, Cluster)
    return None


def find_missing_records(records: Mapping[str, bytes]) -> dict[str, set[str]]:
    """Returns the missing records that assignments refer to, by the key of those assignments."""
    visible = Overlay().update({key: Record(data, 0) for key, data in records.items()})
    found = {}
    for key in (key for key in records if folder_of(key) == layout.ASSIGNMENTS):
        with suppress(layout.CorruptRecord):
            assignments = layout.decode(records[key], HostAssignments).assignments
            revisions = {assignment.revision for assignment in assignments} - NO_REVISIONS
            needed = {layout.key(layout.REVISIONS, revision) for revision in revisions}
            needed |= {
                layout.key(layout.SERVICES, assignment.service) for assignment in assignments
            }
            if absent := {each for each in needed if visible.get(each) is None}:
                found[key] = absent
    return found


def _decrypt(lines: list[bytes], name: str, passphrase: Callable[[], str] | None) -> Backup:
    altered = _altered(name)
    encryption = _decode_line(lines[0], _EncryptedHeader, altered).encryption
    ciphertext = _decode_line(lines[-1], _Ciphertext, altered).encrypted
    if not passphrase:
        raise BadInput(f"{name}: is encrypted, and needs its passphrase")
    try:
        private = encryption.decrypt(passphrase(), ciphertext, b"\n".join(lines[:-1]) + b"\n")
        keys, _, compressed = private.partition(b"\n")
        plain = zlib.decompressobj().decompress(compressed, BACKUP_SIZE.most + 1)
    except WrongPassphrase:
        raise BadInput(
            f"{name}: the passphrase is wrong, or someone has altered the file; "
            "give the passphrase that `backup` was given"
        ) from None
    except zlib.error:
        raise BadInput(f"{altered}; use another copy") from None
    backup = decode(io.BytesIO(plain), name)
    return backup._replace(keys=_decode_line(keys, _Keys, altered).secret_keys)


def _altered(name: str) -> str:
    return f"{name}: has been altered or damaged"


def _as_lines(*values: msgspec.Struct) -> bytes:
    return b"".join(msgspec.json.encode(value) + b"\n" for value in values)


def _with_checksum(body: bytes) -> bytes:
    return body + _as_lines(_Trailer(sha256(body).hexdigest()))


def _read_first_line(file: BinaryIO) -> bytes:
    return file.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)


def _decode_line(line: bytes, kind: type[T], problem: str) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{problem}; use another copy") from None
