"""The controller that ends the sessions of joined workers which no gateway will end."""

from contextlib import suppress

from serviced_sched.agent.gateway.sessions import LiveSession, LiveSessions, Stopwatch
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.store import records
from serviced_sched.store.changes import Changes
from serviced_sched.store.interface import Conflict

_UNKNOWN_TIMEOUT = 10.0  # for a session whose record is unreadable


class SessionExpiry(Controller):
    """Ends a session at once if its host was removed, and after its timeout if its gateway is gone.

    That time starts again with each term, and whenever another host of the same gateway moves on.
    So thousands of hosts that reconnect at once have as long as the schedulers need to admit them.
    """

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._sessions = LiveSessions(leader.cache, _UNKNOWN_TIMEOUT)
        self._stopwatch = Stopwatch()
        # For each gateway that is gone: how many sessions it still has, and since when.
        self._gone: dict[tuple[str, str], tuple[int, float]] = {}
        self._unchecked = set(leader.cache.table(records.SESSIONS))
        self._removed: list[LiveSession] = []

    def notice(self, changes: Changes) -> None:
        cache, sessions = self.leader.cache, self._sessions
        hosts = self._unchecked.union(sessions.notice(changes), changes.of(records.IDENTITIES))
        self._unchecked = set()
        for host in sorted(hosts):
            live, identity = sessions.of_host(host), cache.table(records.IDENTITIES).get(host)
            if live and live.session.identity not in ("", identity and identity.id):
                self._removed.append(live)
        before, self._gone = self._gone, {}
        for gateway, hosted in sessions.by_gateway.items():
            name, run = gateway
            if name not in cache.agents or cache.agents[name].run != run:
                count, since = before.get(gateway, (0, 0.0))
                is_same = count == len(hosted)
                self._gone[gateway] = len(hosted), since if is_same else self._stopwatch.now

    def step(self, now: float) -> None:
        self._stopwatch.advance(now)
        ended, self._removed = self._removed, []
        for gateway, (_, since) in self._gone.items():
            waited, hosted = self._stopwatch.since(since), self._sessions.by_gateway[gateway]
            ended += (live for live in hosted.values() if waited > live.session.timeout)
        for live in ended:
            with suppress(Conflict):  # The host has reached another gateway.
                self.leader.term.commit(live.ending)
