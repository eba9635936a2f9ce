"""Where each record lives, and its bytes. docs/architecture.md says who writes which."""

import zlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.job import JobStatus
from serviced_sched.model.network_records import Ingress, NetworkRecord, ServiceEndpoints
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import NO_TASK, Service
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Operation, Record, Store, size_of

T = TypeVar("T")

META = "meta"
SERVICES = "services"
REVISIONS = "revisions"
POOLS = "pools"
DATASTORES = "datastores"
PROPOSALS = "proposals"
HOSTS = "hosts"
AGENTS = "agents"
ASSIGNMENTS = "assignments"
STATUS = "status"
WAITING = "waiting"
BACKENDS = "backends"
NETWORKS = "networks"
ENDPOINTS = "endpoints"
PEERS = "peers"
INGRESS = "ingress"
EVENTS = "events"
HISTORY = "history"
CORDONS = "cordons"
JOBS = "jobs"
PROGRESS = "progress"
FILTERS = "filters"
GRANTS = "grants"
SCHEDULES = "schedules"
SECRETS = "secrets"
TOKENS = "tokens"
VOLUME_REQUESTS = "volume-requests"
STAGED = "staged"

# Those that make up the stored state. `agents` and `leader` concern only the running processes.
FOLDERS = (
    META,
    SERVICES,
    REVISIONS,
    POOLS,
    DATASTORES,
    PROPOSALS,
    HOSTS,
    ASSIGNMENTS,
    STATUS,
    WAITING,
    BACKENDS,
    NETWORKS,
    ENDPOINTS,
    PEERS,
    INGRESS,
    EVENTS,
    HISTORY,
    CORDONS,
    JOBS,
    PROGRESS,
    FILTERS,
    GRANTS,
    SCHEDULES,
    SECRETS,
    TOKENS,
    VOLUME_REQUESTS,
    STAGED,
)
NETWORK_FOLDERS = (PEERS, ENDPOINTS, NETWORKS, INGRESS)

CLUSTER = f"{META}/cluster"
# Rewritten by every change of intent. That puts the changes in one order, so each is checked
# against all before it.
INTENT_HEAD = f"{META}/intents"
SETTINGS = f"{META}/settings"
VERDICTS = f"{META}/verdicts"
RESTORED = f"{META}/restored"  # `{}`; while it exists, the leader changes nothing
INGRESS_PORTS, INGRESS_HOSTS = f"{INGRESS}/ports", f"{INGRESS}/hosts"
ADMIN_TOKEN = f"{TOKENS}/admin"

EMPTY = b"{}"
BATCH_BYTES = 256 * 1024

# These grow with what runs, so no command can be refused for their size. Large ones are deflated.
_GROWING = (HostAssignments, HostReport, JobStatus, tuple, ServiceEndpoints, NetworkRecord, Ingress)
_MAX_PLAIN_BYTES = 256 * 1024
_MAX_INFLATED_BYTES = 64 * 1024**2
_MAX_RECORD_BYTES = MAX_COMMIT_BYTES - 10_000  # beside its key and the leader's fence
_DEFLATED = b"x"  # how zlib's output starts, and JSON never does


class CorruptRecord(Exception):
    """A record's bytes are not what its key says they are."""


def key(folder: str, name: str) -> str:
    return f"{folder}/{name}"


def encode(value: object) -> bytes:
    if isinstance(value, Service):  # its task is stored once, as a revision
        value = msgspec.structs.replace(value, task=NO_TASK)
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
    is_large = len(data) > _MAX_PLAIN_BYTES and isinstance(value, _GROWING)
    return zlib.compress(data) if is_large else data


def fits(value: object) -> bool:
    """Whether a record of a kind that is deflated can be stored, and read again."""
    size = len(msgspec.json.encode(value))
    if size <= _MAX_RECORD_BYTES:
        return True
    return size <= _MAX_INFLATED_BYTES and len(encode(value)) <= _MAX_RECORD_BYTES


def decode(data: bytes, kind: type[T]) -> T:
    try:
        if data.startswith(_DEFLATED):
            data = zlib.decompressobj().decompress(data, _MAX_INFLATED_BYTES)
        return msgspec.json.decode(data, type=kind)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptRecord(str(error)) from error


def decode_unchanged(record: Record, kind: type[T]) -> T:
    """For a record that is only ever created and deleted."""
    if record.version:
        raise CorruptRecord("it has been overwritten")
    return decode(record.data, kind)


def fetch(store: Store, key: str, kind: type[T], remedy: str) -> T | None:
    """One record, for a request that cannot be answered if it is unreadable."""
    record = store.read([key]).get(key)
    try:
        return decode(record.data, kind) if record else None
    except CorruptRecord as error:
        raise Unreachable(f"the store's record {key} is unreadable ({error}); {remedy}") from error


def batches(operations: Iterable[Operation], limit: int = BATCH_BYTES) -> Iterator[list[Operation]]:
    """In order, as few commits as will each stay within the limit. A larger one goes alone."""
    batch: list[Operation] = []
    size = 0
    for operation in operations:
        if batch and size + size_of(operation) > limit:
            yield batch
            batch, size = [], 0
        batch.append(operation)
        size += size_of(operation)
    if batch:
        yield batch
