"""Whether an agent joins the cluster network, and how."""

from typing import Literal

from msgspec.structs import replace

from serviced_sched.agent.names.lookups import address_of
from serviced_sched.agent.network.control import take_down
from serviced_sched.agent.network.protocol import Folder
from serviced_sched.agent.settings import Settings
from serviced_sched.cli.launching.agent_settings import Sources, one_of
from serviced_sched.cli.launching.dns_settings import upstream_of
from serviced_sched.cli.launching.serving import split_address
from serviced_sched.formats.native.values import parse_flag, parse_whole
from serviced_sched.model.discovery import is_loopback
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network_paths import LEAST_MTU
from serviced_sched.model.network_view import DEFAULT_PORT, NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store.zookeeper.address import Address

_Choice = Literal["wireguard", "vxlan", "local"]
_ZOOKEEPER_PORT = 2181
_LAST_PORT = 65533  # two more follow it
_GREATEST_MTU = 65000


def network_of(sources: Sources, settings: Settings) -> NetworkSettings | None:
    """None for an agent whose containers go on local bridges, or that runs none."""
    choice: _Choice | None = sources.one("network", one_of(_Choice))
    port = sources.one("network_port", lambda text: parse_whole(text, 1, _LAST_PORT))
    mtu = sources.one("network_mtu", lambda text: parse_whole(text, LEAST_MTU, _GREATEST_MTU))
    answers_dns = sources.one("dns", parse_flag) is not False
    sidecar = sources.one("network_sidecar", parse_flag) or False
    if sidecar and choice == "local":
        raise BadInput("--network local has no daemon; remove --network-sidecar")
    if choice == "local" or "worker" not in settings.roles or "docker" not in settings.runtimes:
        return None
    # No other machine can reach an agent on loopback, and several such agents may share this one.
    if choice is None and (is_loopback(settings.address) or not answers_dns):
        return None
    if not answers_dns:
        raise BadInput(f"--network {choice} gives services their names by DNS; remove --no-dns")
    if choice == "vxlan" and ":" in settings.address:
        raise BadInput("--network vxlan needs IPv4; advertise such an address, or use wireguard")
    return NetworkSettings(
        choice or "wireguard",
        port or DEFAULT_PORT,
        mtu or 0,
        settings.address,
        settings.publish_address,
        tuple(upstream_of(sources)),
        sidecar,
    )


def with_control_ports(network: NetworkSettings, api_port: int, ensemble: str) -> NetworkSettings:
    own, ports = address_of(network.address), {api_port}
    for server in Address.parse(ensemble, "/").servers:
        host, port = split_address(server)
        if (address := address_of(host)) and (address == own or is_loopback(address)):
            ports.add(port or _ZOOKEEPER_PORT)
    return replace(network, control_ports=tuple(sorted(ports)))


def leave_unused_network(settings: Settings) -> None:
    """For an agent that had the cluster network, and now starts without it."""
    if settings.network:
        return
    folder = Folder.of_agent(settings.data_dir, settings.name)
    if users := users_of(folder):
        raise BadInput(
            f"{users}; start the agent as before, run `drain {settings.name}`, and then change "
            "the setting; or cut them off with `serviced-sched network remove --force`"
        )
    leave_network(folder)


def users_of(folder: Folder) -> str:
    """Says that containers depend on the network; empty if none does."""
    if not (containers := folder.saved_view().containers):
        return ""
    return (
        f"this host has containers on the cluster network, such as {containers[0].service}/"
        f"{containers[0].index}, which would lose it"
    )


def leave_network(folder: Folder) -> None:
    try:
        take_down(folder)
    except (RuntimeFailure, OSError) as error:
        raise BadInput(
            f"cannot leave the cluster network: {error}; "
            "run `serviced-sched network remove` as root"
        ) from error
