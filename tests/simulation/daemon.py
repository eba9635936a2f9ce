"""A machine's container daemon, which is slow, fails and hangs. It outlives the agents."""

from math import inf

from serviced_sched.runtime.interface import RuntimeFailure
from tests.support.fake_runtime import Behaviour, FakeRuntime

STOP_GRACE = 2.0
GOOD_IMAGES = {"v1": Behaviour(), "v2": Behaviour(), "slow": Behaviour(healthy_after=3)}
BAD_IMAGES = {
    "missing": Behaviour(pullable=False),
    "broken": Behaviour(startable=False),
    "crashing": Behaviour(exits_after=0.5, exit_code=1),
    "sick": Behaviour(healthy_after=inf),
}


class Daemon(FakeRuntime):
    """Containers age by true time, but their times are stamped by the machine's clock."""

    def __init__(self, machine):
        self._machine, self._world = machine, machine.world
        self._kernel = kernel = machine.world.kernel
        super().__init__(lambda: kernel.now)
        self.behaviours = GOOD_IMAGES | BAD_IMAGES
        self.is_broken = False  # every start fails
        self.stopping = set()
        self._clock_offsets = {}

    def running(self):
        """The truth, even while it does not answer: each running copy's task."""
        copies = self._copies.items()
        return {ref: c.task for ref, c in copies if self._settled(c).seen.state == "running"}

    def container_ids(self):
        return {ref: copy.seen.id for ref, copy in self._copies.items()}

    def lose_power(self):
        for ref in self.running():
            self.crash(ref, 255)

    def observe(self):
        return [self._stamped(seen) for seen in super().observe()]

    def prepare(self, task):
        self._labour("pull", 0 if task.image in self.images else 1.5)
        super().prepare(task)

    def start(self, ref, task):
        self._labour("start", 0.3)
        running = self.running()
        if self.is_broken:
            self._world.count("start on a broken host", self._machine.name)
            raise RuntimeFailure("no space left on device")
        if not self.behaviours[task.image].startable:
            self._world.count("bad image", self._machine.name)
        if ref not in running and _ports(task) & set().union(*map(_ports, running.values())):
            raise RuntimeFailure("port is already allocated")
        runs = len(self.starts)
        super().start(ref, task)
        if len(self.starts) > runs:
            self._clock_offsets[ref] = self._machine.clock() - self._kernel.now
            self._world.container_changed("starts", self._machine, ref)

    def remove(self, ref):
        """Once asked, the daemon finishes even if the agent dies."""

        def finish():
            self.stopping.discard(ref)
            if self._copies.pop(ref, None):
                self.removals.append((self._kernel.now, ref))
                self._world.container_changed("removes", self._machine, ref)

        self._labour("remove", 0)
        self._answer()
        self.stopping.add(ref)
        taken = self._kernel.draw.choice([0.05, 0.05, STOP_GRACE])
        self._kernel.after(taken, finish)
        self._machine.process.sleep(taken)

    def _labour(self, what, longest):
        world, machine, draw = self._world, self._machine, self._kernel.draw
        if world.strikes("hanging chore"):
            world.count("hanging chore", machine.name, what)
            machine.impair(seconds := draw.uniform(5, 40))
            machine.has_failed = True
            machine.process.sleep(seconds)
            raise RuntimeFailure(f"{what} timed out")
        if longest:
            machine.process.sleep(draw.uniform(0, longest))
        if world.strikes("failing chore"):
            world.count("failing chore", machine.name, what)
            machine.impair(0)
            machine.has_failed = True
            raise RuntimeFailure(f"{what} failed")

    def _stamped(self, seen):
        if seen.started_at is None:
            return seen
        offset = self._clock_offsets[seen.ref]
        finished_at = seen.finished_at and seen.finished_at + offset
        return seen._replace(started_at=seen.started_at + offset, finished_at=finished_at)


def _ports(task):
    return {port.published for port in task.ports}
