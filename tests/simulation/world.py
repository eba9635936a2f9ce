"""A whole cluster of real agents, and the checkers that watch its invariants."""

import logging
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from greenlet import getcurrent

from serviced_sched.agent.worker import volume_locks, volumes
from serviced_sched.model import address_range
from serviced_sched.model.identity import HostIdentity
from serviced_sched.operations import commit
from serviced_sched.planning.runs import progress
from serviced_sched.store import event_log, layout, staging, transactions
from serviced_sched.store.interface import Put
from serviced_sched.store.records import IDENTITIES
from tests.simulation.commit_text import format_commit
from tests.simulation.gateway_link import VirtualLock
from tests.simulation.invariants.addresses import Addresses
from tests.simulation.invariants.containers import Containers
from tests.simulation.invariants.data import DataSafety
from tests.simulation.invariants.documents import Documents
from tests.simulation.invariants.intents import Intents
from tests.simulation.invariants.losses import Losses
from tests.simulation.invariants.moves import Moves
from tests.simulation.invariants.restarts import Restarts
from tests.simulation.invariants.tasks import Tasks
from tests.simulation.kernel import Kernel, Process
from tests.simulation.machine import Machine
from tests.simulation.memory_store import MemoryDatabase
from tests.simulation.operators import Operator

WORKER, SCHEDULER, BOTH = ("worker",), ("scheduler",), ("scheduler", "worker")
_TINY_COMMIT, _TINY_ROOM, _TINY_BATCH, _TINY_PAGE = 6000, 3500, 500, 3
TINY_PARALLELISM = 10  # With tiny commits, a run's status holds the attempts of this many tasks.


class World(ExitStack):
    """A simulated cluster. Use it as a context manager. `run` raises Violation."""

    def __init__(
        self,
        seed,
        roles,
        *,
        grace=60.0,
        session_timeout=10.0,
        tiny_commits=False,
        networked=False,
        gateways=False,
    ):
        super().__init__()
        self.kernel = Kernel(seed)
        self.grace, self.session_timeout = grace, session_timeout
        self.is_networked = networked  # its hosts get addresses, though no packet is simulated
        self.has_gateways = gateways  # hosts that are only workers have joined, and use them
        self.has_tiny_commits = tiny_commits
        self.rates = {}  # the probability of each fault, wherever it can happen
        self.injected = Counter()
        self.fault_counts = Counter()  # how many faults each machine, or the store, has had
        self.calm_from = 0.0
        self.damage = ""  # what has been done to the store's records
        self.is_store_down = False
        self.may_idle_long = False  # idle loops may wait for a long time
        self.links = []
        self.shared_storage = {}  # by name: the data that every machine can mount
        self.last_starter = None  # the daemon that last started a container
        self.row_numbers = count()
        self.on_step = lambda step: None  # see `reach`
        self.database = MemoryDatabase()
        self.folder = Path(self.enter_context(TemporaryDirectory(prefix="simulation-")))
        self.machines = {name: Machine(self, name, own) for name, own in roles.items()}
        self.hosts = [machine for machine in self.machines.values() if "worker" in machine.roles]
        self.schedulers = [each for each in self.machines.values() if "scheduler" in each.roles]
        for name in (each.name for each in self.hosts if each.is_joined):
            identity = HostIdentity(name, f"id of {name}", "worker", receipt_key=f"key of {name}")
            self.database.apply([Put(IDENTITIES.key(name), layout.encode(identity), None)], None)

        self.intents, self.documents = Intents(self), Documents(self)
        self.losses, self.containers = Losses(self), Containers(self)
        self.data_safety, self.restarts = DataSafety(self), Restarts(self)
        self.addresses, self.tasks = Addresses(self), Tasks(self)
        self.moves = Moves(self)
        self.database.observers += [
            self._note_commit,
            self.intents.on_commit,
            self.losses.on_commit,  # it must see the documents before `documents` updates them
            self.documents.on_commit,
            self.data_safety.on_commit,
            self.moves.on_commit,
            self.restarts.on_commit,
            self.addresses.on_commit,
            self.tasks.on_commit,
        ]
        self.operator = Operator(self)
        self._patch_product(tiny_commits)
        for machine in self.machines.values():
            self.callback(machine.kill_agent)
            machine.start_agent()

    @property
    def now(self):
        return self.kernel.now

    @property
    def leader(self):
        leading = (m for m in self.machines.values() if m.is_up and m.agent.is_leading)
        return next((machine for machine in leading if not machine.process.is_frozen), None)

    @property
    def is_calm(self):
        """Whether the last pause has ended, and the last late write has arrived."""
        return self.now > self.calm_from

    def run(self, seconds):
        self.kernel.run(seconds)

    def run_until(self, condition, within, every=0.5):
        """Runs until the condition holds or `within` seconds pass. Returns whether it holds."""
        end = self.now + within
        while not condition():
            if self.now >= end:
                return False
            self.run(every)
        return True

    def new_process(self):
        process = Process(self.kernel)
        self.callback(process.reap)
        return process

    def fault_happens(self, fault, weight=1.0, *, count=False):
        """Returns whether the fault happens now.

        With `count`, it is counted but is not put in the history, which suits very common faults.
        """
        if happens := self.kernel.chance(self.rates.get(fault, 0) * weight):
            self.injected[fault] += count
        return happens

    def count(self, fault, who, detail=""):
        """Counts a fault, and puts it in the history."""
        self.injected[fault] += 1
        self.fault_counts[who] += 1
        self.kernel.note(who, f"! {fault} {detail}".rstrip())

    def count_case(self, case):
        """Counts a situation that is not a fault, but that the invariants are meant to check."""
        self.injected[case] += 1

    def reach(self, step):
        """Says that a move of data has just come to this step, so that a fault can aim at it."""
        self.on_step(step)

    def users_of(self, data):
        """Returns each machine and container that mounts the data, even if it is not running."""
        return [
            (machine, ref)
            for machine in self.hosts
            for ref, mounts in machine.daemon.mounted.items()
            if data in mounts.values()
        ]

    def fault_duration(self):
        """Returns a random length for a fault, which may be shorter than a session or beyond the
        grace.
        """
        session, grace, draw = self.session_timeout, self.grace, self.kernel.draw
        ends = 0.1, session / 2, 2 * session, grace, grace + 2 * session, 2 * grace, 3 * grace
        start = draw.randrange(len(ends) - 1)
        return draw.uniform(ends[start], ends[start + 1])

    def set_store_down(self, is_down):
        self.is_store_down = is_down
        self.losses.on_outage(is_down)
        for link in self.links:
            if is_down:
                link.hang_up()
            else:
                link.review()

    def longest_rest(self, machine, is_worker):
        """Returns the longest wait between a loop's steps.

        A worker that may lose a lease is never slowed, since its timing is a guarantee.
        """
        if self.may_idle_long:
            return 200
        if is_worker and self.containers.is_leased(machine):
            return 0
        return 0.9 * self.session_timeout if is_worker else 2 if machine.agent.is_leading else 10

    def stepped(self, machine):
        if machine.agent.refusal:
            self.kernel.fail("no unexpected exception", f"{machine.name}: {machine.agent.refusal}")
        self.intents.on_view(machine.name, machine.agent.cache)

    def container_changed(self, verb, machine, ref):
        self.kernel.note(machine.name, f"{verb} {ref.service}/{ref.slot} #{ref.serial}")
        self.containers.on_change(verb, machine, ref)
        if verb == "starts":
            self.moves.on_start(machine, ref)
            self.data_safety.on_start(machine, ref)
            self.restarts.on_start(machine, ref)
            self.tasks.on_start(machine, ref)
        else:
            self.moves.on_stop(machine, ref)

    def _note_commit(self, changes, sender):
        if layout.INTENT_HEAD in changes and any(
            record and key.startswith(layout.STAGED) for key, record in changes.items()
        ):
            self.injected["staged apply"] += 1
        self.kernel.note(sender.link.name if sender else "store", partial(format_commit, changes))

    def _patch_product(self, tiny_commits):
        """Patches the few things that `System` does not provide."""
        patches = [
            (commit, "time", SimpleNamespace(sleep=self.operator.process.sleep)),
            (commit, "random", self.kernel.draw),
            # Always allocate the lowest free address, so that a wrong reuse shows at once.
            (address_range, "crc32", lambda _: 0),
            # A worker asks this just after a start, with no wait in between.
            (volumes, "mount_point_of", lambda p: self.last_starter.storage.mount_point_of(p)),
            (volume_locks, "threading", SimpleNamespace(Lock=_lock_of_this_process)),
        ]
        if tiny_commits:
            product = (m for name, m in sys.modules.items() if name.startswith("serviced_sched"))
            limited = [module for module in product if hasattr(module, "MAX_COMMIT_BYTES")]
            patches += [(module, "MAX_COMMIT_BYTES", _TINY_COMMIT) for module in limited]
            patches += [
                (layout, "BATCH_BYTES", _TINY_BATCH),
                (staging, "ROOM", _TINY_ROOM),
                (staging, "CHUNK_BYTES", 2 * _TINY_BATCH),
                (layout.batches, "__defaults__", (_TINY_BATCH,)),
                (event_log, "EVENTS_PER_PAGE", _TINY_PAGE),
                (transactions, "_MAX_ABANDONED_CHUNKS", 5),
                (progress, "KEPT_SUCCESSES", TINY_PARALLELISM),
                (progress, "KEPT_FAILURES", TINY_PARALLELISM),
            ]
        patcher = self.enter_context(pytest.MonkeyPatch.context())
        for patch in patches:
            patcher.setattr(*patch)
        self.callback(logging.disable, logging.root.manager.disable)
        logging.disable()


def _lock_of_this_process():
    return VirtualLock(getcurrent().process)
