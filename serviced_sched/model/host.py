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

# An operator's word on an absent host: the brake is not to hold it, or it runs nothing any more.
Ruling = Literal["", "released", "dead"]


class Size(Value, frozen=True):
    """Of one instance. Zero is not set."""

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
    default_size: Size = NO_SIZE  # for whichever resource a service reserves none of
    # Dispatch limits. Zero is none.
    considered_per_cycle: int = 0
    placed_per_cycle: int = 0
    starting_per_host: int = 0
    redundancy: str = ""  # "host", or a label: it must survive the loss of any one
    failure_domains: tuple[str, ...] = ("zone", "rack")  # labels; outermost first
    make_room: bool = False  # instances may be moved for one that fits nowhere
    preempt: bool = False  # failing that, those of lower priority may be stopped


class Cordon(Value, frozen=True):
    """An operator has closed a host to new work."""

    host: str
    since: float = 0.0
    removed: bool = False  # it is gone for good, and the leader is to forget it
    completed: tuple[int, ...] = ()  # with `removed`: the serials of its completed copies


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
    unreachable_since: float | None = None  # as the reader saw it; never stored
    cordon: Cordon | None = None  # a record of its own, as the worker writes this one
    ruling: Ruling = ""  # likewise, and only for this absence
    network: HostNetwork | None = None  # None: its containers are on local bridges

    @property
    def reachable(self) -> bool:
        return self.unreachable_since is None

    @property
    def is_removed(self) -> bool:
        """One that has come back in time is only cordoned."""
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
    def make(self) -> "Host":
        """Without its condition."""
        return replace(self, faults={}, unreachable_since=None, cordon=None, ruling="")

    def cpu_capacity(self, pool: Pool) -> int:
        return max(0, round(self.cpu * pool.cpu_overcommit) - self.reserve_cpu)

    def memory_capacity(self, pool: Pool) -> int:
        return max(0, round(self.memory * pool.memory_overcommit) - self.reserve_memory)
