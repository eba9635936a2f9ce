"""Refuses to run open to the network, unless the user has asked for it with `--insecure`."""

import ipaddress
import socket
from collections.abc import Sequence

from serviced_sched.cli.launch.config import (
    SettingSources,
    read_api_key_pair,
    read_ensemble,
    read_listen_address,
    read_zookeeper_security,
    uses_own_ensemble,
)
from serviced_sched.cli.launch.process import url_of
from serviced_sched.formats.native.values import parse_flag
from serviced_sched.model.errors import BadInput
from serviced_sched.store.zookeeper.config import EnsembleAddress, split_server

_SECURE_SETUP = (
    "For a secure cluster, run `serviced-sched bootstrap` on the first host and "
    "`serviced-sched join` on the others, or set up TLS and ZooKeeper's passwords yourself"
)


def check_agent_exposure(sources: SettingSources) -> str:
    """Returns the warning to log, if there is one. Call `use_identity` first."""
    if not uses_own_ensemble(sources.identity):
        return ""
    ensemble = EnsembleAddress.parse(*read_ensemble(sources), read_zookeeper_security(sources))
    has_tls = sources.identity or read_api_key_pair(sources)
    api = [] if has_tls else find_open_api(*read_listen_address(sources))
    warning = require_opt_in([*api, *find_open_zookeeper(ensemble)], sources)
    if not warning and ensemble.security.user and not ensemble.security.ca_file:
        return "the password to ZooKeeper travels in clear text; set zookeeper-ca-file for TLS"
    return warning


def check_external_ensemble(sources: SettingSources) -> None:
    """Checks the ensemble of `bootstrap --zookeeper`, before anything is stored there."""
    ensemble = EnsembleAddress.parse(*read_ensemble(sources), read_zookeeper_security(sources))
    fix = "Give it TLS and passwords, or leave out --zookeeper to have one managed for you"
    require_opt_in(find_open_zookeeper(ensemble), sources, fix)


def check_up_exposure(listen: str, insecure: bool) -> str:
    """Checks `up`, which has no TLS. Returns the warning to print, if there is one."""
    sources = SettingSources({"listen": listen, "insecure": insecure or None}, None)
    fix = "Listen on loopback and use an SSH tunnel, or run `serviced-sched bootstrap` instead"
    return require_opt_in(find_open_api(*read_listen_address(sources)), sources, fix)


def require_opt_in(openings: Sequence[str], sources: SettingSources, fix: str = "") -> str:
    """Raises BadInput if something is open without `insecure`. Otherwise returns any warning."""
    insecure = is_insecure(sources)
    if not openings:
        return ""
    found = "; ".join(openings)
    if not insecure:
        raise BadInput(
            f"{found}. {fix or _SECURE_SETUP}. On a network that you trust, pass --insecure "
            "(or set SERVICED_SCHED_INSECURE=true)"
        )
    return f"running with --insecure: {found}"


def is_insecure(sources: SettingSources) -> bool:
    return sources.parse_one("insecure", parse_flag) or False


def find_open_api(host: str, port: int) -> list[str]:
    """Describes the risk of serving plain HTTP at an address, if there is one."""
    if stays_on_loopback(host):
        return []
    url = url_of(host or "0.0.0.0", port)
    return [f"the API at {url} is plain HTTP, so tokens and logs cross the network in clear text"]


def find_open_zookeeper(ensemble: EnsembleAddress) -> list[str]:
    """Describes the risk of using an ensemble, if there is one."""
    has_tls, has_passwords = bool(ensemble.security.ca_file), bool(ensemble.security.user)
    if has_tls and has_passwords:
        return []
    if all(stays_on_loopback(split_server(server)[0]) for server in ensemble.servers):
        return []
    if has_passwords:
        return [f"ZooKeeper at {ensemble} is used without TLS, so its password is in clear text"]
    missing = "passwords" if has_tls else "TLS and passwords"
    return [
        f"ZooKeeper at {ensemble} is used without {missing}, so anyone who reaches it can run "
        "anything on every worker"
    ]


def stays_on_loopback(host: str) -> bool:
    """Returns whether every address of a host is loopback. An unknown name may become anything."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else []
    except (OSError, UnicodeError):
        return False
    addresses = [ipaddress.ip_address(each[4][0]) for each in found]
    return bool(addresses) and all(
        (getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses
    )
