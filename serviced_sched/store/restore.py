"""Rolling a cluster back to a backup gives nobody the access that they have lost since.

Rolling a cluster back stops no container, so the records that route to them stay as they are.

Making a store hold what a backup does.

That takes many commits. The first puts a claim in the place of the cluster's id, which keeps
agents out, and the last puts in the backup's id. Each between them checks the claim, so a restore
that another has taken over writes nothing more.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from datetime import datetime
from typing import NamedTuple, TypeVar

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.units import counted
from serviced_sched.model.value import Value
from serviced_sched.store import layout
from serviced_sched.store import records as soundness
from serviced_sched.store.backup import RESTORING, Backup, RawCopy, cluster_in
from serviced_sched.store.election import EPOCH, LOCK
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Check,
    Conflict,
    Delete,
    Operation,
    Put,
    Record,
    Store,
    StoreUnavailable,
    checked_keys,
    folder_of,
    size_of,
    version_after,
)

T = TypeVar("T")


def with_present_access(
    backed_up: Mapping[str, bytes], present: Mapping[str, bytes], taken: str
) -> dict[str, bytes]:
    """The records to store, given those of a backup and those that its cluster holds now."""
    records = dict(backed_up)
    for key in backed_up.keys() | present.keys():
        old, now = backed_up.get(key), present.get(key)
        if old == now:
            continue
        match folder_of(key):
            case layout.TOKENS:
                chosen = _token(key, old, now, taken)
            case layout.GRANTS:
                chosen = old if now is not None and _decoded(key, now, Grant) is None else now
            case layout.SECRETS:
                chosen = _secret(key, old, now)
            case _:
                continue
        if chosen is None:
            records.pop(key, None)
        else:
            records[key] = chosen
    return records


def _token(key: str, old: bytes | None, now: bytes | None, taken: str) -> bytes | None:
    """The store may itself come from an older backup, with tokens that this one has revoked."""
    if key == layout.ADMIN_TOKEN:
        return now if _decoded(key, now, Token) else old
    token = _decoded(key, now, Token)
    with suppress(ValueError):  # the backup's time is unreadable
        if token and token.created >= datetime.fromisoformat(taken).timestamp():
            return now
    return None


def _secret(key: str, old: bytes | None, now: bytes | None) -> bytes | None:
    """The later value wins. A removed secret returns, because restored services may need it."""
    earlier, present = _decoded(key, old, SealedSecret), _decoded(key, now, SealedSecret)
    return now if present and (not earlier or present.updated >= earlier.updated) else old


def _decoded(key: str, data: bytes | None, kind: type[T]) -> T | None:
    with suppress(layout.CorruptRecord):
        return None if data is None else soundness.decode(key, data, kind)
    return None


_KINDS: dict[str, type] = {
    layout.PEERS: Peer,
    layout.ENDPOINTS: ServiceEndpoints,
    layout.NETWORKS: NetworkRecord,
    layout.INGRESS: Ingress,
}


def with_present_network(
    backed_up: Mapping[str, bytes], present: Mapping[str, bytes]
) -> dict[str, bytes]:
    """A record that only the backup has returns, unless its address has a new owner."""
    kept = _readable(present)
    taken = set(map(_address, kept.values())) - {""}
    displaced = {key for key, record in _readable(backed_up).items() if _address(record) in taken}
    records = {key: data for key, data in backed_up.items() if key not in displaced}
    return records | {key: present[key] for key in kept}


def _readable(stored: Mapping[str, bytes]) -> dict[str, object]:
    records: dict[str, object] = {}
    for key, data in stored.items():
        if kind := _KINDS.get(folder_of(key)):
            with suppress(layout.CorruptRecord):
                records[key] = soundness.decode(key, data, kind)
    return records


def _address(record: object) -> str:
    if isinstance(record, Peer):
        return record.tunnel_address
    return record.address if isinstance(record, ServiceEndpoints) else ""


# For the elections since the backup, which a wiped store has forgotten.
EPOCH_MARGIN = 200

_LIVE_FOLDERS = (layout.AGENTS, folder_of(LOCK))
# Rewriting the head also fails any command that was decided on a half-filled store.
_WRITTEN_LAST = (layout.CLUSTER, layout.RESTORED, layout.INTENT_HEAD)
_ATTEMPTS = 50


class _Claim(Value, frozen=True):
    """Reads as a Cluster."""

    id: str
    format: int
    replaces: str = ""  # the id that was there before


class Outcome(NamedTuple):
    replaced: str  # the id of the cluster that the store held, if any
    strangers: list[str]  # agents that had joined it, if it is not the backup's
    kept: list[str]  # keys that are left as the store had them, and not as the backup does


def restorable(backup: Backup) -> dict[str, bytes]:
    """The records to store. None that would stop a restore half-way is among them."""
    records = {k: data for k, data in backup.records.items() if _is_state(k) and _fits(k, data)}
    if layout.CLUSTER not in records:
        raise BadInput(f"the backup lacks {layout.CLUSTER}; use another")
    if (cluster := cluster_in(records[layout.CLUSTER])) and cluster.format > FORMAT_VERSION:
        raise BadInput(
            f"the backup's records are in format {cluster.format}, and this version knows only "
            f"up to {FORMAT_VERSION}; upgrade serviced-sched"
        )
    return records


def restore(store: Store, backup: Backup, *, replace: bool, dry_run: bool = False) -> Outcome:
    """After StoreUnavailable, or a crash, it can be repeated."""
    backed_up = restorable(backup) | {layout.RESTORED: layout.EMPTY}
    folders = {*layout.FOLDERS, *map(folder_of, backed_up), layout.AGENTS}
    own = cluster_in(backed_up[layout.CLUSTER])
    with closing(RawCopy(store, folders, atomic=())) as stored:
        claim: Check | None = None
        for _ in range(_ATTEMPTS):
            stored.refresh()
            if claim and _version(stored.records, layout.CLUSTER) != claim.version:
                raise Blocked("another restore has taken this store over; let that one finish")
            wanted, outcome = backed_up, _outcome(stored.records, backed_up, replace)
            if own and own.id == outcome.replaced:
                present = {k: r.data for k, r in stored.records.items() if _is_state(k)}
                wanted = with_present_access(backed_up, present, backup.taken)
                kept = (k for k in {*wanted, *backed_up} if wanted.get(k) != backed_up.get(k))
                outcome = outcome._replace(kept=sorted(kept))
                wanted = with_present_network(wanted, present)
            if dry_run:
                return outcome
            with suppress(Conflict):  # with an agent that had not noticed the claim yet
                if not claim:
                    claim = _claim(store, stored, outcome.replaced, own.format if own else 1)
                    continue
                _fill(store, stored, claim, wanted, backup.epoch + EPOCH_MARGIN)
                return outcome
    raise StoreUnavailable("something keeps writing to the store")


def _outcome(stored: Mapping[str, Record], wanted: Mapping[str, bytes], replace: bool) -> Outcome:
    """Raises Blocked if there is something to lose."""
    own = cluster_in(wanted[layout.CLUSTER])
    held = _Claim("", FORMAT_VERSION)
    with suppress(KeyError, layout.CorruptRecord):
        held = layout.decode(stored[layout.CLUSTER].data, _Claim)
    if held.format > FORMAT_VERSION:
        raise BadInput("a newer version has used this store; upgrade serviced-sched")
    replaced = held.replaces if held.id == RESTORING else held.id
    is_own = own is not None and own.id == replaced
    services = len(_names_in(layout.SERVICES, stored))
    if held.id != RESTORING and (layout.CLUSTER in stored or services) and not replace:
        raise Blocked(_refusal(replaced, is_own, services, layout.RESTORED in stored))
    strangers = [] if is_own or not replaced else _names_in(layout.AGENTS, stored)
    return Outcome(replaced, strangers, [])


def _refusal(held: str, is_own: bool, services: int, is_restored: bool) -> str:
    if is_own and is_restored:
        return (
            f"this store holds cluster {held} as restored, and waits for `brake release`; "
            "add --replace to restore it again"
        )
    what = f"cluster {held}" if held else "a cluster whose id is missing or unreadable"
    if is_own:
        way_out = "to roll it back, take a `backup` of it first, then add --replace"
    elif services:
        way_out = "name another --root or --data-dir, or take a `backup` of it and add --replace"
    else:
        way_out = "if an agent created it after the store was wiped, add --replace"
    return f"this store holds {what}, with {counted(services, 'service')}; {way_out}"


def _claim(store: Store, stored: RawCopy, replaced: str, format: int) -> Check:
    """It has the backup's format, so that an older agent which can read the backup waits."""
    claim = layout.encode(_Claim(RESTORING, format, replaced))
    put = _put(stored.records, layout.CLUSTER, claim)
    hold = _put(stored.records, layout.RESTORED, layout.EMPTY)
    store.commit([put, hold, *_deposing(stored.records, stored.epoch)])
    return Check(layout.CLUSTER, version_after(put))


def _fill(
    store: Store, stored: RawCopy, claim: Check, wanted: Mapping[str, bytes], least_epoch: int
) -> None:
    records, epoch = stored.records, max(stored.epoch, least_epoch)
    # The fence is the record's version, which only writing it raises.
    for passed in range(stored.epoch, epoch):
        store.commit([claim, _next_epoch(passed)])
    for batch in layout.batches(_changes(records, wanted)):
        store.commit([claim, *batch])
    # An agent that has not noticed the claim then joins anew all the same, and rereads.
    presences = (key for key in records if folder_of(key) == layout.AGENTS and _is_key(key))
    for batch in layout.batches(Delete(key, records[key].version) for key in presences):
        store.commit([claim, *batch])
    last = (_put(records, key, wanted[key]) for key in _WRITTEN_LAST if key in wanted)
    store.commit([*last, *_deposing(records, epoch)])


def _changes(stored: Mapping[str, Record], wanted: Mapping[str, bytes]) -> list[Operation]:
    """What is referred to comes first and goes last, or a mirror would take a record as corrupt."""

    def in_order(keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=lambda key: (folder_of(key) != layout.REVISIONS, key))

    differing = (key for key in wanted if key not in stored or stored[key].data != wanted[key])
    surplus = (key for key in stored if key not in wanted and _is_state(key))
    early = (key for key in differing if key not in _WRITTEN_LAST)
    return [
        *(_put(stored, key, wanted[key]) for key in in_order(early)),
        *(Delete(key, stored[key].version) for key in reversed(in_order(surplus))),
    ]


def _deposing(stored: Mapping[str, Record], epoch: int) -> list[Operation]:
    freeing = [Delete(LOCK, stored[LOCK].version)] if LOCK in stored else []
    return [_next_epoch(epoch), *freeing]


def _next_epoch(epoch: int) -> Put:
    return Put(EPOCH, b"%d" % (epoch + 1), epoch - 1 if epoch else None)


def _put(stored: Mapping[str, Record], key: str, data: bytes) -> Put:
    return Put(key, data, _version(stored, key))


def _version(stored: Mapping[str, Record], key: str) -> int | None:
    return stored[key].version if key in stored else None


def _names_in(folder: str, keys: Iterable[str]) -> list[str]:
    return sorted(key.partition("/")[2] for key in keys if folder_of(key) == folder)


def _is_state(key: str) -> bool:
    return folder_of(key) not in _LIVE_FOLDERS and _is_key(key)


def _is_key(key: str) -> bool:
    """Another program's znode may have a name that no store can write."""
    with suppress(BadInput):
        return bool(checked_keys([key]))
    return False


def _fits(key: str, data: bytes) -> bool:
    """Beside the claim. Only another program can have written a record that does not."""
    return size_of(Put(key, data, None)) + size_of(Check(layout.CLUSTER, 0)) <= MAX_COMMIT_BYTES
