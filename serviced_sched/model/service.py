"""A service: what it runs, how many instances it has, where they may go and how they update."""

from functools import cached_property
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from serviced_sched.model.autoscale import Autoscale
from serviced_sched.model.builds import has_digest
from serviced_sched.model.mounts import is_data, kind_of_mount
from serviced_sched.model.names import DEFAULT_APP, DEFAULT_POOL, parent_key, run_name, service_key
from serviced_sched.model.project import Project
from serviced_sched.model.run import NO_RUNS, Batch, Run, RunCursor, Timetable, Work
from serviced_sched.model.supervision import NO_SUPERVISION, ImageCheck, Supervision
from serviced_sched.model.task import Command, Task, Volume
from serviced_sched.model.value import Value

# With `auto`, an update stops the old instance first and a move starts the new one first, as far as
# the service allows.
Order = Literal["auto", "start-first", "stop-first"]
FailureAction = Literal["pause", "rollback", "continue"]


class UpdatePolicy(Value, frozen=True):
    """How a service's instances are replaced, by an update or by a move."""

    parallelism: int = 1  # how many slots are replaced at once; 0 means all
    order: Order = "auto"
    monitor: float = 0.0  # how long a new instance must stay ready to count
    delay: float = 0.0  # a further wait before the next slot is updated
    deadline: float = 600.0  # the longest time without progress; 0 means no limit
    failure_action: FailureAction = "pause"
    max_failure_ratio: float = 0.0  # the share of the slots that may fail with no action taken


DEFAULT_UPDATE = UpdatePolicy()
# The default for definition files. A stored record that omits the policy keeps DEFAULT_UPDATE.
FILE_UPDATE = UpdatePolicy(monitor=5.0)


PER_HOST: Final = "per-host"
BY_HOST: Final = "host"  # used in place of a label, to make each host its own group
MAX_INSTANCES = 100_000
KEPT_VERSIONS = 10  # how many earlier versions of a service are kept

Count = int | Literal["per-host"]
# A removed service stays in the store until its last instance has stopped.
RunState = Literal["running", "paused", "stopped", "removed"]
ChangeOption = Literal["restartAllOnInstanceChanged", "restartAllOnInstanceZeroDown"]
# What happens to an instance whose host is cut off. With `replace`, a second one starts elsewhere.
# With `stop`, its worker stops it first. With `wait`, nothing happens until the host returns or is
# declared dead. `auto` waits if the instance is the only writer of data on shared storage, and
# otherwise replaces it.
OnDisconnect = Literal["auto", "replace", "stop", "wait"]

NO_TASK = Task()


class Affinity(Value, frozen=True):
    """One affinity or anti-affinity rule. Exactly one of `service` and `tag` is set."""

    service: str = ""  # NAME within the app, or APP.NAME
    tag: str = ""  # matches the services of any app that have this tag
    per: str = BY_HOST  # or a label
    soft: bool = False


class Spread(Value, frozen=True):
    label: str  # or BY_HOST
    max_skew: int | None = None  # None makes it only a preference


class Service(Value, frozen=True, dict=True):
    name: str
    app: str = DEFAULT_APP
    task: Task = NO_TASK
    revision: str = ""  # revision_of(task)

    instances: Count = 1
    min_instances: int = 0
    max_instances: int | None = None
    autoscale: Autoscale | None = None  # If it is set, the leader changes `instances`.

    cpu: int = 0
    memory: int = 0
    # The named resources that each instance takes. Every amount is above 0.
    resources: dict[str, int] = msgspec.field(default_factory=dict)
    strategy: str = ""  # empty means the pool's strategy
    pool: str = DEFAULT_POOL
    host: str = ""  # pins every instance to this host
    hosts: tuple[str, ...] = ()  # if not empty, the only hosts that it may run on
    oversubscribe: bool = False
    priority: int = 0
    disposable_data: bool = False
    strategy_options: dict[str, str] = msgspec.field(default_factory=dict)
    requires: str = ""
    tags: tuple[str, ...] = ()
    affinity: tuple[Affinity, ...] = ()
    anti_affinity: tuple[Affinity, ...] = ()
    allow_unknown: tuple[str, ...] = ()  # names in its rules that match nothing yet, on purpose
    max_per_host: int | None = None
    spread: tuple[Spread, ...] = ()  # outermost first
    burst: bool = False  # may use burst hosts
    gang: bool = False
    standby: bool = False  # each instance has a second host, ready to take over
    movable: bool = True  # whether rebalancing and making room may move it
    on_disconnect: OnDisconnect = "auto"

    # With dnsrr, its name resolves to its instances' addresses.
    endpoint_mode: Literal["vip", "dnsrr"] = "vip"

    update_config: UpdatePolicy = DEFAULT_UPDATE
    rollback_config: UpdatePolicy | None = None  # None means the same as `update_config`
    min_available: int | str = 0  # a count, or a share like "50%"

    image_check: ImageCheck | None = None  # None means that the image's HEALTHCHECK is not run
    restart_unhealthy: bool = False
    completes: bool = False  # an instance that exits with 0 by itself is completed

    launch: Literal["auto", "manual"] = "auto"  # a manual service starts only when it is named
    start_level: int = 0  # 1 starts first; 0 starts last
    depends_on: tuple[str, ...] = ()  # names within the app
    start_only: tuple[str, ...] = ()  # those of `depends_on` that need only have started
    restarts_with: tuple[str, ...] = ()  # those of `depends_on` whose replacement restarts it
    change_options: tuple[ChangeOption, ...] = ()
    unexpanded: tuple[str, ...] = ()  # templates left in the command, which prevent applying it
    # Commands that `exec` and `run` take by name. A string is a script for /bin/sh.
    actions: dict[str, Command] = msgspec.field(default_factory=dict)

    state: RunState = "running"
    # The cluster sets the remaining fields, and files do not.
    state_since: float = 0.0
    held: bool = False  # kept out of scheduling
    restarts: int = 0  # how often `restart` was asked for
    version: int = 1  # counts the changes of its definition, other than of its count
    applied: float = 0.0  # when this version was applied
    restores: int = 0  # the version that a rollback returned to
    cause: str = ""  # why it was rolled back, if that was automatic
    renamed_from: str = ""  # the removed service of its app whose data it takes
    project: Project | None = None  # the Compose project that changed it last
    # The build of this version, if its task names none; it is not part of the revision.
    reported_build: str = ""
    order: int = 0  # among equal priorities, the lowest is placed first

    # Files set the first two. A service with either has `batch`, and no instances; see `run.py`.
    batch: Batch | None = None
    schedule: Timetable | None = None
    cursor: RunCursor = NO_RUNS
    run: Run | None = None  # set if this record is one run of another service

    @cached_property  # it is read very often, and all the service's assignments share the string
    def key(self) -> str:
        return service_key(self.app, self.name)

    @cached_property  # all the service's assignments share one object
    def supervision(self) -> Supervision:
        after_ready = tuple(name for name in self.depends_on if name not in self.start_only)
        own = Supervision(
            self.image_check,
            self.completes,
            after_ready,
            self.start_only,
            self.start_level,
            self.disposable_data,
            bool(self.autoscale and (self.autoscale.cpu or self.autoscale.memory)),
        )
        return NO_SUPERVISION if own == NO_SUPERVISION else own

    @property
    def parent(self) -> str:
        """The key of the service that this is a run of, or else its own key."""
        return parent_key(self.key) if self.run else self.key

    @property
    def counted_instances(self) -> Count:
        """What it adds to the cluster's limit. A batch service always counts for its runs."""
        if self.batch:
            return 0 if self.run else self.batch.at_once
        return self.instances

    @property
    def is_one_off(self) -> bool:
        return self.run is not None and self.run.trigger == "one-off"

    @property
    def work(self) -> Work:
        """What the runs of a batch service do. A change of it calls for a new run."""
        count = self.batch.completions if self.batch else 0
        return self.revision, count if isinstance(count, int) else None

    @property
    def has_applied_run(self) -> bool:
        """Whether a batch service has started the run for its current task and restart."""
        return bool(self.cursor.applied_run) and self.cursor.restarts == self.restarts

    @property
    def build(self) -> str:
        """The one image that this version runs; empty until it is known."""
        image = self.task.image_build or self.task.image
        return image if self.task.image_build or has_digest(image) else self.reported_build

    @property
    def dependencies(self) -> list[str]:
        """The keys of the services that it depends on."""
        return [service_key(self.app, name) for name in self.depends_on]

    def min_available_of(self, wanted: int) -> int:
        """Returns how many of the wanted instances must stay ready. A share is rounded up."""
        if isinstance(self.min_available, int):
            return min(self.min_available, wanted)
        return -(-wanted * int(self.min_available.removesuffix("%")) // 100)

    @property
    def is_exclusive(self) -> bool:
        """Whether a slot must never have two containers running at once."""
        if self.on_disconnect != "auto":
            return self.on_disconnect != "replace"
        has_disk = any(volume.size and not volume.read_only for volume in self.task.volumes)
        return has_disk or self.is_only_remote_writer

    @property
    def has_single_writer_storage(self) -> bool:
        """Whether an instance writes a disk or a share that no second host may write meanwhile."""
        kinds = (kind_of_mount(volume) for volume in self.task.volumes if not volume.read_only)
        return "disk" in kinds or self.is_only_remote_writer

    @property
    def is_only_remote_writer(self) -> bool:
        """Whether each instance has network storage that none of the others writes."""
        return any(
            kind_of_mount(volume) == "remote" and (volume.per_instance or self.instances in (0, 1))
            for volume in self.task.volumes
            if not volume.read_only
        )

    @property
    def is_movable(self) -> bool:
        """Whether rebalancing or making room may move it. A one-shot would run again if moved."""
        return self.movable and not self.task.one_shot

    @property
    def has_hard_spread(self) -> bool:
        return any(spread.max_skew is not None for spread in self.spread)

    @property
    def has_local_mount(self) -> bool:
        """Whether its definition gives it data that is on no datastore and on one host only."""
        kinds = map(kind_of_mount, filter(is_data, self.task.volumes))
        return any(kind in ("volume", "docker", "bind") for kind in kinds)

    @property
    def sized_volumes(self) -> list[Volume]:
        return [volume for volume in self.task.volumes if volume.size]

    @property
    def declares_data(self) -> bool:
        """Whether its definition mounts data. Only volume records show what its image declares."""
        return any(map(is_data, self.task.volumes))


def as_run(service: Service, run: Run) -> Service:
    """Returns a batch service's record as that of a run, with the tasks that it has at once."""
    assert service.batch
    name = run_name(service.name, run.number)
    return replace(service, name=name, run=run, instances=service.batch.at_once)
