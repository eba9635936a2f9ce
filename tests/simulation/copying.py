"""A simulated daemon's `VolumeStore`, and a `Sender` that takes time and can fail half way."""

from serviced_sched.model.errors import Denied
from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime.common import missing_data
from serviced_sched.runtime.interface import RuntimeFailure
from tests.simulation.storage import name_of

ROW_BYTES, DISK_BYTES = 1024**2, 1024**4
_TIMEOUT = 3.0  # after which a sender gives up on a silent target


class VolumeStore:
    def __init__(self, machine, daemon):
        self.machine, self._daemon, self._storage = machine, daemon, daemon.storage
        self._world = machine.world
        self._writers = {}  # by name: the one copy that may write to it

    def copy_problem(self):
        return ""

    def free_space(self):
        return 0 if self._storage.is_full else DISK_BYTES

    def exists(self, _app, volume):
        self._daemon.check_up()
        return self._storage.find(volume) is not None

    def create(self, app, volume):
        self._call("create a volume", 0.2)
        if not self._storage.find(volume):
            self._storage.create(app, volume).is_unfinished = True
            self._world.kernel.note(self.machine.name, f"creates {name_of(volume)}")
            self._world.reach("create")

    def measure(self, _app, volume):
        self._call("measure a volume", 0.2)
        rows = len(self.read(volume).rows)
        return DataSize(rows * ROW_BYTES, rows)

    def room(self, _app, _volume):
        self._daemon.check_up()
        return self.free_space()

    def running_users(self, _app, volume):
        self._daemon.check_up()
        return [str(ref) for ref in self._daemon.writers_of(self._storage.find(volume))]

    def read_lock(self, _app, volume):
        self._daemon.check_up()
        return self._storage.locks.get(name_of(volume), 0)

    def write_lock(self, _app, volume, lock):
        self._call("write a lock", 0.1)
        self._storage.locks.pop(name := name_of(volume), None)
        if lock:
            self._storage.locks[name] = lock
        self._world.kernel.note(self.machine.name, f"sets the lock of {name} to {lock}")

    def end_access(self, _app, volume):
        self._daemon.check_up()
        self._writers.pop(name_of(volume), None)

    def read(self, volume):
        """Returns the data. Its containers write all the time, so they have just done so."""
        self._daemon.check_up()
        if not (data := self._storage.find(volume)):
            raise missing_data(name_of(volume))
        for ref in self._daemon.writers_of(data):
            self._daemon.write(ref)
        return data

    def open_to_fill(self, volume):
        """Returns the data, and a function that replaces its rows without syncing them."""
        data = self.read(volume)

        def fill(rows):
            self._daemon.check_up()
            if self._writers.get(data.name) is not fill or not data.exists:
                raise RuntimeFailure("the copying tool has ended")
            if self._storage.is_full:
                self._world.count_case("copy onto a full disk")
                raise RuntimeFailure("no space left on device")
            self._world.moves.on_fill(data)
            data.rows, data.synced = rows, data.synced & rows

        self._writers[data.name] = fill
        return data, fill

    def _call(self, what, longest):
        self._daemon.simulate_call(what, longest)
        self._daemon.check_up()


class Sender:
    """A round that fails leaves the copy worse than it was, as one that writes in place would."""

    def __init__(self, volume, _verifier):
        self._store, _, self._mount = volume
        self._machine = self._store.machine
        self._world, self._draw = self._machine.world, self._machine.world.kernel.draw
        self._is_closed = False

    def send(self, destination, bandwidth, on_progress, *, final):
        world, target = self._world, self._world.machines[destination.host]
        agent, seconds = target.agent, self._draw.choice([0.1, 0.1, 0.5, 5 if bandwidth else 0.1])
        self._wait(0.01, target, agent)
        data = self._store.read(self._mount)
        try:
            incoming = agent.worker.transfers.admit(
                destination.number, destination.volume, destination.secret
            )
        except Denied as error:
            raise RuntimeFailure(str(error)) from error
        copy, fill = incoming.volume.store.open_to_fill(incoming.volume.mount)
        world.moves.on_send(destination, data, copy)
        rows = data.rows
        for part in frozenset(sorted(rows)[::2]), rows:
            self._wait(seconds / 2, target, agent)
            if not incoming.is_allowed() or world.fault_happens("broken copy", count=True):
                raise RuntimeFailure("connection reset")
            self._store.read(self._mount)
            fill(part)
            on_progress(len(part) * ROW_BYTES)
            if part is not rows:
                world.reach("last round" if final else "round")
        if final:
            copy.synced = copy.rows
        self._wait(0.01, target, agent)  # The answer may be lost.
        world.kernel.note(self._machine.name, f"has copied {data} to {copy}{', finally' * final}")
        world.reach("verified" if final else "copied")

    def limit(self, bandwidth):
        pass

    def close(self):
        self._is_closed = True

    def _wait(self, seconds, target, agent):
        """Raises RuntimeFailure unless the target's agent still answers afterwards."""
        self._machine.process.sleep(seconds)
        if self._is_silent(target):
            self._machine.process.sleep(_TIMEOUT)
        if self._is_closed:
            raise RuntimeFailure("the copy was cancelled")
        if not (agent and agent is target.agent and agent.worker) or self._is_silent(target):
            raise RuntimeFailure(f"{target.name} does not answer")

    def _is_silent(self, target):
        return self._machine.is_cut or target.is_cut or target.process.is_frozen
