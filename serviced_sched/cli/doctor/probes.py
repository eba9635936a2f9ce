"""Finds what `doctor` can examine, and gathers facts from an agent or from the store.

Only one of the two may be reachable, so both give the same `ClusterFacts`.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import httpx
import msgspec

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.ensemble.folder import LocalMember, MemberFolder
from serviced_sched.cli.launch.config import (
    SettingSources,
    read_config_without_tokens,
    read_data_dir,
    read_ensemble,
    read_listen_address,
    read_logging,
    read_zookeeper_security,
    uses_own_ensemble,
)
from serviced_sched.cli.launch.exposure import check_agent_exposure
from serviced_sched.cli.launch.network_config import read_network
from serviced_sched.cli.launch.process import url_of
from serviced_sched.cli.own_host import find_host_of_context, find_joined_host
from serviced_sched.cli.target import check_ca_file
from serviced_sched.client import Client, Denied, SchedulerError
from serviced_sched.client.config import read_token, token_file_in_environment, token_in_environment
from serviced_sched.client.connection import HandshakeFailed
from serviced_sched.client.destination import Destination, find_destination, is_cluster_named
from serviced_sched.model.access import Token
from serviced_sched.model.cluster import Cluster
from serviced_sched.model.ensemble import MANAGED_ROOT
from serviced_sched.model.errors import BadInput
from serviced_sched.model.host import Host
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.security.tls import client_context
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper.config import EnsembleAddress, StoreDenied
from serviced_sched.store.zookeeper.diagnostics import (
    Audit,
    audit_acls,
    connection_to,
    read_store,
    unwritable_path,
)

_CHOICE_TIMEOUT = 2.0
_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


T = TypeVar("T")


class TokenFile(NamedTuple):
    path: Path
    mode: int = 0
    token: str = ""
    problem: str = ""  # Why the file gave no token.
    denied: bool = False


class LocalHost(NamedTuple):
    """The host on which `doctor` runs, as its agent's settings describe it."""

    origin: str  # Where the settings came from.
    settings: AgentConfig
    ensemble: EnsembleAddress | None  # A worker that has joined uses none.
    listen: tuple[str, int]
    metrics_token_file: TokenFile | None
    network: NetworkSettings | None = None
    member: LocalMember | None = None  # of the managed ZooKeeper
    check_exposure: Callable[[], str] = str  # It raises BadInput, and may look names up.


class CheckScope(NamedTuple):
    """What `doctor` examines: this host, an agent's API, or both."""

    host: LocalHost | None
    server: str | None  # None if the local agent picks a new port at each start.
    server_is_local: bool
    token_file: TokenFile | None
    token: str
    ca_file: Path | None
    context_ca: str = ""  # PEM

    @property
    def destination(self) -> Destination:
        return Destination((self.server or "",), self.token, self.ca_file or self.context_ca)


class AgentFacts(msgspec.Struct):
    name: str
    roles: tuple[str, ...]
    url: str
    version: str


class HostFacts(msgspec.Struct):
    name: str
    state: str
    faults: dict[str, str]
    cordoned: bool = False
    runtimes: tuple[str, ...] = ()
    network: str = "local"
    taken_ports: tuple[str, ...] = ()
    pressure: dict[str, str] = {}


class MemberFacts(msgspec.Struct):
    host: str
    votes: bool
    up: bool


class ZooKeeperFacts(msgspec.Struct):
    """The managed ZooKeeper."""

    members: list[MemberFacts]


class ClusterFacts(msgspec.Struct):
    """What the checks need to know about a cluster. The fields are named as in `/v1/status`."""

    cluster: str | None
    leader: str | None
    store: str
    agents: list[AgentFacts]
    corrupt: dict[str, str]
    hosts: list[HostFacts]
    format: int | None = None  # None if the cluster's record is unreadable.
    to_upgrade: tuple[str, ...] = ()
    zookeeper: ZooKeeperFacts | None = None


class AgentAnswer(NamedTuple):
    state: Literal["answered", "denied", "no-store", "absent", "silent", "not-an-agent", "tls"]
    detail: str = ""
    facts: ClusterFacts | None = None
    token_name: str = ""
    fix: str = ""


class StoreAnswer(NamedTuple):
    problem: str = ""  # Why the store could not be read.
    unwritable: str | None = None
    cluster: Cluster | None = None
    token: Token | None = None
    facts: ClusterFacts | None = None  # None until the first agent has created a cluster.
    audit: Audit | None = None
    fix: str = ""  # The fix for `problem`, if one is known.
    cache: StoreCache | None = None


def find_scope(
    config: Path | None,
    installed_config: Path,
    flags: Mapping[str, str | None],
    server: str | None,
    token_path: Path | None,
    context: str | None = None,
    name: str | None = None,
    data_dir: str | None = None,
) -> CheckScope:
    """Decides what to examine. Raises BadInput for settings that any agent would refuse."""
    is_server_named = is_cluster_named(server, context)
    # A named server may belong to another cluster, so it gets this host's token only on request.
    if not (config or data_dir or is_server_named) and _may_exist(installed_config):
        config = installed_config
    has_ensemble = flags["zookeeper"] is not None or os.environ.get("SERVICED_SCHED_ZOOKEEPER")
    joined = None
    if flags["zookeeper"] is None and flags["root"] is None:
        if config or name or data_dir:
            joined = find_joined_host(config, name, data_dir)
        elif not (is_server_named or has_ensemble):
            joined = find_host_of_context()
    if joined and not is_server_named:
        return _scope_of_joined_host(joined, str(config or read_data_dir(joined)), token_path)
    if joined:
        token_path = token_path or token_file_in_environment()
        host = _read_local_host(joined, str(config or read_data_dir(joined)))
        token_file = _read_token_file(token_path) if token_path else None
    elif config or name or data_dir or has_ensemble:
        agent_flags = {**flags, "token_file": str(token_path) if token_path else None}
        agent_flags |= {"name": name, "data_dir": data_dir}
        sources = SettingSources(agent_flags, config)
        host = _read_local_host(sources, str(config or "the flags and the environment"))
        token_file = sources.parse_path("token_file", _read_token_file)
    elif flags["root"] is not None:
        raise BadInput("--root is a place in ZooKeeper; pass --zookeeper or --config with it")
    else:
        token_path = token_path or token_file_in_environment()
        host, token_file = None, _read_token_file(token_path) if token_path else None
    token = token_file.token if token_file else token_in_environment()
    if ca_file := host.settings.ca_file if host else check_ca_file(flags["ca_file"]):
        client_context(ca_file)  # This call only validates the file.
    if host and not is_server_named:
        return CheckScope(host, local_agent_url(host), True, token_file, token, ca_file)
    found = find_destination(server, token, ca_file, context)
    # A context or `up` may supply the token, but not in place of a file that is unreadable.
    token = token if token_file else found.token
    # If no agent answers, the checks say why.
    with Client(found, timeout=_CHOICE_TIMEOUT) as client, suppress(SchedulerError):
        client.find_server()
    context_ca = ca if isinstance(ca := client.destination.ca, str) else ""
    return CheckScope(host, client.server, False, token_file, token, ca_file, context_ca)


def ask_agent(destination: Destination, timeout: float) -> AgentAnswer:
    try:
        with Client(destination, timeout=timeout) as client:
            status = {**client.status(), "hosts": client.hosts()}
            facts = msgspec.convert(status, ClusterFacts)
            return AgentAnswer("answered", facts=facts, token_name=client.whoami()["name"])
    except Denied:
        return AgentAnswer("denied")
    except HandshakeFailed as error:
        return AgentAnswer("tls", error.problem, fix=error.fix)
    except (KeyError, TypeError, msgspec.ValidationError):
        return AgentAnswer("not-an-agent")
    except SchedulerError as error:
        match error.__cause__:
            case None:  # The agent itself sent this error.
                return AgentAnswer("no-store", str(error))
            case httpx.ConnectError() as cause:
                return AgentAnswer("absent", str(cause))
            case httpx.TimeoutException():
                return AgentAnswer("silent")
        return AgentAnswer("not-an-agent")


def ask_store(address: EnsembleAddress, timeout: float) -> StoreAnswer:
    try:
        with connection_to(address, timeout) as connection:
            audit, unwritable = (
                audit_acls(connection, address),
                unwritable_path(connection, address),
            )
        cache, records = read_store(address, timeout)
    except StoreDenied as error:
        return StoreAnswer(problem=error.problem, fix=error.fix)
    except StoreUnavailable as error:
        return StoreAnswer(problem=str(error))
    corrupt = dict(cache.corrupt)
    cluster = _decode_record(records, layout.CLUSTER, Cluster, corrupt)
    token = _decode_record(records, layout.ADMIN_TOKEN, Token, corrupt)
    facts = ClusterFacts(
        cluster=cluster.id if cluster else None,
        leader=cache.leader.name if cache.leader else None,
        store=f"ZooKeeper at {address}",
        agents=[AgentFacts(name, a.roles, a.url, a.version) for name, a in cache.agents.items()],
        corrupt=corrupt,
        hosts=[_host_facts(cache.snapshot, host) for host in cache.snapshot.hosts.values()],
        format=cluster.format if cluster else None,
        to_upgrade=tuple(hosts_to_upgrade(cache.snapshot, cache.agents)),
    )
    exists = layout.CLUSTER in records
    return StoreAnswer("", unwritable, cluster, token, facts if exists else None, audit, "", cache)


def _may_exist(path: Path) -> bool:
    """Returns True also for a file that this user cannot see, so that it is reported."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _scope_of_joined_host(
    sources: SettingSources, origin: str, token_path: Path | None
) -> CheckScope:
    """A scheduler has a token of its own. A worker asks about the cluster only if given one."""
    host, folder = _read_local_host(sources, origin), sources.identity
    assert folder
    if "scheduler" in host.settings.roles:
        own = _read_token_file(token_path or folder.token_file)
        return CheckScope(host, local_agent_url(host), True, own, own.token, folder.ca_file)
    token_path = token_path or token_file_in_environment()
    given = _read_token_file(token_path) if token_path else None
    token = given.token if given else token_in_environment()
    scope = CheckScope(host, None, False, given, token, folder.ca_file)
    if token and (urls := folder.enrolment().schedulers):
        client = Client(Destination(urls, token, folder.ca_file), timeout=_CHOICE_TIMEOUT)
        with client, suppress(SchedulerError):  # The checks say why no scheduler answers.
            client.find_server()
            return scope._replace(server=client.server)
    return scope


def _read_local_host(sources: SettingSources, origin: str) -> LocalHost:
    ensemble = member = None
    if uses_own_ensemble(identity := sources.identity):
        ensemble = EnsembleAddress.parse(*read_ensemble(sources), read_zookeeper_security(sources))
    elif identity and identity.enrolment().manages_zookeeper:
        member = (folder := MemberFolder(identity)).load()
        ensemble = EnsembleAddress(member.servers, MANAGED_ROOT, folder.credentials.security)
    listen = read_listen_address(sources)
    specific = None if listen[0] in _LOOPBACK_OF_WILDCARD else listen[0]
    settings = read_config_without_tokens(sources, specific, listen[1])
    read_logging(sources)  # This call only validates the settings, as the agent would.
    metrics_token_file = sources.parse_path("metrics_token_file", _read_token_file)
    network = read_network(sources, settings)
    exposure = partial(check_agent_exposure, sources)
    return LocalHost(
        origin, settings, ensemble, listen, metrics_token_file, network, member, exposure
    )


def local_agent_url(host: LocalHost) -> str | None:
    address, port = host.listen
    if not port:
        return None
    has_identity = host.settings.identity is not None
    if host.settings.key_pair and not has_identity:  # Its certificate must list this name.
        return host.settings.url
    return url_of(_LOOPBACK_OF_WILDCARD.get(address, address), port, tls=has_identity)


def _read_token_file(path: Path) -> TokenFile:
    try:
        return TokenFile(path, token=read_token(path), mode=path.stat().st_mode)
    except BadInput as error:
        denied = isinstance(error.__context__, PermissionError)
        return TokenFile(path, problem=str(error), denied=denied)


def _host_facts(snapshot: Snapshot, host: Host) -> HostFacts:
    report = snapshot.reports.get(host.name)
    return HostFacts(
        host.name,
        host.state,
        host.faults,
        host.cordon is not None,
        host.runtimes,
        snapshot.network_kind(host),
        report.network.taken_ports if report and report.network else (),
        host.pressure if host.reachable else {},
    )


def _decode_record(
    records: dict[str, bytes], key: str, kind: type[T], corrupt: dict[str, str]
) -> T | None:
    try:
        return layout.decode(records[key], kind) if key in records else None
    except layout.CorruptRecord as error:
        corrupt[key] = str(error)
        return None
