"""Joins the cluster under a name that no other live agent has, and rejoins after an outage."""

import logging
import secrets
from collections.abc import Callable
from contextlib import closing, suppress

from serviced_sched.agent.config import ANY_CLUSTER
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import FORMAT_VERSION, Cluster, Member, Orphan
from serviced_sched.model.errors import BadInput
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.interface import Conflict, Delete, Put, Record, Store, StoreUnavailable
from serviced_sched.store.remote.protocol import HostRemoved

log = logging.getLogger(__name__)

# ZooKeeper expires sessions on its ticks, which are 2 s apart unless configured otherwise.
_EXPIRY_MARGIN = 4.0


class Refused(BadInput):
    """This agent cannot be in this cluster, and must exit."""


class Membership:
    """Keeps one agent in its cluster. Call `step` whenever the store wakes the agent."""

    def __init__(
        self,
        store: Store,
        name: str,
        member: Member,
        wake: Callable[[], None],
        random_hex: Callable[[int], str] = secrets.token_hex,
        saved: SavedState | None = None,
        leaves_cluster: str = "",
        creation_delay: float = 0.0,
    ) -> None:
        self.cluster: Cluster | None = None  # It never moves to another cluster than its first.
        self.joined = False  # This is false whenever the agent is not sure.
        self.is_orphaned = False  # whether the store holds another cluster, or none
        self.joins = 0  # how often `joined` has become true
        self.predecessor: str | None = None  # the run of this agent that died before this one
        self._store, self._name, self._member = store, name, member
        self._random_hex = random_hex
        self._saved, self._leaves_cluster = saved or SavedState(), leaves_cluster
        self._creation_delay = creation_delay
        self._empty_since: float | None = None
        self._has_left_notice = False  # since the store was last seen to hold a cluster
        self._key = layout.key(layout.AGENTS, name)
        self._feed = store.feed(wake, keys=(layout.CLUSTER, self._key))
        self._records: dict[str, Record | None] = {}
        self._name_taken_since: float | None = None

    def step(self, now: float) -> None:
        joined = False
        try:
            self._records.update(self._feed.poll())
            joined = self._join_own_cluster(now) and self._claim_name(now)
        except Conflict:  # Someone else wrote first, and the feed will bring that write.
            pass
        except HostRemoved as removal:
            raise Refused(str(removal)) from None
        except StoreUnavailable:
            self._name_taken_since = None  # Sessions do not age while the ensemble is down.
            raise
        finally:
            self.joins += joined and not self.joined
            self.joined = joined

    def _join_own_cluster(self, now: float) -> bool:
        """Returns whether the store holds this agent's cluster. It may create the cluster."""
        record = self._records.get(layout.CLUSTER)
        if not record and not self.cluster:
            self._create_cluster(now)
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
        if found and not self.cluster:
            self._check_may_join(found)
        if found and (not self.cluster or self.cluster.id == found.id):
            self.cluster = found
            self._saved.join(found.id)
        assert self.cluster
        is_same = self.cluster is found
        if not is_same and not self.is_orphaned:
            log.error(
                "the store no longer holds cluster %s. Its instances keep running here; %s",
                self.cluster.id,
                _recovery_advice(self.cluster.id),
            )
        self.is_orphaned = not is_same
        if not found and not self._has_left_notice:
            self._leave_notice(self.cluster.id)
        self._has_left_notice = not found
        return is_same

    def _must_return_to(self, cluster: str) -> bool:
        return bool(cluster) and self._leaves_cluster not in (cluster, ANY_CLUSTER)

    def _check_may_join(self, found: Cluster) -> None:
        if (last_id := self._saved.state.cluster) != found.id and self._must_return_to(last_id):
            raise Refused(
                f"this agent belongs to cluster {last_id}, but the store holds cluster {found.id}; "
                + _recovery_advice(last_id)
            )

    def _create_cluster(self, now: float) -> None:
        """Refuses if the store is known to have lost a cluster, whose instances may still run."""
        notices = _find_orphans(self._store).items()
        orphans = {host: cluster for host, cluster in notices if self._must_return_to(cluster)}
        if self._store.read([layout.CLUSTER]):  # The feed will bring it.
            return
        if self._must_return_to(last_id := self._saved.state.cluster):
            with suppress(StoreUnavailable):  # A worker may not create the root.
                self._leave_notice(last_id)
            raise Refused(
                f"this agent belongs to cluster {last_id}, but the store holds no cluster; "
                + _recovery_advice(last_id)
            )
        if orphans:
            host, lost = min(orphans.items())
            raise Refused(
                f"the store holds no cluster, but {host} belongs to cluster {lost} and has looked "
                f"for it here, so no new one is created; {_recovery_advice(lost)}"
            )
        self._empty_since = now if self._empty_since is None else self._empty_since
        if now - self._empty_since < self._creation_delay:
            return
        new = Cluster(self._random_hex(6), FORMAT_VERSION)
        self._store.commit([Put(layout.CLUSTER, layout.encode(new), None)])

    def _leave_notice(self, cluster: str) -> None:
        """Tells agents with no saved state, such as new pods, that the empty store is not new.

        The notice is stored as the host's status record, because workers may write those.
        """
        key = layout.key(layout.STATUS, self._name)
        with suppress(Conflict):
            self._store.commit([Put(key, layout.encode(Orphan(cluster)), None)])

    def _rewrite_cluster(self, record: Record, error: layout.CorruptRecord) -> None:
        """Rewrites the cluster's record. A new agent learns the id from the hosts' assignments."""
        ids = {self.cluster.id} if self.cluster else _ids_in_assignments(self._store)
        if len(ids) != 1:
            raise Refused(
                f"the store's record {layout.CLUSTER} is unreadable ({error}), and nothing else "
                "tells the cluster's id; restore a backup, or start with another --root"
            )
        log.error("rewriting the record %s, which is unreadable: %s", layout.CLUSTER, error)
        # Every agent can read format 1, and the leader raises it again when that is safe.
        cluster = self.cluster or Cluster(ids.pop(), 1)
        self._store.commit([Put(layout.CLUSTER, layout.encode(cluster), record.version)])

    def _claim_name(self, now: float) -> bool:
        """Takes one step towards holding the name, and returns whether this run holds it."""
        record = self._records.get(self._key)
        if not record:
            self._name_taken_since = None
            self._store.commit([Put(self._key, layout.encode(self._member), None, ephemeral=True)])
            return False
        try:
            holder = layout.decode_write_once(record, Member)
        except layout.CorruptRecord as error:
            # An agent that had the name replaces its record at once, so a newcomer waits for that.
            if self.joins or self._has_outwaited_session(now, self._member.session_timeout):
                log.error("replacing the record %s, which is unreadable: %s", self._key, error)
                self._store.commit([Delete(self._key, record.version)])
            return False
        if holder.run == self._member.run:
            return True
        if holder.installation == self._member.installation and not self.predecessor:
            self._store.commit([Delete(self._key, record.version)])
            self.predecessor = holder.run
            return False
        # The holder may have just died. It is alive only if its record outlasts its session.
        if self._has_outwaited_session(now, holder.session_timeout):
            raise Refused(
                f"an agent named {self._name} is already running, at {holder.url}; "
                "stop it, or choose another --name"
            )
        return False

    def _has_outwaited_session(self, now: float, session_timeout: float) -> bool:
        wait = session_timeout + _EXPIRY_MARGIN
        if self._name_taken_since is None:
            log.warning("the name %s is in use; waiting %g s for it", self._name, wait)
            self._name_taken_since = now
        return now - self._name_taken_since > wait


def _recovery_advice(cluster: str) -> str:
    return (
        "check --zookeeper and --root, and if the store has lost its data, `restore` a backup. "
        f"To leave that cluster instead, start the agent with --leave-cluster {cluster}"
    )


def _find_orphans(store: Store) -> dict[str, str]:
    """Returns the cluster of each agent that has left a notice, by the agent's name."""
    found = {}
    with closing(store.feed(lambda: None, folders=[layout.STATUS])) as feed:
        for key, record in feed.poll(fresh=True).items():
            with suppress(layout.CorruptRecord):
                if record:
                    found[key.partition("/")[2]] = layout.decode(record.data, Orphan).orphan_of
    return found


def _ids_in_assignments(store: Store) -> set[str]:
    ids = set()
    with closing(store.feed(lambda: None, folders=[layout.ASSIGNMENTS])) as feed:
        for record in filter(None, feed.poll(fresh=True).values()):
            with suppress(layout.CorruptRecord):
                ids.add(layout.decode(record.data, HostAssignments).cluster)
    return ids - {""}


def _read_cluster(record: Record) -> Cluster:
    cluster = layout.decode(record.data, Cluster)
    if cluster.format > FORMAT_VERSION:
        raise Refused(
            f"the store is in format {cluster.format}, and this version knows only up to "
            f"{FORMAT_VERSION}; upgrade serviced-sched"
        )
    return cluster
