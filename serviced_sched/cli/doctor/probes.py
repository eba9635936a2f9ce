"""What is to be examined: a host by its agent's settings, an agent's API, or both.

What an agent, or the store itself, says of the cluster. Either may be all there is to ask.
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import httpx
import msgspec

from serviced_sched.agent.config import AgentConfig
from serviced_sched.cli.commands.agent import agent
from serviced_sched.cli.launch import config as agent_settings
from serviced_sched.cli.launch.config import network_of, security_of
from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.cli.launch.process import url_of
from serviced_sched.cli.target import authority_of
from serviced_sched.client import Client, Denied, NotFound, SchedulerError
from serviced_sched.client.config import (
    locate,
    named_server,
    read_token,
    server_url,
    token_file_in_environment,
    token_in_environment,
)
from serviced_sched.client.connection import HandshakeFailed
from serviced_sched.model.access import Token
from serviced_sched.model.cluster import Cluster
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

AGENT_SETTINGS = [n for n in inspect.signature(agent).parameters if n not in ("context", "config")]
_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class TokenFile(NamedTuple):
    path: Path
    mode: int = 0
    token: str = ""
    problem: str = ""  # why it gave no token
    denied: bool = False


class ThisHost(NamedTuple):
    origin: str  # where its settings came from
    settings: AgentConfig
    ensemble: EnsembleAddress
    listen: tuple[str, int]
    metrics_token_file: TokenFile | None
    network: NetworkSettings | None = None


class Subject(NamedTuple):
    host: ThisHost | None
    server: str | None  # None if it is this host's own, on a port that is picked at each start
    server_is_own: bool
    token_file: TokenFile | None
    token: str
    ca_file: Path | None


def subject_of(
    config: Path | None,
    installed_config: Path,
    flags: Mapping[str, str | None],
    server: str | None,
    token_path: Path | None,
) -> Subject:
    """Raises BadInput for settings that an agent would refuse on any host."""
    names_server = named_server(server) is not None
    # A named server may be another cluster's, and must not be sent this host's token unasked.
    if not config and not names_server and _may_exist(installed_config):
        config = installed_config
    if config or flags["zookeeper"] is not None or os.environ.get("SERVICED_SCHED_ZOOKEEPER"):
        given = {**flags, "token_file": str(token_path) if token_path else None}
        sources = agent_settings.Sources(dict.fromkeys(AGENT_SETTINGS) | given, config)
        host = _this_host(sources, str(config or "the flags and the environment"))
        token_file = sources.path("token_file", _token_file)
    elif flags["root"] is not None:
        raise BadInput("--root is a place in ZooKeeper; pass --zookeeper or --config with it")
    else:
        token_path = token_path or token_file_in_environment()
        host, token_file = None, _token_file(token_path) if token_path else None
    token = token_file.token if token_file else token_in_environment()
    if ca_file := host.settings.ca_file if host else authority_of(flags["ca_file"]):
        client_context(ca_file)  # only to refuse a bad one
    if host and not names_server:
        return Subject(host, _own_url(host), True, token_file, token, ca_file)
    # A running `up` may supply the token, but not in place of a file that is unreadable.
    token = token if token_file else locate(server, token or None, ca_file).token
    return Subject(host, server_url(server, ca_file), False, token_file, token, ca_file)


def _may_exist(path: Path) -> bool:
    """A file that this user cannot see is to be complained of, not passed over."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _this_host(sources: agent_settings.Sources, origin: str) -> ThisHost:
    ensemble = EnsembleAddress.parse(
        *agent_settings.ensemble_of(sources, DEFAULT_ROOT), security_of(sources)
    )
    listen = agent_settings.listen_address_of(sources)
    specific = None if listen[0] in _LOOPBACK_OF_WILDCARD else listen[0]
    settings = agent_settings.tokenless_settings_of(sources, specific, listen[1])
    agent_settings.logging_of(sources)  # only to refuse what the agent would
    metrics_token_file = sources.path("metrics_token_file", _token_file)
    network = network_of(sources, settings)
    return ThisHost(origin, settings, ensemble, listen, metrics_token_file, network)


def _own_url(host: ThisHost) -> str | None:
    address, port = host.listen
    if not port:
        return None
    if host.settings.key_pair:  # others will hold its certificate against this name
        return host.settings.url
    return url_of(_LOOPBACK_OF_WILDCARD.get(address, address), port)


def _token_file(path: Path) -> TokenFile:
    try:
        return TokenFile(path, token=read_token(path), mode=path.stat().st_mode)
    except BadInput as error:
        denied = isinstance(error.__context__, PermissionError)
        return TokenFile(path, problem=str(error), denied=denied)


T = TypeVar("T")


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


class ClusterFacts(msgspec.Struct):
    """Named as in the API's status."""

    cluster: str | None
    leader: str | None
    store: str
    agents: list[AgentFacts]
    corrupt: dict[str, str]
    hosts: list[HostFacts]
    format: int | None = None  # an agent of version 0.1.0 does not say
    to_upgrade: tuple[str, ...] = ()


class AgentAnswer(NamedTuple):
    state: Literal["answered", "denied", "storeless", "absent", "silent", "stranger", "tls"]
    detail: str = ""
    facts: ClusterFacts | None = None
    token_name: str = ""
    fix: str = ""


class StoreAnswer(NamedTuple):
    problem: str = ""  # why it could not be read
    unwritable: str | None = None
    cluster: Cluster | None = None
    token: Token | None = None
    facts: ClusterFacts | None = None  # None before the first agent has made a cluster
    audit: Audit | None = None
    fix: str = ""  # for the problem, where it is known
    cache: StoreCache | None = None


def ask_agent(server: str, token: str, timeout: float, ca_file: Path | None) -> AgentAnswer:
    try:
        with Client(server, token, timeout=timeout, ca_file=ca_file) as client:
            status = client.status() | {"hosts": client.hosts()}
            facts = msgspec.convert(status, ClusterFacts)
            return AgentAnswer("answered", facts=facts, token_name=_token_name(client))
    except Denied:
        return AgentAnswer("denied")
    except HandshakeFailed as error:
        return AgentAnswer("tls", error.problem, fix=error.fix)
    except (TypeError, msgspec.ValidationError):
        return AgentAnswer("stranger")
    except SchedulerError as error:
        match error.__cause__:
            case None:  # the refusal is the agent's own
                return AgentAnswer("storeless", str(error))
            case httpx.ConnectError() as cause:
                return AgentAnswer("absent", str(cause))
            case httpx.TimeoutException():
                return AgentAnswer("silent")
        return AgentAnswer("stranger")


def _token_name(client: Client) -> str:
    try:
        return str(client.whoami()["name"])
    except (NotFound, KeyError):  # an older agent, which knows only the schedulers' token
        return ""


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
    cluster = _decoded(records, layout.CLUSTER, Cluster, corrupt)
    token = _decoded(records, layout.ADMIN_TOKEN, Token, corrupt)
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
    )


def _decoded(
    records: dict[str, bytes], key: str, kind: type[T], corrupt: dict[str, str]
) -> T | None:
    try:
        return layout.decode(records[key], kind) if key in records else None
    except layout.CorruptRecord as error:
        corrupt[key] = str(error)
        return None
