"""A service: what runs, how many of it, and where it may go."""

from typing import Final, Literal

from serviced_sched.model.names import DEFAULT_APP, DEFAULT_POOL, service_key
from serviced_sched.model.task import Task
from serviced_sched.model.value import Value

PER_HOST: Final = "per-host"
MAX_INSTANCES = 100_000

Count = int | Literal["per-host"]
# A removed service stays on record until its last copy has stopped.
RunState = Literal["running", "paused", "stopped", "removed"]
ChangeOption = Literal["restartAllOnInstanceChanged", "restartAllOnInstanceZeroDown"]

NO_TASK = Task()


class Service(Value, frozen=True):
    name: str
    app: str = DEFAULT_APP
    task: Task = NO_TASK
    revision: str = ""  # revision_of(task)

    instances: Count = 1
    min_instances: int = 0
    max_instances: int | None = None

    cpu: int = 0
    memory: int = 0
    strategy: str = ""  # empty: the pool's
    pool: str = DEFAULT_POOL
    host: str = ""  # pins every instance
    oversubscribe: bool = False
    priority: int = 0
    disposable_data: bool = False

    launch: Literal["auto", "manual"] = "auto"  # manual: started only when named
    start_level: int = 0  # 1 starts first; 0 starts last
    depends_on: tuple[str, ...] = ()  # names within the app
    change_options: tuple[ChangeOption, ...] = ()
    unexpanded: tuple[str, ...] = ()  # template forms left in the command, which bar applying

    state: RunState = "running"
    # The rest is kept by the cluster, not written in files.
    state_since: float = 0.0
    restarts: int = 0  # how often `restart` was asked for
    order: int = 0  # among equal priorities, the lowest is placed first

    @property
    def key(self) -> str:
        return service_key(self.app, self.name)

    @property
    def dependencies(self) -> list[str]:
        return [service_key(self.app, name) for name in self.depends_on]

    @property
    def has_named_volume(self) -> bool:
        return any(volume.type == "volume" for volume in self.task.volumes)

    @property
    def stays_with_data(self) -> bool:
        return self.has_named_volume and not self.disposable_data
