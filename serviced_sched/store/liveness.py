"""Tracks which hosts are in contact, and since when the others have been absent.

An absence counts only while the store is being watched. After an outage, or a jump of the clock, it
starts over. The time for which the brake is on does not count either.
"""

import time
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from serviced_sched.model.brake import HostRulings, brakes
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Cordon, Host
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.store import layout

_HOST_FOLDERS = (layout.HOSTS, layout.AGENTS, layout.ASSIGNMENTS, layout.CORDONS, layout.STATUS)
_CLOCK_JUMP = 1.0  # seconds; a larger change of the clock counts as a jump
_BRIEF_BRAKE = 60.0  # long enough for an agent to restart, however short the grace period is


def steady_time() -> float:
    """Reads a clock that nobody can set, and that keeps running while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _needs_gateway(member: Member) -> bool:
    return member.has_identity and "scheduler" not in member.roles


class HostLiveness:
    """Combines the cache's records about each host into one entry of `snapshot.hosts`."""

    def __init__(
        self,
        snapshot: Snapshot,
        agents: Mapping[str, Member],
        cordons: Mapping[str, Cordon],
        corrupt: Collection[str],
        clock: Callable[[], float],
        steady: Callable[[], float] | None,
    ) -> None:
        self.registered: dict[str, Host] = {}
        self.rulings = HostRulings()
        self.now = clock()  # the time of the last update, by which absences are judged
        self._snapshot, self._agents = snapshot, agents
        self._cordons, self._corrupt = cordons, corrupt
        self._clock, self._steady = clock, steady
        self._offset = self.now - steady() if steady else 0.0
        self._is_interrupted = False
        self._braked: dict[str, float] = {}  # by pool: when its brake came on

    def interrupt(self) -> None:
        """Records that the store could not be watched. Any thread may call this."""
        self._is_interrupted = self._is_interrupted or bool(self._snapshot.hosts)

    def update(self, keys: Collection[str]) -> set[str]:
        """Takes the keys that have changed, and returns the keys of the hosts that changed."""
        self._read_clock()
        if not (keys or self._is_interrupted):
            return set()
        hosts = self._snapshot.hosts
        parts = [key.partition("/") for key in keys]
        names = {
            name
            for folder, _, name in parts
            if folder in _HOST_FOLDERS
            and not (folder == layout.ASSIGNMENTS and self._is_healthy(name))
        }
        # A host that has just reported was in contact, so its absence starts over.
        starts_over = {name for folder, _, name in parts if folder == layout.STATUS}
        if layout.VERDICTS in keys:
            names.update(hosts)
        # Joined workers report through schedulers, and all may have been down until this one began.
        if not hosts and any(map(_needs_gateway, self._agents.values())):
            self._snapshot.watched_since = self.now
        if self._is_interrupted:
            self._is_interrupted, self._snapshot.watched_since = False, self.now
            self._braked = dict.fromkeys(self._braked, self.now)
            starts_over.update(hosts)
        changed = {
            name
            for name in sorted(names | starts_over)
            if self._update_host(name, name in starts_over)
        }
        if changed:
            before = self._braked
            self._braked = {pool: before.get(pool, self.now) for pool in brakes(self._snapshot)}
            for pool in before.keys() - self._braked.keys():
                changed.update(self._extend_graces(pool, before[pool]))
        return {layout.key(layout.HOSTS, name) for name in changed}

    def _extend_graces(self, pool: str, braked_since: float) -> list[str]:
        """Extends the grace periods when a pool's brake lifts. Returns the hosts that changed.

        A brief brake only pauses a grace period, or agents that restart in turn would put off a
        dead host's repair again and again. After a longer one the period starts over: hosts
        return one by one from a network fault, and the last must not be marked as lost.
        """
        hosts, changed = self._snapshot.hosts, []
        is_brief = self.now - braked_since < max(self._snapshot.pool(pool).grace, _BRIEF_BRAKE)
        for name, host in hosts.items():
            if host.pool == pool and host.unreachable_since is not None and not host.ruling:
                counted = max(braked_since - host.unreachable_since, 0) if is_brief else 0
                hosts[name] = replace(host, unreachable_since=self.now - counted)
                changed.append(name)
        return changed

    def _is_healthy(self, name: str) -> bool:
        """Returns whether new assignments cannot change the host's entry."""
        host = self._snapshot.hosts.get(name)
        return host is not None and host.reachable and not self._corrupt

    def _read_clock(self) -> None:
        self.now = self._clock()
        if self._steady:
            before, self._offset = self._offset, self.now - self._steady()
            if abs(self._offset - before) > _CLOCK_JUMP:
                self.interrupt()

    def _update_host(self, name: str, starts_over: bool) -> bool:
        """Rebuilds one host's entry, and returns whether it changed."""
        snapshot = self._snapshot
        host, before = self.registered.get(name), snapshot.hosts.get(name)
        agent = self._agents.get(name)
        readable = layout.key(layout.ASSIGNMENTS, name) not in self._corrupt
        if not (host and agent and "worker" in agent.roles and readable):
            document = snapshot.host_assignments.get(name)
            if not host and (not document or document.is_empty):
                return snapshot.hosts.pop(name, None) is not None
            is_still_absent = before and not before.reachable and not starts_over
            since = before.unreachable_since if before and is_still_absent else self.now
            host = replace(host or Host(name), unreachable_since=since)
            ruling = self.rulings.hosts.get(name)
            if ruling and ruling.pulse == snapshot.pulse(name):
                host = replace(host, ruling=ruling.ruling)
        snapshot.hosts[name] = host = replace(host, cordon=self._cordons.get(name))
        return host != before
