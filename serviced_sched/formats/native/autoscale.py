"""The key `autoscale`, which makes a service's count follow its load."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import Fault, quote
from serviced_sched.formats.native.values import Duration, Number, json_type, scalar
from serviced_sched.model.autoscale import MAX_QUERY_LENGTH, Autoscale, Target, amount_of
from serviced_sched.model.mounts import is_data, is_per_instance
from serviced_sched.model.service import Service
from serviced_sched.model.task import Limits
from serviced_sched.model.units import MILLICORES, format_size, parse_cpu, parse_size

_DEFAULTS = Autoscale()
_PERCENTAGE = re.compile(r"0*([1-9][0-9]{0,2})\s*%")
_MIN_DOWN_AFTER = 10.0  # two samples
# A bare number in these ranges is most likely a percentage that lacks its sign.
_MAX_BARE_CORES, _MIN_MEMORY = 9, 1024**2
_MIN_PER_INSTANCE = 1e-9


def _parse_target(text: str, parse_amount: Callable[[str], int], example: str) -> Target:
    if share := _PERCENTAGE.fullmatch(text.strip()):
        return f"{share[1]}%"
    if "%" in text or not (amount := parse_amount(text)):
        raise ValueError(
            f"{quote(text)} is not a target; give a whole percentage from 1% to 999%, "
            f"or an amount like {example}"
        )
    return amount


def _parse_cpu_target(text: str) -> Target:
    target = _parse_target(text, parse_cpu, "500m")
    is_bare = not text.strip().endswith("m")
    if isinstance(target, int) and is_bare and target > _MAX_BARE_CORES * MILLICORES:
        raise ValueError(
            f"{quote(text)} would be cores for each instance; write {text.strip()}% for a "
            f"percentage, or {target}m for that many cores"
        )
    return target


def _parse_memory_target(text: str) -> Target:
    target = _parse_target(text, parse_size, "512M")
    if isinstance(target, int) and target < _MIN_MEMORY:
        raise ValueError(f"{quote(text)} is only {format_size(target)}; write it like 70% or 512M")
    return target


def _parse_query(text: str) -> str:
    if not 0 < len(text.strip()) <= MAX_QUERY_LENGTH:
        raise ValueError(f"must be a Prometheus query of 1 to {MAX_QUERY_LENGTH} characters")
    return text.strip()


class AutoscaleEntry(Entry):
    """What the count follows, between `min_instances` and `max_instances`."""

    cpu: Annotated[Target, scalar(_parse_cpu_target), json_type("string", "number")] = Field(
        0, description="The CPU that an instance should use at most, on average: 70%, or 500m."
    )
    memory: Annotated[Target, scalar(_parse_memory_target), json_type("string", "integer")] = Field(
        0, description="The memory that an instance should use at most, on average: 70%, or 512M."
    )
    query: Annotated[str, scalar(_parse_query), json_type("string")] = Field(
        "", description="A Prometheus query for the load of the whole service."
    )
    per_instance: Number = Field(
        0.0, description="How much of the query's value one instance should take."
    )
    warmup: Duration = Field(
        _DEFAULTS.warmup, description="How long a ready instance's use is ignored at first."
    )
    down_after: Duration = Field(
        _DEFAULTS.down_after, description="How long the load must stay low before each step down."
    )

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if not (self.cpu or self.memory or self.query):
            raise ValueError("give `cpu`, `memory` or `query`, like {cpu: 70%}")
        if self.query and self.per_instance < _MIN_PER_INSTANCE:
            raise ValueError(
                "give `per_instance`: how much of the query's value one instance takes"
            )
        if self.per_instance and not self.query:
            raise ValueError("`per_instance` needs a `query`; add one, or remove it")
        if self.down_after < _MIN_DOWN_AFTER:
            raise ValueError(f"`down_after` must be at least {_MIN_DOWN_AFTER:g}s")
        return self

    def to_autoscale(self) -> Autoscale:
        return Autoscale(**dict(self))


def find_autoscale_conflicts(service: Service) -> Iterator[Fault]:
    """Yields why the service cannot be autoscaled. Each path is relative to the service."""
    if not service.autoscale:
        return
    if why := _why_count_cannot_follow_load(service):
        yield ("autoscale",), why
        return
    limits = service.task.limits or Limits()
    if isinstance(service.autoscale.memory, str) and not (service.memory or limits.memory):
        message = (
            "is a percentage of the reservation or else of the limit, and the service has "
            "neither; add one, or give a size like 512M"
        )
        yield ("autoscale", "memory"), message
    for name in ("cpu", "memory"):
        target, limit = getattr(service.autoscale, name), getattr(limits, name)
        if target and limit and amount_of(target, getattr(service, name) or limit) >= limit:
            message = "is not below the service's limit, so no instance could exceed it; lower it"
            yield ("autoscale", name), message


def _why_count_cannot_follow_load(service: Service) -> str:
    own_data = [v for v in service.task.volumes if is_data(v) and is_per_instance(v)]
    if service.batch or service.task.one_shot:
        return "has no meaning for work that ends; remove it"
    if not isinstance(service.instances, int):
        return "a per-host service has no count to change; remove it, or give a count"
    if service.max_instances is None:
        return "needs an upper bound; add `max_instances`"
    if "restartAllOnInstanceChanged" in service.change_options:
        return "would restart all instances at each step; remove restartAllOnInstanceChanged"
    if own_data and not service.disposable_data:
        return (
            f"each instance has its own data in {own_data[0].target}, which a step down would take "
            "offline; use `scale`, or set `disposable_data: true` if the data can be lost"
        )
    return ""
