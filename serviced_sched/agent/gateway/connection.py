"""Carries out the requests of one connected host, as far as the policy allows them.

Every request reads the host's identity from the store itself. So a removal holds from the moment
of its commit, however far this scheduler's cache is behind.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from serviced_sched.agent.gateway import policy, reports, sessions
from serviced_sched.agent.gateway.network_scope import NetworkTables, out_of_scope
from serviced_sched.agent.gateway.policy import Standing, StoreState
from serviced_sched.agent.gateway.watches import Watches
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import FORMAT_VERSION, Cluster, Member
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.host_session import HostSession
from serviced_sched.model.identity import HostIdentity, not_a_member, way_back
from serviced_sched.model.receipts import receipts_for
from serviced_sched.model.report import HostReport
from serviced_sched.model.task import Task
from serviced_sched.security.certificates import Holder
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout, records
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import (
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
)
from serviced_sched.store.records import RecordKind
from serviced_sched.store.remote import protocol
from serviced_sched.store.remote.protocol import Done, Failed, NotAllowed, NotCarriedOut, Outcome

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_WATCHES = 50_000  # The watches of closed feeds add up, and a new connection has none.
_AUTHORITY = records.AUTHORITIES.key("hosts")
# A host that waits for a restore is shown only this. It then keeps everything running, even under
# `on_disconnect: stop`, and never tries to create a cluster.
_WHILE_WAITING = {layout.CLUSTER: Record(layout.encode(Cluster(RESTORING, FORMAT_VERSION)), 0)}


class Scheduler(NamedTuple):
    """What all connections of one gateway share."""

    name: str
    run: str
    store: Store
    cache: StoreCache
    keyring: Keyring
    cluster: Callable[[], Cluster | None]  # the one that this agent has joined
    clock: Callable[[], float]


class HostConnection:
    """`admit` and `handle` block, and several threads may call `handle` at once."""

    def __init__(
        self,
        scheduler: Scheduler,
        watches: Watches["HostConnection"],
        holder: Holder,
        hello: protocol.Hello,
        send: Callable[[protocol.Stale | protocol.Closing], None],
    ) -> None:
        self.holder, self.send = holder, send
        self.standing: Standing = "unknown"
        self.heard = 0.0  # when the host last sent anything, by the gateway's stopwatch
        self.end_reason = ""
        timeout = min(hello.session_timeout, sessions.MAX_TIMEOUT)
        self.session = HostSession(
            holder.identity, "", hello.client, hello.attempt, timeout, scheduler.name, scheduler.run
        )
        self._scheduler, self._store, self._watches = scheduler, scheduler.store, watches
        self._host = host = holder.name
        self._identity_key = records.IDENTITIES.key(host)
        self._session_key, self._agent_key = records.SESSIONS.key(host), records.AGENTS.key(host)
        self._document_key = records.ASSIGNMENTS.key(host)
        self._has_logged_refusal = False
        self._withheld: set[str] = set()  # the keys that a fresh cache last showed out of scope

    def admit(self) -> Outcome:
        """Answers the host's `Hello`, and takes over its session if it has one."""
        try:
            found, state = self._read_with_state([self._session_key, self._agent_key, _AUTHORITY])
            self.standing = policy.standing_of(self.holder, state)
            session = _decode(found, records.SESSIONS, self._host)
            authority = _decode(found, records.AUTHORITIES, "hosts")
            if policy.is_removed(self.holder, state, session, authority):
                return Failed("removed", self._needs_token("was removed from the cluster"))
            if self.standing == "unknown":
                return Failed("not allowed", not_a_member(self._host))
            is_member = self.standing == "member"
            authority = authority if is_member else None
            now = self._scheduler.clock()
            if problem := policy.certificate_problem(self.holder, authority, now):
                return Failed("not allowed", self._needs_token(f"is refused: {problem}"))
            if is_member:
                self._take_over(found)
            return Done()
        except SchedulerError as error:
            return Failed("unavailable", str(error))

    def handle(self, request: protocol.Request) -> Outcome:
        try:
            if self.end_reason:
                raise NotCarriedOut(self.end_reason)
            return self._carry_out(request)
        except Conflict as conflict:
            return Failed("conflict", conflict.key)
        except NotCarriedOut as error:
            return Failed("not carried out", str(error))
        except NotAllowed as error:
            return Failed("not allowed", str(error))
        except SchedulerError as error:
            return Failed("unavailable", str(error))

    def reclaim_session(self) -> None:
        """Takes the session back, after a delayed write of an earlier connection has moved it."""
        self._take_over(self._store.read([self._session_key, self._agent_key]))

    def end(self, reason: str) -> None:
        """Makes the host connect again, which tells it where it stands. Any thread may call it."""
        if not self.end_reason:
            self.end_reason = reason
            self._watches.close(self)
            self.send(protocol.Closing(reason))

    def _carry_out(self, request: protocol.Request) -> Done:
        if isinstance(request, protocol.Read):
            return self._read(checked_keys(request.keys), watch=request.watch)
        if isinstance(request, protocol.ReadSecret):
            return Done(self._read_secret(request.name))
        if isinstance(request, protocol.Commit):
            self._commit([write.operation for write in request.writes])
        else:
            self._leave()
        return Done()

    def _read(self, keys: Sequence[str], *, watch: bool) -> Done:
        if self.standing == "waiting" and {layout.CLUSTER, self._agent_key}.issuperset(keys):
            self._read_as_admitted([])
            return Done(_WHILE_WAITING if layout.CLUSTER in keys else {})
        document = HostAssignments()
        if any(folder_of(key) == layout.REVISIONS for key in keys):
            document = self._read_document()
        policy.check_read(self._host, keys, document, watch=watch)
        withheld = self._out_of_scope([k for k in keys if folder_of(k) in layout.NETWORK_FOLDERS])
        keys = [key for key in keys if key not in withheld]
        if watch and self._watches.add(self, keys) > _MAX_WATCHES:
            self.end("it has too many watches")
        found, identity = self._read_as_member(keys)
        if watch:
            versions = {key: found[key].version if key in found else None for key in keys}
            self._watches.note_served(self, versions)
        shown = {key: self._as_shown(key, found, identity) for key in keys if key in found}
        return Done(shown, tuple(sorted(withheld)))

    def _out_of_scope(self, keys: Sequence[str]) -> set[str]:
        """Most of these reads follow a notice, and so need neither the store nor a lock."""
        if not keys:
            return set()
        cache = self._scheduler.cache
        tables = NetworkTables(
            cache.table(records.ASSIGNMENTS),
            cache.tasks,
            cache.table(records.NETWORKS),
            cache.table(records.ENDPOINTS),
            cache.table(records.INGRESS),
        )

        def withheld() -> set[str]:
            identity = cache.table(records.IDENTITIES).get(self._host)
            return out_of_scope(identity, keys, tables) if identity else set(keys)

        if (found := withheld()) <= self._withheld:
            return found
        with cache.current(fresh=True):  # The host may have read a later record than the cache has.
            found = withheld()
        known = self._withheld if len(self._withheld) < protocol.MAX_KEYS else set()
        self._withheld = known | found
        return found

    def _as_shown(self, key: str, found: Mapping[str, Record], identity: HostIdentity) -> Record:
        shown: object = None
        if key == self._identity_key:
            shown = replace(identity, receipt_key="")
        elif key == layout.CLUSTER and not _decode(found, records.CLUSTER, "cluster"):
            shown = self._scheduler.cluster()  # Only a scheduler may rewrite it.
        elif key == self._document_key and (
            document := _decode(found, records.ASSIGNMENTS, self._host)
        ):
            shown = replace(document, receipts=receipts_for(document, identity.receipt_key))
        return found[key]._replace(data=layout.encode(shown)) if shown else found[key]

    def _read_document(self) -> HostAssignments:
        """The cache is not used, since the host may already have read a later document."""
        found, _ = self._read_as_member([self._document_key])
        document = _decode(found, records.ASSIGNMENTS, self._host)
        return document or HostAssignments()

    def _read_tasks(self, document: HostAssignments) -> dict[str, Task]:
        cached = self._scheduler.cache.tasks
        revisions = {each.revision for each in document.assignments}
        tasks = {each: task for each in revisions if (task := cached.get(each))}
        missing = sorted(revisions - tasks.keys())
        found = self._store.read(map(records.REVISIONS.key, missing)) if missing else {}
        return tasks | {n: task for n in missing if (task := _decode(found, records.REVISIONS, n))}

    def _read_secret(self, name: str) -> dict[str, Record]:
        document = self._read_document()
        policy.check_secret(self._host, name, document, self._read_tasks(document))
        key, remedy = records.SECRETS.key(name), f"run `secret set {name}`"
        sealed = layout.fetch(self._store, key, records.SECRETS.value_type, remedy)
        return {name: Record(self._scheduler.keyring.open(name, sealed), 0)} if sealed else {}

    def _commit(self, operations: Sequence[Operation]) -> None:
        if len(checked_keys(each.key for each in operations)) < len(operations):
            raise NotAllowed("a key appears twice in one commit")
        found, identity = self._read_as_member([self._session_key])
        self._check_writes(identity, operations)
        guards: list[Operation] = [
            Check(key, found[key].version) for key in (self._identity_key, layout.CLUSTER)
        ]
        to_store = list(operations)
        for position, operation in enumerate(operations):
            if isinstance(operation, Put) and operation.key == self._agent_key:
                to_store[position] = operation._replace(ephemeral=False)
                guards.append(self._claim(found, layout.decode(operation.data, Member).run))
            elif isinstance(operation, Put) and folder_of(operation.key) == layout.STATUS:
                to_store[position] = operation._replace(data=self._trim_report(operation.data))
        try:
            self._store.commit([*guards, *to_store])
        except Conflict as conflict:
            if all(conflict.key != guard.key for guard in guards):
                raise
            self._commit(operations)  # For example, the host's certificate was just renewed.

    def _trim_report(self, data: bytes) -> bytes:
        report = layout.decode(data, HostReport)
        trimmed = reports.with_few_subnets(report)
        if report.storage and report.storage.used:
            document = self._read_document()
            trimmed = reports.with_own_volumes(trimmed, document, self._read_tasks(document))
        return data if trimmed == report else layout.encode(trimmed)

    def _check_writes(self, identity: HostIdentity, operations: Sequence[Operation]) -> None:
        try:
            for operation in operations:
                policy.check_write(identity, operation)
        except NotAllowed as refusal:
            if not self._has_logged_refusal:
                log.warning("%s", refusal)
            self._has_logged_refusal = True
            raise

    def _leave(self) -> None:
        found, _ = self._read_as_member([self._session_key, self._agent_key])
        session = self._live_session(found)
        if session and session.client == self.session.client:
            unchanged = Check(self._session_key, found[self._session_key].version)
            self._store.commit([unchanged, Delete(self._agent_key, found[self._agent_key].version)])

    def _take_over(self, found: Mapping[str, Record]) -> None:
        agent, session = _decode(found, records.AGENTS, self._host), self._live_session(found)
        is_unreadable = self._session_key in found and not _decode(
            found, records.SESSIONS, self._host
        )
        if not agent or not (
            is_unreadable or (session and sessions.should_take_over(session, self.session))
        ):
            return
        still_there = Check(self._agent_key, found[self._agent_key].version)
        try:
            self._store.commit([self._claim(found, agent.run), still_there])
        except Conflict:
            self.reclaim_session()

    def _claim(self, found: Mapping[str, Record], run: str) -> Put:
        stored, data = found.get(self._session_key), layout.encode(replace(self.session, run=run))
        return Put(self._session_key, data, stored.version if stored else None)

    def _live_session(self, found: Mapping[str, Record]) -> HostSession | None:
        agent = _decode(found, records.AGENTS, self._host)
        session = _decode(found, records.SESSIONS, self._host)
        return session if agent and session and agent.run == session.run else None

    def _read_as_member(self, keys: Sequence[str]) -> tuple[dict[str, Record], HostIdentity]:
        found, state = self._read_as_admitted(keys)
        if self.standing != "member" or not state.identity:
            raise StoreUnavailable("the store has lost data, and waits for `restore`")
        return found, state.identity

    def _read_as_admitted(self, keys: Sequence[str]) -> tuple[dict[str, Record], StoreState]:
        found, state = self._read_with_state(keys)
        if policy.standing_of(self.holder, state) != self.standing:
            self.end("its identity, or the cluster's record, has changed")
            raise NotCarriedOut(self.end_reason)
        return found, state

    def _read_with_state(self, keys: Sequence[str]) -> tuple[dict[str, Record], StoreState]:
        """Reads the state last, so that it is no older than the records."""
        if not (own := self._scheduler.cluster()):
            raise StoreUnavailable("it has not joined its cluster yet")
        last = (self._identity_key, layout.RESTORED, layout.CLUSTER)
        found = self._store.read([*(key for key in keys if key not in last), *last])
        # An unreadable record keeps its last good value, as it does for every other reader.
        identity = _decode(found, records.IDENTITIES, self._host)
        if self._identity_key in found and not identity:
            identity = self._scheduler.cache.table(records.IDENTITIES).get(self._host)
            if not identity:
                raise StoreUnavailable(self._needs_token("has an unreadable identity"))
        stored = (_decode(found, records.CLUSTER, "cluster") or own).id
        stored = stored if layout.CLUSTER in found else ""
        return found, StoreState(own.id, stored, layout.RESTORED in found, identity)

    def _needs_token(self, fate: str) -> str:
        return f"{self._host} {fate}, so it needs a new join token. {way_back(self._host)}"


def _decode(found: Mapping[str, Record], kind: RecordKind[T], name: str) -> T | None:
    """Returns None if the record is missing or unreadable."""
    with suppress(KeyError, layout.CorruptRecord):
        return layout.decode_checked(kind.key(name), found[kind.key(name)].data, kind)
    return None
