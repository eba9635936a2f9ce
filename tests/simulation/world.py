"""A whole cluster of production agents, and the judges that watch it."""

import logging
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

from serviced_sched.agent.worker import volumes
from serviced_sched.model import address_range
from serviced_sched.operations import commit
from serviced_sched.store import event_log, layout, staging, transactions
from tests.simulation.invariants.addresses import Addresses
from tests.simulation.invariants.containers import Containers
from tests.simulation.invariants.data import DataSafety
from tests.simulation.invariants.documents import Documents
from tests.simulation.invariants.intents import Intents
from tests.simulation.invariants.losses import Losses
from tests.simulation.invariants.restarts import Restarts
from tests.simulation.kernel import Kernel, Process
from tests.simulation.machine import Machine
from tests.simulation.memory_store import MemoryDatabase
from tests.simulation.operators import Operator
from tests.simulation.wording import commit_in_words

WORKER, SCHEDULER, BOTH = ("worker",), ("scheduler",), ("scheduler", "worker")
_TINY_COMMIT, _TINY_ROOM, _TINY_BATCH, _TINY_PAGE = 6000, 3500, 500, 3


class World(ExitStack):
    """Use it as a context manager. `run` raises Violation."""

    def __init__(
        self, seed, roles, *, grace=60.0, session_timeout=10.0, tiny_commits=False, networked=False
    ):
        super().__init__()
        self.kernel = Kernel(seed)
        self.grace, self.session_timeout = grace, session_timeout
        self.is_networked = networked  # its hosts get addresses, though no packet is simulated
        self.rates = {}  # the chance of each fault, wherever it can strike
        self.injected = Counter()
        self.troubled = Counter()  # the faults in the history, by whom they struck
        self.calm_from = 0.0
        self.damage = ""  # what has been done to the store's records
        self.is_store_down = False
        self.is_dozing = False  # idle loops may rest for long
        self.links = []
        self.shared_storage = {}  # by name: the data that every machine can mount
        self.last_starter = None  # the daemon that last started a container
        self.database = MemoryDatabase()
        self.folder = Path(self.enter_context(TemporaryDirectory(prefix="simulation-")))
        self.machines = {name: Machine(self, name, own) for name, own in roles.items()}
        self.hosts = [machine for machine in self.machines.values() if "worker" in machine.roles]

        self.intents, self.documents = Intents(self), Documents(self)
        self.losses, self.containers = Losses(self), Containers(self)
        self.data_safety, self.restarts = DataSafety(self), Restarts(self)
        self.addresses = Addresses(self)
        self.database.observers += [
            self._note_commit,
            self.intents.on_commit,
            self.losses.on_commit,  # before `documents` has moved on
            self.documents.on_commit,
            self.data_safety.on_commit,
            self.restarts.on_commit,
            self.addresses.on_commit,
        ]
        self.operator = Operator(self)
        self._stand_in(tiny_commits)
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
        """Returns whether it came true."""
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

    def strikes(self, fault, weight=1.0, *, count=False):
        """With `count`, it is counted but, being so common, left out of the history."""
        if struck := self.kernel.chance(self.rates.get(fault, 0) * weight):
            self.injected[fault] += count
        return struck

    def count(self, fault, who, detail=""):
        self.injected[fault] += 1
        self.troubled[who] += 1
        self.kernel.note(who, f"! {fault} {detail}".rstrip())

    def reach(self, case):
        """Counts a case that the invariants are there to judge, and that is no fault."""
        self.injected[case] += 1

    def users_of(self, data):
        """Each machine and container that has it mounted, whether or not that runs."""
        return [
            (machine, ref)
            for machine in self.hosts
            for ref, mounts in machine.daemon.mounted.items()
            if data in mounts.values()
        ]

    def spell(self):
        """How long a fault lasts: within a session, within the grace, about as long, or beyond."""
        session, grace, draw = self.session_timeout, self.grace, self.kernel.draw
        ends = 0.1, session / 2, 2 * session, grace, grace + 2 * session, 2 * grace, 3 * grace
        start = draw.randrange(len(ends) - 1)
        return draw.uniform(ends[start], ends[start + 1])

    def set_store_down(self, is_down):
        self.is_store_down = is_down
        self.losses.on_outage(is_down)
        for link in self.links:
            link.hang_up() if is_down else link.review()

    def longest_rest(self, machine, is_worker):
        """A worker that may lose a lease is never slowed, since its timing is a guarantee."""
        if self.is_dozing:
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
            self.data_safety.on_start(machine, ref)
            self.restarts.on_start(machine, ref)

    def _note_commit(self, changes, sender):
        if layout.INTENT_HEAD in changes and any(
            record and key.startswith(layout.STAGED) for key, record in changes.items()
        ):
            self.injected["staged apply"] += 1
        self.kernel.note(sender.link.name if sender else "store", partial(commit_in_words, changes))

    def _stand_in(self, tiny_commits):
        """For the little that `Surroundings` does not reach."""
        stand_ins = [
            (commit, "time", SimpleNamespace(sleep=self.operator.process.sleep)),
            (commit, "random", self.kernel.draw),
            # The lowest free address is always the next, so that a careless reuse shows at once.
            (address_range, "crc32", lambda _: 0),
            # A worker asks this just after a start, with no wait in between.
            (volumes, "mount_point_of", lambda p: self.last_starter.storage.mount_point_of(p)),
        ]
        if tiny_commits:
            product = (m for name, m in sys.modules.items() if name.startswith("serviced_sched"))
            limited = [module for module in product if hasattr(module, "MAX_COMMIT_BYTES")]
            stand_ins += [(module, "MAX_COMMIT_BYTES", _TINY_COMMIT) for module in limited]
            stand_ins += [
                (layout, "BATCH_BYTES", _TINY_BATCH),
                (staging, "ROOM", _TINY_ROOM),
                (staging, "CHUNK_BYTES", 2 * _TINY_BATCH),
                (layout.batches, "__defaults__", (_TINY_BATCH,)),
                (event_log, "EVENTS_PER_PAGE", _TINY_PAGE),
                (transactions, "_MAX_ABANDONED_CHUNKS", 5),
            ]
        patcher = self.enter_context(pytest.MonkeyPatch.context())
        for stand_in in stand_ins:
            patcher.setattr(*stand_in)
        self.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
