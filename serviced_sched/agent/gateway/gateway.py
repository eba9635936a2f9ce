"""The gateway's loop. It tells connected hosts what has changed, and notices those that are silent.

It follows the store through the scheduler's cache, so a host costs no watch and no thread.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf

from serviced_sched.agent.gateway import policy
from serviced_sched.agent.gateway.connection import HostConnection, Scheduler
from serviced_sched.agent.gateway.sessions import (
    MAX_TIMEOUT,
    LiveSessions,
    Stopwatch,
    should_take_over,
)
from serviced_sched.agent.gateway.watches import Watches
from serviced_sched.agent.system import System
from serviced_sched.security.certificates import Holder
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes, Subscription
from serviced_sched.store.interface import Conflict, StoreUnavailable
from serviced_sched.store.remote import protocol

log = logging.getLogger(__name__)

_TICK = 0.5  # how often it looks for silent hosts
_MAX_CONNECTIONS = 4  # of one host; a further one ends its oldest
_AFFECTS_EVERY_HOST = (records.CLUSTER, records.RESTORED, records.AUTHORITIES)


class Gateway:
    def __init__(self, scheduler: Scheduler, system: System) -> None:
        self.loop = system.loop("the gateway loop", self.step)
        self._scheduler, self._steady = scheduler, system.steady
        self._watches: Watches[HostConnection] = Watches()
        self._stopwatch = Stopwatch()
        self._lock = threading.Lock()
        self._connections: dict[str, tuple[HostConnection, ...]] = {}  # by host
        self._unchecked: set[str] = set()  # the hosts that have just been admitted
        self._followed: tuple[Subscription, LiveSessions] | None = None
        self._heard: dict[str, float] = {}  # by host, for the sessions that name this gateway
        self._last_tick, self._away_since = -inf, inf

    def connect(
        self,
        holder: Holder,
        hello: protocol.Hello,
        send: Callable[[protocol.Stale | protocol.Closing], None],
    ) -> tuple[HostConnection, protocol.Outcome]:
        """Blocks while it reads the store. `send` is called from any thread, and must not block.

        The caller reports each message with `hear`, and calls the connection's `end` at last.
        """
        connection = HostConnection(self._scheduler, self._watches, holder, hello, send)
        outcome = connection.admit()
        if isinstance(outcome, protocol.Done):
            self.hear(connection)
            self._watches.open(connection)
            with self._lock:
                all_open = (*self._connections.get(holder.name, ()), connection)
                self._connections[holder.name] = all_open[-_MAX_CONNECTIONS:]
                self._unchecked.add(holder.name)
            for oldest in all_open[:-_MAX_CONNECTIONS]:
                oldest.end("the host has too many connections")
        return connection, outcome

    def hear(self, connection: HostConnection) -> None:
        connection.heard = self._stopwatch.now

    def notice_store(self) -> None:
        """Call this whenever the cache may find changes. It must not block."""
        if self._connections:
            self.loop.wake()

    def step(self) -> float:
        try:
            sessions = self._follow_store()
            self._away_since = inf
            if (now := self._steady()) - self._last_tick >= _TICK / 2:
                self._last_tick = now
                self._stopwatch.advance(now)
                self._end_silent_sessions(sessions)
                self._end_old_connections()
        except StoreUnavailable:
            self._stopwatch.start_over()
            self._send_hosts_elsewhere()
        return _TICK

    def _follow_store(self) -> LiveSessions:
        served = self._watches.take_served()
        with self._lock:
            unchecked, self._unchecked = self._unchecked, set()
        try:
            with self._scheduler.cache.current(fresh=bool(unchecked)) as cache:
                self._followed = self._followed or (
                    cache.subscribe(),
                    LiveSessions(cache, MAX_TIMEOUT),
                )
                subscription, sessions = self._followed
                changes = subscription.take()
                moved = sessions.notice(changes)
                stale = self._watches.fire(_keys_of(changes), served, cache.versions)
                affects_all = any(kind in changes.kinds for kind in _AFFECTS_EVERY_HOST)
                hosts = unchecked.union(changes.of(records.IDENTITIES))
                for connection in self._connections_of(None if affects_all else sorted(hosts)):
                    self._check_access(connection, cache)
            for connection, keys in stale.items():
                connection.send(protocol.Stale(tuple(keys)))
            unchecked.update(moved)
            self._reclaim_sessions(sessions, sorted(unchecked))
        except StoreUnavailable:
            with self._lock:
                self._unchecked |= unchecked
            for each in served:
                self._watches.note_served(*each)
            raise
        return sessions

    def _check_access(self, connection: HostConnection, cache: StoreCache) -> None:
        own, holder = self._scheduler.cluster(), connection.holder
        state = policy.StoreState(
            own.id if own else "",
            cache.cluster.id if cache.cluster else "",
            bool(cache.snapshot.restored),
            cache.table(records.IDENTITIES).get(holder.name),
        )
        authority = cache.table(records.AUTHORITIES).get("hosts")
        if policy.standing_of(holder, state) != connection.standing:
            connection.end("its identity, or the cluster's record, has changed")
        elif connection.standing == "member" and (
            problem := policy.certificate_problem(holder, authority, self._scheduler.clock())
        ):
            connection.end(problem)

    def _reclaim_sessions(self, sessions: LiveSessions, hosts: Iterable[str]) -> None:
        for connection in self._connections_of(hosts):
            live = sessions.of_host(connection.holder.name)
            if live and connection.standing == "member" and not connection.end_reason:
                is_unreadable = not live.session.identity
                if is_unreadable or should_take_over(live.session, connection.session):
                    connection.reclaim_session()

    def _end_silent_sessions(self, sessions: LiveSessions) -> None:
        own = sessions.by_gateway.get((self._scheduler.name, self._scheduler.run), {})
        before, self._heard = self._heard, {}
        for host, (session, ending) in own.items():
            heard = before.get(host, self._stopwatch.now)
            for connection in self._connections.get(host, ()):
                if connection.session.client == session.client:
                    heard = max(heard, connection.heard)
            self._heard[host] = heard
            if self._stopwatch.since(heard) > session.timeout:
                with suppress(Conflict):  # The host has reached another gateway.
                    self._scheduler.store.commit(ending)
                    log.info("%s has been silent for %g s", host, session.timeout)
                del self._heard[host]

    def _end_old_connections(self) -> None:
        now = self._scheduler.clock()
        for connection in self._connections_of(None):
            if self._stopwatch.since(connection.heard) > connection.session.timeout:
                connection.end("it has fallen silent")
            elif problem := policy.certificate_problem(connection.holder, None, now):
                connection.end(problem)
            if connection.end_reason:
                self._forget(connection)

    def _send_hosts_elsewhere(self) -> None:
        """Waits a little first, as moving from one ZooKeeper member to another is no outage."""
        now = self._steady()
        self._away_since = min(self._away_since, now)
        for connection in self._connections_of(None):
            if now - self._away_since >= connection.session.timeout / 4:
                connection.end("the scheduler cannot reach the store")
                self._forget(connection)

    def _connections_of(self, hosts: Iterable[str] | None) -> list[HostConnection]:
        with self._lock:
            names = self._connections if hosts is None else hosts
            return [each for name in names for each in self._connections.get(name, ())]

    def _forget(self, connection: HostConnection) -> None:
        host = connection.holder.name
        with self._lock:
            others = tuple(e for e in self._connections.pop(host, ()) if e is not connection)
            if others:
                self._connections[host] = others


def _keys_of(changes: Changes) -> Iterable[str]:
    return (kind.key(name) for kind in changes.kinds for name in changes.of(kind))
