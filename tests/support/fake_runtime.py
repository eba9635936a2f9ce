"""A runtime in memory, on any clock.

runtime = FakeRuntime(clock)
runtime.behave("flaky", exits_after=5, exit_code=1)
runtime.behave("slow", healthy_after=30)
runtime.behave("private", pullable=False)
runtime.down = True

An image that was given no behaviour runs for ever and passes every `execute`.
"""

import itertools
import time
from dataclasses import dataclass, field

from serviced_sched.model.mounts import is_network_storage
from serviced_sched.model.names import split_key
from serviced_sched.model.network import gateway_of, subnet_of
from serviced_sched.model.pressure import Supply
from serviced_sched.model.report import Endpoint
from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.runtime.common import (
    foreign_data,
    is_forwarded,
    missing_data,
    no_such_copy,
    not_running,
)
from serviced_sched.runtime.interface import (
    ContainerLink,
    Observed,
    Reading,
    RuntimeDown,
    RuntimeFailure,
    TimedOutput,
)
from tests.support.fake_data import FakeVolumeStore, key_of


@dataclass(frozen=True)
class Behaviour:
    """How an image behaves. Times are in seconds since a run started, without time spent paused."""

    exits_after: float | None = None
    exit_code: int = 0
    oom_killed: bool = False
    healthy_after: float = 0.0  # math.inf: never
    image_check: HealthCheck | None = None
    cpu: float = 0.0  # the cores that it keeps busy
    memory: int = 1 << 20
    cache: int = 0  # the part of its memory that is cached files
    pullable: bool = True
    startable: bool = True
    volumes: tuple = ()  # the paths that the image declares
    output: bytes = b""  # printed at the start of each run


@dataclass
class _Copy:
    task: Task
    seen: Observed
    paused_at: float = 0.0
    paused_for: float = 0.0
    hangs: bool = False
    log: list = field(default_factory=list)  # of TimedOutput, a line in each


class FakeRuntime:
    def __init__(self, clock):
        self.down = False
        self.behaviours = {}  # by image; several runtimes may share one dict
        self.images = set()  # those that `prepare` has fetched
        self.tags, self.builds = {}, set()  # of the images that were loaded
        self.starts = []  # (time, ref) of every run
        self.removals = []  # (time, ref)
        self.stored = {}  # volumes by (app, name), each with the cluster that created it
        self.folders = set()  # those of bind mounts and disks; several runtimes may share one set
        self.cluster = "own"
        self.total_memory, self.other_memory = 1 << 40, 0  # Other programs use the second.
        self.free_disk = 50 << 30
        self.data = FakeVolumeStore(self)
        self._clock = clock
        self._copies = {}
        self._ids = itertools.count(1)
        self._pids = itertools.count(1000)
        self._ports = itertools.count(32768)

    def behave(self, image, **behaviour):
        """Sets an image's Behaviour, also for the containers that are already running."""
        self.behaviours[image] = Behaviour(**behaviour)

    def crash(self, ref, exit_code=1, oom_killed=False):
        _end(self._copies[ref], self._clock(), exit_code, oom_killed)

    def hang(self, ref, hangs=True):
        """Makes a container's checks fail for as long as it exists, even if it is started again."""
        self._copies[ref].hangs = hangs

    def shut_down(self, exit_code=137):
        """Ends every running container, as when the host or the daemon goes down."""
        for copy in self._copies.values():
            if self._settled(copy).seen.state == "running":
                _end(copy, self._clock(), exit_code, False)
                copy.seen = copy.seen._replace(ended_by="host")

    def images_running(self, name):
        return [copy.task.image for copy in self._running(name)]

    def answering(self, name):
        return sum(
            self._clock() - copy.seen.started_at - copy.paused_for
            >= self._behaviour(copy.task).healthy_after
            for copy in self._running(name)
        )

    def _running(self, name):
        own = (c for ref, c in list(self._copies.items()) if ref.service.endswith(f".{name}"))
        return [copy for copy in own if self._settled(copy).seen.state == "running"]

    def observe(self):
        self.check_up()
        return [self._settled(copy).seen for copy in list(self._copies.values())]

    def measure(self, copies):
        readings, now = {}, self._clock()
        for ref in () if self.down else (each.ref for each in copies):
            copy = self._copies.get(ref)
            if copy and copy.seen.state in ("running", "paused"):
                end = copy.paused_at if copy.seen.state == "paused" else now
                age = end - copy.seen.started_at - copy.paused_for
                behaviour = self._behaviour(copy.task)
                readings[ref] = Reading(
                    now, age * behaviour.cpu, behaviour.memory, cache=behaviour.cache
                )
        return readings

    def supplies(self):
        live = (c for c in list(self._copies.values()) if c.seen.state in ("running", "paused"))
        behaviours = [self._behaviour(copy.task) for copy in live]
        used = self.other_memory + sum(each.memory - each.cache for each in behaviours)
        return [
            Supply("memory", "on the machine", self.total_memory - used, self.total_memory),
            Supply("space", "at /fake", self.free_disk, 100 << 30),
        ]

    def prepare(self, task):
        self.check_up()
        if task.image in self.tags:
            return (self._build(task),)
        if task.image in self.images and task.pull_policy != "always":
            return ()
        if not self._behaviour(task).pullable:
            raise RuntimeFailure(f"cannot pull {task.image}: not found")
        self.images.add(task.image)
        return ()

    def load(self, image, build):
        """Acts like `docker load`. Only images that were loaded have a build."""
        self.images.add(image)
        self.tags[image] = build
        self.builds.add(build)

    def _build(self, task):
        if (build := task.image_build or self.tags[task.image]) not in self.builds:
            raise RuntimeFailure(f"build {build} is not on this host")
        return build

    def start(self, ref, task):
        self.check_up()
        for volume in task.volumes:
            self._mount(split_key(ref.service)[0], volume)
        if ref not in self._copies:
            if task.image and task.image not in self.images:
                raise RuntimeFailure(f"image {task.image} is not on this host")
            build = (self._build(task),) if task.image in self.tags else ()
            seen = Observed(ref, f"{next(self._ids):012x}", "created", build=build)
            self._copies[ref] = _Copy(task, seen)
        copy = self._copy(ref)
        if copy.seen.state in ("running", "paused"):
            return
        behaviour = self._behaviour(copy.task)
        if not behaviour.startable:
            raise RuntimeFailure(f"cannot start {task.image}")
        endpoints = tuple(
            Endpoint(
                port.target,
                port.published or next(self._ports),
                port.protocol,
                port.host_ip,
                is_forwarded(task, port),
            )
            for port in copy.task.ports
        )
        copy.seen = Observed(
            ref, copy.seen.id, "running", self._clock(), endpoints=endpoints, build=copy.seen.build
        )
        copy.seen = copy.seen._replace(image_volumes=tuple((p, "") for p in behaviour.volumes))
        copy.seen = copy.seen._replace(
            image_check=behaviour.image_check, link=self._link(copy.task)
        )
        copy.paused_for = 0.0
        self._write(copy, behaviour.output)
        self.starts.append((copy.seen.started_at, ref))

    def _link(self, task):
        """Returns a container's link.

        Pass the task it was created with, as its bridge never changes.
        """
        if not task.needs_address:
            return None
        pid = next(self._pids)
        if task.attachment:
            address = task.attachment.address
            return ContainerLink(address, gateway_of(subnet_of(address)), pid)
        return ContainerLink(f"172.18.{pid // 250 % 256}.{pid % 250 + 2}", "172.18.0.1", pid, True)

    def _mount(self, app, volume):
        """Mounts a volume.

        Unlike Docker, it creates a bind mount's path unless `must_exist` is set.
        """
        if volume.type == "bind":
            if volume.must_exist and volume.source not in self.folders:
                raise missing_data(volume.source)
            self.folders.add(volume.source)
            return
        if is_network_storage(volume):
            return
        key = key_of(app, volume)
        if key not in self.stored and (volume.must_exist or volume.external):
            raise missing_data(key[1])
        creator = self.stored.setdefault(key, self.cluster)
        if creator not in ("", self.cluster) and not (volume.adopted or volume.external):
            raise foreign_data(key[1], creator)

    def image_volumes(self, task):
        return list(self._behaviour(task).volumes)

    def volumes(self):
        self.check_up()
        return [
            FoundVolume(
                name,
                app,
                "" if creator == self.cluster else creator,
                self.data.locks.get((app, name), 0),
            )
            for (app, name), creator in self.stored.items()
        ]

    def remove_volume(self, app, volume):
        self.check_up()
        if volume.type == "bind":
            self.folders.discard(volume.source)
        else:
            self.stored.pop(key_of(app, volume), None)
        self.data.rows.pop(key_of(app, volume), None)

    def task_of(self, ref):
        return self._copies[ref].task

    def running_mounts(self):
        """Returns the keys of what each running or paused container has mounted."""
        return {
            ref: [key_of(split_key(ref.service)[0], volume) for volume in copy.task.volumes]
            for ref, copy in list(self._copies.items())
            if self._settled(copy).seen.state in ("running", "paused")
        }

    def mounts(self, name):
        """Returns what each running container of a service has mounted at each target."""
        return [{v.target: v.name or v.source for v in c.task.volumes} for c in self._running(name)]

    def pause(self, ref):
        copy = self._copy(ref)
        if copy.seen.state == "running":
            copy.seen = copy.seen._replace(state="paused")
            copy.paused_at = self._clock()

    def resume(self, ref):
        copy = self._copy(ref)
        if copy.seen.state == "paused":
            copy.seen = copy.seen._replace(state="running")
            copy.paused_for += self._clock() - copy.paused_at

    def stop(self, ref):
        self.check_up()
        if ref in self._copies and self._copy(ref).seen.state in ("running", "paused"):
            _end(self._copies[ref], self._clock(), 143, False)

    def remove(self, ref):
        self.check_up()
        if self._copies.pop(ref, None):
            self.removals.append((self._clock(), ref))

    def execute(self, ref, command, timeout):
        copy = self._copy(ref)
        if copy.seen.state != "running":
            raise not_running(ref)
        if copy.hangs:
            return 1, "hung"
        age = self._clock() - copy.seen.started_at - copy.paused_for
        return (0, "") if age >= self._behaviour(copy.task).healthy_after else (1, "not ready")

    def address(self, ref, target):
        """Returns an address where nothing listens, so HTTP and TCP checks fail.

        Use a command check.
        """
        if self._copy(ref).seen.state not in ("running", "paused"):
            raise not_running(ref)
        return "127.0.0.1", 0

    def secrets(self, ref):
        self.check_up()
        return list(self._copies[ref].task.revealed.values()) if ref in self._copies else []

    def write_log(self, ref, output):
        self._write(self._copy(ref), output)

    def _write(self, copy, output):
        now = int(self._clock() * 10**9)
        copy.log += [TimedOutput(now, line) for line in output.splitlines(keepends=True)]

    def logs(self, ref, tail, follow):
        for batch in self.timed_logs(ref, tail, follow, None):
            yield b"".join(each.data for each in batch)

    def timed_logs(self, ref, tail, follow, since):
        copy = self._copy(ref)
        sent = len(copy.log)
        for each in copy.log[0 if tail is None else max(0, sent - tail) : sent]:
            yield [each]
        while follow and ref in self._copies and self._settled(copy).seen.state != "exited":
            yield (new := copy.log[sent:])
            sent += len(new)
            time.sleep(0.01)

    def check_up(self):
        if self.down:
            raise RuntimeDown("the runtime does not answer")

    def _behaviour(self, task):
        return self.behaviours.get(task.image, Behaviour())

    def _copy(self, ref):
        self.check_up()
        if ref not in self._copies:
            raise no_such_copy(ref)
        return self._settled(self._copies[ref])

    def _settled(self, copy):
        behaviour = self._behaviour(copy.task)
        if copy.seen.state == "running" and behaviour.exits_after is not None:
            due = copy.seen.started_at + copy.paused_for + behaviour.exits_after
            if due <= self._clock():
                _end(copy, due, behaviour.exit_code, behaviour.oom_killed)
        return copy


def _end(copy, when, exit_code, oom_killed):
    copy.seen = copy.seen._replace(
        state="exited",
        finished_at=when,
        exit_code=exit_code,
        oom_killed=oom_killed,
        endpoints=(),
        link=None,
    )
