"""Rolling a cluster back stops no container, so the records that route to them stay as they are."""

from collections.abc import Mapping
from contextlib import suppress

from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.store import layout, soundness
from serviced_sched.store.validation import folder_of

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
