"""Decides when a joined worker's session moves to another gateway, and when it ends.

A gateway stores `agents/NAME` as an ordinary record, so that it outlives the gateway. The gateway
that `sessions/NAME` names deletes it once the host has been silent for its timeout. If that gateway
is gone, and no other takes over for as long, the leader deletes it. Both check the version of
`sessions/NAME`, which every takeover raises.
"""

from math import inf
from typing import NamedTuple

from serviced_sched.model.host_session import HostSession
from serviced_sched.store import records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.interface import Check, Delete, Operation

MAX_TIMEOUT = 120.0

_MAX_COUNTED_STEP = 1.0
_FREEZE = 3.0  # After a longer gap, hosts may have given up their connections to this process.


class Stopwatch:
    """Counts only the time in which this process was able to hear from hosts."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last, self._started = -inf, 0.0

    def advance(self, time: float) -> None:
        gap, self._last = time - self._last, time
        if 0 <= gap <= _FREEZE:
            self.now += min(gap, _MAX_COUNTED_STEP)
        else:
            self.start_over()

    def start_over(self) -> None:
        self._started = self.now

    def since(self, moment: float) -> float:
        """Returns how long it has run, without a break, since `now` had this value."""
        return self.now - max(moment, self._started)


def should_take_over(stored: HostSession, own: HostSession) -> bool:
    """Whether the connection that `own` describes is a later one of the stored session."""
    is_same_client = (stored.identity, stored.client) == (own.identity, own.client)
    return is_same_client and stored.attempt < own.attempt


class LiveSession(NamedTuple):
    session: HostSession
    ending: tuple[Operation, ...]  # the commit that ends it, unless it has been taken over


class LiveSessions:
    """The sessions that have not ended, by their gateway's name and run, and then by host.

    Make it, and call `notice`, while the cache is locked.
    """

    def __init__(self, cache: StoreCache, default_timeout: float) -> None:
        self.by_gateway: dict[tuple[str, str], dict[str, LiveSession]] = {}
        self._cache = cache
        # An unreadable session has no gateway. A host that is connected gets a new one.
        self._unreadable = HostSession("", "", "", 0, default_timeout, "", "")
        self._gateway_of: dict[str, tuple[str, str]] = {}
        for host in sorted({*cache.table(records.SESSIONS), *cache.agents}):
            self._update(host)

    def notice(self, changes: Changes) -> list[str]:
        """Returns the hosts whose session may have changed."""
        hosts = sorted({*changes.of(records.SESSIONS), *changes.of(records.AGENTS)})
        for host in hosts:
            self._update(host)
        return hosts

    def of_host(self, host: str) -> LiveSession | None:
        gateway = self._gateway_of.get(host)
        return self.by_gateway[gateway][host] if gateway else None

    def _update(self, host: str) -> None:
        if gateway := self._gateway_of.pop(host, None):
            del self.by_gateway[gateway][host]
            if not self.by_gateway[gateway]:
                del self.by_gateway[gateway]
        if live := self._find(host):
            gateway = self._gateway_of[host] = live.session.gateway, live.session.gateway_run
            self.by_gateway.setdefault(gateway, {})[host] = live

    def _find(self, host: str) -> LiveSession | None:
        cache, key, agent_key = self._cache, records.SESSIONS.key(host), records.AGENTS.key(host)
        if key not in cache.versions or agent_key not in cache.versions:
            return None
        version, leave = cache.versions[key], Delete(agent_key, cache.versions[agent_key])
        if key in cache.corrupt:
            return LiveSession(self._unreadable, (Delete(key, version), leave))
        session, agent = cache.table(records.SESSIONS)[host], cache.agents.get(host)
        if agent and agent.run != session.run:  # This agent has a ZooKeeper session of its own.
            return None
        return LiveSession(session, (Check(key, version), leave))
