"""`ServiceEntry`: a service's name, instance count, placement rules, updates and lifecycle.

It inherits the keys that say what runs from `task.py` and `container_options.py`.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

from msgspec.structs import replace
from pydantic import (
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from serviced_sched.formats.native.autoscale import AutoscaleEntry
from serviced_sched.formats.native.batch import BatchEntry, CursorEntry, TimetableEntry
from serviced_sched.formats.native.container_options import ContainerEntry
from serviced_sched.formats.native.entry import Entry, get_context, one_or_more
from serviced_sched.formats.native.expressions import Requirement
from serviced_sched.formats.native.healthcheck import HealthEntry
from serviced_sched.formats.native.named_resources import ServiceResources
from serviced_sched.formats.native.networks import NetworkEntry, with_networks
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.task import UNNAMED_IMAGE
from serviced_sched.formats.native.values import (
    COMMAND_SCHEMA,
    Cpu,
    Duration,
    Flag,
    Fraction,
    HostName,
    LabelName,
    Name,
    Options,
    Size,
    Strategy,
    Text,
    Time,
    Whole,
    as_command,
    json_type,
    one_of,
    parse_whole,
    scalar,
    whole_number,
)
from serviced_sched.model.local_sources import default_image
from serviced_sched.model.mounts import kind_of_mount
from serviced_sched.model.names import DEFAULT_POOL, check_name
from serviced_sched.model.run import NO_RUNS, Batch
from serviced_sched.model.service import (
    BY_HOST,
    FILE_UPDATE,
    MAX_INSTANCES,
    PER_HOST,
    Affinity,
    ChangeOption,
    Count,
    FailureAction,
    OnDisconnect,
    Order,
    RunState,
    Service,
    Spread,
    UpdatePolicy,
)
from serviced_sched.model.supervision import ImageCheck
from serviced_sched.model.task import Command, RestartPolicy, revision_of

_AtLeastOne = Annotated[int, whole_number(1, MAX_INSTANCES)]
_NAME_SCHEMA = json_type("string", "integer")

_PERCENTAGE = r"^\s*0*(100|[0-9]{1,2})\s*%\s*$"

_Launch = Literal["auto", "manual"]
_EndpointMode = Literal["vip", "dnsrr"]
_COUNT_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "integer", "minimum": 0, "maximum": MAX_INSTANCES}, {"const": PER_HOST}]}
)

_Condition = Literal["service_healthy", "service_started"]
_DEPENDENCY_LIST = TypeAdapter(tuple[Name, ...])


def default_state(launch: str) -> RunState:
    """Returns the state of a service whose file gives none. The writer uses this too."""
    return "stopped" if launch == "manual" else "running"


def _parse_service_reference(text: str, forms: str = "NAME or APP.NAME") -> str:
    try:
        return ".".join(map(check_name, text.split(".", 1)))
    except ValueError:
        raise ValueError(f"{quote(text)} is not a service; write {forms}") from None


ServiceReference = Annotated[str, scalar(_parse_service_reference), _NAME_SCHEMA]


class AffinityEntry(Entry):
    """The instances to run with, or away from. Give a service's name, or these keys."""

    has_short_form: ClassVar[bool] = True

    service: Annotated[
        str,
        scalar(partial(_parse_service_reference, forms="NAME, APP.NAME or {tag: NAME}")),
        _NAME_SCHEMA,
    ] = Field("", description="NAME within the app, or APP.NAME.")
    tag: HostName = Field("", description="Every service that has this tag, in any app.")
    per: LabelName = Field(
        BY_HOST, description="The unit that is shared or avoided: `host`, or a label."
    )
    soft: Flag = Field(False, description="Make it a preference, not a requirement.")

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"service": text}

    @model_validator(mode="after")
    def _check_service_or_tag(self) -> Self:
        if bool(self.service) == bool(self.tag):
            raise ValueError("give exactly one of `service` and `tag`")
        return self


def _to_affinities(entries: tuple[AffinityEntry, ...]) -> tuple[Affinity, ...]:
    return tuple(dict.fromkeys(Affinity(e.service, e.tag, e.per, e.soft) for e in entries))


class SpreadEntry(Entry):
    """A host label whose values the instances are spread over. Give its name, or these keys."""

    has_short_form: ClassVar[bool] = True

    label: LabelName = Field(description="A label of the hosts, or `host`.")
    max_skew: _AtLeastOne | None = Field(
        None,
        description="The largest allowed difference in instance counts. If absent, a preference.",
    )

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"label": text}

    def to_spread(self) -> Spread:
        return Spread(self.label, self.max_skew)


_Affinities = Annotated[tuple[AffinityEntry, ...], one_or_more(AffinityEntry)]


class ConstrainedEntry(ContainerEntry):
    """Adds the keys that restrict which hosts a service may use."""

    requires: Requirement = Field("", description="A requirement for hosts, like zone != c.")
    tags: Annotated[tuple[HostName, ...], one_or_more(HostName)] = Field(
        (), description="Names by which other services' affinities find it."
    )
    affinity: _Affinities = Field((), description="The services to run with.")
    anti_affinity: _Affinities = Field((), description="The services to stay away from.")
    allow_unknown: Annotated[tuple[Text, ...], one_or_more(Text)] = Field(
        (), description="Names in its rules that match nothing yet, and are not misspelt."
    )
    max_per_host: _AtLeastOne | None = Field(None, description="The most instances on one host.")
    spread: Annotated[tuple[SpreadEntry, ...], one_or_more(SpreadEntry)] = Field(
        (), description="Labels to spread over, the outermost first."
    )
    burst: Flag = Field(False, description="It may use burst hosts when no other has room.")
    gang: Flag = Field(False, description="Place all its new instances, or none.")
    strategy_options: Options = Field(default_factory=dict, description="The strategy's options.")

    @field_validator("spread")
    @classmethod
    def _check_spread_labels(cls, entries: tuple[SpreadEntry, ...]) -> tuple[SpreadEntry, ...]:
        seen: set[str] = set()
        for entry in entries:
            if entry.label in seen:
                raise ValueError(f"{quote(entry.label)} is given twice; keep one")
            seen.add(entry.label)
        return entries


def _parse_min_available(text: str) -> int | str:
    if share := re.match(_PERCENTAGE, text):
        return f"{share[1]}%"
    try:
        return parse_whole(text, 0, MAX_INSTANCES)
    except ValueError:
        raise ValueError(
            f"{quote(text)} is neither a count, like 2, nor a whole percentage up to 100, like 50%"
        ) from None


_MinAvailable = Annotated[
    int | str,
    scalar(_parse_min_available),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "integer", "minimum": 0, "maximum": MAX_INSTANCES},
                {"type": "string", "pattern": _PERCENTAGE},
            ]
        }
    ),
]


class UpdateEntry(Entry):
    """How instances are replaced during an update or a move."""

    parallelism: Annotated[int, whole_number(0, MAX_INSTANCES)] = Field(
        FILE_UPDATE.parallelism, description="How many are replaced at once; 0 is all."
    )
    order: Annotated[Order, one_of(Order)] = Field(
        FILE_UPDATE.order, description="Whether the new container starts before the old one stops."
    )
    monitor: Duration = Field(
        FILE_UPDATE.monitor, description="How long a new container must stay ready to succeed."
    )
    delay: Duration = Field(FILE_UPDATE.delay, description="An extra wait between instances.")
    deadline: Duration = Field(
        FILE_UPDATE.deadline, description="How long an update may make no progress; 0 is no limit."
    )
    failure_action: Annotated[FailureAction, one_of(FailureAction)] = Field(
        FILE_UPDATE.failure_action, description="What to do when an update fails."
    )
    max_failure_ratio: Fraction = Field(
        FILE_UPDATE.max_failure_ratio,
        description="The share of instances that may fail with no action.",
    )

    def to_policy(self) -> UpdatePolicy:
        return UpdatePolicy(**dict(self))


class DependsOnEntry(Entry):
    """How a service waits for another service, and whether it restarts with it."""

    condition: Annotated[_Condition, one_of(_Condition)] = Field(
        "service_healthy",
        description="Wait until the other service is ready, or only until it has started.",
    )
    required: Flag = True
    restart: Flag = Field(False, description="Restart this service after that one is replaced.")

    @field_validator("required")
    @classmethod
    def _refuse_optional(cls, required: bool) -> bool:
        if not required:
            raise ValueError("false is not supported by this version; remove it")
        return required


_DEPENDENCY_MAP = TypeAdapter(dict[Name, DependsOnEntry | None])
_DEFAULT_DEPENDENCY = DependsOnEntry(condition="service_healthy", restart=False)


def _parse_depends_on(value: object) -> dict[str, DependsOnEntry]:
    """Reads a list of names, or Compose's map with options for each name."""
    if not isinstance(value, dict):
        return dict.fromkeys(_DEPENDENCY_LIST.validate_python(value), _DEFAULT_DEPENDENCY)
    return {
        name: options or _DEFAULT_DEPENDENCY
        for name, options in _DEPENDENCY_MAP.validate_python(value).items()
    }


_DependsOn = Annotated[
    dict[str, DependsOnEntry],
    PlainValidator(
        _parse_depends_on,
        json_schema_input_type=tuple[Name, ...] | dict[str, DependsOnEntry | None],
    ),
]


def _parse_instance_count(text: str) -> Count:
    if text.strip().lower().replace("_", "-") == PER_HOST:
        return PER_HOST
    try:
        return parse_whole(text, 0, MAX_INSTANCES)
    except ValueError:
        raise ValueError(
            f"{quote(text)} is not a count; give a whole number up to {MAX_INSTANCES}, "
            f"or {PER_HOST}"
        ) from None


def _parse_action(value: object) -> Command:
    command = () if value is None else as_command(value)
    if not "".join(command).strip():
        raise ValueError("is empty; give a command line, or a list of words")
    return command


_ActionCommand = Annotated[Command, PlainValidator(_parse_action), COMMAND_SCHEMA]


class ServiceEntry(ConstrainedEntry):
    """A service: what it runs, how many instances it has, and where they may run."""

    # True if the entry records past state, even outside a snapshot.
    is_record: ClassVar[bool] = False

    name: Name
    app: Name = Field("", description="By default, the file's app.")
    min_instances: Annotated[int, whole_number(0, MAX_INSTANCES)] = Field(
        0, description="The lowest count other than 0."
    )
    max_instances: Annotated[int, whole_number(1, MAX_INSTANCES)] | None = Field(
        None, description="The highest count."
    )
    instances: Annotated[Count | None, scalar(_parse_instance_count), _COUNT_SCHEMA] = Field(
        None,
        description="The number of instances. If absent: 1 at first, and later the live count.",
    )
    autoscale: AutoscaleEntry | None = Field(None, description="Its count follows its load.")
    cpu: Cpu = Field(0, description="Cores reserved for each instance: 0.5 or 500m.")
    memory: Size = Field(0, description="Memory reserved for each instance: 512M, or bytes.")
    resources: ServiceResources = Field(
        default_factory=dict, description="Named resources for each instance, like {licences: 1}."
    )
    strategy: Strategy = Field("", description="How hosts are chosen; by default as in the pool.")
    pool: Name = Field(DEFAULT_POOL, description="The pool whose hosts it runs on.")
    host: HostName | None = Field(None, description="Pins every instance to this host.")
    hosts: tuple[HostName, ...] = Field((), description="It runs only on these hosts.")
    oversubscribe: Flag = Field(False, description="Place it even where there is no room.")
    priority: Annotated[int, whole_number(-(2**31), 2**31 - 1)] = Field(
        0, description="Services with a higher priority are placed first."
    )
    disposable_data: Flag = Field(
        False, description="Instances may move to another host and start without their data."
    )
    standby: Flag = Field(False, description="Each instance has a second host, ready to take over.")
    movable: Flag = Field(True, description="Rebalancing and making room may move it.")
    endpoint_mode: Annotated[_EndpointMode, one_of(_EndpointMode)] = Field(
        "vip",
        description="`vip` resolves its name to one stable address, `dnsrr` to each instance.",
    )
    update_config: UpdateEntry | None = None
    rollback_config: UpdateEntry | None = None
    on_disconnect: Annotated[OnDisconnect, one_of(OnDisconnect)] = Field(
        "auto",
        description="If a host is disconnected: replace the instance, stop it first, or wait.",
    )
    min_available: _MinAvailable = Field(0, description="How many must stay ready: 2, or 50%.")
    launch: Annotated[_Launch, one_of(_Launch)] = Field(
        "auto", description="A manual service starts only when it is named."
    )
    state: Annotated[RunState, one_of(RunState)] | None = Field(
        None, description="Its state when it is first created."
    )
    start_level: Whole = Field(0, description="Level 1 starts first, and 0 last.")
    depends_on: _DependsOn = Field(
        default_factory=dict, description="Services of its app that start before it."
    )
    restart_unhealthy: Flag = Field(
        True, description="Restart an instance that was healthy and has become unhealthy."
    )
    completes: Flag = Field(False, description="An instance that exits with 0 is completed.")
    batch: BatchEntry | None = Field(None, description="It runs a number of tasks, and ends.")
    schedule: TimetableEntry | None = Field(None, description="It runs at these times.")
    change_options: tuple[Annotated[ChangeOption, one_of(ChangeOption)], ...] = Field(
        (), description="When all its instances restart together."
    )
    actions: dict[HostName, _ActionCommand] = Field(
        default_factory=dict, description="Commands that `exec` and `run` take by name."
    )
    unexpanded: tuple[Text, ...] = Field(
        (), description="Template expressions that could not be expanded. They block `apply`."
    )
    state_since: Time = Field(0.0, description="In snapshots: when its state was set.")
    held: Flag = Field(False, description="In snapshots: it is kept out of scheduling.")
    version: Annotated[int, whole_number(1)] = Field(
        1, description="In snapshots: the version number."
    )
    applied: Time = Field(0.0, description="In snapshots: when this version was applied.")
    restores: Whole = Field(0, description="In snapshots: the version that a rollback restored.")
    renamed_from: Text = Field("", description="In snapshots: the service whose data it takes.")
    cause: Text = Field("", description="In snapshots: why it was rolled back automatically.")
    image_build: Text = Field("", description="In snapshots: the build that its tag stood for.")
    reported_build: Text = Field("", description="In snapshots: the build that a worker found.")

    cursor: CursorEntry | None = Field(None, description="In snapshots: which runs have started.")

    @classmethod
    def _records_state(cls, info: ValidationInfo) -> bool:
        """Returns whether the entry records a cluster's state, instead of asking for one."""
        return cls.is_record or get_context(info).snapshot

    @field_validator("healthcheck")
    @classmethod
    def _require_probe_without_image(cls, entry: HealthEntry, info: ValidationInfo) -> HealthEntry:
        if info.data.get("image") == "" and entry.to_image_check():
            raise ValueError("give exactly one of `test`, `http` and `tcp`")
        return entry

    @field_validator("one_shot")
    @classmethod
    def _refuse_one_shot_image_check(cls, one_shot: bool, info: ValidationInfo) -> bool:
        if one_shot and (entry := info.data.get("healthcheck")) and entry.to_image_check():
            raise ValueError("is ready when it has exited with 0; remove its healthcheck")
        return one_shot

    @field_validator("max_instances")
    @classmethod
    def _check_max_instances(cls, highest: int, info: ValidationInfo) -> int:
        if highest < (lowest := info.data.get("min_instances", 0)):
            raise ValueError(f"{highest} is below min_instances, {lowest}; change one of them")
        return highest

    @field_validator("instances")
    @classmethod
    def _check_instance_bounds(cls, count: Count, info: ValidationInfo) -> Count:
        # A live count may be outside bounds that were changed after it was set.
        if count == 0 or cls._records_state(info):
            return count
        lowest, highest = info.data.get("min_instances", 0), info.data.get("max_instances")
        if count == PER_HOST:
            if lowest or highest:
                raise ValueError("per-host has no bounds; remove min_instances and max_instances")
        elif count < lowest:
            raise ValueError(f"{count} is below min_instances; give at least {lowest}, or 0")
        elif highest and count > highest:
            raise ValueError(f"{count} is above max_instances; give at most {highest}")
        return count

    @field_validator("batch")
    @classmethod
    def _refuse_two_counts(cls, entry: BatchEntry, info: ValidationInfo) -> BatchEntry:
        if entry.completions is not None and info.data.get("instances") is not None:
            raise ValueError("`completions` takes the place of `instances`; give one of them")
        return entry

    @field_validator("schedule", mode="before")
    @classmethod
    def _allow_blank_schedule(cls, value: object) -> object:
        """An unset variable, as in `schedule: ${WHEN:-}`, turns the schedule off."""
        return None if value == "" else value

    @field_validator("state")
    @classmethod
    def _refuse_removed_outside_snapshots(cls, state: RunState, info: ValidationInfo) -> RunState:
        if state == "removed" and not cls._records_state(info):
            raise ValueError("removed is only for snapshots; leave the service out instead")
        return state

    @field_validator("change_options")
    @classmethod
    def _check_change_options(
        cls, options: tuple[ChangeOption, ...], info: ValidationInfo
    ) -> tuple[ChangeOption, ...]:
        separate = info.data.get("strategy") == "require-separate"
        if separate and "restartAllOnInstanceChanged" in options:
            raise ValueError(
                "restartAllOnInstanceChanged cannot be used with require-separate; "
                "remove it, or use prefer-separate"
            )
        return tuple(dict.fromkeys(options))

    @field_validator("standby")
    @classmethod
    def _check_standby(cls, standby: bool, info: ValidationInfo) -> bool:
        if not standby:
            return False
        if info.data.get("host"):
            raise ValueError("needs a second host, but `host` pins it to one; remove one of them")
        if info.data.get("instances") == PER_HOST:
            raise ValueError("a per-host instance belongs to its host; remove it, or give a count")
        volumes = (entry.to_volume() for entry in info.data.get("volumes", ()))
        local = [v.source for v in volumes if kind_of_mount(v) in ("volume", "docker")]
        if local and not info.data.get("disposable_data"):
            raise ValueError(
                f"the data of volume {local[0]} would not be on the second host; give the volume "
                "a `size` on a shared datastore, or set `disposable_data: true`"
            )
        return True

    @field_validator("rollback_config")
    @classmethod
    def _refuse_rollback_of_rollback(cls, entry: UpdateEntry) -> UpdateEntry:
        if entry.failure_action == "rollback":
            raise ValueError("a rollback is not rolled back; make failure_action pause or continue")
        return entry

    @field_validator("on_disconnect")
    @classmethod
    def _check_on_disconnect(cls, policy: OnDisconnect, info: ValidationInfo) -> OnDisconnect:
        updates = filter(None, map(info.data.get, ("update_config", "rollback_config")))
        if policy in ("stop", "wait") and any(update.order == "start-first" for update in updates):
            raise ValueError(
                f"{policy} allows no second container, but `order: start-first` starts one; "
                "remove one of them"
            )
        return policy

    @field_validator(
        "state_since",
        "held",
        "version",
        "applied",
        "restores",
        "cause",
        "renamed_from",
        "image_build",
        "reported_build",
        "cursor",
    )
    @classmethod
    def _drop_outside_snapshots(cls, value: object, info: ValidationInfo) -> object:
        return value if cls._records_state(info) else cls.model_fields[str(info.field_name)].default

    def _build_image_check(self) -> ImageCheck | None:
        if self.one_shot or not self.image:
            return None
        return self.healthcheck.to_image_check() if self.healthcheck else ImageCheck()

    def _build_batch(self, policy: RestartPolicy) -> Batch | None:
        if not (self.batch or self.schedule):
            return None
        entry = self.batch or BatchEntry.model_validate({})
        return entry.to_batch(self.instances, policy, gang=self.gang)

    def to_service(self, file_app: str, networks: Mapping[str, NetworkEntry]) -> Service:
        image_check, needs = self._build_image_check(), self.depends_on
        task = with_networks(self.to_task(), self.networks, networks)
        if task.image == UNNAMED_IMAGE:
            task = replace(task, image=default_image(self.app or file_app, self.name))
        if self.image_build:
            task = replace(task, image_build=self.image_build)
        batch = self._build_batch(task.restart_policy)
        instances = max(1, self.min_instances) if self.instances is None else self.instances
        launch = "auto" if self.schedule else self.launch  # Only its schedule starts it anyway.
        return Service(
            name=self.name,
            app=self.app or file_app,
            task=task,
            revision=revision_of(task),
            instances=0 if batch else instances,
            min_instances=self.min_instances,
            max_instances=self.max_instances,
            autoscale=self.autoscale.to_autoscale() if self.autoscale else None,
            cpu=self.cpu,
            memory=self.memory,
            resources=self.resources,
            strategy=self.strategy,
            pool=self.pool,
            host=self.host or "",
            hosts=tuple(dict.fromkeys(self.hosts)),
            oversubscribe=self.oversubscribe,
            priority=self.priority,
            disposable_data=self.disposable_data,
            strategy_options=self.strategy_options,
            requires=self.requires,
            tags=tuple(dict.fromkeys(self.tags)),
            affinity=_to_affinities(self.affinity),
            anti_affinity=_to_affinities(self.anti_affinity),
            allow_unknown=tuple(dict.fromkeys(self.allow_unknown)),
            max_per_host=self.max_per_host,
            spread=tuple(entry.to_spread() for entry in self.spread),
            burst=self.burst,
            gang=self.gang,
            standby=self.standby,
            movable=self.movable,
            on_disconnect=self.on_disconnect,
            endpoint_mode=self.endpoint_mode,
            update_config=self.update_config.to_policy() if self.update_config else FILE_UPDATE,
            rollback_config=self.rollback_config.to_policy() if self.rollback_config else None,
            min_available=self.min_available,
            launch=launch,
            start_level=self.start_level,
            depends_on=tuple(needs),
            start_only=tuple(name for name in needs if needs[name].condition == "service_started"),
            restarts_with=tuple(name for name in needs if needs[name].restart),
            image_check=image_check,
            restart_unhealthy=self.restart_unhealthy and bool(task.healthcheck or image_check),
            completes=self.completes and not self.one_shot,
            change_options=self.change_options,
            unexpanded=self.unexpanded,
            actions=self.actions,
            state=self.state or default_state(launch),
            state_since=self.state_since,
            held=self.held,
            version=self.version,
            applied=self.applied,
            restores=self.restores,
            cause=self.cause,
            reported_build=self.reported_build,
            renamed_from=self.renamed_from,
            batch=batch,
            schedule=self.schedule.to_timetable() if self.schedule else None,
            cursor=self.cursor.to_cursor() if self.cursor else NO_RUNS,
        )
