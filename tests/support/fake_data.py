"""The contents of a fake runtime's volumes, and a sender that copies them to another one."""

from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime.interface import RuntimeFailure

ROW_BYTES = 1 << 20


def key_of(app, volume):
    if volume.type == "bind":
        return volume.source
    return ("", volume.name) if volume.name else (app, volume.source)


class FakeVolumeStore:
    """A volume's contents are a list of rows, each of ROW_BYTES."""

    def __init__(self, runtime):
        self.rows, self.locks = {}, {}
        self.disk_size, self.problem = 1 << 40, ""
        self.reports_free_space = True
        self._runtime = runtime

    def copy_problem(self):
        return self.problem

    def free_space(self):
        return self.room("", None) if self.reports_free_space else None

    def exists(self, app, volume):
        self._runtime.check_up()
        places = self._runtime.folders if volume.type == "bind" else self._runtime.stored
        return key_of(app, volume) in places

    def create(self, app, volume):
        self._runtime.check_up()
        if volume.type == "bind":
            self._runtime.folders.add(volume.source)
        else:
            self._runtime.stored.setdefault(key_of(app, volume), self._runtime.cluster)

    def measure(self, app, volume):
        rows = len(self.rows.get(key_of(app, volume), ()))
        return DataSize(rows * ROW_BYTES, rows)

    def room(self, _app, _volume):
        return self.disk_size - ROW_BYTES * sum(map(len, self.rows.values()))

    def running_users(self, app, volume):
        mounts = self._runtime.running_mounts()
        return [str(ref) for ref, keys in mounts.items() if key_of(app, volume) in keys]

    def read_lock(self, app, volume):
        self._runtime.check_up()
        return self.locks.get(key_of(app, volume), 0)

    def write_lock(self, app, volume, lock):
        self._runtime.check_up()
        self.locks.pop(key_of(app, volume), None)
        if lock:
            self.locks[key_of(app, volume)] = lock

    def end_access(self, app, volume):
        pass  # A fake sender writes only while it is called.


class FakeSender:
    """`connect` takes a destination and `final`, and returns that host's `HostTransfers`."""

    def __init__(self, connect, volume):
        self._connect, self._volume = connect, volume

    def send(self, destination, bandwidth, on_progress, *, final):
        transfers, (store, app, mount) = self._connect(destination, final), self._volume
        try:
            incoming = transfers.admit(destination.number, destination.volume, destination.secret)
        except SchedulerError as error:
            raise RuntimeFailure(str(error)) from error
        target, key = incoming.volume.store, key_of(app, incoming.volume.mount)
        rows = store.rows.get(key_of(app, mount), [])
        fitting = len(target.rows.get(key, ())) + target.room(app, mount) // ROW_BYTES
        target.rows[key] = rows[:fitting]
        if fitting < len(rows):
            raise RuntimeFailure("no space left on device")
        on_progress(len(rows) * ROW_BYTES)

    def limit(self, bandwidth):
        pass

    def close(self):
        pass
