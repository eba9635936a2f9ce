"""Gives the keys of records, and converts records to and from their stored bytes.

The names here come from the declarations in `records.py`. A new kind of record needs no entry.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast, get_origin

import msgspec

from serviced_sched.model.access import ADMIN
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.service import NO_TASK, Service
from serviced_sched.store import record_checks, records
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Operation, Record, Store, size_of

T = TypeVar("T")

FOLDERS = records.durable_folders()
NETWORK_FOLDERS = records.folders_where(lambda kind: kind.routes_traffic)

# Folders.
AGENTS = records.AGENTS.folder
ASSIGNMENTS = records.ASSIGNMENTS.folder
BACKENDS = records.BACKENDS.folder
CORDONS = records.CORDONS.folder
ENDPOINTS = records.ENDPOINTS.folder
EVENTS = records.EVENTS.folder
FILTERS = records.FILTERS.folder
GRANTS = records.GRANTS.folder
HISTORY = records.HISTORY.folder
HOSTS = records.HOSTS.folder
INGRESS = records.INGRESS.folder
JOBS = records.JOBS.folder
META = records.CLUSTER.folder
NETWORKS = records.NETWORKS.folder
PEERS = records.PEERS.folder
POOLS = records.POOLS.folder
PROGRESS = records.PROGRESS.folder
REVISIONS = records.REVISIONS.folder
SCHEDULES = records.SCHEDULES.folder
SECRETS = records.SECRETS.folder
SERVICES = records.SERVICES.folder
SESSIONS = records.SESSIONS.folder
STAGED = records.STAGED.folder
STATUS = records.STATUS.folder
TOKENS = records.TOKENS.folder
VOLUME_REQUESTS = records.VOLUME_REQUESTS.folder
WAITING = records.WAITING.folder

# Whole keys.
ADMIN_TOKEN = records.TOKENS.key(ADMIN)
CLUSTER = records.CLUSTER.path
INGRESS_HOSTS = records.INGRESS.key("hosts")
INGRESS_PORTS = records.INGRESS.key("ports")
INTENT_HEAD = records.INTENT_HEAD.path
RESTORED = records.RESTORED.path
SETTINGS = records.SETTINGS.path
VERDICTS = records.HOST_RULINGS.path

EMPTY = b"{}"  # the content of a record that only has to exist
BATCH_BYTES = 256 * 1024

_MAX_UNCOMPRESSED_BYTES = 256 * 1024
_MAX_DECOMPRESSED_BYTES = 64 * 1024**2
_MAX_RECORD_BYTES = MAX_COMMIT_BYTES - 10_000  # leaves room for its key and the leader's fence
_ZLIB_START = b"x"  # JSON never starts with this byte


class CorruptRecord(Exception):
    """A record's bytes are not a valid value of the kind that its key names."""


def key(folder: str, name: str) -> str:
    return f"{folder}/{name}"


def encode(value: object) -> bytes:
    if isinstance(value, Service):  # Its task is stored separately, as a revision.
        value = msgspec.structs.replace(value, task=NO_TASK)
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
    if len(data) > _MAX_UNCOMPRESSED_BYTES and _is_compressed_kind(value):
        return zlib.compress(data)
    return data


def fits(value: object) -> bool:
    """Returns whether a record of a compressed kind can be stored, and read again."""
    size = len(msgspec.json.encode(value))
    if size <= _MAX_RECORD_BYTES:
        return True
    return size <= _MAX_DECOMPRESSED_BYTES and len(encode(value)) <= _MAX_RECORD_BYTES


def expanded(data: bytes, limit: int = _MAX_DECOMPRESSED_BYTES) -> bytes:
    """Returns a record's JSON, whether or not it is compressed. Raises zlib.error."""
    if data.startswith(_ZLIB_START):
        return zlib.decompressobj().decompress(data, limit)
    return data


def decode(data: bytes, value_type: type[T]) -> T:
    """Checks only the types. Raises CorruptRecord."""
    try:
        return msgspec.json.decode(expanded(data), type=value_type)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptRecord(str(error)) from error


def decode_checked(key: str, data: bytes, kind: records.RecordKind[T]) -> T:
    """Decodes a record, and checks its value and its name. Raises CorruptRecord."""
    name = key.partition("/")[2]
    if kind.value_type is bytes:
        value = cast(T, data)
        check(name, b"", value, kind)
    else:
        value = decode(data, kind.value_type)
        check(name, data, value, kind)
    if kind.name_of and kind.name_of(value) != name:
        raise CorruptRecord(record_checks.WRONG_NAME)
    return value


def check(name: str, data: bytes, value: T, kind: records.RecordKind[T]) -> None:
    """Raises CorruptRecord if readers would refuse the value. `data` is the value, encoded."""
    try:
        record_checks.check_numbers(data, value)
        if kind.check:
            kind.check(name, value)
    except ValueError as error:
        raise CorruptRecord(str(error).partition("\n")[0]) from error


def decode_write_once(record: Record, value_type: type[T]) -> T:
    """Decodes a record that is only ever created and deleted. Raises CorruptRecord."""
    if record.version:
        raise CorruptRecord("it has been overwritten")
    return decode(record.data, value_type)


def fetch(store: Store, key: str, value_type: type[T], remedy: str) -> T | None:
    """Reads one record for a request. Raises Unreachable, with the remedy, if it is unreadable."""
    record = store.read([key]).get(key)
    try:
        return decode(record.data, value_type) if record else None
    except CorruptRecord as error:
        raise Unreachable(f"the store's record {key} is unreadable ({error}); {remedy}") from error


def batches(operations: Iterable[Operation], limit: int = BATCH_BYTES) -> Iterator[list[Operation]]:
    """Groups operations, in order, into as few commits as stay within the limit.

    An operation that is over the limit gets a commit of its own.
    """
    batch: list[Operation] = []
    batch_size = 0
    for operation in operations:
        size = size_of(operation)
        if batch and batch_size + size > limit:
            yield batch
            batch, batch_size = [], 0
        batch.append(operation)
        batch_size += size
    if batch:
        yield batch


def _is_compressed_kind(value: object) -> bool:
    types = (kind.value_type for kind in records.KINDS.values() if kind.compressed)
    return any(isinstance(value, get_origin(each) or each) for each in types)
