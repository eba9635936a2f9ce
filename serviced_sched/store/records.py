"""Declares each kind of record that the store holds.

To add a kind, add one `declare(RecordKind(...))` below. The cache, commands, staging, backups,
restores, ZooKeeper's ACLs and the leader's sweep and repair all follow from the declaration. Only
an administrator may write the new kind until `operations/permissions.py` names it.

When a record becomes unreadable, a reader that knew it keeps its last good value. Any other reader
uses the kind's stand-in, which allows as little as possible. A kind needs no stand-in if its
absence lifts no restriction.
"""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

from serviced_sched.model.access import ADMIN, Grant, Token
from serviced_sched.model.action import Proposal, Waiting
from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.autoscale import AutoscaleStatus
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import Cluster, Member, Settings
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.events import EventPage
from serviced_sched.model.host import NO_SIZE, Cordon, Host, Pool, Size
from serviced_sched.model.host_session import HostSession
from serviced_sched.model.identity import Authority, Directory, HostIdentity, JoinToken
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.names import is_run_key
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.report import HostReport
from serviced_sched.model.run import RunStatus
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.model.storage import Datastore, VolumeRequest
from serviced_sched.model.task import Task, revision_of
from serviced_sched.model.use_history import UseHistory
from serviced_sched.store import network_checks, record_checks, record_recovery
from serviced_sched.store.record_recovery import Rollback, RollbackChoice

T = TypeVar("T")

Writer = Literal[
    "command",  # An operation stores it by putting the value in a `Change`.
    "transaction",  # `transactions.commits` adds it to the records of a command.
    "leader",
    "scheduler",  # Any scheduler writes it, whether it leads or not.
    "worker",  # Any agent writes it. ZooKeeper lets the workers' password write only these kinds.
]
Consistency = Literal[
    "staged",  # It is atomic, and it may be part of a change that is too large for one commit.
    "atomic",  # Readers see all of a commit's atomic records, or none of them.
    "atomic in backups",  # A backup reads it with the atomic kinds, but the cache need not.
    "loose",  # A large cluster writes it so often that no reader can wait for a quiet moment.
]

# These hold while the cluster's settings are unreadable.
CAUTIOUS_SETTINGS = Settings(max_running_jobs=1, brake_hosts=1, brake_share=0.0)

_KEEP_FINISHED_SCHEDULE = 7 * 86400.0  # seconds for which a one-off schedule shows its outcome

_SWEPT = "the leader deletes it within five minutes"
_REWRITTEN = "the leader rewrites it"
_JOB_REMEDY = "the leader rewrites it, or else cancels the job; then repeat its command"
_WORKER_REMEDY = "its agent rewrites it; if that is gone for good, run `remove-host {name}`"


@dataclass(frozen=True, eq=False)
class RecordKind(Generic[T]):
    """Everything that the store and the leader need to know about one kind of record.

    A record's key is `folder/name`. The functions below are given the name.
    """

    # The folder, or the whole key if the kind has only one record.
    path: str
    # The type of the decoded value. Records of type `bytes` are not decoded.
    value_type: type[T]
    _: KW_ONLY
    writer: Writer
    consistency: Consistency

    # Returns the name to store a value under. A record under any other name is unreadable.
    name_of: Callable[[T], str] | None = None
    # The name is a hash of the stored bytes, so a repeated command stores nothing new.
    named_by_hash: bool = False
    # No command can give or remove a name that does not match, so the leader deletes the record.
    name_pattern: re.Pattern[str] | None = None
    # Raises ValueError if a value has the right types, but is invalid.
    check: Callable[[str, T], None] | None = None
    # The value grows with what runs, so no command can be refused for its size. It is compressed
    # when it is large.
    compressed: bool = False
    # The record describes running agents, not the cluster, so backups and restores leave it out.
    transient: bool = False

    # The table of `Snapshot` that holds these records, if planning needs them.
    snapshot_table: str = ""
    # The planner cannot apply a change to this kind in place, so the leader makes a new planner.
    resets_planner: bool = False

    # Tells the operator how an unreadable record gets fixed. `{name}` stands for its name.
    remedy: str | Callable[[str], str] = _SWEPT
    # Returns the value to use for an unreadable record, given its name, the cluster and the time.
    stand_in: Callable[[str, Snapshot, float], T] | None = None
    # Returns the value that the leader writes over an unreadable record, from its own snapshot.
    repair: Callable[[str, Snapshot], T] | None = None
    # The leader deletes the record if it is unreadable, because that lifts no restriction.
    disposable: bool = False
    # Returns whether the leader should delete the record at the given time.
    is_expired: Callable[[T, float], bool] | None = None

    # Chooses the value to keep when a cluster is rolled back. By default the backup's value wins.
    on_rollback: Callable[[Rollback[T]], RollbackChoice] | None = None
    # It describes the cluster network. A rollback stops no container, so it keeps these records.
    routes_traffic: bool = False
    # Returns the cluster address that the record owns, if any. No two records may own the same one.
    address_of: Callable[[T], str] | None = None

    folder: str = field(init=False)
    only_name: str = field(init=False)  # empty unless the kind has only one record

    def __post_init__(self) -> None:
        folder, _, only_name = self.path.partition("/")
        object.__setattr__(self, "folder", folder)
        object.__setattr__(self, "only_name", only_name)

    def key(self, name: str) -> str:
        return f"{self.folder}/{name}"


KINDS: dict[str, RecordKind[Any]] = {}  # by path, in the order of declaration
COMMAND_KINDS: dict[type, RecordKind[Any]] = {}  # the kinds that commands write, by value type


def declare(kind: RecordKind[T]) -> RecordKind[T]:
    """Registers a kind of record. It must be called before any cache or backup is made."""
    if kind.path in KINDS:
        raise ValueError(f"{kind.path} is declared twice")
    if kind.writer == "command":
        if not (kind.name_of or kind.named_by_hash or kind.only_name):
            raise ValueError(f"commands write {kind.path}, so it needs `name_of`")
        if kind.value_type in COMMAND_KINDS:
            raise ValueError(f"commands already store the type of {kind.path} somewhere else")
        COMMAND_KINDS[kind.value_type] = kind
    KINDS[kind.path] = kind
    return kind


def kind_of(key: str) -> RecordKind[Any] | None:
    """Returns None for a key that another program, or a newer version, has written."""
    return KINDS.get(key.partition("/")[0]) or KINDS.get(key)


def folders_where(condition: Callable[[RecordKind[Any]], object]) -> tuple[str, ...]:
    """Returns the folders of the kinds that meet the condition, in the order of declaration."""
    return tuple(dict.fromkeys(kind.folder for kind in KINDS.values() if condition(kind)))


def durable_folders() -> tuple[str, ...]:
    """Returns the folders that make up the cluster's state, and that a backup holds."""
    return folders_where(lambda kind: not kind.transient)


def is_disposable(key: str) -> bool:
    """Returns whether the leader deletes the record when it is unreadable."""
    kind = kind_of(key)
    return kind is not None and (kind.disposable or _is_beyond_commands(kind, key))


def remedy(key: str) -> str:
    """Returns the text that tells an operator how this unreadable record gets fixed."""
    kind, name = kind_of(key), key.partition("/")[2]
    assert kind, "only records of a declared kind are read"
    if _is_beyond_commands(kind, key):
        return _SWEPT
    text = kind.remedy if isinstance(kind.remedy, str) else kind.remedy(name)
    return text.format(name=name)


def _is_beyond_commands(kind: RecordKind[Any], key: str) -> bool:
    """Whether no command could write the record again: it has a stray name, or is a run."""
    name = key.partition("/")[2]
    is_stray = bool(kind.name_pattern and not kind.name_pattern.fullmatch(name))
    return is_stray or (kind is SERVICES and is_run_key(name))


def _token_remedy(name: str) -> str:
    if name == ADMIN:
        return "restart a scheduler to rewrite it"
    return "run `token revoke {name}`, and create it again"


def _is_finished_schedule(schedule: Schedule, now: float) -> bool:
    if schedule.at is None or not schedule.outcome:
        return False
    return now - schedule.at > _KEEP_FINISHED_SCHEDULE


# The cluster as a whole.

CLUSTER = declare(
    RecordKind(
        "meta/cluster",
        Cluster,
        writer="scheduler",
        consistency="atomic",
        remedy="restart a scheduler to rewrite it",
    )
)
# Every command rewrites this record. That puts all commands in one order, so each is checked
# against all those before it.
INTENT_HEAD = declare(RecordKind("meta/intents", bytes, writer="transaction", consistency="atomic"))
# While this record exists, the leader changes nothing.
RESTORED = declare(RecordKind("meta/restored", bytes, writer="scheduler", consistency="atomic"))
SETTINGS = declare(
    RecordKind(
        "meta/settings",
        Settings,
        writer="command",
        consistency="atomic",
        check=record_checks.check_settings,
        remedy="run `config set` for each setting that is not to have its default",
        stand_in=lambda *_: CAUTIOUS_SETTINGS,
    )
)
HOST_RULINGS = declare(
    RecordKind(
        "meta/verdicts", HostRulings, writer="command", consistency="atomic", disposable=True
    )
)

# What operators ask for. A staged change is rolled forward in the order of these declarations, so
# a kind comes before the kinds that refer to it. Only caches can read a record while it is staged.
# Workers read revisions without a cache, so those come first.

REVISIONS = declare(
    RecordKind(
        "revisions",
        Task,
        writer="transaction",
        consistency="staged",
        name_of=revision_of,
        check=record_checks.check_task,
        remedy=f"apply the services that use it again; if none does, {_SWEPT}",
    )
)
HISTORY = declare(
    RecordKind(
        "history",
        Service,
        writer="transaction",
        consistency="staged",
        name_of=lambda service: version_key(service.key, service.version),
        check=record_checks.check_service,
        snapshot_table="history",
        disposable=True,
    )
)
APPLIES = declare(
    RecordKind(
        "applies",
        AppHistory,
        writer="command",
        consistency="staged",
        name_of=attrgetter("app"),
        check=record_checks.check_app_history,
        snapshot_table="applies",
        disposable=True,
    )
)
POOLS = declare(
    RecordKind(
        "pools",
        Pool,
        writer="command",
        consistency="staged",
        name_of=attrgetter("name"),
        check=record_checks.check_pool,
        snapshot_table="pools",
        resets_planner=True,
        remedy="apply pool {name} again",
        stand_in=record_recovery.closed_pool,
    )
)
DATASTORES = declare(
    RecordKind(
        "datastores",
        Datastore,
        writer="command",
        consistency="staged",
        name_of=attrgetter("name"),
        check=record_checks.check_datastore,
        snapshot_table="datastores",
        resets_planner=True,
        remedy="apply datastore {name} again",
    )
)
GRANTS = declare(
    RecordKind(
        "grants",
        Grant,
        writer="command",
        consistency="staged",
        name_of=attrgetter("app"),
        check=record_checks.check_grant,
        snapshot_table="grants",
        resets_planner=True,
        remedy="run `grant remove '{name}'`, and `grant set` it again",
        stand_in=record_recovery.empty_grant,
        on_rollback=record_recovery.choose_grant,
    )
)
FILTERS = declare(
    RecordKind(
        "filters",
        Filter,
        writer="command",
        consistency="staged",
        name_of=attrgetter("id"),
        name_pattern=record_checks.FILTER_ID,
        check=record_checks.check_filter,
        snapshot_table="filters",
        remedy="run `jobs filters remove {name}`, and add the filter again",
        stand_in=record_recovery.pausing_filter,
    )
)
CORDONS = declare(
    RecordKind(
        "cordons",
        Cordon,
        writer="command",
        consistency="staged",
        name_of=attrgetter("host"),
        remedy="run `uncordon {name}`, and `cordon {name}` if it is to stay closed",
        stand_in=lambda name, *_: Cordon(name),
    )
)
ARTIFACTS = declare(
    RecordKind(
        "artifacts",
        Artifact,
        writer="command",  # The leader also notes which hosts have it, and deletes it.
        consistency="staged",
        name_of=attrgetter("ref.name"),
        check=record_checks.check_artifact,
        remedy=_REWRITTEN,
        disposable=True,
    )
)
SERVICES = declare(
    RecordKind(
        "services",
        Service,
        writer="command",
        consistency="staged",
        name_of=attrgetter("key"),
        check=record_checks.check_service,
        snapshot_table="services",
        remedy="apply {name} again",
        on_rollback=record_recovery.choose_service,
    )
)
JOBS = declare(
    RecordKind(
        "jobs",
        Job,
        writer="command",  # The leader also creates jobs of its own.
        consistency="staged",
        name_of=attrgetter("id"),
        name_pattern=record_checks.JOB_ID,
        check=record_checks.check_job,
        snapshot_table="jobs",
        remedy=_JOB_REMEDY,
        stand_in=record_recovery.cancelled_job,
        repair=lambda name, snapshot: snapshot.jobs[name],
    )
)
PROPOSALS = declare(
    RecordKind(
        "proposals",
        Proposal,
        writer="command",
        consistency="staged",
        named_by_hash=True,
        snapshot_table="proposals",
        disposable=True,
    )
)
VOLUME_REQUESTS = declare(
    RecordKind(
        "volume-requests",
        VolumeRequest,
        writer="command",
        consistency="staged",
        named_by_hash=True,
        snapshot_table="volume_requests",
        disposable=True,
    )
)
SCHEDULES = declare(
    RecordKind(
        "schedules",
        Schedule,
        writer="command",
        consistency="staged",
        name_of=attrgetter("name"),
        check=record_checks.check_schedule,
        snapshot_table="schedules",
        remedy="run `schedule remove {name}` if it is listed, and `schedule add` it again",
        is_expired=_is_finished_schedule,
    )
)
SECRETS = declare(
    RecordKind(
        "secrets",
        SealedSecret,
        writer="command",
        consistency="atomic",
        name_of=attrgetter("key"),
        remedy="run `secret set {name}`",
        on_rollback=record_recovery.choose_secret,
    )
)
TOKENS = declare(
    RecordKind(
        "tokens",
        Token,
        writer="command",
        consistency="atomic",
        name_of=attrgetter("name"),
        remedy=_token_remedy,
        on_rollback=record_recovery.choose_token,
    )
)
AUTHORITIES = declare(
    RecordKind(
        "authorities",
        Authority,
        writer="command",
        consistency="atomic",
        name_of=attrgetter("purpose"),
        check=record_checks.check_authority,
        remedy="restore a backup",
        on_rollback=record_recovery.choose_authority,
    )
)
IDENTITIES = declare(
    RecordKind(
        "identities",
        HostIdentity,
        writer="command",
        consistency="atomic",
        name_of=attrgetter("name"),
        remedy="run `join` on that host, with a token from `join-token --host {name}`",
        on_rollback=record_recovery.choose_identity,
    )
)
DIRECTORY = declare(
    RecordKind(
        "meta/directory",
        Directory,
        writer="command",  # Every scheduler that has an identity keeps it up to date.
        consistency="atomic",
        remedy="a scheduler rewrites it",
        on_rollback=lambda _: "current",
    )
)
JOIN_TOKENS = declare(
    RecordKind(
        "join-tokens",
        JoinToken,
        writer="command",
        consistency="atomic",
        name_of=attrgetter("id"),
        transient=True,  # So no restore brings back one that was revoked.
        disposable=True,
        is_expired=lambda token, now: now >= token.expires,
    )
)
STAGED = declare(
    RecordKind(
        "staged",
        bytes,
        writer="transaction",
        consistency="atomic",
        check=record_checks.check_staged,
        remedy="repeat the last large command",
    )
)

# What the leader decides.

ASSIGNMENTS = declare(
    RecordKind(
        "assignments",
        HostAssignments,
        writer="leader",
        consistency="loose",
        check=record_checks.check_host_assignments,
        compressed=True,
        snapshot_table="host_assignments",
        remedy=(
            "the leader rewrites it from what it or the host's agent knows; start that agent, or "
            "run `declare-dead {name}`"
        ),
        repair=lambda host, snapshot: snapshot.host_assignments.get(host) or HostAssignments(1),
    )
)
PROGRESS = declare(
    RecordKind(
        "progress",
        JobStatus,
        writer="leader",
        consistency="atomic in backups",
        name_pattern=record_checks.JOB_ID,
        check=record_checks.check_job_status,
        compressed=True,
        snapshot_table="progress",
        remedy=_JOB_REMEDY,
        stand_in=record_recovery.cancelled_status,
        repair=record_recovery.repair_job_status,
    )
)
RUNS = declare(
    RecordKind(
        "runs",
        RunStatus,
        writer="leader",
        consistency="loose",
        name_pattern=record_checks.RUN_KEY,
        check=record_checks.check_run_status,
        compressed=True,
        snapshot_table="runs",
        remedy="the leader rewrites it, or else ends the run as failed",
        stand_in=record_recovery.failed_run,
        repair=record_recovery.repair_run,
        on_rollback=record_recovery.choose_run,
    )
)
ESTIMATES = declare(
    RecordKind(
        "estimates",
        Size,
        writer="leader",
        consistency="loose",
        check=record_checks.check_estimate,
        snapshot_table="estimates",
        remedy=_REWRITTEN,
        repair=lambda key, snapshot: snapshot.estimates.get(key, NO_SIZE),
    )
)
WAITING = declare(
    RecordKind(
        "waiting",
        tuple[Waiting, ...],
        writer="leader",
        consistency="loose",
        check=record_checks.check_waiting,
        compressed=True,
        snapshot_table="waiting",
        disposable=True,
    )
)
AUTOSCALING = declare(
    RecordKind(
        "autoscaling",
        AutoscaleStatus,
        writer="leader",
        consistency="loose",
        snapshot_table="autoscaling",
        disposable=True,
    )
)
BACKENDS = declare(
    RecordKind(
        "backends",
        tuple[Backend, ...],
        writer="leader",
        consistency="loose",
        check=record_checks.check_backends,
        compressed=True,
        disposable=True,
    )
)
USE = declare(
    RecordKind(
        "use",
        UseHistory,
        writer="leader",
        consistency="loose",
        check=record_checks.check_use_history,
        disposable=True,
        # A rollback does not undo what was measured.
        on_rollback=lambda record: "current" if record.current else "backup",
    )
)
EVENTS = declare(
    RecordKind(
        "events",
        EventPage,
        writer="leader",  # Commands have their own pages in the same folder.
        consistency="loose",
        disposable=True,
    )
)

# The cluster network.

PEERS = declare(
    RecordKind(
        "peers",
        Peer,
        writer="leader",
        consistency="loose",
        check=network_checks.check_peer,
        snapshot_table="peers",
        remedy=_REWRITTEN,
        disposable=True,
        routes_traffic=True,
        address_of=attrgetter("tunnel_address"),
    )
)
ENDPOINTS = declare(
    RecordKind(
        "endpoints",
        ServiceEndpoints,
        writer="leader",
        consistency="loose",
        check=network_checks.check_endpoints,
        compressed=True,
        snapshot_table="endpoints",
        remedy=_REWRITTEN,
        disposable=True,
        routes_traffic=True,
        address_of=attrgetter("address"),
    )
)
NETWORKS = declare(
    RecordKind(
        "networks",
        NetworkRecord,
        writer="leader",
        consistency="loose",
        check=network_checks.check_network,
        compressed=True,
        remedy=_REWRITTEN,
        disposable=True,
        routes_traffic=True,
    )
)
INGRESS = declare(
    RecordKind(
        "ingress",
        Ingress,
        writer="leader",
        consistency="loose",
        check=network_checks.check_ingress,
        compressed=True,
        remedy=_REWRITTEN,
        disposable=True,
        routes_traffic=True,
    )
)

# What agents report.

AGENTS = declare(
    RecordKind(
        "agents", Member, writer="worker", consistency="loose", transient=True, disposable=True
    )
)
SESSIONS = declare(
    RecordKind(
        "sessions",
        HostSession,
        writer="scheduler",
        consistency="loose",
        transient=True,
        remedy="a scheduler rewrites it when its host connects",
    )
)
HOSTS = declare(
    RecordKind(
        "hosts",
        Host,
        writer="worker",
        consistency="loose",
        name_of=attrgetter("name"),
        check=record_checks.check_host,
        snapshot_table="hosts",
        remedy=_WORKER_REMEDY,
    )
)
STATUS = declare(
    RecordKind(
        "status",
        HostReport,
        writer="worker",
        consistency="loose",
        check=network_checks.check_report,
        compressed=True,
        snapshot_table="reports",
        remedy=_WORKER_REMEDY,
    )
)

# The members of the managed ZooKeeper. A backup is restored to other members, so it omits them.
ENSEMBLE = declare(
    RecordKind(
        "ensemble/members",
        Ensemble,
        writer="scheduler",
        consistency="loose",
        transient=True,
        remedy="the schedulers rewrite it",
    )
)

# The election. `election.py` reads and writes these.

LOCK = declare(
    RecordKind(
        "leader/lock",
        bytes,
        writer="scheduler",
        consistency="loose",
        transient=True,
        remedy="the schedulers elect a new leader",
    )
)
EPOCH = declare(
    RecordKind("leader/epoch", bytes, writer="scheduler", consistency="loose", transient=True)
)


def keys_of_member(host: str) -> list[str]:
    """Returns the keys of the records that let a joined host into the cluster and its network."""
    return [kind.key(host) for kind in (IDENTITIES, HOSTS, STATUS, PEERS)]
