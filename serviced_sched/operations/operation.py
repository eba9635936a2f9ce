"""Defines what an operation is: a request type, a response type, a role and one function.

A query is `(cluster, request) -> response`. A command is `(cluster, request) -> Change[response]`,
and stores nothing by itself. Three callers share these functions: `Operations.run` for the routes,
`SnapshotFile.run` for `--cluster FILE`, and `schedule_runs.fire` for the leader.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from msgspec import Struct

from serviced_sched.model.access import ADMINISTRATOR, Token, TokenRole
from serviced_sched.model.artifacts import ArtifactRef
from serviced_sched.model.control_plane import ControlPlane, control_plane_of
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.job import NO_OPTIONS, JobOptions
from serviced_sched.model.logs import KeptLog
from serviced_sched.model.samples import HostSamples
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import MeasuredVolume, VolumeToMeasure
from serviced_sched.operations.builds.artifacts import SecuredArtifacts
from serviced_sched.operations.builds.record import NO_BUILDS_FOUND, FoundBuilds
from serviced_sched.operations.listings.query import Page
from serviced_sched.operations.listings.views import Views, ViewsFactory
from serviced_sched.operations.permissions import check_no_app_limit, check_role
from serviced_sched.operations.value_hider import ValueHider
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.transactions import Record

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Access(NamedTuple):
    """Says which tokens may call an operation. `permissions` checks what it stores as well."""

    role: TokenRole = "admin"
    per_app: bool = False  # whether tokens that are limited to some apps may call it
    viewer_dry_run: bool = False  # whether a viewer may ask for a dry run

    def check(self, token: Token, *, dry_run: bool = False) -> None:
        check_role(token, "viewer" if dry_run and self.viewer_dry_run else self.role)
        if not self.per_app:
            check_no_app_limit(token, "this concerns the whole cluster, so it")


@dataclass(frozen=True)
class AgentContext:
    """What operations need from the agent that runs them. The defaults suit other callers."""

    name: str = ""
    store_name: str = ""
    # True under `up`, where all the hosts are one machine that only imitates a real cluster.
    is_one_machine: bool = False
    manages_zookeeper: bool = False
    # Runs a function, and may repeat it while the store is away.
    retry: Callable[[Callable[[], Any]], Any] = lambda attempt: attempt()
    keyring: Keyring | None = None
    cluster_id: Callable[[], str | None] = lambda: None
    find_builds: Callable[[Token, Definitions], FoundBuilds] = lambda *_: NO_BUILDS_FOUND
    # Returns these hosts' latest samples. It may wait a moment for them.
    collect_samples: Callable[[Collection[str]], Mapping[str, HostSamples]] = lambda _: {}
    # Puts the services' images and files on enough hosts, and returns their records.
    secure_artifacts: Callable[[Sequence[Service]], SecuredArtifacts] = lambda _: SecuredArtifacts()
    # Returns those of the services' images and files that the cluster no longer has.
    find_lost_artifacts: Callable[[Sequence[Service]], Sequence[ArtifactRef]] = lambda _: ()
    # Takes an image and some hosts, and returns those whose Docker has it.
    find_hosts_with_image: Callable[[str, Sequence[str]], Sequence[str]] = lambda *_: ()
    # Takes hosts, and service keys or an app. Returns each host's kept logs, and why any failed.
    find_kept_logs: Callable[
        [Sequence[str], list[str], str | None], tuple[dict[str, list[KeptLog]], dict[str, str]]
    ] = lambda *_: ({}, {})
    # Takes volumes by host, and returns the sizes that the hosts find within a few seconds.
    measure_volumes: Callable[
        [Mapping[str, Sequence[VolumeToMeasure]]], Mapping[str, Sequence[MeasuredVolume]]
    ] = lambda _: {}
    views_factory: ViewsFactory = field(default_factory=ViewsFactory)
    value_hider: ValueHider = field(default_factory=ValueHider)


class ClusterView:
    """The cluster as one call of an operation sees it, and the token that makes the call.

    A view has no store when it is made for a snapshot file or for a schedule.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        token: Token = ADMINISTRATOR,
        agent: AgentContext | None = None,
        cache: StoreCache | None = None,
    ) -> None:
        self.snapshot, self.now, self.token = snapshot, now, token
        self.agent, self._cache = agent or AgentContext(), cache

    @property
    def has_store(self) -> bool:
        return self._cache is not None

    @property
    def cache(self) -> StoreCache:
        """Returns the store cache, which also holds the records that a snapshot does not.

        A command already runs inside the cache's `current()`.
        """
        if self._cache is None:
            raise BadInput("this needs a running cluster, and cannot use a snapshot file")
        return self._cache

    @property
    def keyring(self) -> Keyring:
        if self.agent.keyring is None:
            raise BadInput("this needs the secret keys, which only an agent has")
        return self.agent.keyring

    @cached_property
    def views(self) -> Views:
        return self.agent.views_factory.make_views(self.snapshot)

    def control_plane(self) -> ControlPlane:
        """Returns the schedulers and voters that would be lost together with their hosts."""
        if self._cache is None or self.agent.is_one_machine:
            return ControlPlane()
        with self._cache.current(fresh=False) as cache:
            live = [name for name, member in cache.agents.items() if "scheduler" in member.roles]
            return control_plane_of(live, cache.ensemble)


class LiveView(ClusterView):
    """A view that reads the store only when it is first used, since some operations never do.

    For a viewer, its snapshot has placeholders instead of the services' values.
    """

    def __init__(
        self, cache: StoreCache, clock: Callable[[], float], token: Token, agent: AgentContext
    ) -> None:
        self._cache, self._clock, self.token, self.agent = cache, clock, token, agent

    @cached_property
    def snapshot(self) -> Snapshot:  # type: ignore[override]
        snapshot = self.cache.fresh_snapshot()
        return snapshot if self.token.sees_values else self.agent.value_hider.hide(snapshot)

    @cached_property
    def views(self) -> Views:
        owner = self.agent if self.token.sees_values else self.agent.value_hider
        return owner.views_factory.make_views(self.snapshot)

    @cached_property
    def now(self) -> float:  # type: ignore[override]
        return self._clock()


class CommandRequest(Struct, frozen=True, kw_only=True):
    """The base of every command's request."""

    dry_run: bool = False  # the command gives its answer, and nothing is stored


class QueuedRequest(CommandRequest, frozen=True, kw_only=True):
    """The base of the request of a command that can create jobs."""

    job: JobOptions = NO_OPTIONS


@dataclass(slots=True)
class Change(Generic[Answer]):
    """A command's answer, with what to store. It is stored whole or not at all."""

    answer: Answer
    records: Sequence[Record] = ()
    events: Sequence[Event] = ()
    deletions: Sequence[str] = ()  # keys
    is_audited: bool = False  # whether its events are stored even if nothing else is
    # This function decides a further change on the latest state, and its answer replaces this one.
    # A dry run does not call it.
    next_step: "Callable[[ClusterView], Change[Answer]] | None" = None
    is_logged: bool = True  # False for a renewal, which would crowd the event log


@dataclass
class Query(Generic[Request, Answer]):
    function: Callable[[ClusterView, Request], Answer]
    access: Access

    def __call__(self, cluster: ClusterView, request: Request) -> Answer:
        self.access.check(cluster.token)
        return self.function(cluster, request)

    @cached_property
    def response_type(self) -> Any:
        returned = get_type_hints(self.function, include_extras=True)["return"]
        if get_origin(returned) is Page:
            return list[get_args(returned)[0]]  # type: ignore[misc]
        return returned


@dataclass
class Command(Generic[Request, Answer]):
    function: Callable[[ClusterView, Request], Change[Answer]]
    access: Access
    is_slow: bool

    @property
    def previews_itself(self) -> bool:
        """Whether its dry run may be slow or a viewer's, and so must not lock the cache."""
        return self.is_slow or self.access.viewer_dry_run

    def __call__(self, cluster: ClusterView, request: Request) -> Change[Answer]:
        self.access.check(cluster.token, dry_run=is_dry_run(request))
        change = self.function(cluster, request)
        assert not (self.is_slow and (change.records or change.deletions)), "use `next_step`"
        return change

    @cached_property
    def response_type(self) -> Any:
        return get_args(get_type_hints(self.function, include_extras=True)["return"])[0]


Operation = Query[Request, Answer] | Command[Request, Answer]


def query(
    role: TokenRole, *, per_app: bool = False
) -> Callable[[Callable[[ClusterView, Request], Answer]], Query[Request, Answer]]:
    """Declares an operation that only reads."""
    return lambda function: Query(function, Access(role, per_app))


def command(
    role: TokenRole, *, per_app: bool = False, viewer_dry_run: bool = False, slow: bool = False
) -> Callable[[Callable[[ClusterView, Request], Change[Answer]]], Command[Request, Answer]]:
    """Declares an operation that changes the cluster.

    Other commands wait while the function runs, and it runs again if another change is stored
    first. A `slow` function instead runs once, on its own snapshot, while other commands continue.
    Its change therefore holds no records: it stores them in its `next_step`.
    """
    return lambda function: Command(function, Access(role, per_app, viewer_dry_run), slow)


def is_dry_run(request: object) -> bool:
    return isinstance(request, CommandRequest) and request.dry_run


def run_without_storing(
    operation: Operation[Request, Answer], cluster: ClusterView, request: Request
) -> Answer:
    """Returns the answer of a query, or that of a command's dry run."""
    if isinstance(operation, Query):
        return operation(cluster, request)
    return operation(cluster, request).answer
