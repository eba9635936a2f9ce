"""What an agent, or the store itself, says of the cluster. Either may be all there is to ask."""

from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import httpx
import msgspec

from serviced_sched.client import Client, Denied, NotFound, SchedulerError
from serviced_sched.client.connection import HandshakeFailed
from serviced_sched.model.access import Token
from serviced_sched.model.host import Host
from serviced_sched.model.membership import Cluster
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.store import layout
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.zookeeper.address import Address
from serviced_sched.store.zookeeper.probe import (
    Audit,
    audit_acls,
    connection_to,
    read_store,
    unwritable_path,
)
from serviced_sched.store.zookeeper.security import StoreDenied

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
    mirror: Mirror | None = None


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


def ask_store(address: Address, timeout: float) -> StoreAnswer:
    try:
        with connection_to(address, timeout) as connection:
            audit, unwritable = (
                audit_acls(connection, address),
                unwritable_path(connection, address),
            )
        mirror, records = read_store(address, timeout)
    except StoreDenied as error:
        return StoreAnswer(problem=error.problem, fix=error.fix)
    except StoreUnavailable as error:
        return StoreAnswer(problem=str(error))
    corrupt = dict(mirror.corrupt)
    cluster = _decoded(records, layout.CLUSTER, Cluster, corrupt)
    token = _decoded(records, layout.ADMIN_TOKEN, Token, corrupt)
    facts = ClusterFacts(
        cluster=cluster.id if cluster else None,
        leader=mirror.leader.name if mirror.leader else None,
        store=f"ZooKeeper at {address}",
        agents=[AgentFacts(name, a.roles, a.url, a.version) for name, a in mirror.agents.items()],
        corrupt=corrupt,
        hosts=[_host_facts(mirror.snapshot, host) for host in mirror.snapshot.hosts.values()],
        format=cluster.format if cluster else None,
        to_upgrade=tuple(hosts_to_upgrade(mirror.snapshot, mirror.agents)),
    )
    exists = layout.CLUSTER in records
    return StoreAnswer("", unwritable, cluster, token, facts if exists else None, audit, "", mirror)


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
