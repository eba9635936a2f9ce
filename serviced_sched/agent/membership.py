"""Joins the cluster under a name that no other live agent has, and rejoins after an outage."""

import logging
import secrets
from collections.abc import Callable
from contextlib import closing, suppress

from serviced_sched.model.assignment import Assignments
from serviced_sched.model.errors import BadInput
from serviced_sched.model.membership import FORMAT_VERSION, Cluster, Presence
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.interface import Conflict, Delete, Put, Record, Store, StoreUnavailable

log = logging.getLogger(__name__)

# ZooKeeper expires sessions on its ticks, which are 2 s apart unless configured otherwise.
_EXPIRY_MARGIN = 4.0


class Refused(BadInput):
    """This agent cannot be in this cluster, and must exit."""


class Membership:
    def __init__(
        self,
        store: Store,
        name: str,
        presence: Presence,
        wake: Callable[[], None],
        random_hex: Callable[[int], str] = secrets.token_hex,
    ) -> None:
        self.cluster: Cluster | None = None  # the first that it finds, for the life of the process
        self.joined = False  # false whenever that is in doubt
        self.is_orphaned = False  # the store holds another cluster, or none
        self.joins = 0  # how often it has become true
        self.predecessor: str | None = None  # the run of this agent that died before this one
        self._store, self._name, self._presence = store, name, presence
        self._random_hex = random_hex
        self._key = layout.key(layout.AGENTS, name)
        self._feed = store.feed(wake, keys=(layout.CLUSTER, self._key))
        self._records: dict[str, Record | None] = {}
        self._rival_since: float | None = None

    def step(self, now: float) -> None:
        joined = False
        try:
            self._records.update(self._feed.poll())
            joined = self._in_own_cluster() and self._holds_name(now)
        except Conflict:  # someone else wrote first, and the feed will say what
            pass
        except StoreUnavailable:
            self._rival_since = None  # sessions do not age while the ensemble is down
            raise
        finally:
            self.joins += joined and not self.joined
            self.joined = joined

    def _in_own_cluster(self) -> bool:
        record = self._records.get(layout.CLUSTER)
        if not record and not self.cluster:
            new = Cluster(self._random_hex(6), FORMAT_VERSION)
            self._store.commit([Put(layout.CLUSTER, layout.encode(new), None)])
            return False
        try:
            found = _read_cluster(record) if record else None
        except layout.CorruptRecord as error:
            assert record
            if not self.is_orphaned:
                self._rewrite_cluster(record, error)
            return False
        if found and found.id == RESTORING:
            if not self.is_orphaned:
                log.warning("the store is being restored; waiting for that to finish")
            self.is_orphaned = True
            return False
        self.cluster = self.cluster or found
        assert self.cluster
        same = found is not None and found.id == self.cluster.id
        if not same and not self.is_orphaned:
            log.error(
                "the store no longer holds cluster %s. Its instances keep running here; "
                "restore the store, or restart this agent to join a new cluster",
                self.cluster.id,
            )
        self.is_orphaned = not same
        return same

    def _rewrite_cluster(self, record: Record, error: layout.CorruptRecord) -> None:
        """A new agent learns the id from the assignments, each of which carries it."""
        ids = {self.cluster.id} if self.cluster else _stamped_ids(self._store)
        if len(ids) != 1:
            raise Refused(
                f"the store's record {layout.CLUSTER} is unreadable ({error}), and nothing else "
                "tells the cluster's id; restore a backup, or start with another --root"
            )
        log.error("rewriting the record %s, which is unreadable: %s", layout.CLUSTER, error)
        cluster = self.cluster or Cluster(ids.pop(), FORMAT_VERSION)
        self._store.commit([Put(layout.CLUSTER, layout.encode(cluster), record.version)])

    def _holds_name(self, now: float) -> bool:
        record = self._records.get(self._key)
        if not record:
            self._rival_since = None
            self._store.commit(
                [Put(self._key, layout.encode(self._presence), None, ephemeral=True)]
            )
            return False
        try:
            holder = layout.decode_unchanged(record, Presence)
        except layout.CorruptRecord as error:
            # An agent that had the name replaces its record at once, so a newcomer waits for that.
            if self.joins or self._has_waited(now, self._presence.session_timeout):
                log.error("replacing the record %s, which is unreadable: %s", self._key, error)
                self._store.commit([Delete(self._key, record.version)])
            return False
        if holder.run == self._presence.run:
            return True
        if holder.installation == self._presence.installation and not self.predecessor:
            self._store.commit([Delete(self._key, record.version)])
            self.predecessor = holder.run
            return False
        # It may have died a moment ago. Only outliving its session proves that it has not.
        if self._has_waited(now, holder.session_timeout):
            raise Refused(
                f"an agent named {self._name} is already running, at {holder.url}; "
                "stop it, or choose another --name"
            )
        return False

    def _has_waited(self, now: float, session_timeout: float) -> bool:
        patience = session_timeout + _EXPIRY_MARGIN
        if self._rival_since is None:
            log.warning("the name %s is in use; waiting %g s for it", self._name, patience)
            self._rival_since = now
        return now - self._rival_since > patience


def _stamped_ids(store: Store) -> set[str]:
    ids = set()
    with closing(store.feed(lambda: None, folders=[layout.ASSIGNMENTS])) as feed:
        for record in filter(None, feed.poll(fresh=True).values()):
            with suppress(layout.CorruptRecord):
                ids.add(layout.decode(record.data, Assignments).cluster)
    return ids - {""}


def _read_cluster(record: Record) -> Cluster:
    cluster = layout.decode(record.data, Cluster)
    if cluster.format > FORMAT_VERSION:
        raise Refused(
            f"the store is in format {cluster.format}, and this version knows only up to "
            f"{FORMAT_VERSION}; upgrade serviced-sched"
        )
    return cluster
