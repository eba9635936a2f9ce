"""The real leader, workers and embedded store on a virtual clock, with fake runtimes."""

from collections import defaultdict
from concurrent.futures import Executor, Future
from functools import partial
from itertools import count

from serviced_sched.agent.leader.campaign import Leader
from serviced_sched.agent.membership import Membership
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.worker.session import Lease, WorkerSession
from serviced_sched.agent.worker.transfers import TransferLink
from serviced_sched.agent.worker.worker import Worker
from serviced_sched.model.cluster import FORMAT_VERSION, Member
from serviced_sched.model.job import JobOptions, parse_dependency
from serviced_sched.model.samples import HostSamples
from serviced_sched.model.transfer import Contact
from serviced_sched.operations.jobs import jobs_report
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.listings.views import ViewsFactory
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store import event_log
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Election
from serviced_sched.store.interface import Delete, StoreUnavailable
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.builders import definitions, host
from tests.support.fake_data import FakeSender
from tests.support.fake_runtime import FakeRuntime
from tests.support.operations import Commands, job_report

EPOCH = 1_000_000.0


class Hang(Exception):
    """Raised by work that must never finish."""


class Inline(Executor):
    def submit(self, work, /, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Hang:
            pass
        except Exception as error:
            future.set_exception(error)
        return future


class CuttableStore:
    """Wraps a store, or one of its feeds, so that every call fails while `line.is_cut`."""

    def __init__(self, inner, line=None):
        self.is_cut, self._inner, self._line = False, inner, line or self

    def feed(self, *arguments, **options):
        return CuttableStore(self._inner.feed(*arguments, **options), self)

    def __getattr__(self, name):
        if self._line.is_cut and name != "close":
            raise StoreUnavailable("cut off")
        return getattr(self._inner, name)


class SimulatedAgent:
    """One run of an agent."""

    def __init__(self, simulation, name, role):
        self.run = f"run-{simulation.next_run()}"
        self.store = CuttableStore(simulation.database.connect())
        member = Member(self.run, name, (role,), "", "", "", 10.0, FORMAT_VERSION)
        self.membership = Membership(self.store, name, member, _ignore)
        while not self.membership.joined:
            self.membership.step(simulation.now)
        self.cluster = self.membership.cluster.id


class Simulation:
    def __init__(self, folder, hosts="abc", solver=None):
        self.solver = solver or Inline()
        self.now = EPOCH
        self.jumped = 0.0  # how far tests have made the clock jump
        self.database = SqliteDatabase(folder / "store.sqlite")
        self.behaviours = {}
        self.folders = set()  # as if every path were on a share
        self.hosts, self.runtimes, self.workers = {}, {}, {}
        self.invariants = []
        self.samples_of = lambda host: HostSamples(problem="nothing is measured")
        self.on_send = lambda source, target, final: None  # It may raise RuntimeFailure or Hang.
        self.disks = defaultdict(SavedState)  # by host; they outlive its agents
        self._views_factory = ViewsFactory()
        self._runs = 0
        self._woken = False
        self.store = self.database.connect()
        self.cache = StoreCache(self.store, self.clock, _ignore)
        self.operator = Commands(self.store, self.cache, self.clock)
        for each in hosts:
            self.add_host(host(each) if isinstance(each, str) else each)
        self.scheduler = None
        self.change_leader()

    def clock(self):
        return self.now

    def steady(self):
        return self.now - self.jumped

    def next_run(self):
        self._runs += 1
        return self._runs

    def add_host(self, new):
        self.hosts[new.name] = new
        self.runtimes[new.name] = FakeRuntime(self.clock)
        self.runtimes[new.name].behaviours = self.behaviours
        self.runtimes[new.name].folders = self.folders
        self.start_agent(new.name)

    def start_agent(self, name, **options):
        if name in self.workers:
            self.kill_agent(name)
        member = SimulatedAgent(self, name, "worker")
        link = WorkerSession(member.store, member.cluster, name, self._wake, self.disks[name])
        offered = {"docker": self.runtimes[name]} if "docker" in self.hosts[name].runtimes else {}
        options.setdefault("transfer_link", self._transfer_link(name))
        worker = Worker(
            self.hosts[name], link, offered, Inline(), self._wake, Lease(self.steady, 10), **options
        )
        self.workers[name] = member, worker
        worker.step(self.now)

    def _transfer_link(self, name):
        def connect(destination, final):
            self.on_send(name, destination.host, final)
            if (
                destination.host not in self.workers
                or self.workers[destination.host][0].store.is_cut
            ):
                raise RuntimeFailure(f"{destination.host} does not answer")
            return self.workers[destination.host][1].transfers

        secrets = (f"secret {self.next_run()}" for _ in count())
        return TransferLink(Contact(url=name), partial(FakeSender, connect), secrets.__next__)

    def kill_agent(self, name):
        """Ends the agent's session. Its containers keep running."""
        self.workers.pop(name)[0].store.close()

    def cut(self, *names):
        """Cuts hosts off from the store. Their sessions end, but their workers keep running."""
        for name in names:
            self.workers[name][0].store.is_cut = True
            self.store.commit([Delete(f"agents/{name}", 0)])

    def heal(self, *names):
        for name in names:
            member, _ = self.workers[name]
            member.store.is_cut = False
            for _ in range(2):
                member.membership.step(self.now)

    def change_leader(self):
        if self.scheduler:
            self.scheduler.store.close()
        self.scheduler = member = SimulatedAgent(self, "scheduler", "scheduler")
        self.leader_cache = cache = StoreCache(member.store, self.clock, self._wake, self.steady)
        election = Election(member.store, "scheduler", member.run)
        self.leader = Leader(
            election,
            cache,
            "scheduler",
            member.run,
            self.clock,
            self._wake,
            lambda *_: self.solver,
            lambda hosts: {name: self.samples_of(name) for name in hosts},
        )

    def behave(self, image, **behaviour):
        next(iter(self.runtimes.values())).behave(image, **behaviour)

    def apply(self, *services, prune=False, **top):
        return self.operator.apply(definitions(*services, **top), prune)

    def run(self, seconds=3, tick=1.0):
        """Advances the clock.

        Between ticks, a loop that is woken runs at once, as in a real agent.
        """
        end = self.now + seconds
        while True:
            self._settle()
            if self.now >= end:
                return
            self.now += tick

    def turn(self):
        self.leader.step(self.scheduler.cluster)
        for _, worker in self.workers.values():
            worker.step(self.now)
            for invariant in self.invariants:
                invariant()

    def snapshot(self):
        return self.cache.fresh_snapshot()

    def ps(self, *names):
        return self._views_factory.make_views(self.snapshot()).instances(Selection(names))

    def services(self):
        return {
            row["service"]: row
            for row in self._views_factory.make_views(self.snapshot()).services()
        }

    def healthy(self, name):
        """Returns how many containers would answer, according to the runtimes."""
        return sum(runtime.answering(name) for runtime in self.runtimes.values())

    def watch_healthy(self, name):
        """Returns a list to which the healthy count is added after every step of every worker."""
        counts = []
        self.invariants.append(lambda: counts.append(self.healthy(name)))
        return counts

    def images(self, name):
        return sorted(image for r in self.runtimes.values() for image in r.images_running(name))

    def queueing(self, priority=0, reason="", after=()):
        return self.operator.queueing(
            JobOptions(priority, reason, tuple(map(parse_dependency, after)))
        )

    def drain(self, name, *, ignore_soft=False, dry_run=False, **options):
        return self.operator.drain(name, ignore_soft, dry_run, **options)

    def job(self, job_id):
        return job_report(self.snapshot(), job_id)

    def jobs(self):
        return [(job["kind"], job["state"]) for job in jobs_report(self.snapshot())]

    def events(self, source="leader"):
        with self.cache.current() as cache:
            return [
                e for page in event_log.pages_of(cache.event_pages, source) for e in page.events
            ]

    def containers(self, name=None, state="running"):
        """Returns what really runs, as sorted (index, host, container id)."""
        return sorted(
            (seen.ref.slot, host_name, seen.id)
            for host_name, runtime in self.runtimes.items()
            if not runtime.down
            for seen in runtime.observe()
            if seen.state == state and (name is None or seen.ref.service.endswith(f".{name}"))
        )

    def placed(self, name):
        return [(index, host_name) for index, host_name, _ in self.containers(name)]

    def starts(self, name):
        """Returns the times at which the service's containers started, in seconds from the
        beginning.
        """
        return self._times("starts", name)

    def removals(self, name):
        return self._times("removals", name)

    def _times(self, record, name):
        entries = (
            entry for runtime in self.runtimes.values() for entry in getattr(runtime, record)
        )
        return sorted(at - EPOCH for at, ref in entries if ref.service.endswith(f".{name}"))

    def _wake(self):
        self._woken = True

    def _settle(self):
        for _ in range(200):
            self._woken = False
            self.turn()
            if not self._woken:
                return
        raise AssertionError("the loops keep waking each other")


def _ignore():
    pass
