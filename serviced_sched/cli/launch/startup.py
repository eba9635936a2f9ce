"""The steps of starting an agent that change the host: DNS, the cluster network and ACLs."""

import logging
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import structs

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.dns.resolver import RecordCache, resolve_host
from serviced_sched.agent.dns.server import NameServer
from serviced_sched.agent.dns.transport import Sockets, bind
from serviced_sched.agent.network.daemon_manager import tear_down
from serviced_sched.agent.network.protocol import DaemonFolder
from serviced_sched.cli.launch.config import SettingSources
from serviced_sched.cli.launch.network_config import parse_dns_address, read_dns_upstreams
from serviced_sched.cli.launch.process import (
    split_address,
)
from serviced_sched.formats.native.values import parse_flag
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.liveness import steady_time
from serviced_sched.store.zookeeper.config import EnsembleAddress, Security
from serviced_sched.store.zookeeper.store import ZooKeeperStore

if TYPE_CHECKING:  # `network remove` uses this module too, and needs no scheduler.
    from serviced_sched.agent.agent import Agent

_ZOOKEEPER_PORT = 2181


log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


def start_dns(agent: "Agent", sources: SettingSources) -> None:
    """Starts the agent's DNS servers, which answer until the process ends."""
    upstream = read_dns_upstreams(sources)
    for_containers = (
        sources.parse_one("dns", parse_flag) is not False and "worker" in agent.config.roles
    )
    outside = sources.parse_one("dns_listen", _bind_dns)
    if not (for_containers or outside):
        return
    lookups = RecordCache(agent.store, lambda: agent.membership.joined, steady_time)
    server = NameServer(lookups, upstream)
    if outside:
        server.listen(outside)
    if for_containers:
        agent.names = server
    if agent.network:  # The network daemon forwards queries about published ports to this server.
        sockets = bind("127.0.0.1", 0)
        agent.network.agent_dns_port = sockets.streams.getsockname()[1]
        NameServer(lookups, ()).listen(sockets)


def with_control_ports(
    network: NetworkSettings, own_ports: Iterable[int], ensemble: str
) -> NetworkSettings:
    """Adds these ports to the settings, and that of an external ensemble's member on this host."""
    own, ports = resolve_host(network.address), set(own_ports)
    for server in EnsembleAddress.parse(ensemble, "/").servers if ensemble else ():
        host, port = split_address(server)
        if (address := resolve_host(host)) and (address == own or is_loopback(address)):
            ports.add(port or _ZOOKEEPER_PORT)
    return structs.replace(network, control_ports=tuple(sorted(ports)))


def leave_unused_network(settings: AgentConfig) -> None:
    """Removes the cluster network from a host whose agent had it and now starts without it."""
    if settings.network:
        return
    folder = DaemonFolder.of_agent(settings.data_dir, settings.name)
    if users := describe_network_users(folder):
        raise BadInput(
            f"{users}; start the agent as before, run `drain {settings.name}`, and then change "
            "the setting; or cut them off with `serviced-sched network remove --force`"
        )
    leave_network(folder)


def describe_network_users(folder: DaemonFolder) -> str:
    """Returns a message if containers still use the network, and otherwise an empty string."""
    if not (containers := folder.saved_view().containers):
        return ""
    return (
        f"this host has containers on the cluster network, such as {containers[0].service}/"
        f"{containers[0].index}, which would lose it"
    )


def leave_network(folder: DaemonFolder) -> None:
    try:
        tear_down(folder)
    except (RuntimeFailure, OSError) as error:
        raise BadInput(
            f"cannot leave the cluster network: {error}; "
            "run `serviced-sched network remove` as root"
        ) from error


def secure_zookeeper(store: ZooKeeperStore, security: Security, stopping: threading.Event) -> None:
    """Repairs the ACLs, on a scheduler that has passwords."""
    # A thread does this, so that a large tree does not delay the election.
    if security.user == "scheduler":
        threading.Thread(target=_repair_acls, args=(store, stopping), daemon=True).start()


def _bind_dns(text: str) -> Sockets:
    try:
        return bind(*parse_dns_address(text))
    except OSError as error:
        raise ValueError(f"cannot listen on {text}: {error.strerror}") from None


def _repair_acls(store: ZooKeeperStore, stopping: threading.Event) -> None:
    pause = _FIRST_PAUSE
    while not stopping.wait(pause):
        try:
            repaired = store.protect()
        except StoreUnavailable:  # The store logs the cause.
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            log.info("checked the ACLs in ZooKeeper, and changed %d", repaired)
            return
