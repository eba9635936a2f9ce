"""Puts an agent together: its membership, and a leader loop and a worker loop by its roles."""

import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched import __version__
from serviced_sched.agent.artifacts.host import HostArtifacts
from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.gateway.connection import Scheduler
from serviced_sched.agent.gateway.gateway import Gateway
from serviced_sched.agent.identity.enrol import SelfEnrolment, check_not_removed
from serviced_sched.agent.identity.fence import MembersOnlyStore
from serviced_sched.agent.identity.renewal import Renewer, SchedulerRenewer, WorkerRenewer
from serviced_sched.agent.leader.campaign import Leader
from serviced_sched.agent.membership import Membership, Refused
from serviced_sched.agent.network.protocol import DaemonFolder
from serviced_sched.agent.network.worker_network import WorkerNetwork
from serviced_sched.agent.patience import ELECTION_TIME, Patience
from serviced_sched.agent.rewind_guard import RewindGuard
from serviced_sched.agent.stats.collector import Collector
from serviced_sched.agent.stats.pressure import PressureMonitor
from serviced_sched.agent.stats.sampler import Sampler
from serviced_sched.agent.system import REAL_SYSTEM, DataDir, Loop, System
from serviced_sched.agent.worker import executor
from serviced_sched.agent.worker.kept_logs import KeptLogs, kept_logs_folder
from serviced_sched.agent.worker.load import LoadMeter, RateLimiter
from serviced_sched.agent.worker.logs import LogKeeper
from serviced_sched.agent.worker.secrets import MaskedLogs
from serviced_sched.agent.worker.session import Lease, WorkerSession
from serviced_sched.agent.worker.transfers import TransferLink
from serviced_sched.agent.worker.worker import REPORT_EVERY, REPORTS_AT_ONCE, Worker
from serviced_sched.model.cluster import FORMAT_VERSION, Member
from serviced_sched.model.ensemble import ZooKeeperAccess
from serviced_sched.model.identity import Directory
from serviced_sched.model.transfer import Contact
from serviced_sched.operations.token_store import store_admin_token
from serviced_sched.runtime.interface import CopyRef, ImageSource, NameService, Runtime
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Election
from serviced_sched.store.interface import Conflict, Store, StoreUnavailable

log = logging.getLogger(__name__)

# Watches wake the loops. These limit how late a timer or a container's exit is noticed, in seconds.
_CONTROL_SLEEP = 0.5
_WORKER_SLEEP = 1.0
_BUSY_WORKER_SLEEP = 0.2
_HANDOVER_WAIT = 1.0


class Agent:
    """One member of the cluster. Its control loop joins and leads. Its worker loop runs work."""

    def __init__(
        self, config: AgentConfig, store: Store, store_name: str, system: System = REAL_SYSTEM
    ) -> None:
        self._system = system
        if config.identity:
            check_not_removed(config.identity, config.name)
        self.config, self.store, self.store_name = config, store, store_name
        self.refusal: Refused | None = None
        self.worker: Worker | None = None
        self.kept_logs: KeptLogs | None = None  # A worker has them once it knows its cluster.
        self.clock = system.clock
        # Returns what a new scheduler needs to reach the store. Set it before serving the API.
        self.zookeeper_access: Callable[[], ZooKeeperAccess | None] = lambda: None
        self.names: NameService | None = None  # the DNS for its containers; set it before `start`
        has_docker = "worker" in config.roles and "docker" in config.runtimes
        self.images: ImageSource | None = system.images() if has_docker else None
        self.manages_zookeeper = bool(
            config.identity and config.identity.enrolment().manages_zookeeper
        )
        self.patience = Patience(ELECTION_TIME if self.manages_zookeeper else 0.0)
        self.keyring = Keyring(config.secret_keys, config.name)
        self._data_dir = DataDir(config.data_dir, config.name)
        self._saved = system.saved_state(config.data_dir / f"{config.name}.state")
        self.member = Member(
            run=system.random_hex(8),
            installation=self._data_dir.installation,
            roles=config.roles,
            url=config.url,
            secret=system.random_hex(32),
            version=__version__,
            session_timeout=config.session_timeout,
            format=FORMAT_VERSION,
            has_identity=config.identity is not None,
        )
        self._control = system.loop("the control loop", self._control_step)
        self._work = system.loop("the worker loop", self._worker_step)
        self.network: WorkerNetwork | None = None
        if config.network:
            folder = DaemonFolder.of_agent(config.data_dir, config.name)
            self.network = WorkerNetwork(
                config.network, folder, store, system.loop, self._work.wake
            )
        self.gateway: Gateway | None = None
        self.cache = StoreCache(store, system.clock, self._notice_store, system.steady)
        self.membership = Membership(
            store,
            config.name,
            self.member,
            self._control.wake,
            system.random_hex,
            self._saved,
            config.leaves_cluster,
            config.creation_delay,
        )
        if config.identity and "scheduler" in config.roles:
            scheduler = Scheduler(
                config.name,
                self.member.run,
                store,
                self.cache,
                self.keyring,
                lambda: self.membership.cluster,
                system.clock,
            )
            self.gateway = Gateway(scheduler, system)
        self.artifacts = HostArtifacts(
            config,
            store,
            self.cache,
            lambda: self.membership.joined,
            lambda: self.is_leading,
            has_docker=self.images is not None,
        )
        self.rewind_guard = RewindGuard(store, self.cache, self._saved, system.clock)
        self._pressure = PressureMonitor(
            lambda: [each for runtime in self._runtimes.values() for each in runtime.supplies()],
            system.steady,
            config.min_free,
            config.memory,
        )
        self.sampler = Sampler(
            lambda: self.worker.running() if self.worker else {},
            system.steady,
            check_pressure=self._pressure.step,
            sampled_often=lambda: self.worker.sampled_often() if self.worker else (),
        )
        self._sampling = system.loop("the sampling loop", self.sampler.step)
        self.samples = Collector(
            config.name,
            self.sampler.report,
            self.cache,
            AgentVerifier.of_agent(config, store),
            lambda: self.is_leading,
            system.clock,
            system.steady,
        )
        election = Election(store, config.name, self.member.run)
        self._leader = Leader(
            election,
            self.cache,
            config.name,
            self.member.run,
            system.clock,
            self._control.wake,
            system.executor,
            self.samples.latest,
        )
        self.metrics = self._leader.metrics
        self._executor = system.executor(executor.THREADS, "chore")
        self._token_published = not self._has_admin_token
        self._session: WorkerSession | None = None
        self._session_joins = 0
        self._runtimes: dict[str, Runtime] = {}
        self._renewal: Loop | None = None
        if config.identity:
            self._renewal = system.loop("the renewal loop", self._renewal_step)
            self._renewer = self._make_renewer(config.identity, self._renewal.wake)

    @property
    def is_alive(self) -> bool:
        """Whether its loops are running. A problem with the store is no reason to restart it."""
        return self._control.is_running and (not self._is_worker or self._work.is_running)

    @property
    def is_ready(self) -> bool:
        return self.membership.joined and self._is_set_up and self._token_published

    @property
    def is_leading(self) -> bool:
        return self.membership.joined and self._leader.is_leading

    def yield_to(self, is_rushed: Callable[[], bool]) -> None:
        """Makes the leader put off its cycles briefly while `is_rushed` returns true."""
        self._leader.is_rushed = is_rushed

    def start(self) -> None:
        self._control.start()
        if self.gateway:
            self.gateway.loop.start()
        if self._is_worker:
            self._work.start()
        if self._renewal:
            self._renewal.start()

    def start_measuring(self) -> None:
        """Starts to take and collect samples. They need the API, so its server calls this."""
        if not self.samples.has_started:
            self.samples.start()
            if self._is_worker:
                self._sampling.start()

    def stop_leading(self) -> None:
        self._control.stop(_HANDOVER_WAIT)
        if "scheduler" in self.config.roles:
            with suppress(StoreUnavailable):
                self._leader.resign()

    def stop(self, *, stop_instances: bool = False) -> None:
        """Hands over leadership first. Instances keep running unless asked otherwise."""
        if self.gateway:  # Its hosts are about to be cut off, which must not end their sessions.
            self.gateway.loop.stop(0)
        self.stop_leading()
        self.samples.stop()
        self._sampling.stop(0)
        self._work.stop(None if stop_instances else _HANDOVER_WAIT)
        if self._renewal:
            self._renewal.stop(_HANDOVER_WAIT)
        if self.network:
            self.network.loop.stop(_HANDOVER_WAIT)
        if stop_instances and self.worker:
            self.worker.stop_all()
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.store.close()
        self._saved.close()
        self._data_dir.close()

    def find_assignment(self, serial: int) -> tuple[MaskedLogs, CopyRef] | None:
        """Finds an assignment's container. Raises RuntimeDown if a runtime does not answer."""
        secrets = self.worker.secrets if self.worker else None
        if self.worker and (found := self.worker.find(serial)):
            return MaskedLogs(found[0], secrets), found[1]
        for runtime in self._runtimes.values():
            for container in runtime.observe():
                if container.ref.serial == serial:
                    return MaskedLogs(runtime, secrets), container.ref
        return None

    def last_seen_directory(self) -> Directory | None:
        """Returns what a host that has joined last heard of the schedulers. It may lag a little."""
        return self._renewer.last_seen_directory() if self._renewal else None

    @property
    def _is_worker(self) -> bool:
        return "worker" in self.config.roles

    @property
    def _has_admin_token(self) -> bool:
        """A scheduler that has joined needs no shared one, and must not overwrite another's."""
        return "scheduler" in self.config.roles and bool(self.config.token)

    @property
    def _is_set_up(self) -> bool:
        # A scheduler that was off may have been removed, or have an expired certificate.
        if self._renewal and "scheduler" in self.config.roles and not self._renewer.has_tried:
            return False
        return not self._is_worker or (self.worker is not None and self.worker.registered)

    def _notice_store(self) -> None:
        self._control.wake()
        if self.gateway:
            self.gateway.notice_store()

    def _make_renewer(self, folder: IdentityFolder, wake: Callable[[], None]) -> Renewer:
        store, name, clock = self.store, self.config.name, self._system.clock
        if "scheduler" not in self.config.roles:
            return WorkerRenewer(store, folder, name, clock, wake)
        enrolment = SelfEnrolment(
            store, self.cache, folder, self.keyring, name, clock, self.rewind_guard.check_ca
        )
        return SchedulerRenewer(store, enrolment, clock, wake)

    def _renewal_step(self) -> float:
        # A scheduler must not enrol in another cluster's store, or under a name that is taken.
        if "scheduler" in self.config.roles and not self.membership.joined:
            return _CONTROL_SLEEP
        try:
            had_tried, sleep = self._renewer.has_tried, self._renewer.step()
        except Refused as refusal:
            self.refusal = refusal
            return _CONTROL_SLEEP
        if not had_tried:
            self._control.wake()
        return sleep

    def _control_step(self) -> float:
        try:
            return self._join_and_lead()
        except StoreUnavailable:
            self.cache.liveness.interrupt()
            raise

    def _join_and_lead(self) -> float:
        was_joined = self.membership.joined
        try:
            self.membership.step(self._system.steady())
        except Refused as refusal:
            self.refusal = refusal
            return _CONTROL_SLEEP
        cluster = self.membership.cluster
        if not self.membership.joined or not cluster:
            self.cache.liveness.interrupt()
            return _CONTROL_SLEEP
        self.patience.note_answer()
        if not was_joined:
            log.info("%s is in cluster %s", self.config.name, cluster.id)
            self._work.wake()
            if self._renewal:
                self._renewal.wake()
            # A restore may have brought back an earlier admin token.
            self._token_published = not self._has_admin_token
        if "scheduler" in self.config.roles:
            if not self._token_published:
                with suppress(Conflict):  # Another scheduler is doing the same.
                    store_admin_token(self.store, self.config.token)
                    self._token_published = True
            # It waits to be registered, or its first plan would leave out its own host.
            if self.rewind_guard.step() and self._is_set_up:
                self._leader.step(cluster.id, self.membership.predecessor)
        return self._leader.sleep_time(_CONTROL_SLEEP)

    def _transfer_link(self) -> TransferLink:
        system, verifier = self._system, AgentVerifier.of_agent(self.config, self.store)
        return TransferLink(
            Contact(url=self.member.url, has_identity=self.member.has_identity),
            lambda volume: system.sender(volume, verifier),
            lambda: system.random_hex(32),
        )

    def _worker_step(self) -> float:
        cluster, joined = self.membership.cluster, self.membership.joined
        if not self._session:
            if not joined or not cluster:
                return _WORKER_SLEEP
            self._runtimes = {
                name: self._system.runtime(name, cluster.id, self.config, self.names)
                for name in self.config.runtimes
            }
            folder = kept_logs_folder(self.config.data_dir, self.config.name)
            self.kept_logs = KeptLogs(folder, cluster.id, self.config.kept_logs)
            self._executor.submit(self.kept_logs.load)
            store = self.store
            if self.config.identity and "scheduler" in self.config.roles:
                store = MembersOnlyStore(store, self.config.name)
            self._session = WorkerSession(
                store, cluster.id, self.config.name, self._work.wake, self._saved
            )
            if self.network:  # This precedes registering, so that a fault keeps work away.
                self.network.join(cluster.id, self.config.measure_host())
        if not self.worker:  # Making a worker reads the store, which may take several tries.
            host = self.config.measure_host()
            if self.network:
                host = replace(host, network=self.network.identity)
            kept = self.kept_logs
            self.worker = Worker(
                host,
                self._session,
                self._runtimes,
                self._executor,
                self._work.wake,
                Lease(self._system.steady, self.config.session_timeout),
                LoadMeter(self._system.cpu_seconds, self._system.steady).revised,
                self.keyring,
                RateLimiter(self._system.steady, REPORT_EVERY, REPORTS_AT_ONCE),
                self.network,
                fetch_artifacts=self.artifacts.fetch,
                log_keeper=LogKeeper(kept, self.clock) if kept and kept.limit else None,
                transfer_link=self._transfer_link(),
                pressure=self._pressure,
            )
        if self._session_joins != (joins := self.membership.joins):
            self._session_joins = joins
            self._session.invalidate()
        was_registered = self.worker.registered
        self.worker.step(self._system.clock(), in_cluster=joined)
        if self.worker.registered and not was_registered:
            self._control.wake()
        sleep = _BUSY_WORKER_SLEEP if self.worker.is_busy else _WORKER_SLEEP
        return min(sleep, self.worker.report_due_in)
