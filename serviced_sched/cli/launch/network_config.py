"""Reads an agent's DNS and network settings.

This is separate from `config.py` so that `backup` and `init` do not import the DNS library.
"""

from ipaddress import ip_address
from typing import Literal

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.dns.transport import PORT, Address, system_resolvers
from serviced_sched.cli.launch.config import SettingSources, one_of
from serviced_sched.cli.launch.process import (
    split_address,
)
from serviced_sched.formats.native.values import parse_flag, parse_whole
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network_paths import MIN_MTU
from serviced_sched.model.network_view import DEFAULT_PORT, NetworkSettings

_NetworkChoice = Literal["wireguard", "vxlan", "local"]
_MAX_NETWORK_PORT = 65533  # The network also uses the next two ports.
_MAX_MTU = 65000


def read_dns_upstreams(sources: SettingSources) -> list[Address]:
    return sources.parse_each("dns_upstream", parse_dns_address) or system_resolvers()[0]


def parse_dns_address(text: str) -> Address:
    host, port = split_address(text)
    return str(ip_address(host)), port or PORT


def read_network(sources: SettingSources, settings: AgentConfig) -> NetworkSettings | None:
    """Returns None if the agent runs no containers, or puts them on local bridges."""
    choice: _NetworkChoice | None = sources.parse_one("network", one_of(_NetworkChoice))
    port = sources.parse_one("network_port", lambda text: parse_whole(text, 1, _MAX_NETWORK_PORT))
    mtu = sources.parse_one("network_mtu", lambda text: parse_whole(text, MIN_MTU, _MAX_MTU))
    answers_dns = sources.parse_one("dns", parse_flag) is not False
    sidecar = sources.parse_one("network_sidecar", parse_flag) or False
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
        tuple(read_dns_upstreams(sources)),
        sidecar,
    )
