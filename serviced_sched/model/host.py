"""Hosts, and the pools that group them."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from serviced_sched.model.devices import Device
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.network import HostNetwork
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.value import Value

DEFAULT_STRATEGY = "balance"
MAX_INSTANCES_PER_HOST = 2000  # keeps a host's documents within one ZooKeeper request

# An operator's decision about an unreachable host. `released` means that the brake no longer
# applies to it, and `dead` means that it runs nothing any more.
Ruling = Literal["", "released", "dead"]


# The kernel's names for CPU architectures, where Docker has others.
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "armv6l": "arm",
    "armv7l": "arm",
    "armv8l": "arm",
    "i686": "386",
    "loongarch64": "loong64",
}


def docker_architecture(machine: str) -> str:
    return _ARCHITECTURES.get(machine, machine)


class Size(Value, frozen=True):
    """The CPU and memory of one instance. Zero means not set."""

    cpu: int = 0
    memory: int = 0


NO_SIZE = Size()


class Pool(Value, frozen=True):
    name: str
    strategy: str = DEFAULT_STRATEGY
    grace: float = 60.0  # how long an unreachable host keeps its instances
    cpu_overcommit: float = 1.0
    memory_overcommit: float = 1.0
    strategy_options: dict[str, str] = msgspec.field(default_factory=dict)  # for its `strategy`
    labels: dict[str, str] = msgspec.field(default_factory=dict)  # its hosts inherit them
    max_instances_per_host: int = MAX_INSTANCES_PER_HOST
    min_size: Size = NO_SIZE
    max_size: Size = NO_SIZE
    default_size: Size = NO_SIZE  # used for each resource that a service does not reserve
    # These three limit how fast instances are placed and started. Zero means no limit.
    considered_per_cycle: int = 0
    placed_per_cycle: int = 0
    starting_per_host: int = 0
    redundancy: str = ""  # "host", or a label; the pool must survive losing any one of them
    failure_domains: tuple[str, ...] = ("zone", "rack")  # labels; outermost first
    make_room: bool = False  # instances may be moved to make room for one that fits nowhere
    preempt: bool = False  # if moves do not help, instances of lower priority may be stopped


class Cordon(Value, frozen=True):
    """The record that an operator has closed a host to new work."""

    host: str
    since: float = 0.0
    removed: bool = False  # the host is gone permanently, and the leader must forget it
    # With `removed`, the serials of the host's completed assignments.
    completed: tuple[int, ...] = ()


class Host(Value, frozen=True):
    name: str
    cpu: int = 0
    memory: int = 0
    reserve_cpu: int = 0
    reserve_memory: int = 0
    pool: str = DEFAULT_POOL
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    runtimes: tuple[RuntimeName, ...] = ("docker", "process")
    faults: dict[str, str] = msgspec.field(default_factory=dict)  # why a runtime or network is down
    address: str = ""  # where its published ports are reached
    devices: tuple[Device, ...] = ()
    burst: bool = False  # used only when no ordinary host has room
    # Observed by the agent that reads the store; never stored.
    unreachable_since: float | None = None
    cordon: Cordon | None = None  # stored separately, because the worker writes the host's record
    ruling: Ruling = ""  # also stored separately; it ends when the host returns
    network: HostNetwork | None = None  # None means that its containers are on local bridges
    architecture: str = ""  # its CPU's, in Docker's words, like amd64; empty if it is unknown
    # Why it is short of "memory" or "disk". Its worker says so, and it then gets no new work.
    pressure: dict[str, str] = msgspec.field(default_factory=dict)
    resources: dict[str, int] = msgspec.field(default_factory=dict)  # named, such as licences

    @property
    def reachable(self) -> bool:
        return self.unreachable_since is None

    @property
    def is_removed(self) -> bool:
        """Whether the host has been removed. If it has returned in time, it is only cordoned."""
        return self.cordon is not None and self.cordon.removed and not self.reachable

    @property
    def is_dead(self) -> bool:
        return self.is_removed or self.ruling == "dead"

    @property
    def state(self) -> Literal["ready", "cordoned", "degraded", "unreachable"]:
        if not self.reachable:
            return "unreachable"
        return "degraded" if self.faults else "cordoned" if self.cordon else "ready"

    @property
    def without_status(self) -> "Host":
        """The host as it is configured, without anything that says how it is doing."""
        return replace(self, faults={}, pressure={}, unreachable_since=None, cordon=None, ruling="")

    def cpu_capacity(self, pool: Pool) -> int:
        return max(0, round(self.cpu * pool.cpu_overcommit) - self.reserve_cpu)

    def memory_capacity(self, pool: Pool) -> int:
        return max(0, round(self.memory * pool.memory_overcommit) - self.reserve_memory)
