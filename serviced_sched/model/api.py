"""The JSON answers of the HTTP API, as `TypedDict`s.

CPU is in cores, memory and sizes are in bytes, durations are in seconds, and times are in seconds
since 1970. A `service` beside an `app` is a name within that app.

Each docstring appears in the OpenAPI description. The client and the command line import this
module, so it must not import pydantic or any other slow library.
"""

from enum import Enum, auto
from typing import Annotated, Any, Literal, NotRequired, final

# Before Python 3.12, pydantic cannot make a schema from the standard library's TypedDict.
from typing_extensions import TypedDict

from serviced_sched.model.access import Privilege, TokenRole
from serviced_sched.model.autoscale import AutoscaleState
from serviced_sched.model.cluster import Role
from serviced_sched.model.estimates import EstimateSource
from serviced_sched.model.identity import Purpose
from serviced_sched.model.job import FilterAction, JobKind, JobState
from serviced_sched.model.network import NetworkKind, TunnelKind
from serviced_sched.model.network_paths import PathStatus
from serviced_sched.model.run import AttemptResult, RunResult, Trigger
from serviced_sched.model.schedule import ScheduledAction
from serviced_sched.model.service import Count, RunState
from serviced_sched.model.task import Protocol, RuntimeName


class Marker(Enum):
    """Marks a field that can reveal an app, so that it can be hidden from other apps' tokens."""

    PROSE = auto()
    APP_NAME = auto()
    SERVICE_KEY = auto()


# Text for people, which may mention any app's services. Its wording may change.
Prose = Annotated[str, Marker.PROSE]
# The name of an app. A row belongs to the app that its `app` field names.
AppName = Annotated[str, Marker.APP_NAME]
# The whole value is one service's APP.NAME.
ServiceKey = Annotated[str, Marker.SERVICE_KEY]

# A definition file as JSON, which docs/definitions.md describes.
DefinitionDocument = dict[str, Any]

HostState = Literal["ready", "cordoned", "draining", "degraded", "avoided", "unreachable"]
InstanceState = Literal[
    "pending",
    "pulling",
    "prepared",
    "starting",
    "running",
    "paused",
    "restarting",
    "completed",
    "exited",
    "failed",
    "stopping",
    "unknown",
    "unreachable",
    "standby",
]
CountedServiceState = Literal[RunState, "unhealthy", "completed", "failed"]
CountedInstanceState = Literal[InstanceState, "unhealthy"]
RunProgress = Literal["pending", "running", RunResult]
CountedJobState = Literal[JobState, "stalled"]
VisibleAction = Literal["start", "replace", "stop", "standby", "pause", "resume"]
ChangeOutcome = Literal["created", "changed", "unchanged", "removed"]
OptimizationStatus = Literal["optimal", "feasible", "restricted", "too-large"]
ScoreKind = Literal["evenness", "preference", "rule"]
CheckVerdict = Literal["stuck", "blocked", "unknown"]
RepairBlocker = Literal[
    "restored", "scheduler", "quorum", "brake", "held", "on_disconnect", "dependency"
]
# A rotation waits until all trust the new CA, have a certificate from it, and have dropped the old.
RotationStep = Literal["trust", "renew", "drop"]
VolumeKind = Literal["volume", "anonymous", "image", "external", "bind", "disk", "remote"]
VolumeState = Literal[
    "in use",
    "unused",
    "new",
    "removing",
    "unrecorded",
    "foreign",
    "moving",
    "receiving",
    "old",
    "incomplete",
    "locked",
]


# Errors and probes


class ErrorProblem(TypedDict):
    """One mistake in a request."""

    message: Prose
    where: str  # its key path, or empty
    service: ServiceKey  # the service that it concerns, or empty
    pool: NotRequired[str]  # present if it concerns a pool
    datastore: NotRequired[str]  # present if it concerns a datastore


class ErrorBody(TypedDict):
    """The answer to any request that fails."""

    error: Prose  # the whole message
    problems: list[ErrorProblem]  # empty unless the input was bad


class Liveness(TypedDict):
    """Whether the agent's loops are running."""

    alive: bool


class Readiness(TypedDict):
    """Whether the agent is in the cluster."""

    ready: bool


# Rows that several answers share


class Slot(TypedDict):
    """Names one instance of a service."""

    app: AppName
    service: str
    index: int


class SlotOnHost(Slot):
    """An instance and its host."""

    host: str


class SlotWithReason(Slot):
    """An instance, and the reason why it is listed."""

    reason: Prose


class Resources(TypedDict):
    """An amount of CPU in cores, and of memory in bytes."""

    cpu: float
    memory: int


# `from` is a keyword, so a class body cannot declare it.
_FromHost = TypedDict("_FromHost", {"from": str})
_FromHostOrNone = TypedDict("_FromHostOrNone", {"from": str | None})


class MoveRow(Slot, _FromHost):
    """The move of one instance to another host."""

    to: str | None  # None if a job leaves the choice to the service's strategy


class BrakeRow(TypedDict):
    """One reason why the brake stops rescheduling."""

    cause: Literal["vanished", "restored"]
    pool: str | None  # None for a restored store
    hosts: list[str]
    reason: Prose


# Settings and status

_SettingValues = TypedDict(
    "_SettingValues",
    {
        "predictive-queue": bool,
        "max-running-jobs": int,
        "auto-rebalance": bool,
        "rebalance-gain": float,
        "rebalance-settle": float,
        "rebalance-moves": int,
        "brake-hosts": int,
        "brake-share": float,
        "network-range": str,
        "certificate-life": float,
        "prometheus-url": str,
    },
)


class SettingValues(_SettingValues):
    """The value of each cluster setting."""


class SettingsResult(SettingValues):
    """The cluster settings after a change."""

    warnings: NotRequired[list[Prose]]


class AgentRow(TypedDict):
    """A live agent."""

    name: str
    roles: list[Role]
    url: str
    version: str


class StateCounts(TypedDict):
    """How many hosts, services and instances are in each state, and whether the brake is on."""

    brake: list[BrakeRow]  # empty while the brake is off
    hosts: dict[HostState, int]
    short_hosts: dict[str, list[str]]  # each reachable host that lacks `memory` or `disk`
    services: dict[CountedServiceState, int]
    instances: dict[CountedInstanceState, int]


class QueueStatus(TypedDict):
    """How many open jobs are in each state, and the cluster settings."""

    jobs: dict[CountedJobState, int]
    settings: SettingValues


class BasicStatus(StateCounts, QueueStatus):
    """The part of the status that a snapshot file can give too."""

    leader: str | None
    store: str  # where the records are
    agents: list[AgentRow]


class ZooKeeperMemberRow(TypedDict):
    """The ZooKeeper server on one scheduler's host."""

    host: str
    server: str  # HOST:PORT
    votes: bool  # One that does not vote keeps a copy, and can replace a voter.
    up: bool


class ZooKeeperStatus(TypedDict):
    """The ZooKeeper that the cluster manages."""

    survives: int  # how many more voters may fail before the cluster cannot be changed
    members: list[ZooKeeperMemberRow]


class LostImageRow(TypedDict):
    """A service whose built image or sent files are on no live host."""

    app: str
    service: str


class Status(BasicStatus):
    """The leader, the store, the live agents, and counts by state."""

    cluster: str | None  # the cluster's id
    agent: str  # the agent that answered
    version: str  # that agent's version
    format: int  # the store's format
    to_upgrade: list[str]  # the agents that must be upgraded before the format can rise
    corrupt: dict[str, Prose]  # what is wrong with each unreadable record, by its store key
    lost_images: list[LostImageRow]  # an `apply` from each app's folder sends them again
    zookeeper: ZooKeeperStatus | None  # None unless the cluster manages it


# Hosts


class HostDeviceRow(TypedDict):
    """A GPU or another device of a host."""

    id: str
    kind: str
    model: str
    free: float  # a share, from 0 to 1


class HostResourceRow(TypedDict):
    """How much of a named resource a host has, and how much of it is taken."""

    total: int
    reserved: int
    held_for_standbys: int


class HostDatastoreRow(TypedDict):
    """A datastore that a host has."""

    name: str
    shared: bool
    size: int
    free: int


class _HostSummary(TypedDict):
    name: str
    state: HostState
    lost: bool  # it is unreachable, and its grace period has ended
    pool: str
    capacity: Resources  # what services may reserve
    reserved: Resources
    pressure: dict[str, Prose]  # why it is short of `memory` or `disk`, and gets no new work


class HostRow(_HostSummary):
    """A host, and what is reserved on it."""

    cordoned: bool  # whatever its state
    unreachable_since: float | None
    braked: bool  # the brake keeps it from being marked as lost
    declared_dead: bool
    avoided_until: float | None
    labels: dict[str, str]  # with those of its pool
    burst: bool
    load: float  # the measured share of its CPU that is busy, from 0 to 1
    devices: list[HostDeviceRow]
    resources: dict[str, HostResourceRow]  # by name
    datastores: list[HostDatastoreRow]
    address: str
    network: NetworkKind
    taken_ports: list[str]  # ingress ports, like 80/tcp, that another program holds
    runtimes: list[RuntimeName]
    architecture: str  # of its CPU, like amd64; empty if its agent does not say
    faults: dict[str, Prose]  # why each runtime, or `network`, is down
    cores: float  # its total
    memory: int  # its total
    held_for_standbys: Resources
    instances: int


class CordonResult(TypedDict):
    """The result of cordoning or uncordoning a host."""

    host: str
    changed: bool


# Runs


class RunRow(TypedDict):
    """One run of a batch or scheduled service, or a one-off run of any service."""

    id: ServiceKey  # APP.SERVICE.run-N
    app: AppName
    service: str
    number: int
    trigger: Trigger
    state: RunProgress
    reason: Prose  # why it has ended as it has, or what it waits for
    version: int  # of its service
    by: str | None  # the name of the token that started it
    created: float
    scheduled_for: float | None
    started: float | None
    ended: float | None
    tasks: int
    active: int  # the tasks that have a host, and have not ended
    succeeded: int
    failed: int  # the tasks that have failed with no retry left
    retries: int
    exit_code: int | None  # 0 if it succeeded; otherwise that of the last task that failed


class AttemptRow(TypedDict):
    """One container of one task, or a task that waits for a host."""

    index: int
    id: str | None  # of its instance, by which its log is read
    host: str | None
    state: Literal[InstanceState, AttemptResult]
    exit_code: int | None
    started: float | None
    ended: float | None
    reason: Prose


class RunDetail(RunRow):
    """A run, with its tasks that are under way and the latest attempts that have ended."""

    failed_indexes: list[int]
    attempts: list[AttemptRow]


# Services and instances


class _ServiceSummary(TypedDict):
    app: AppName
    service: str
    state: RunState  # the state that was asked for
    wanted: int  # how many instances should exist now
    ready: int
    healthy: int
    completed: int
    settled: bool  # it is in the state that was asked for
    reason: Prose  # one thing that keeps it from settling, or empty
    held: bool  # it is kept out of scheduling
    stalled: Prose | None  # why its update cannot go on
    rolled_back: Prose | None  # why the leader returned it to this version


class AutoscaleSummary(TypedDict):
    """What the autoscaler is doing with a service."""

    min_instances: int
    max_instances: int
    target: str  # what one instance should take, like "cpu 70% of 500m"
    state: AutoscaleState
    reason: Prose  # empty if the state is `steady`
    last_change: Prose | None  # the last decision, with its reason
    changed: float | None  # when that was made


class BatchSummary(TypedDict):
    """The settings and the latest run of a batch or scheduled service."""

    completions: Count
    parallelism: int
    schedule: str | None  # its cron expression
    timezone: str | None
    next_run: float | None
    last_run: RunRow | None  # apart from one-off runs


class ServiceRow(_ServiceSummary):
    """A service, and whether it has settled in the state that was asked for."""

    instances: Count  # as defined
    outdated: int
    exited: int
    unhealthy: int
    monitor: float  # how long a new instance must stay ready to count
    failure: Prose | None  # why it will not settle until someone acts
    strategy: str
    pool: str
    address: str | None  # its stable address on the cluster network
    image: str
    digest: str | None  # None until its build is known
    revision: str
    version: int
    job: str | None  # the id of the open update to this version
    # If it is not None, the counts are those of the tasks of its current run. A scheduled service
    # has no counts.
    batch: BatchSummary | None
    autoscale: AutoscaleSummary | None


class VersionRow(TypedDict):
    """One version of a service's definition."""

    version: int
    current: bool
    applied: float  # when it was stored
    revision: str
    image: str
    digest: str | None
    fields: list[str]  # those that differ from the version before
    restores: int | None  # the version that it is a rollback to
    note: Prose


class PortRow(TypedDict):
    """A published port of an instance."""

    address: str
    published: int
    target: int  # in the container
    protocol: Protocol
    ingress: NotRequired[Literal[True]]  # present if the cluster network forwards the port


class InstanceRow(Slot):
    """An instance, which has two rows while it is being replaced."""

    id: str | None  # for the logs route; None while it is pending, like `host` and `revision`
    host: str | None
    revision: str | None
    state: InstanceState
    reason: Prose  # why it waits or has failed, or empty
    why: Prose | None  # why its host was chosen
    devices: list[str]  # their ids
    datastores: dict[str, str]  # the datastore of each volume that has a size
    outdated: bool
    ready: bool
    health: Literal["starting", "healthy", "unhealthy"] | None
    container: str | None  # the runtime's id for it
    address: str | None  # on the cluster network
    ports: list[PortRow]
    started_at: float | None
    restarts: int
    exit_code: int | None
    oom_killed: bool
    next_try: float | None  # when it will be restarted


# Measured use


class UseLimits(TypedDict):
    """The most CPU and memory that may be used. None means that there is no limit."""

    cpu: float | None
    memory: int | None


class MeasuredUse(TypedDict):
    """Measured use, beside what is reserved. A figure that is not known is None."""

    cpu: float | None  # the average between the last two samples
    memory: int | None  # the working set
    reserved: Resources
    limits: UseLimits


class InstanceStats(SlotOnHost, MeasuredUse):
    """What one instance uses. It has two rows while it is being replaced."""

    id: str
    time: float | None  # when it was measured
    reason: Prose  # why a figure is missing, or empty


class SummedUse(MeasuredUse):
    """The sum over several instances. `cpu` and `memory` leave out those that lack the figure."""

    instances: int
    measured: int  # how many of them have both figures


class ServiceStats(SummedUse):
    """What a service's instances use together."""

    app: AppName
    service: str


class HostStats(SummedUse):
    """What the selected instances on a host use together."""

    host: str
    capacity: Resources  # what services may reserve
    reason: Prose  # why the host gives no samples, or empty


class KnownAmounts(TypedDict):
    """Cores and bytes for one instance. A figure that is not known is None."""

    cpu: float | None
    memory: int | None


class Recommendation(KnownAmounts):
    """The reservations that are proposed for a service."""

    app: AppName
    service: str
    reserved: Resources
    needed: KnownAmounts  # what its history calls for, whatever its limits and its pool allow
    peak: KnownAmounts  # of its busiest instance; CPU is averaged over five minutes
    history: int  # for how many seconds it was measured
    provisional: bool  # its history is too short to act on
    oom_kills: int
    notes: list[Prose]


class HostCount(TypedDict):
    """The cluster after `rebalance --consolidate`."""

    hosts: int  # in use
    new_hosts: int  # how many of those the cluster does not have
    pending: int  # instances
    overfull: list[str]  # the hosts whose instances would not fit, and cannot move


class RecommendedHosts(TypedDict):
    """How many hosts the proposals would take. Provisional ones are left out."""

    resized: int  # how many services would change
    in_use: int
    current: HostCount
    proposed: HostCount
    freed: int  # negative if the proposals need more hosts


class LogRow(SlotOnHost):
    """A container whose output can be read."""

    id: str  # its instance's id, for the logs route
    number: int | None  # for the logs route; None unless the container has been removed
    version: int | None  # of its service; None if that is no longer known
    previous: bool  # it is the last of this instance's containers that was replaced
    ready: bool
    failed: bool  # it has exited with an error, could not start, or turned unhealthy
    exit_code: int | None  # of its latest exit, apart from being stopped
    started_at: float | None  # of its latest run
    ended_at: float | None  # when it was removed
    complete: bool  # false if not all of its output was kept


class LogList(TypedDict):
    """The present and the removed containers of some services, oldest first for each instance."""

    logs: list[LogRow]
    unreachable: dict[str, Prose]  # why each of these hosts could not list its kept logs
    not_asked: int  # how many hosts were left out because of `max_hosts`


# Explanations


class Funnel(TypedDict):
    """How many hosts there are, and how many are left after each stage of the rules."""

    hosts: int
    pool: int
    allowed: int
    room: int
    matching: int


class HostExplanation(TypedDict):
    """What the rules say about one host, for one instance."""

    name: str
    refusals: list[Prose]
    rules: list[str]  # the name of the rule behind each refusal
    fix: Prose | None
    score: int  # serviced's score, with the instance on this host
    siblings: int  # how many instances of the same service it has
    instances: int
    busy: bool  # whether its measured load leaves no room for this instance's estimate


class InstanceEstimate(Resources):
    """What an instance counts as. A resource that has no estimate is 0, and has no source."""

    cpu_source: EstimateSource | None
    memory_source: EstimateSource | None


class MakeRoomOption(TypedDict):
    """The moves that let an instance fit on a host."""

    host: str | None  # None if no moves would help
    moves: list[MoveRow]
    allowed: bool  # whether the pool allows such moves
    reason: Prose | None  # why no moves would help


class PreemptOption(TypedDict):
    """The instances of lower priority that would have to stop for an instance to fit on a host."""

    host: str
    victims: list[SlotOnHost]
    allowed: bool  # whether the pool allows preemption


class Explanation(Slot):
    """Why an instance is pending, or why its host was chosen."""

    state: Literal["placed", "pending", "planned"]  # only a snapshot file gives `planned`
    host: str | None
    strategy: str
    reason: Prose  # why it waits, or empty
    why: Prose | None  # why its host was chosen
    today: Prose | None  # how that host compares with the others now
    fix: Prose | None  # the smallest change that would let it fit
    pool: str
    estimate: InstanceEstimate | None  # None if its strategy was given no estimate for it
    counts_estimates: bool  # whether the hosts' scores count its own or other instances' estimates
    make_room: MakeRoomOption | None
    preempt: PreemptOption | None
    funnel: Funnel
    nearest: list[str]  # up to five refused hosts, with the closest to fitting first
    hosts: list[HostExplanation]
    autoscale: AutoscaleSummary | None


# Events


class EventRow(TypedDict):
    """One thing that happened in the cluster."""

    time: float
    kind: str
    app: AppName | None
    service: str | None
    index: int | None
    host: str | None
    message: Prose
    by: str | None  # the name of the token that caused it


class Events(TypedDict):
    """Recent events, oldest first."""

    cursor: str  # pass it as `after` to get the events that follow
    events: list[EventRow]


# Changes and plans


class _Change(TypedDict):
    change: ChangeOutcome
    fields: list[str]  # those that differ, if it changed


@final
class ServiceChange(_Change):
    """What a command does to one service."""

    app: AppName
    service: str
    state: RunState  # after the change, like `version` and `digest`
    version: int
    digest: NotRequired[str]  # present if the build is known
    previous_digest: NotRequired[str]


@final
class PoolChange(_Change):
    """What a command does to one pool."""

    pool: str


@final
class DatastoreChange(_Change):
    """What a command does to one datastore."""

    datastore: str


ChangeRow = ServiceChange | PoolChange | DatastoreChange


class PriorityResult(TypedDict):
    """How many instances of one priority the solver placed."""

    priority: int
    wanted: int
    placed: int
    ordinary_placed: int  # without the solver
    bound: int  # no arrangement places more, given what the higher priorities have


class ProposedPlacement(TypedDict):
    """The host that the solver chose for one instance."""

    service: ServiceKey
    index: int
    host: str
    claims: list[str]


class OptimizationReport(TypedDict):
    """How the solver's placement compares with the ordinary one."""

    status: OptimizationStatus
    improved: bool
    wanted: int
    placed: int
    ordinary_placed: int
    hosts: int  # how many it uses
    ordinary_hosts: int
    hosts_bound: int | None  # no arrangement uses fewer hosts
    gap: float  # how far the result may be from the optimum, as a share
    priorities: list[PriorityResult]
    notes: list[Prose]
    proposal: list[ProposedPlacement]  # pass it to apply as `proposal`


class ChangeResult(TypedDict):
    """What a command on services has stored."""

    changes: list[ServiceChange]
    jobs: list[str]  # the ids of the jobs that it created
    warnings: list[Prose]


@final
class RollbackResult(ChangeResult):
    """What a rollback has stored."""


class ImageRow(TypedDict):
    """An image, or a bundle of a project's files, that the cluster keeps."""

    app: AppName
    kind: Literal["image", "files"]
    digest: str  # of an image's config
    size: int  # compressed, and including the layers that it shares with others
    versions: list[str]  # the kept versions that use it, like "web v3"
    hosts: list[str]  # the live hosts that have all of it
    absent_hosts: list[str]


class FoundBlobs(TypedDict):
    """Which of an app's layers, image configs and bundles the cluster has."""

    stored: dict[str, int]  # the compressed size of each, by digest
    shares_docker: bool  # its hosts use the caller's own Docker, as under `up`


class StoredBlob(TypedDict):
    """A blob that has been received and verified."""

    digest: str
    size: int  # compressed


class SentImage(TypedDict):
    """What the command line has sent of one image. Bytes are counted after compression."""

    app: AppName
    image: str
    digest: str  # of its config
    sent_layers: int
    sent_bytes: int
    skipped_layers: int  # the cluster had them already
    skipped_bytes: int


class ApplyResult(TypedDict):
    """What applying definitions has stored. Only this command changes pools and datastores."""

    changes: list[ChangeRow]
    jobs: list[str]  # the ids of the jobs that it created
    warnings: list[Prose]
    optimization: NotRequired[OptimizationReport]  # present if the request had `optimize`
    images: NotRequired[list[SentImage]]  # only the command line adds this


@final
class AppRollbackResult(ChangeResult):
    """What the rollback of an app has stored."""

    restores: int  # the app is as it was after the apply with this number


class ApplyRow(TypedDict):
    """One apply that changed an app, or one rollback of the app."""

    number: int
    current: bool  # whether the app is as this apply left it
    applied: float
    by: str
    added: list[str]  # the services' names
    changed: list[str]
    removed: list[str]
    restores: int | None  # for a rollback, the apply that it returned to


class ActionRow(SlotOnHost, _FromHostOrNone):
    """One step that the leader would take, with `from` as the host of any replaced instance."""

    action: VisibleAction
    reason: Prose


class PlacementRow(SlotOnHost):
    """Where an instance would run, and what it would hold there."""

    devices: NotRequired[list[str]]
    datastores: NotRequired[dict[str, str]]  # the datastore of each volume that has a size
    standby: NotRequired[str]  # the host of its standby


class Consequences(TypedDict):
    """What the leader would do next, and which instances would still have no host."""

    actions: list[ActionRow]
    pending: list[SlotWithReason]


class PlanOutcome(Consequences):
    """What the leader would do next, and how that would leave the cluster."""

    placements: list[PlacementRow]
    blocked: list[SlotWithReason]  # instances that have a host, but could not be changed


class Plan(PlanOutcome):
    """What applying definitions, or rolling a service back, would do."""

    changes: list[ChangeRow]
    warnings: list[Prose]
    expect: dict[str, str]  # opaque; pass it to apply to make exactly these changes
    optimization: NotRequired[OptimizationReport]  # present if the request had `optimize`


@final
class AppRollbackPlan(Plan):
    """What the rollback of an app would do."""

    restores: int


# Maintenance of hosts


class DataMoveRow(_FromHost):
    """The move of some volumes and disks, which their instances need together."""

    app: AppName
    volumes: list[str]  # each as NAME, or as NAME/INDEX if each instance has its own
    to: str
    bytes: int | None  # None if the host did not measure them in time
    # The seconds by which the instances are expected to be down beyond a restart; 0 if none stops.
    pause: int | None


class MovePlan(TypedDict):
    """What draining a host, or rescheduling an instance, does."""

    job: str | None  # None for a dry run, and for a reschedule that is blocked
    moves: list[MoveRow]
    data: list[DataMoveRow]
    stops: list[Slot]  # instances that stop and are not replaced
    blocked: list[SlotWithReason]
    waivers: list[SlotWithReason]  # the soft rules that are ignored
    warnings: list[Prose]


class DeadHostResult(Consequences):
    """What follows from declaring a host dead."""

    host: str


class RemovedHostResult(Consequences):
    """What follows from removing a host."""

    host: str
    warnings: list[Prose]


class BrakeRelease(TypedDict):
    """The brakes that were released and, from a dry run, what the leader would then do."""

    released: list[BrakeRow]
    actions: NotRequired[list[ActionRow]]
    pending: NotRequired[list[SlotWithReason]]


# Score and rebalancing


class ScoreTerm(TypedDict):
    """One term of the cluster score."""

    pool: str
    kind: ScoreKind
    name: str  # of the resource, the preference or the rule
    amount: float
    score: float  # the amount times the weight of its kind


class PoolScore(TypedDict):
    """One pool's part of the cluster score."""

    name: str
    score: float


class Score(TypedDict):
    """The cluster score, in which lower is better."""

    score: float
    pools: list[PoolScore]
    terms: list[ScoreTerm]


class RebalanceResult(TypedDict):
    """The moves of a rebalance, and how they change the score."""

    job: str | None  # None for a dry run, or if there is nothing to move
    moves: list[MoveRow]
    data: list[DataMoveRow]  # empty without `move_data`
    score_before: float
    score_after: float
    terms_before: list[ScoreTerm]
    terms_after: list[ScoreTerm]
    emptied: list[str]  # the hosts that it leaves empty
    warnings: list[Prose]


# Redundancy and capacity


class UnplacedInstance(SlotOnHost):
    """An instance that would not be replaced after a loss."""

    reason: Prose


class LossSummary(TypedDict):
    """A loss that the leader would not repair by itself."""

    lose: str  # a host, or a label and its value
    verdict: CheckVerdict
    unplaced: int
    blocked_by: list[RepairBlocker]


class LossRow(LossSummary):
    """A loss that the leader would not repair by itself, with the instances that it affects."""

    instances: list[UnplacedInstance]  # the first few


class OverloadRow(TypedDict):
    """A loss that the leader would repair, but that would overfill a host by estimates."""

    lose: str
    instances: int  # how many would find no room


class CheckResult(TypedDict):
    """Whether the leader would repair the loss of any one host, or any one value of a label."""

    redundant: bool
    by: str  # `host`, or the label
    losses: int  # how many were tried
    failures: list[LossRow]
    overloads: list[OverloadRow]  # the first few
    unreserved: int  # how many instances reserve no memory
    warnings: list[Prose]


class CapacityLimit(TypedDict):
    """A rule that allows no more instances, and on how many hosts."""

    rule: str
    hosts: int


class CapacityResult(Resources):
    """How many more instances of a service, or of a size, fit in the cluster."""

    service: ServiceKey | None  # None if a size was given
    pool: str
    resources: dict[str, int]  # the named resources of each instance
    fit: int
    fit_redundant: int  # how many fit if the cluster must still survive every loss
    by: str  # `host`, or the label
    limits: list[CapacityLimit]
    limiting_loss: str | None  # the loss that allows no more
    blocker: Prose | None  # why the leader would not repair that loss, unless it lacks room
    warnings: list[Prose]


# Jobs and filters


class JobRow(TypedDict):
    """A long operation, such as a rollout or a drain, and its progress."""

    id: str
    kind: JobKind
    state: JobState
    app: AppName | None
    service: str | None
    host: str | None
    pool: str | None
    reason: Prose
    priority: int  # the lowest goes first
    after: list[str]  # the jobs that must end first, each as ID or ID:STATE,STATE
    by: str | None  # the name of the token that asked; None for the leader
    waits_for: Prose | None
    done: int  # instances, like `total`
    total: int
    copied_bytes: int  # of the data that it moves, like `total_bytes`
    total_bytes: int
    message: Prose
    stalled: bool
    cancelling: bool  # it was cancelled, and the leader has not ended it yet
    submitted: float
    started: float | None
    ended: float | None


class JobMove(MoveRow):
    """One move of a job."""

    skipped: Prose | None  # why it was skipped


class ServiceLock(TypedDict):
    """A job's lock on a service."""

    level: Literal["service"]
    name: ServiceKey
    exclusive: bool


class ClusterLock(TypedDict):
    """A job's lock on the whole cluster, or on one of its pools or hosts."""

    level: Literal["cluster", "pool", "host"]
    name: str  # empty for the whole cluster
    exclusive: bool


class JobDetail(JobRow):
    """A job, with its moves, its locks and what blocks it."""

    moves: list[JobMove]
    locks: list[ServiceLock | ClusterLock]  # empty once it has ended
    blocked: list[SlotWithReason]
    waivers: list[Prose]


class FilterRow(TypedDict):
    """A rule that accepts, pauses, rejects or limits the jobs that have not started."""

    id: str
    action: FilterAction
    when: Prose  # a requirement that a job must meet; empty for every job
    limit: int | None  # for `rate-limit`, how many jobs may run at once
    priority: int  # the lowest is tried first
    reason: Prose


# Volumes


class VolumeRow(TypedDict):
    """A volume, path or disk that holds data."""

    app: AppName
    name: str  # for a bind mount, its path
    index: int | None  # None unless each instance has its own
    host: str  # the host that holds it or, if it is not local, that used it last
    kind: VolumeKind
    state: VolumeState
    services: list[str]  # those that mounted it last, by their names within the app
    target: str | None  # where an anonymous or image volume is mounted in the container
    datastore: str | None
    local: bool
    adopted: bool
    cluster: str | None  # the id of the other cluster that it belongs to
    deleted_by_remove: bool  # whether removing it deletes its files
    problem: Prose  # why the last removal failed, or empty
    # The other host of a move: the target if it is `moving` or `old`, the source if `receiving`.
    peer: str | None
    move: int | None  # for a copy that is not the data itself, the number of the move that made it
    location: str  # its name on its host, which differs from `name` if that was taken there


class VolumesResult(TypedDict):
    """The volumes that a command named, as they were before it."""

    volumes: list[VolumeRow]


class VolumeArchive(TypedDict):
    """What was exported or imported."""

    volume: VolumeRow  # as it was before
    # These are of the plain archive. An export's dry run gives the volume's, or None if unknown.
    bytes: int | None
    files: int | None  # entries of every kind, within the volume's top folder
    folder: str | None  # the folder that was imported, if that was not the whole archive
    warnings: list[str]


# Schedules


class ScheduleRow(TypedDict):
    """A command that the leader gives at set times."""

    id: str  # APP.NAME, or only the name for a rebalance
    app: AppName | None
    name: str
    action: ScheduledAction
    services: list[str]  # names within the app; empty for all of them
    instances: int | None  # the count to scale to
    at: float | None  # exactly one of `at` and `cron` is None
    cron: str | None
    timezone: str
    by: str  # the name of the token that added it
    next: float | None
    last: float | None
    outcome: Literal["fired", "skipped", "missed", "failed"] | None  # of the last occurrence
    message: Prose


class AddedSchedule(ScheduleRow):
    """A schedule that was added, with the times of its next occurrences."""

    upcoming: list[float]


# Tokens and grants


class TokenRow(TypedDict):
    """A token, without its secret."""

    name: str
    role: TokenRole
    apps: list[AppName]  # empty for all apps
    created: float | None
    expires: float | None
    expired: bool


class CreatedToken(TokenRow):
    """A new token, with the secret that no other answer holds."""

    token: str


class RevokedToken(TypedDict):
    """A token that was revoked, with warnings of the schedules that will now fail."""

    name: str
    warnings: list[Prose]


class JoinTokenRow(TypedDict):
    """A join token, without its secret."""

    id: str
    role: Role
    host: str | None  # the only name that it admits
    pool: str | None  # the only pool that it admits hosts to
    created: float
    expires: float


class CreatedJoinToken(JoinTokenRow):
    """A new join token, with the text that no other answer holds."""

    token: str


class PublicDirectory(TypedDict):
    """What anyone may know of a cluster."""

    cas: str  # the certificates of its trusted CAs, in PEM
    schedulers: list[str]  # their URLs


class AuthorityRow(TypedDict):
    """The CAs of the hosts, or of the managed ZooKeeper. There are several during a rotation."""

    purpose: Purpose
    signing: str  # the id of the CA that issues certificates
    trusted: list[str]  # the newest comes last
    step: RotationStep | None
    waiting_for: list[str]  # hosts


class CertificateRow(TypedDict):
    """A host that has joined, and its certificate."""

    name: str
    role: Role
    expires: float
    expired: bool
    current: bool  # it is from the CA that issues certificates now
    live: bool  # the host's agent is connected


class CAStatus(TypedDict):
    """The cluster's CAs, and the hosts' certificates."""

    certificate: str  # those of the hosts' trusted CAs, in PEM
    rotating: bool
    authorities: list[AuthorityRow]
    hosts: list[CertificateRow]


class RotationResult(TypedDict):
    """The result of asking for new CAs."""

    started: bool  # false if a rotation was already under way
    warnings: list[Prose]


class QuotaLimits(TypedDict):
    """The most that an app may reserve, where null means no limit."""

    cpu: float | None
    memory: int | None
    instances: int | None


class QuotaUse(Resources):
    """How much of its quota an app has used."""

    instances: int


class GrantRow(TypedDict):
    """What an app may use, and how much of its quota it has used."""

    app: AppName  # or `*`, for every app that has no grant of its own
    grant: AppName  # whose grant applies: the app's own, or that of `*`
    pools: list[str] | None  # names or globs; None allows any, as for the next two
    hosts: list[str] | None
    datastores: list[str] | None
    privileges: list[Privilege]
    networks: list[str]  # names or globs of the shared networks that it may join
    shared_domains: list[str]  # host names that it may route although another app does
    quota: QuotaLimits
    used: QuotaUse | None  # None for `*`


class ChangedGrant(GrantRow):
    """A grant after a change."""

    warnings: list[Prose]


class RemovedGrant(TypedDict):
    """The result of removing an app's grant."""

    app: AppName
    grant: Literal["*"] | None  # the grant that applies to the app now
    warnings: list[Prose]


# Secrets


class SecretRow(TypedDict):
    """A secret, without its value."""

    app: AppName
    name: str
    # These three are None if the record is unreadable, or if the row comes from a snapshot file.
    created: float | None
    updated: float | None
    key_id: str | None  # of the key that encrypts it
    services: list[ServiceKey]  # those that use it


class SecretResult(SecretRow):
    """A secret that was set or removed."""

    outcome: Literal["created", "changed", "removed"]


class SecretComparison(TypedDict):
    """Whether a secret has the value that was given."""

    same: bool


class RekeyResult(TypedDict):
    """The key that now encrypts every secret, and how many were encrypted again."""

    key_id: str
    encrypted: int


# Endpoints


class EndpointRow(SlotOnHost):
    """An address at which a healthy instance can be reached."""

    address: str
    # These three are None for an address on a network, if no port of the instance is known.
    port: int | None
    target: int | None  # in the container
    protocol: Protocol | None


class PrometheusTargetGroup(TypedDict):
    """One entry of an answer to Prometheus's HTTP service discovery."""

    targets: list[str]
    labels: dict[str, str]


class TraefikTls(TypedDict):
    """The TLS options of a Traefik router."""

    certResolver: NotRequired[str]
    options: NotRequired[str]


class TraefikRouter(TypedDict):
    """A router in Traefik's dynamic configuration."""

    rule: str
    service: str
    entryPoints: NotRequired[list[str]]
    middlewares: NotRequired[list[str]]
    priority: NotRequired[int]
    tls: NotRequired[TraefikTls]


class TraefikServer(TypedDict):
    """One instance behind a Traefik load balancer."""

    url: str


class TraefikLoadBalancer(TypedDict):
    """The load balancer of a Traefik service."""

    passHostHeader: bool
    servers: NotRequired[list[TraefikServer]]  # absent while no instance is healthy


class TraefikService(TypedDict):
    """A service in Traefik's dynamic configuration."""

    loadBalancer: TraefikLoadBalancer


class TraefikHttp(TypedDict):
    """Traefik's HTTP routers and services, each named APP.SERVICE.ROUTER."""

    routers: dict[str, TraefikRouter]
    services: dict[str, TraefikService]


class TraefikConfiguration(TypedDict):
    """An answer to Traefik's HTTP provider."""

    http: NotRequired[TraefikHttp]  # absent if there are no routes


# Paths between hosts


class PathRow(TypedDict):
    """The result of sending probes from one host to another's tunnel port."""

    source: str
    target: str
    address: str  # the target's, like the UDP `port`
    port: int
    kind: TunnelKind
    verdict: PathStatus
    mtu: int  # of the source's containers
    working_mtu: int  # the largest size that arrived whole; 0 if none did
    problem: Prose  # why nothing was sent, or empty


class NetworkPaths(TypedDict):
    """A test of the network paths between hosts."""

    hosts: int  # how many hosts could have been tested
    paths: list[PathRow]
    untested: dict[str, Prose]  # why each of these hosts could not take part


# The dashboard's overview


class OverviewHost(_HostSummary):
    """A host, as the dashboard shows it."""

    zone: str | None
    services: dict[ServiceKey, list[int]]  # three counts of instances: ready, failing and other


class RolloutProgress(TypedDict):
    """How many instances an update has replaced."""

    done: int
    total: int


class OverviewService(_ServiceSummary, Resources):
    """A service, as the dashboard shows it, with the size of one instance."""

    rollout: RolloutProgress | None
    batch: BatchSummary | None


class PendingGroup(SlotWithReason):
    """The instances of a service that wait for one reason, with the first one's index."""

    count: int


class AssessmentResult(TypedDict):
    """The cluster score and the redundancy check at one time."""

    time: float
    score: float
    redundant: bool
    unreserved: int
    failures: list[LossSummary]  # by host
    labels: dict[str, list[LossSummary]]  # by each label that a pool's `redundancy` names


class Assessment(AssessmentResult):
    """The latest cluster score and redundancy check, which are computed in the background."""

    current: bool  # whether the placements are still the same


class OverviewTag(TypedDict):
    """The whole answer to a poll of the overview, if nothing has changed."""

    tag: str  # it changes when the overview does; pass it as `unless`
    lag: float  # the most seconds by which the overview may be out of date


class OverviewRows(TypedDict):
    """The lists that the dashboard shows."""

    brake: list[BrakeRow]
    hosts: list[OverviewHost]
    services: list[OverviewService]
    pending: list[PendingGroup]
    jobs: list[JobRow]  # up to 50: the open ones, and then the latest to end
    events: list[EventRow]  # up to 50, newest first


class OverviewContent(OverviewRows):
    """Everything that the dashboard shows."""

    leader: str | None
    corrupt: int  # how many records are unreadable
    assessment: Assessment | None  # None at first, and for a token that is limited to apps


class Overview(OverviewTag, OverviewContent):
    """A summary of the whole cluster, which the dashboard polls."""
