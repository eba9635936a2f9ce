"""What is to be examined: a host by its agent's settings, an agent's API, or both."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from serviced_sched.agent.settings import Settings
from serviced_sched.cli.commands.agent import DEFAULT_ROOT, agent
from serviced_sched.cli.connecting import authority_of
from serviced_sched.cli.launching import agent_settings
from serviced_sched.cli.launching.network_settings import network_of
from serviced_sched.cli.launching.security_settings import security_of
from serviced_sched.cli.launching.serving import url_of
from serviced_sched.client.locating import (
    locate,
    named_server,
    server_url,
    token_file_in_environment,
    token_in_environment,
)
from serviced_sched.client.small_files import read_token
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.tls import client_context
from serviced_sched.store.zookeeper.address import Address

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
    settings: Settings
    ensemble: Address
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
    ensemble = Address.parse(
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
