"""The `pools` and `datastores` of a definition file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry, one_or_more
from serviced_sched.formats.native.expressions import DatastoreHosts
from serviced_sched.formats.native.values import (
    AbsolutePath,
    Cpu,
    Duration,
    Flag,
    LabelName,
    Labels,
    Name,
    Options,
    Ratio,
    Size,
    Strategy,
    Whole,
    json_type,
    parse_flag,
    scalar,
    whole_number,
)
from serviced_sched.model import host
from serviced_sched.model.host import DEFAULT_STRATEGY, MAX_INSTANCES_PER_HOST, NO_SIZE, Pool
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.service import BY_HOST
from serviced_sched.model.storage import Datastore


def _parse_redundancy(text: str) -> str:
    """Returns the loss that a pool must survive: "host", a label's name, or "" for none."""
    try:
        return BY_HOST if parse_flag(text) else ""
    except ValueError:
        return {BY_HOST: BY_HOST, "none": ""}.get(text.strip().lower(), text.strip())


_Redundancy = Annotated[str, scalar(_parse_redundancy), json_type("string", "boolean")]


class OvercommitEntry(Entry):
    """The ratios by which each host's total CPU and memory are multiplied."""

    cpu: Ratio = 1.0
    memory: Ratio = 1.0


class InstanceSizeEntry(Entry):
    """The CPU and memory that one instance reserves. Zero means not set."""

    cpu: Cpu = 0
    memory: Size = 0


def _to_size(entry: InstanceSizeEntry | None) -> host.Size:
    return host.Size(entry.cpu, entry.memory) if entry else NO_SIZE


class SizePolicyEntry(Entry):
    """The sizes that a pool's instances may have."""

    min: InstanceSizeEntry | None = None
    max: InstanceSizeEntry | None = None
    default: InstanceSizeEntry | None = Field(
        None, description="The size for a service that reserves nothing."
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        for lower, upper in (("min", "max"), ("min", "default"), ("default", "max")):
            low, high = _to_size(getattr(self, lower)), _to_size(getattr(self, upper))
            for resource in ("cpu", "memory"):
                if 0 < getattr(high, resource) < getattr(low, resource):
                    raise ValueError(
                        f"{lower}.{resource} is above {upper}.{resource}; change one of them"
                    )
        return self


class DispatchEntry(Entry):
    """Rate limits for placing and starting instances. Zero means no limit."""

    considered_per_cycle: Whole = 0
    placed_per_cycle: Whole = 0
    starting_per_host: Whole = 0


class PoolEntry(Entry):
    """Settings for a group of hosts."""

    name: Name
    strategy: Strategy = Field(
        DEFAULT_STRATEGY, description="The strategy for services that name none."
    )
    strategy_options: Options = Field(
        default_factory=dict, description="The options of that strategy."
    )
    grace: Duration = Field(
        Pool(DEFAULT_POOL).grace, description="How long an unreachable host keeps its instances."
    )
    overcommit: OvercommitEntry | None = None
    labels: Labels = Field(
        default_factory=dict, description="Labels that the pool's hosts inherit."
    )
    max_instances_per_host: Annotated[int, whole_number(1, MAX_INSTANCES_PER_HOST)] = (
        MAX_INSTANCES_PER_HOST
    )
    size: SizePolicyEntry | None = None
    dispatch: DispatchEntry | None = None
    redundancy: _Redundancy = Field(
        "", description="The pool must survive the loss of any one `host`, or one value of a label."
    )
    failure_domains: Annotated[tuple[LabelName, ...], one_or_more(LabelName)] = Field(
        Pool(DEFAULT_POOL).failure_domains,
        description="Labels that an instance and its standby should differ in, outermost first.",
    )
    make_room: Flag = Field(
        False, description="Move instances to make room for one that fits nowhere."
    )
    preempt: Flag = Field(
        False, description="If moving is not enough, stop lower-priority instances."
    )

    def to_pool(self) -> Pool:
        ratios = self.overcommit or OvercommitEntry()
        sizes, limits = self.size or SizePolicyEntry(default=None), self.dispatch or DispatchEntry()
        return Pool(
            name=self.name,
            strategy=self.strategy or DEFAULT_STRATEGY,
            strategy_options=self.strategy_options,
            grace=self.grace,
            cpu_overcommit=ratios.cpu,
            memory_overcommit=ratios.memory,
            labels=self.labels,
            max_instances_per_host=self.max_instances_per_host,
            min_size=_to_size(sizes.min),
            max_size=_to_size(sizes.max),
            default_size=_to_size(sizes.default),
            considered_per_cycle=limits.considered_per_cycle,
            placed_per_cycle=limits.placed_per_cycle,
            starting_per_host=limits.starting_per_host,
            redundancy=self.redundancy,
            failure_domains=tuple(dict.fromkeys(self.failure_domains)),
            make_room=self.make_room,
            preempt=self.preempt,
        )


class DatastoreEntry(Entry):
    """A directory that holds volumes which have a size."""

    name: Name
    path: AbsolutePath = Field(description="The directory's path on each of its hosts.")
    size: Size = Field(description="Its capacity: on each host, or in total if it is shared.")
    shared: Flag = Field(False, description="All its hosts see the same files.")
    hosts: DatastoreHosts = Field(
        "",
        description="The hosts that have it: a requirement, or a list of names. By default, all.",
    )
    labels: Labels = Field(
        default_factory=dict, description="Labels for a volume's `requires` and `rank`."
    )

    def to_datastore(self) -> Datastore:
        return Datastore(self.name, self.path, self.size, self.shared, self.hosts, self.labels)
