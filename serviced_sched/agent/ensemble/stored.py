"""Reads and writes the store's records about the managed ZooKeeper."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.identity import Authority, HostIdentity
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Check, Put, Record, Store

T = TypeVar("T")

AUTHORITY = records.AUTHORITIES.key("zookeeper")
ENSEMBLE = records.ENSEMBLE.path


class Stored(NamedTuple):
    """The values are None for records that are missing or unreadable."""

    ensemble: Ensemble | None
    authority: Authority | None
    is_restored: bool
    versions: dict[str, int]

    def put(self, ensemble: Ensemble) -> Put:
        return Put(ENSEMBLE, layout.encode(ensemble), self.versions.get(ENSEMBLE))

    def check_authority(self) -> Check:
        return Check(AUTHORITY, self.versions[AUTHORITY])


def read_stored(store: Store) -> Stored:
    found = store.read([ENSEMBLE, AUTHORITY, layout.RESTORED])
    authority = _decode(found.get(AUTHORITY), Authority)
    return Stored(
        _decode(found.get(ENSEMBLE), Ensemble),
        authority if authority and authority.signing in authority.ids else None,
        layout.RESTORED in found,
        {key: record.version for key, record in found.items()},
    )


def read_schedulers(store: Store, hosts: Iterable[str]) -> set[str]:
    """Returns those of the hosts that are schedulers. An unreadable record removes no member."""
    keys = {records.IDENTITIES.key(host): host for host in hosts}
    found = {key: _decode(record, HostIdentity) for key, record in store.read(keys).items()}
    return {keys[key] for key, each in found.items() if not each or each.role == "scheduler"}


def _decode(record: Record | None, value_type: type[T]) -> T | None:
    try:
        return layout.decode(record.data, value_type) if record else None
    except layout.CorruptRecord:
        return None
