"""One simulated machine, with its clock, its container daemon and its agent."""

from math import inf

from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.gateway.connection import Scheduler
from serviced_sched.agent.gateway.gateway import Gateway
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.system import System
from serviced_sched.store import layout
from serviced_sched.store.remote.store import RemoteStore
from tests.simulation.copying import Sender
from tests.simulation.daemon import Daemon
from tests.simulation.gateway_link import GatewayLink, VirtualLock
from tests.simulation.kernel import suspend
from tests.simulation.network import Link
from tests.simulation.threads import VirtualExecutor, VirtualLoop
from tests.support.builders import networked_host

START_TIME = 1_800_000_000.0  # what a correct clock shows when a run begins
MEMORY = 8 * 1024**3


class _NetworkedSettings(AgentConfig):
    """Registers its host with the cluster network, but runs no network daemon."""

    def measure_host(self):
        own = networked_host(self.name)
        return replace(super().measure_host(), network=own.network, address=own.address)


class Machine:
    def __init__(self, world, name, roles):
        self.world, self.name, self.roles = world, name, roles
        self.daemon = Daemon(self)
        self.disk = SavedState()  # it outlives the agent
        self.agent = self.process = self.link = None
        self.skew = 0.0
        self.is_cut = self.is_dead = False
        self.has_failed = False  # whether its daemon or a container was ever made to fail
        self.has_lost_data = False  # whether some of its data was deleted by hand
        self.impaired_until = -inf  # see `impair`
        self.before_commit = None  # a function that is called with each commit before it is sent
        self._kernel = world.kernel
        self._is_starting = True  # its agent has not read its assignments yet

    def clock(self):
        return START_TIME + self._kernel.now + self.skew

    @property
    def is_up(self):
        return self.agent is not None

    def impair(self, seconds):
        """Records that the agent may fail to stop a container in time, for this many seconds."""
        self.impaired_until = max(self.impaired_until, self._kernel.now + seconds)
        self.world.calm_from = max(self.world.calm_from, self.impaired_until)

    @property
    def has_had_faults(self):
        needed = [each.name for each in self.world.schedulers] if self.is_joined else []
        return any(self.world.fault_counts[name] for name in (self.name, "store", *needed))

    @property
    def is_joined(self):
        return self.world.has_gateways and "scheduler" not in self.roles

    def was_impaired_since(self, time):
        return self._is_starting or self.impaired_until >= time

    def start_agent(self):
        if self.is_up or self.is_dead:
            return
        world, kernel = self.world, self._kernel
        kernel.note(self.name, "starts its agent")
        self.process = process = world.new_process()
        if self.is_joined:
            store = RemoteStore(None, world.session_timeout, self._link_to_gateways)
        else:
            store = self.link = Link(world, process, self.name, self._interfere)
        self.link.is_cut = self.is_cut
        self.link.hang_up()  # it connects in the background
        settings = (_NetworkedSettings if world.is_networked else AgentConfig)(
            self.name,
            world.folder,
            self.roles,
            token="token",
            session_timeout=world.session_timeout,
            cpu=8000,
            memory=MEMORY,
            kept_logs=0,  # Keeping them takes real threads and files.
        )
        system = System(
            clock=self.clock,
            steady=lambda: kernel.now,
            loop=self._loop,
            executor=lambda _threads, name: VirtualExecutor(process, name),
            runtime=lambda *_: self.daemon,
            sender=Sender,
            random_hex=lambda size: kernel.draw.randbytes(size).hex(),
            cpu_seconds=lambda: (0.0, 0.0),
            saved_state=lambda _path: self.disk,
        )
        self.agent = Agent(settings, store, "memory", system)
        self.agent.membership._member = replace(self.agent.member, has_identity=self.is_joined)
        # Only moves of data are given this address. The stored one is empty, so no agent calls it.
        self.agent.member = replace(self.agent.member, url=f"simulated:{self.name}")
        if world.has_gateways and "scheduler" in self.roles:
            self._add_gateway(system)
        self.agent.start()

    def _link_to_gateways(self, _folder, _timeout, on_stale):
        self.link = GatewayLink(self, on_stale)
        return self.link

    def _add_gateway(self, system):
        """An agent with an identity makes its own, but would also need certificates."""
        agent = self.agent
        agent.cache._lock = VirtualLock(self.process)
        parts = agent.member.run, agent.store, agent.cache, agent.keyring
        scheduler = Scheduler(self.name, *parts, lambda: agent.membership.cluster, self.clock)
        agent.gateway = Gateway(scheduler, system)

    def kill_agent(self):
        """Acts like SIGKILL.

        The agent's session lasts until it expires, and containers keep running.
        """
        if self.is_up:
            self.process.kill()
            self.link.close_feeds()
            self.link.review()
            self.agent._data_dir.close()  # the operating system would close it
            self.agent, self._is_starting = None, True

    def stop_agent(self, then):
        """Acts like SIGTERM. The agent resigns, and ends its session."""

        def stop():
            self.impair(self.world.session_timeout)
            self.agent.stop()
            self.kill_agent()
            then()

        self.process.spawn(stop)

    def power_off(self):
        self.kill_agent()
        self.daemon.lose_power()
        self.has_failed = True

    def freeze(self, seconds):
        """Acts like SIGSTOP. It takes effect when the running thread next waits."""
        process, link = self.process, self.link
        if self.is_up and not process.is_frozen:
            self.impair(seconds)
            process.is_frozen = True
            link.review()
            self._kernel.after(seconds, lambda: (process.thaw(), link.review()))

    def set_cut(self, is_cut):
        self.is_cut = is_cut
        if self.is_up:
            self.link.is_cut = is_cut
            self.link.review()

    def _loop(self, name, step):
        world, is_worker = self.world, "worker" in name
        if "gateway" in name:  # Its timing is a guarantee, so it is never slowed.
            return VirtualLoop(self.process, self.name, step, lambda: 0)

        def checked_step():
            if not is_worker:
                self.link.step_began = self._kernel.now
            rest = step()
            if is_worker and self._is_starting and self.agent.is_ready:
                self._is_starting = False
                self.impair(0)
            world.stepped(self)
            return rest

        def longest_rest():
            return world.longest_rest(self, is_worker)

        return VirtualLoop(self.process, self.name, checked_step, longest_rest)

    def _interfere(self, moment, operations):
        world, draw = self.world, self._kernel.draw
        if self.before_commit and moment == "commit":
            self.before_commit(operations)
        if not world.rates:
            return
        is_plan = any(each.key.startswith(layout.ASSIGNMENTS) for each in operations)
        weight = 4 if is_plan else 1 if operations else 0.1
        if operations and world.fault_happens("crash at a write", weight):
            world.count("crash at a write", self.name, f"before the {moment}")
            self.kill_agent()
            self._kernel.after(world.fault_duration(), self.start_agent)
            suspend()
        if world.fault_happens("pause in a call", weight):
            seconds = world.fault_duration()
            world.count("pause in a call", self.name, f"at a {moment}, for {seconds:.1f} s")
            self.freeze(seconds)
            self.process.sleep(seconds + draw.choice([0, 0.4]))  # it may reconnect first
        elif world.fault_happens("slow call", count=True):
            self.process.sleep(draw.uniform(0, 0.1))
