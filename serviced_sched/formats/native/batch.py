"""The keys `batch` and `schedule`, which make a service work that ends."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field, WithJsonSchema

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import Fault, quote
from serviced_sched.formats.native.values import (
    Duration,
    HostName,
    Time,
    Whole,
    json_type,
    one_of,
    parse_whole,
    scalar,
    whole_number,
)
from serviced_sched.model.cron_text import parse_cron, parse_zone
from serviced_sched.model.mounts import is_per_instance
from serviced_sched.model.run import (
    MAX_COMPLETIONS,
    MAX_PARALLELISM,
    MAX_RETRIES,
    Batch,
    Missed,
    Overlap,
    RunCursor,
    Timetable,
)
from serviced_sched.model.schedule import DEFAULT_ZONE
from serviced_sched.model.service import DEFAULT_UPDATE, FILE_UPDATE, PER_HOST, Count, Service
from serviced_sched.model.task import RestartPolicy

DEFAULT_RETRIES = 6  # With the back-off, they take about two minutes.
_MAX_TASKS_WITH_OWN_DATA = 1000  # Each has a record in its host's document for ever.


def _parse_completions(text: str) -> Count:
    if text.strip().lower().replace("_", "-") == PER_HOST:
        return PER_HOST
    try:
        return parse_whole(text, 0, MAX_COMPLETIONS)
    except ValueError:
        raise ValueError(
            f"{quote(text)} is not a count; give a whole number up to {MAX_COMPLETIONS}, "
            f"or {PER_HOST}"
        ) from None


_COMPLETIONS_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "integer", "minimum": 0, "maximum": MAX_COMPLETIONS}, {"type": "string"}]}
)


class BatchEntry(Entry):
    """Work that ends. The short form is the number of completions."""

    has_short_form: ClassVar[bool] = True

    completions: Annotated[Count | None, scalar(_parse_completions), _COMPLETIONS_SCHEMA] = Field(
        None, description="How many tasks a run has, or per-host. By default `instances`, or 1."
    )
    parallelism: Annotated[int, whole_number(1, MAX_PARALLELISM)] | None = Field(
        None, description="How many tasks may be under way at once."
    )
    retries: Annotated[int, whole_number(0, MAX_RETRIES)] | None = Field(
        None, description="How often a failed task is retried. By default as restart_policy says."
    )
    deadline: Duration = Field(0.0, description="A run that takes longer is stopped, and fails.")

    @classmethod
    def long_form(cls, text: str) -> object:
        if text.lower() in ("true", "false"):
            raise ValueError("give the number of tasks, like 1, or a map of settings")
        return {"completions": text}

    def to_batch(self, instances: Count | None, policy: RestartPolicy, *, gang: bool) -> Batch:
        count = self.completions if self.completions is not None else instances
        count = 1 if count is None else count
        # Instances run all at once, and so do a gang and the tasks of different hosts.
        parallelism = MAX_PARALLELISM if count == PER_HOST else 1
        if isinstance(count, int) and (gang or self.completions is None):
            parallelism = min(max(count, 1), MAX_PARALLELISM)
        retries = min(policy.max_attempts or DEFAULT_RETRIES, MAX_RETRIES)
        if self.retries is not None or policy.condition == "none":
            retries = self.retries or 0
        return Batch(count, self.parallelism or parallelism, retries, self.deadline)


class TimetableEntry(Entry):
    """When the service runs. The short form is the cron expression."""

    has_short_form: ClassVar[bool] = True

    cron: Annotated[str, scalar(parse_cron), json_type("string")] = Field(
        description="Minute, hour, day of month, month and day of week, like 0 3 * * *."
    )
    timezone: Annotated[str, scalar(parse_zone), json_type("string")] = Field(
        DEFAULT_ZONE, description="Like Europe/Berlin."
    )
    overlap: Annotated[Overlap, one_of(Overlap)] = Field(
        "skip", description="What an occurrence does while an earlier run is open."
    )
    missed: Annotated[Missed, one_of(Missed)] = Field(
        "run", description="Whether the latest occurrence that an outage missed runs afterwards."
    )

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"cron": text}

    def to_timetable(self) -> Timetable:
        return Timetable(**dict(self))


class CursorEntry(Entry):
    """Which runs a batch service has started."""

    handled: Time = Field(0.0, description="The occurrences up to this time have been handled.")
    applied_run: Whole = Field(0, description="The run of its current task, once that has started.")
    restart_due: bool = Field(False, description="A restart was requested after that run.")
    hosts: tuple[HostName, ...] = Field((), description="The hosts that it has run on.")

    def to_cursor(self) -> RunCursor:
        # A file holds no restart count, so a service that is read has 0.
        return RunCursor(self.handled, self.applied_run, int(self.restart_due), self.hosts)


def find_batch_conflicts(service: Service) -> Iterator[Fault]:
    """Yields the settings that cannot apply to tasks. Each path is relative to the service."""
    if not (batch := service.batch):
        return
    unusable = {
        "healthcheck": service.task.healthcheck,
        "standby": service.standby,
        "min_available": service.min_available,
        "min_instances": service.min_instances,
        "max_instances": service.max_instances,
        "change_options": service.change_options,
    }
    for key in (key for key, value in unusable.items() if value):
        yield (key,), "has no meaning for work that ends; remove it, or `batch` and `schedule`"
    for key, policy in (
        ("update_config", service.update_config),
        ("rollback_config", service.rollback_config),
    ):
        if policy not in (None, FILE_UPDATE, DEFAULT_UPDATE):
            message = (
                "has no meaning for work that ends, whose runs are not updated or rolled back; "
                "remove it. `batch` takes `parallelism`, `retries` and `deadline`"
            )
            yield (key,), message
    if any(port.ingress for port in service.task.ports):
        yield ("ports",), "a task is sent no traffic from other hosts; remove mode: ingress"
    if isinstance(count := batch.completions, str):
        return
    if service.gang and batch.parallelism < count:
        yield ("gang",), f"starts all {count} tasks at once; remove `parallelism`, or raise it"
    if count > _MAX_TASKS_WITH_OWN_DATA and any(map(is_per_instance, service.task.volumes)):
        message = (
            f"each of {count} tasks would keep a volume of its own, and the limit is "
            f"{_MAX_TASKS_WITH_OWN_DATA}; share one volume, or use `tmpfs`"
        )
        yield ("volumes",), message
