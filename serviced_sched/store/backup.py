"""Copying a store's durable records, while its cluster goes on working."""

import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from serviced_sched import __version__
from serviced_sched.model.assignment import UNKNOWN_REVISION, Assignments
from serviced_sched.model.errors import Blocked
from serviced_sched.model.membership import FORMAT_VERSION, Cluster
from serviced_sched.store import election, layout
from serviced_sched.store.backup_file import Backup
from serviced_sched.store.interface import Record, Store, StoreUnavailable
from serviced_sched.store.staging import Overlay
from serviced_sched.store.validation import folder_of

# The cluster's id while a restore is under way, so that no agent finds its own, or founds one.
RESTORING = "restoring"

# A large cluster never leaves these a quiet moment. All the others are read at one instant.
_RESTLESS = (
    layout.HOSTS,
    layout.STATUS,
    layout.ASSIGNMENTS,
    layout.WAITING,
    layout.BACKENDS,
    *layout.NETWORK_FOLDERS,
    layout.EVENTS,
)
_MAX_POLLS = 50


class RawCopy:
    """Records as they are stored, undecoded. `records` is as of the last `refresh`."""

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
        news = self._feed.poll(fresh=True)
        for key, record in news.items():
            if record:
                self.records[key] = record
            else:
                self.records.pop(key, None)
        return news.keys()

    def close(self) -> None:
        self._feed.close()


class Copier:
    """Keep one for each store: its feed lasts as long, and a later copy reads only the changes."""

    def __init__(self, store: Store) -> None:
        self._copy = RawCopy(store, layout.FOLDERS, {*layout.FOLDERS} - {*_RESTLESS})
        self._turn = threading.Lock()

    def take(self) -> Backup:
        with self._turn:
            records, epoch = self._read(), self._copy.epoch
        if layout.CLUSTER not in records:
            raise Blocked("this store holds no cluster; check that it is the one the agents use")
        if (cluster := cluster_in(records[layout.CLUSTER])) and cluster.id == RESTORING:
            raise Blocked("this store is being restored; let `restore` finish, or run it again")
        if cluster and cluster.format > FORMAT_VERSION:  # it may have folders unknown here
            raise Blocked("a newer version has used this store; upgrade serviced-sched")
        taken = datetime.now(UTC).isoformat(timespec="seconds")
        return Backup(records, epoch, taken, __version__)

    def _read(self) -> dict[str, bytes]:
        """Assignments are not read at the same instant as what they refer to.

        So one that refers to something absent is read again. If it has not changed by then, the
        store itself lacks that record, and the copy is faithful.
        """
        suspects: set[str] = set()
        for _ in range(_MAX_POLLS):
            changed = self._copy.refresh()
            stored = self._copy.records.items()
            records = {key: r.data for key, r in stored if folder_of(key) in layout.FOLDERS}
            confirmed, suspects = suspects.difference(changed), set(lacking(records))
            if suspects <= confirmed:
                return records
        raise StoreUnavailable("the store is changing too fast to be read consistently")


def cluster_in(data: bytes) -> Cluster | None:
    """None if the record is unreadable."""
    with suppress(layout.CorruptRecord):
        return layout.decode(data, Cluster)
    return None


def lacking(records: Mapping[str, bytes]) -> dict[str, set[str]]:
    """For each host's assignments, the absent records that they refer to, if there are any."""
    shown = Overlay().take_in({key: Record(data, 0) for key, data in records.items()})
    found = {}
    for key in (key for key in records if folder_of(key) == layout.ASSIGNMENTS):
        with suppress(layout.CorruptRecord):
            copies = layout.decode(records[key], Assignments).copies
            revisions = {copy.revision for copy in copies} - {UNKNOWN_REVISION}
            needed = {layout.key(layout.REVISIONS, revision) for revision in revisions}
            needed |= {layout.key(layout.SERVICES, copy.service) for copy in copies}
            if absent := {each for each in needed if shown.get(each) is None}:
                found[key] = absent
    return found
