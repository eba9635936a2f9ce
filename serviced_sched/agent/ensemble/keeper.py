"""The loop with which a scheduler looks after its own ZooKeeper member, and after the voters.

Every scheduler runs it. A step reads the ensemble's record, then asks the members how they are, and
then makes its change only if the record is still the same. So two agents never act on one view.
"""

import logging
import time
from contextlib import suppress
from typing import Any, Protocol

from msgspec.structs import replace

from serviced_sched.agent.ensemble.configuration import server_line
from serviced_sched.agent.ensemble.folder import Ending, LocalMember, is_valid
from serviced_sched.agent.ensemble.health import Health, check_health, find_leader
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.agent.ensemble.recovery import publish_recovery
from serviced_sched.agent.ensemble.stored import AUTHORITY, Stored, read_schedulers, read_stored
from serviced_sched.agent.membership import Refused
from serviced_sched.agent.system import Loop
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.events import Event
from serviced_sched.planning.ensemble import can_adopt, may_restart, next_voters, wanted_members
from serviced_sched.store import transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Conflict, Store, StoreUnavailable
from serviced_sched.store.zookeeper.store import ZooKeeperStore

log = logging.getLogger(__name__)

_SLEEP = 2.0
_BUSY_SLEEP = 0.3
GRACE = 30.0  # how long a voter may be down, or an agent keep its turn, before others go on
_STUCK_AFTER = 120.0
_LEAVE_WAIT = 20.0


class Scheduler(Protocol):
    """What the keeper needs of its agent."""

    store: Store
    cache: StoreCache

    @property
    def is_leading(self) -> bool: ...


class EnsembleKeeper:
    def __init__(self, zookeeper: ManagedZooKeeper, agent: Scheduler, grace: float = GRACE) -> None:
        assert isinstance(agent.store, ZooKeeperStore)
        self.refusal: Refused | None = None
        self._zookeeper, self._folder = zookeeper, zookeeper.folder
        self._agent, self._store, self._grace = agent, agent.store, grace
        self._loop = Loop("the ZooKeeper loop", self._step)
        self._down_since: dict[int, float] = {}
        self._warned_of: set[int] = set()
        self._reported_up: frozenset[int] | None = None
        self._turn_seen = 0, 0.0  # whose turn it is, and since when
        self._restarted_at = time.monotonic()
        self._process_id: int | None = None
        self._was_removed = False
        self._problem = ""

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        """Leaves the member running, unless this host was removed. It then hands over first."""
        deadline = time.monotonic() + _LEAVE_WAIT
        while not self.refusal and self._is_removed() and time.monotonic() < deadline:
            self._loop.wake()
            time.sleep(_BUSY_SLEEP)
        self._loop.stop(_SLEEP)

    def _is_removed(self) -> bool:
        with suppress(StoreUnavailable):  # A change of the voters may break the connection.
            self._was_removed = not read_schedulers(self._store, [self._folder.host])
        return self._was_removed

    def _step(self) -> float:
        try:
            return self._look_after(self._zookeeper.update())
        except (Conflict, StoreUnavailable):
            return _BUSY_SLEEP
        except SchedulerError as error:
            self._complain(str(error))
            return _SLEEP

    def _look_after(self, local: LocalMember) -> float:
        if local.ending:
            self._end(local, local.ending)
            return _SLEEP
        self._keep_running()
        self._store.set_servers(local.servers)
        try:
            stored = read_stored(self._store)
        except StoreUnavailable:
            self._check_members(local, local.ensemble)
            return _SLEEP / 2
        ensemble = stored.ensemble
        if not ensemble or ensemble.generation < local.ensemble.generation:
            self._publish_own_record(local, stored)
        elif ensemble.find(local.id):
            return self._take_part(local, stored, ensemble)
        elif ensemble.last_id >= local.id:  # A member is dropped only once it has no vote.
            self._end(local, "removed")
        else:  # The record was rewritten from a copy that is older than this member.
            self._store.commit([stored.put(ensemble.with_member(local.own))])
        return 0.0

    def _take_part(self, local: LocalMember, stored: Stored, ensemble: Ensemble) -> float:
        hosts = {each.host for each in ensemble.members}
        # A restore brings back the identities of other hosts, so it must remove no member.
        schedulers = hosts if stored.is_restored else read_schedulers(self._store, hosts)
        wanted = wanted_members(ensemble, schedulers)
        if stored.authority and can_adopt(stored.authority, ensemble, wanted):
            self._save(local, ensemble=ensemble, authority=stored.authority)
        else:
            self._save(local, ensemble=ensemble)
            if can_adopt(local.authority, ensemble, wanted):
                self._publish_authority(local, stored)
                return 0.0
        health = self._check_members(local, ensemble)
        if not health.voters:
            return _BUSY_SLEEP
        # A member that is leaving need not wait for a leader, which its own agent may have been.
        is_in_charge = self._agent.is_leading or local.id not in wanted
        seen = self._as_seen(local, ensemble, health)
        # Schedulers that see different things must not overwrite each other again and again.
        is_news = health.up != self._reported_up or _trusts(seen) != _trusts(ensemble)
        if seen != ensemble and (is_in_charge or is_news or seen.turn != ensemble.turn):
            self._store.commit([stored.put(seen)])
            self._reported_up = health.up
            return 0.0
        self._reported_up = health.up
        self._warn_of_lasting_failures(seen)
        if is_in_charge and not seen.turn and self._change_members(local, stored, seen, wanted):
            return 0.0
        if self._needs_restart(local) and local.id in wanted:
            if may_restart(seen, wanted, local.id):
                self._store.commit([stored.put(replace(seen, turn=local.id))])
                self._restart("to load its new certificate or CAs")
            return _BUSY_SLEEP if len(health.up) == len(seen.members) else _SLEEP
        return _BUSY_SLEEP if self._just_failed() or seen.turn else _SLEEP

    def _as_seen(self, local: LocalMember, ensemble: Ensemble, health: Health) -> Ensemble:
        """Returns the record with what the members say now, and without a turn that is over."""
        assert health.voters
        for each in ensemble.members:
            is_own_and_up = each.id == local.id and each.id in health.up
            trust = self._folder.loaded.trust() if is_own_and_up else each.trust
            ensemble = ensemble.with_member(replace(each, is_up=each.id in health.up, trust=trust))
        if health.voters.version > ensemble.version:
            voters = tuple(sorted(health.voters.lines))
            ensemble = replace(ensemble, voters=voters, version=health.voters.version)
        if ensemble.turn != self._turn_seen[0]:
            self._turn_seen = ensemble.turn, time.monotonic()
        # A turn lasts one step. After that, the others see for themselves that a member is down.
        is_abandoned = time.monotonic() - self._turn_seen[1] > GRACE
        return replace(ensemble, turn=0) if ensemble.turn == local.id or is_abandoned else ensemble

    def _change_members(
        self, local: LocalMember, stored: Stored, ensemble: Ensemble, wanted: frozenset[int]
    ) -> bool:
        """Changes the voters, or else drops the members that have left. Returns whether it did."""
        just_failed = self._just_failed()
        if next_voters(ensemble, wanted, just_failed) != ensemble.voters:
            leader = find_leader(
                filter(lambda m: m.is_up, ensemble.members), self._folder.credentials
            )
            ids = next_voters(ensemble, wanted, just_failed, leader)
            voters = [each for each in ensemble.members if each.id in ids]
            self._store.commit([stored.put(replace(ensemble, turn=local.id))])
            log.info("ZooKeeper's voters become %s", ", ".join(each.host for each in voters))
            self._store.reconfigure(map(server_line, voters), ensemble.version)
            return True
        staying = tuple(each for each in ensemble.members if each.id in {*wanted, *ensemble.voters})
        if staying != ensemble.members:
            self._store.commit([stored.put(replace(ensemble, members=staying))])
        return staying != ensemble.members

    def _check_members(self, local: LocalMember, ensemble: Ensemble) -> Health:
        health, now = check_health(ensemble.members, self._folder.credentials), time.monotonic()
        down = (each.id for each in ensemble.members if each.id not in health.up)
        self._down_since = {each: self._down_since.get(each, now) for each in down}
        if health.is_fenced:
            self._end(local, "fenced")
        elif local.id in health.up:
            self._problem = ""
        elif (holder := self._folder.loaded.holder()) and not is_valid(holder, time.time()):
            if self._process_id and now - self._restarted_at > self._grace:
                self._restart("because its certificate is out of date")
        elif health.up and now - max(self._down_since[local.id], self._restarted_at) > _STUCK_AFTER:
            # All the voters that it knows may have been replaced while it was cut off.
            self._restart("because it has not found the others")
        return health

    def _warn_of_lasting_failures(self, ensemble: Ensemble) -> None:
        lasting = self._down_since.keys() - self._just_failed()
        for each in ensemble.members:
            if each.id in lasting - self._warned_of:
                log.warning(
                    "the ZooKeeper member of %s does not serve at %s; if that host is up, check "
                    "that TCP ports %d to %d are open between the schedulers",
                    *(each.host, each.server, each.port, each.ports[-1]),
                )
        self._warned_of = lasting

    def _just_failed(self) -> frozenset[int]:
        since = time.monotonic() - self._grace
        return frozenset(each for each, failed in self._down_since.items() if failed > since)

    def _needs_restart(self, local: LocalMember) -> bool:
        is_up = local.id not in self._down_since
        return is_up and not self._folder.loaded.is_same_as(self._folder.credentials)

    def _restart(self, reason: str) -> None:
        log.info("restarting this host's ZooKeeper member %s", reason)
        self._zookeeper.stop()
        self._restarted_at, self._process_id = time.monotonic(), None
        self._zookeeper.ensure_running()

    def _keep_running(self) -> None:
        was_running, self._process_id = self._process_id, self._folder.process_id()
        is_overdue = time.monotonic() - self._restarted_at > _SLEEP
        # One stop is no fault, since `recover` and `join` cause one.
        if is_overdue and not was_running and not self._zookeeper.is_running:
            self._complain(self._zookeeper.why_not_running())
        self._zookeeper.ensure_running()

    def _complain(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.error("%s", problem)

    def _publish_own_record(self, local: LocalMember, stored: Stored) -> None:
        if local.is_recovering:
            publish_recovery(self._store, self._agent.cache, local, self._zookeeper.keyring)
        else:
            self._store.commit([stored.put(local.ensemble)])

    def _publish_authority(self, local: LocalMember, stored: Stored) -> None:
        text = "the stored CA of ZooKeeper was not the one in use, and was replaced"
        events = [Event(time.time(), "corrupt", text)] if stored.authority else []
        with self._agent.cache.current() as cache:
            commits = transactions.commits(cache, [local.authority], events)
            if cache.versions.get(AUTHORITY) != stored.versions.get(AUTHORITY):
                raise Conflict(AUTHORITY)
        for commit in commits:
            self._store.commit(commit)

    def _save(self, local: LocalMember, **changes: Any) -> None:
        """Raises Conflict if `join` or `recover` has replaced the member during this step."""
        with self._folder.editing():
            if self._folder.load() != local:
                raise Conflict(str(self._folder.path))
            self._zookeeper.save(replace(local, **changes))

    def _end(self, local: LocalMember, ending: Ending) -> None:
        with self._folder.editing():
            latest = self._folder.load()
            if (latest.id, latest.authority) != (local.id, local.authority):
                raise Conflict(str(self._folder.path))
            self._folder.save(latest := replace(latest, ending=ending))
            self._zookeeper.stop()
        self.refusal = Refused(latest.why_ended)


def _trusts(ensemble: Ensemble) -> list[object]:
    return [each.trust for each in ensemble.members]
