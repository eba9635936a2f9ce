"""Makes a store hold what a backup holds.

A restore takes many commits. The first replaces the cluster's id with a claim, which keeps agents
out. The last writes the backup's id. Each commit between them checks the claim, so a restore stops
writing once another restore has taken over.

A rollback is a restore into the backup's own cluster. It keeps two things as they are now:

- Access. Nobody gets back the access that they have lost since the backup.
- The cluster network. A rollback stops no container, so the records that route to them stay.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.units import counted
from serviced_sched.model.value import Value
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING, Backup, RawRecords, decode_cluster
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
from serviced_sched.store.record_recovery import Rollback
from serviced_sched.store.records import (
    AUTHORITIES,
    IDENTITIES,
    RecordKind,
    durable_folders,
    folders_where,
    keys_of_member,
    kind_of,
)

T = TypeVar("T")

# The epoch is raised by this much, to cover elections since the backup that a wiped store forgot.
EPOCH_MARGIN = 200

# Rewriting `INTENT_HEAD` also fails any command that was decided while the store was half full.
_WRITTEN_LAST = (layout.CLUSTER, layout.RESTORED, layout.INTENT_HEAD)
# A session whose identity the backup lacks would tell its host that it has been removed.
_OF_LIVE_AGENTS = (layout.AGENTS, layout.SESSIONS)
_ATTEMPTS = 50


class Outcome(NamedTuple):
    replaced: str  # the id of the cluster that the store held, if any
    old_agents: list[str]  # the agents that had joined that cluster, if it is not the backup's
    kept: list[str]  # the keys that keep the store's value instead of the backup's


class _Claim(Value, frozen=True):
    """The cluster's record during a restore. Agents can decode it as a `Cluster`."""

    id: str
    format: int
    replaces: str = ""  # the id that was there before


def restore(store: Store, backup: Backup, *, replace: bool, dry_run: bool = False) -> Outcome:
    """Restores the backup. It is safe to repeat after StoreUnavailable, or after a crash."""
    backed_up = restorable_records(backup) | {layout.RESTORED: layout.EMPTY}
    folders = {*durable_folders(), *map(folder_of, backed_up), *_OF_LIVE_AGENTS}
    cluster = decode_cluster(backed_up[layout.CLUSTER])
    with closing(RawRecords(store, folders, atomic=())) as stored:
        claim: Check | None = None
        for _ in range(_ATTEMPTS):
            stored.refresh()
            if claim and _version_of(stored.records, layout.CLUSTER) != claim.version:
                raise Blocked("another restore has taken this store over; let that one finish")
            wanted, outcome = backed_up, _check_target(stored.records, backed_up, replace)
            if cluster and cluster.id == outcome.replaced:
                current = {key: stored.records[key].data for key in _durable_keys(stored.records)}
                wanted = apply_rollback_rules(backed_up, current, backup.taken)
                kept = (k for k in {*wanted, *backed_up} if wanted.get(k) != backed_up.get(k))
                outcome = outcome._replace(kept=sorted(kept))
                wanted = keep_current_network(wanted, current)
            if dry_run:
                return outcome
            with suppress(Conflict):  # An agent that had not noticed the claim has written.
                if not claim:
                    store_format = cluster.format if cluster else 1
                    claim = _write_claim(store, stored, outcome.replaced, store_format)
                    continue
                _write_records(store, stored, claim, wanted, backup.epoch + EPOCH_MARGIN)
                return outcome
    raise StoreUnavailable("something keeps writing to the store")


def restorable_records(backup: Backup) -> dict[str, bytes]:
    """Returns the records to store. It leaves out any that would stop a restore half-way."""
    keys = _durable_keys(backup.records)
    records = {key: backup.records[key] for key in keys if _fits(key, backup.records[key])}
    if layout.CLUSTER not in records:
        raise BadInput(f"the backup lacks {layout.CLUSTER}; use another")
    if (cluster := decode_cluster(records[layout.CLUSTER])) and cluster.format > FORMAT_VERSION:
        raise BadInput(
            f"the backup's records are in format {cluster.format}, and this version knows only "
            f"up to {FORMAT_VERSION}; upgrade serviced-sched"
        )
    return records


def apply_rollback_rules(
    backed_up: Mapping[str, bytes], current: Mapping[str, bytes], backup_time: str
) -> dict[str, bytes]:
    """Returns the records to store. Where they differ, each kind's `on_rollback` chooses."""
    records = dict(backed_up)
    for key in backed_up.keys() | current.keys():
        old, new, kind = backed_up.get(key), current.get(key), kind_of(key)
        if old == new or not (kind and kind.on_rollback):
            continue
        old_value, new_value = _try_decode(key, old, kind), _try_decode(key, new, kind)
        is_unreadable = new is not None and new_value is None
        rollback = Rollback(key.partition("/")[2], old_value, new_value, is_unreadable, backup_time)
        chosen = {"backup": old, "current": new, "delete": None}[kind.on_rollback(rollback)]
        if chosen is None:
            records.pop(key, None)
        else:
            records[key] = chosen
    _drop_removed_hosts(records, backed_up, current)
    return records


def _drop_removed_hosts(records: dict[str, bytes], *sources: Mapping[str, bytes]) -> None:
    """The store may itself come from an older backup, so either may know of a removal."""
    key = AUTHORITIES.key("hosts")
    if not (chosen := _try_decode(key, records.get(key), AUTHORITIES)):
        return
    authority = chosen
    for source in sources:
        authority = authority.merged_with(_try_decode(key, source.get(key), AUTHORITIES) or chosen)
    if authority != chosen:
        records[key] = layout.encode(authority)
    for name in _names_in(IDENTITIES.folder, records):
        identity = _try_decode(IDENTITIES.key(name), records[IDENTITIES.key(name)], IDENTITIES)
        if identity and identity.id in authority.removed:
            for each in keys_of_member(name):
                records.pop(each, None)


def keep_current_network(
    backed_up: Mapping[str, bytes], current: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Returns the records to store, with the network's current records in place of the backup's.

    A record that only the backup has comes back, unless its address has a new owner.
    """
    kept = _network_addresses(current)
    in_use = set(kept.values()) - {""}
    displaced = {key for key, address in _network_addresses(backed_up).items() if address in in_use}
    records = {key: data for key, data in backed_up.items() if key not in displaced}
    return records | {key: current[key] for key in kept}


def _network_addresses(stored: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the address that each readable record of the network owns, or an empty string."""
    addresses = {}
    for key, data in stored.items():
        kind: RecordKind[Any] | None = kind_of(key)
        if kind and kind.routes_traffic and (value := _try_decode(key, data, kind)) is not None:
            addresses[key] = kind.address_of(value) if kind.address_of else ""
    return addresses


def _try_decode(key: str, data: bytes | None, kind: RecordKind[T]) -> T | None:
    with suppress(layout.CorruptRecord):
        return None if data is None else layout.decode_checked(key, data, kind)
    return None


def _check_target(
    stored: Mapping[str, Record], wanted: Mapping[str, bytes], replace: bool
) -> Outcome:
    """Says what the restore would replace. Without `replace`, raises Blocked if data is at risk."""
    cluster = decode_cluster(wanted[layout.CLUSTER])
    held = _Claim("", FORMAT_VERSION)
    with suppress(KeyError, layout.CorruptRecord):
        held = layout.decode(stored[layout.CLUSTER].data, _Claim)
    if held.format > FORMAT_VERSION:
        raise BadInput("a newer version has used this store; upgrade serviced-sched")
    replaced = held.replaces if held.id == RESTORING else held.id
    is_rollback = cluster is not None and cluster.id == replaced
    services = len(_names_in(layout.SERVICES, stored))
    if held.id != RESTORING and (layout.CLUSTER in stored or services) and not replace:
        raise Blocked(_format_refusal(replaced, is_rollback, services, layout.RESTORED in stored))
    old_agents = [] if is_rollback or not replaced else _names_in(layout.AGENTS, stored)
    return Outcome(replaced, old_agents, [])


def _format_refusal(held: str, is_rollback: bool, services: int, is_restored: bool) -> str:
    if is_rollback and is_restored:
        return (
            f"this store holds cluster {held} as restored, and waits for `brake release`; "
            "add --replace to restore it again"
        )
    what = f"cluster {held}" if held else "a cluster whose id is missing or unreadable"
    if is_rollback:
        advice = "to roll it back, take a `backup` of it first, then add --replace"
    elif services:
        advice = "name another --root or --data-dir, or take a `backup` of it and add --replace"
    else:
        advice = "if an agent created it after the store was wiped, add --replace"
    return f"this store holds {what}, with {counted(services, 'service')}; {advice}"


def _write_claim(store: Store, stored: RawRecords, replaced: str, store_format: int) -> Check:
    """Returns the condition that the claim still holds.

    The claim has the backup's format, so an older agent that can read the backup waits for it.
    """
    claim = layout.encode(_Claim(RESTORING, store_format, replaced))
    put = _put(stored.records, layout.CLUSTER, claim)
    brake = _put(stored.records, layout.RESTORED, layout.EMPTY)
    store.commit([put, brake, *_depose_leader(stored.records, stored.epoch)])
    return Check(layout.CLUSTER, version_after(put))


def _write_records(
    store: Store, stored: RawRecords, claim: Check, wanted: Mapping[str, bytes], min_epoch: int
) -> None:
    records, epoch = stored.records, max(stored.epoch, min_epoch)
    # The fence is the version of the epoch's record, and each write raises that by only one.
    for passed in range(stored.epoch, epoch):
        store.commit([claim, _next_epoch(passed)])
    for batch in layout.batches(_differences(records, wanted)):
        store.commit([claim, *batch])
    # Without its record, even an agent that has not noticed the claim joins again and rereads.
    agents = (key for key in records if folder_of(key) in _OF_LIVE_AGENTS and _is_valid_key(key))
    for batch in layout.batches(Delete(key, records[key].version) for key in agents):
        store.commit([claim, *batch])
    last = (_put(records, key, wanted[key]) for key in _WRITTEN_LAST if key in wanted)
    store.commit([*last, *_depose_leader(records, epoch)])


def _differences(stored: Mapping[str, Record], wanted: Mapping[str, bytes]) -> list[Operation]:
    """Returns the operations that turn the stored records into the wanted ones.

    Revisions are written first and deleted last, or a cache would take their services as corrupt.
    """

    def in_order(keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=lambda key: (folder_of(key) != layout.REVISIONS, key))

    differing = (key for key in wanted if key not in stored or stored[key].data != wanted[key])
    surplus = _durable_keys(key for key in stored if key not in wanted)
    early = (key for key in differing if key not in _WRITTEN_LAST)
    return [
        *(_put(stored, key, wanted[key]) for key in in_order(early)),
        *(Delete(key, stored[key].version) for key in reversed(in_order(surplus))),
    ]


def _depose_leader(stored: Mapping[str, Record], epoch: int) -> list[Operation]:
    unlock = [Delete(LOCK, stored[LOCK].version)] if LOCK in stored else []
    return [_next_epoch(epoch), *unlock]


def _next_epoch(epoch: int) -> Put:
    return Put(EPOCH, b"%d" % (epoch + 1), epoch - 1 if epoch else None)


def _put(stored: Mapping[str, Record], key: str, data: bytes) -> Put:
    return Put(key, data, _version_of(stored, key))


def _version_of(stored: Mapping[str, Record], key: str) -> int | None:
    return stored[key].version if key in stored else None


def _names_in(folder: str, keys: Iterable[str]) -> list[str]:
    return sorted(key.partition("/")[2] for key in keys if folder_of(key) == folder)


def _durable_keys(keys: Iterable[str]) -> list[str]:
    """Returns the keys that a restore writes or deletes. That includes unknown folders."""
    transient = folders_where(lambda kind: kind.transient)
    return [key for key in keys if folder_of(key) not in transient and _is_valid_key(key)]


def _is_valid_key(key: str) -> bool:
    """Another program's znode may have a name that no store can write."""
    with suppress(BadInput):
        return bool(checked_keys([key]))
    return False


def _fits(key: str, data: bytes) -> bool:
    """Returns whether one commit can hold it and the claim. Only another program writes more."""
    return size_of(Put(key, data, None)) + size_of(Check(layout.CLUSTER, 0)) <= MAX_COMMIT_BYTES
