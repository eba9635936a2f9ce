"""A simulated container daemon, which can be slow, fail and hang. It outlives the agents."""

from serviced_sched.model.names import split_key
from serviced_sched.runtime.interface import RuntimeFailure
from tests.simulation.copying import VolumeStore
from tests.simulation.kinds import BEHAVIOURS, kind_of
from tests.simulation.storage import Storage, name_of
from tests.support.fake_runtime import FakeRuntime

STOP_GRACE = 2.0


class Daemon(FakeRuntime):
    """Containers age by the simulation's time, but their timestamps use the machine's clock."""

    def __init__(self, machine):
        self._machine, self._world = machine, machine.world
        self._kernel = kernel = machine.world.kernel
        super().__init__(lambda: kernel.now)
        self.behaviours = dict(BEHAVIOURS)
        self.is_broken = False  # every start fails
        self.stopping = set()
        self.storage = Storage(machine.name, self._world.shared_storage)
        self.data = VolumeStore(machine, self)
        self.mounted = {}  # for each container, the data at each target as of its last start
        self._mounting = {}
        self._missing = set()  # the names of the data whose absence has failed a start
        self._completed = set()  # the kinds of service that had a removed container exit with 0
        self._succeeded = set()  # the removed containers that had exited with 0
        self._clock_offsets = {}

    def running(self):
        """Returns each running container's task, even while the daemon does not answer."""
        copies = self._copies.items()
        return {ref: c.task for ref, c in copies if self._settled(c).seen.state == "running"}

    def container_ids(self):
        return {ref: copy.seen.id for ref, copy in self._copies.items()}

    def started_at(self, ref):
        return self._with_machine_time(self._copies[ref].seen).started_at

    def hung(self):
        return [ref for ref in self.running() if self._copies[ref].hangs]

    def ended(self):
        """Returns the exit code of each exited container, even while the daemon is down."""
        seen = (self._settled(copy).seen for copy in self._copies.values())
        return {each.ref: each.exit_code for each in seen if each.state == "exited"}

    def has_completed(self, kind):
        ended = (kind_of(ref.service) for ref, code in self.ended().items() if code == 0)
        return kind in self._completed or kind in ended

    def succeeded(self):
        """Returns every container that has exited with 0, even if it was removed."""
        return self._succeeded | {ref for ref, code in self.ended().items() if code == 0}

    def writers_of(self, data):
        running = self.running()
        return [ref for ref, own in self.mounted.items() if ref in running and data in own.values()]

    def write(self, ref):
        """Makes a running container write a row to each of its mounts, and sync it.

        It stands for constant writes, so call it wherever one more write could make a difference.
        """
        for data in self.mounted.get(ref, {}).values():
            row = {next(self._world.row_numbers)}
            data.synced = data.rows = data.rows | row
            data.family.acknowledged |= row

    def take_missing(self):
        missing, self._missing = self._missing, set()
        return missing

    def discard(self, ref):
        """Removes a container at once. Returns whether there was one."""
        if self.ended().get(ref) == 0:
            self._completed.add(kind_of(ref.service))
            self._succeeded.add(ref)
        self.mounted.pop(ref, None)
        return self._copies.pop(ref, None) is not None

    def lose_power(self):
        self.shut_down(255)
        self.storage.lose_power()

    def observe(self):
        return [self._with_machine_time(seen) for seen in super().observe()]

    def prepare(self, task):
        self.simulate_call("pull", 0 if task.image in self.images else 1.5)
        super().prepare(task)

    def start(self, ref, task):
        self.simulate_call("start", 0.3)
        running = self.running()
        if self.is_broken:
            self._world.count("start on a broken host", self._machine.name)
            raise RuntimeFailure("no space left on device")
        if not self.behaviours[task.image].startable:
            self._world.count("bad image", self._machine.name)
        if ref not in running and _ports(task) & set().union(*map(_ports, running.values())):
            raise RuntimeFailure("port is already allocated")
        runs = len(self.starts)
        # As in Docker, a container keeps the mounts with which it was created.
        kept = self._copies[ref].task.volumes if ref in self._copies else ()
        self._mounting = {}
        super().start(ref, task)
        self._world.last_starter = self
        if len(self.starts) > runs:
            for volume in kept:
                if volume.target not in self._mounting:
                    self._mount(split_key(ref.service)[0], volume)
            self.mounted[ref] = self._mounting
            self.hang(ref, False)
            self._clock_offsets[ref] = self._machine.clock() - self._kernel.now
            self._world.container_changed("starts", self._machine, ref)
            self.write(ref)

    def remove(self, ref):
        """Removes a container after a delay. The daemon finishes even if the agent dies."""

        def finish():
            self.stopping.discard(ref)
            if ref in self.running():
                self.write(ref)
            if self.discard(ref):
                self.removals.append((self._kernel.now, ref))
                self._world.container_changed("removes", self._machine, ref)

        self.simulate_call("remove", 0)
        self.check_up()
        self.stopping.add(ref)
        taken = self._kernel.draw.choice([0.05, 0.05, STOP_GRACE])
        self._kernel.after(taken, finish)
        self._machine.process.sleep(taken)

    def volumes(self):
        self.check_up()
        return self.storage.volumes()

    def remove_volume(self, _app, volume):
        self.simulate_call("remove a volume", 0.3)
        self.check_up()
        if not (data := self.storage.find(volume)):
            return
        if volume.type == "volume" and self._world.users_of(data):
            raise RuntimeFailure("volume is in use")
        data.exists = False
        self._kernel.note(self._machine.name, f"deletes {data}")
        self._world.data_safety.on_delete(self._machine, data)

    def _mount(self, app, volume):
        try:
            self._mounting[volume.target] = self.storage.mount(app, volume)
        except RuntimeFailure:
            self._machine.has_failed = True
            self._missing.add(name_of(volume))
            self._world.count_case("start refused for missing data")
            raise

    def simulate_call(self, what, longest):
        """Takes up to `longest` seconds for one call, which may hang or fail."""
        world, machine, draw = self._world, self._machine, self._kernel.draw
        if world.fault_happens("hanging daemon call"):
            world.count("hanging daemon call", machine.name, what)
            machine.impair(seconds := draw.uniform(5, 40))
            machine.has_failed = True
            machine.process.sleep(seconds)
            raise RuntimeFailure(f"{what} timed out")
        if longest:
            machine.process.sleep(draw.uniform(0, longest))
        if world.fault_happens("failing daemon call"):
            world.count("failing daemon call", machine.name, what)
            machine.impair(0)
            machine.has_failed = True
            raise RuntimeFailure(f"{what} failed")

    def _with_machine_time(self, seen):
        if seen.started_at is None:
            return seen
        offset = self._clock_offsets[seen.ref]
        finished_at = seen.finished_at and seen.finished_at + offset
        return seen._replace(started_at=seen.started_at + offset, finished_at=finished_at)


def _ports(task):
    return {port.published for port in task.ports}
