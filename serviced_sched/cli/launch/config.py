"""An agent's `device` setting, which has the keys of a host's `devices` in a definition file.

An agent's certificates and passwords. Each file is tried at once, to fail early.

An agent's settings, from flags, the environment and a YAML file, in that order.

An agent's DNS: whether it answers, where, and whom it asks about other names.

Whether an agent joins the cluster network, and how.

How an agent's settings lead to ZooKeeper, for agents and for commands that go there directly.
"""

import ipaddress
import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

from msgspec import structs

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.dns.resolver import Lookups, address_of
from serviced_sched.agent.dns.server import NameServer
from serviced_sched.agent.dns.transport import PORT, Address, Sockets, bind, system_resolvers
from serviced_sched.agent.network.control import take_down
from serviced_sched.agent.network.protocol import Folder
from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.cli.launch.process import (
    LogFormat,
    LogLevel,
    listen_on,
    specific_host,
    split_address,
    url_of,
)
from serviced_sched.cli.options import parsed
from serviced_sched.client.config import (
    DEFAULT_LISTEN,
    read_text,
    read_token,
    token_in_environment,
    xdg_folder,
)
from serviced_sched.formats.native.devices import DeviceEntry, devices_of
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.source import Source
from serviced_sched.formats.native.values import parse_flag, parse_whole
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model.cluster import Role
from serviced_sched.model.devices import Device
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.limits import RECORD_SIZE, record_size
from serviced_sched.model.names import DEFAULT_POOL, check_host_name, check_name
from serviced_sched.model.network_paths import LEAST_MTU
from serviced_sched.model.network_view import DEFAULT_PORT, NetworkSettings
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import parse_cpu, parse_duration, parse_size
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.keyring import parse_keys
from serviced_sched.security.tls import KeyPair, client_context, server_context
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.liveness import steady_time
from serviced_sched.store.zookeeper.config import EnsembleAddress, Security
from serviced_sched.store.zookeeper.store import ZooKeeperStore

_BETWEEN_KEYS = re.compile(r",(?=\s*[\w-]+\s*=)")  # a comma may be part of a model


def as_device_text(item: object) -> object:
    """A map from the settings file as the flag would give it. Anything else is left as it is."""
    if isinstance(item, dict) and all(isinstance(value, str | None) for value in item.values()):
        return ",".join(f"{key}={value}" for key, value in item.items() if value is not None)
    return item


def parse_devices(texts: list[str]) -> tuple[Device, ...]:
    return devices_of(tuple(DeviceEntry.read(Source(_keys(text)), Context()) for text in texts))


def _keys(text: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for pair in _BETWEEN_KEYS.split(text):
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise ValueError(f"{text!r} is not a device; write it like kind=gpu,model=T4,count=2")
        if keys.setdefault(key, value) != value:
            raise ValueError(f"{key} is given two values; give each device apart")
    return keys


if TYPE_CHECKING:
    pass

# Workers can read the hash of the schedulers' password, and it has no salt.
_LEAST_PASSWORD_LENGTH = 24


def api_pair_of(sources: "Sources") -> KeyPair | None:
    return _pair_of(sources, "tls")


def ca_file_of(sources: "Sources", name: str = "ca_file") -> Path | None:
    def checked(path: Path) -> Path:
        client_context(path)
        return path

    return sources.path(name, checked)


def security_of(sources: "Sources") -> Security:
    security = Security(
        ca_file_of(sources, "zookeeper_ca_file"),
        _pair_of(sources, "zookeeper"),
        _passwords_of(sources, "scheduler"),
        _passwords_of(sources, "worker"),
    )
    if security.key_pair and not security.ca_file:
        raise BadInput("zookeeper-cert-file is for TLS; set zookeeper-ca-file, which turns that on")
    if security.scheduler_passwords and not security.worker_passwords:
        raise BadInput(
            "a scheduler also needs the workers' password, to admit them; "
            "set zookeeper-worker-password-file"
        )
    if set(security.scheduler_passwords) & set(security.worker_passwords):
        raise BadInput(
            "the workers' password to ZooKeeper is also the schedulers'; "
            "make another with `openssl rand -hex 24`"
        )
    return security


def check_roles(security: Security, roles: tuple[Role, ...]) -> None:
    if security.user == "worker" and "scheduler" in roles:
        raise BadInput(
            "a scheduler cannot work with the workers' password alone; "
            "set zookeeper-scheduler-password-file, or run with --role worker"
        )


def _pair_of(sources: "Sources", prefix: str) -> KeyPair | None:
    certificate, key = (sources.path(f"{prefix}_{part}_file", Path) for part in ("cert", "key"))
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise BadInput(f"{prefix}-cert-file and {prefix}-key-file go together; set both")
    server_context(pair := KeyPair(certificate, key))
    return pair


def _passwords_of(sources: "Sources", user: Role) -> tuple[str, ...]:
    name = f"zookeeper_{user}_password"
    if found := sources.path(f"{name}_file", lambda path: _passwords(read_text(path), str(path))):
        return found
    text = os.environ.get(variable := f"SERVICED_SCHED_{name.upper()}")
    return _passwords(text, variable) if text else ()


def _passwords(text: str, where: str) -> tuple[str, ...]:
    """One on each line, or with spaces between. No message quotes one."""
    found = tuple(text.split())
    if not found or not all(
        len(each) >= _LEAST_PASSWORD_LENGTH and each.isascii() and each.isprintable()
        for each in found
    ):
        raise BadInput(
            f"{where}: a password is a line of at least {_LEAST_PASSWORD_LENGTH} random letters "
            "and digits; make one with `openssl rand -hex 24`"
        )
    return found


T = TypeVar("T")

_LISTS = ("role", "runtime", "label", "device", "zookeeper", "dns_upstream")
_PLURALS = {"devices": "device", "labels": "label", "roles": "role", "runtimes": "runtime"}
# Never flags, which every user of the machine can read.
_SECRETS = ("token", "secret_key", "zookeeper_scheduler_password", "zookeeper_worker_password")
_MIN_SESSION_TIMEOUT = 1.0
# With passwords, workers can say that they have lost their cluster only once a scheduler has made
# the root. They try once a second.
_CREATION_DELAY = 3.0
_KEY_VARIABLE = "SERVICED_SCHED_SECRET_KEY"


class _Given(NamedTuple):
    where: str
    texts: list[str]
    folder: Path | None = None  # of the file that gave it, if one did


class Sources:
    """Each setting as the texts that were given for it, and where they were given."""

    def __init__(
        self, flags: Mapping[str, str | bool | Sequence[str] | None], config: Path | None
    ) -> None:
        self._given = _from_file(config, list(flags)) if config else {}
        # A variable that holds the secret itself outranks any file but a flag's.
        outranked = {f"{s}_file" for s in _SECRETS if os.environ.get(f"SERVICED_SCHED_{s.upper()}")}
        for name, value in flags.items():
            variable = f"SERVICED_SCHED_{name.upper()}"
            if texts := [str(value)] if isinstance(value, str | bool) else value:
                items = [item for text in texts for item in _items(name, text)]
                self._given[name] = _Given(f"--{name.replace('_', '-')}", items)
            elif name in outranked:
                self._given.pop(name, None)
            elif text := os.environ.get(variable):
                self._given[name] = _Given(variable, _items(name, text))

    def one(self, name: str, parse: Callable[[str], T]) -> T | None:
        return self.together(name, lambda texts: parse(texts[0]))

    def each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        return self.together(name, lambda texts: [parse(text) for text in texts]) or []

    def path(self, name: str, use: Callable[[Path], T]) -> T | None:
        return self.one(name, lambda text: use(_path(text, self._given[name].folder)))

    def together(self, name: str, parse: Callable[[list[str]], T]) -> T | None:
        if not (given := self._given.get(name)):
            return None
        texts = [text.strip() for text in given.texts]
        try:
            if not all(texts):
                raise ValueError("it has an empty value; give one, or leave the setting out")
            return parse(texts)
        except (ValueError, BadInput) as error:
            raise BadInput(f"{given.where}: {error}") from None


def ensemble_of(sources: Sources, default_root: str) -> tuple[str, str]:
    """ZooKeeper's connection string, and the root."""

    def checked(hosts: str, root: str) -> tuple[str, str]:
        EnsembleAddress.parse(hosts, root)
        return hosts, root

    found = sources.together("zookeeper", lambda texts: checked(",".join(texts), default_root))
    if not found:
        raise BadInput(
            "name the ensemble with --zookeeper, or as `zookeeper` in the config file; "
            "for one machine, `up` needs none"
        )
    return sources.one("root", lambda root: checked(found[0], root)) or found


def name_of(sources: Sources) -> str:
    return sources.one("name", check_host_name) or _machine_name()


def data_dir_of(sources: Sources) -> Path:
    return sources.path("data_dir", Path) or xdg_folder("XDG_DATA_HOME") / "agent"


def listener_of(sources: Sources) -> socket.socket:
    return sources.one("listen", listen_on) or parsed("listen", listen_on, DEFAULT_LISTEN)


def logging_of(sources: Sources) -> tuple[LogLevel, LogFormat]:
    level: LogLevel = sources.one("log_level", one_of(LogLevel)) or "info"
    form: LogFormat = sources.one("log_format", one_of(LogFormat)) or "text"
    return level, form


def listen_address_of(sources: Sources) -> tuple[str, int]:
    """What `listener_of` would bind."""
    return sources.one("listen", _host_and_port) or _host_and_port(DEFAULT_LISTEN)


def settings_of(sources: Sources, listener: socket.socket) -> AgentConfig:
    settings = tokenless_settings_of(sources, specific_host(listener), listener.getsockname()[1])
    RECORD_SIZE.check(record_size(settings.measure_host()), "this host's record")
    return replace(
        settings,
        token=_token(sources, required="scheduler" in settings.roles),
        metrics_token=sources.path("metrics_token_file", read_token) or "",
        secret_keys=sources.path("secret_key_file", read_keys) or keys_in_environment(),
    )


def read_keys(path: Path) -> tuple[str, ...]:
    return parse_keys(read_text(path), str(path))


def keys_in_environment() -> tuple[str, ...]:
    text = os.environ.get(_KEY_VARIABLE)
    return parse_keys(text, _KEY_VARIABLE) if text else ()


def tokenless_settings_of(
    sources: Sources, listen_host: str | None, listen_port: int
) -> AgentConfig:
    """Opens no socket and reads no token, so it also serves beside a running agent."""
    roles: list[Role] = sources.each("role", one_of(Role)) or ["scheduler", "worker"]
    runtimes: list[RuntimeName] = sources.each("runtime", one_of(RuntimeName)) or ["docker"]
    host, port = sources.one("advertise", _advertised) or ("", None)
    own_host = host or listen_host or socket.gethostname()
    key_pair, security = api_pair_of(sources), security_of(sources)
    check_roles(security, tuple(roles))
    return AgentConfig(
        name=name_of(sources),
        data_dir=data_dir_of(sources),
        roles=tuple(sorted(set(roles))),
        session_timeout=sources.one("session_timeout", _session_timeout) or 10.0,
        leaves_cluster=sources.one("leave_cluster", _cluster_id) or "",
        creation_delay=_CREATION_DELAY if security.user == "scheduler" else 0.0,
        key_pair=key_pair,
        ca_file=ca_file_of(sources),
        stores_commands=security.user != "worker",
        url=url_of(own_host, port or listen_port, tls=key_pair is not None),
        address=own_host,
        publish_address=sources.one("publish", lambda ip: str(ipaddress.ip_address(ip))) or "",
        runtimes=tuple(sorted(set(runtimes))),
        pool=sources.one("pool", check_name) or DEFAULT_POOL,
        labels=sources.together("label", _labels) or {},
        devices=sources.together("device", parse_devices) or (),
        burst=sources.one("burst", parse_flag) or False,
        cpu=sources.one("cores", parse_cpu),
        memory=sources.one("memory", parse_size),
        reserve_cpu=sources.one("reserve_cpu", parse_cpu),
        reserve_memory=sources.one("reserve_memory", parse_size),
    )


def _from_file(path: Path, names: Sequence[str]) -> dict[str, _Given]:
    source = parse_yaml(read_text(path), str(path), if_empty={})
    document = source.tree
    if not isinstance(document, dict):
        raise BadInput(f"{path}: write one setting on each line, like `pool: default`")
    given = {}
    for key, value in document.items():
        name, where = _PLURALS.get(key, str(key)).replace("-", "_"), source.where((key,))
        if name not in names:
            hint = did_you_mean(name, names) or "; `serviced-sched agent --help` lists them"
            raise BadInput(f"{where}: no such setting{hint}")
        if name in given:
            raise BadInput(f"{where}: this setting is given twice; keep one")
        if texts := _texts(name, value, where):
            given[name] = _Given(where, texts, path.parent)
    return given


def _texts(name: str, value: object, where: str) -> list[str]:
    if isinstance(value, str):
        return _items(name, value)
    if name == "label" and isinstance(value, dict):
        value = [f"{k}={v or ''}" if isinstance(v, str | None) else v for k, v in value.items()]
    if name == "device" and value is not None:
        value = [as_device_text(item) for item in (value if isinstance(value, list) else [value])]
    if value is None:
        return []
    if name in _LISTS and isinstance(value, list) and all(isinstance(v, str) for v in value):
        return value
    raise BadInput(f"{where}: give it {'plain values' if name in _LISTS else 'one plain value'}")


def _items(name: str, text: str) -> list[str]:
    items = text.split(";" if name == "device" else ",") if name in _LISTS else [text]
    # A comma may be part of a label's value.
    return items if name != "label" or all("=" in item for item in items) else [text]


def one_of(literal: Any) -> Callable[[str], Any]:
    def parse(text: str) -> str:
        if text.lower() not in get_args(literal):
            raise ValueError(f"{text!r} is not one of {', '.join(get_args(literal))}")
        return text.lower()

    return parse


def _labels(texts: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        key, equals, value = map(str.strip, text.partition("="))
        if not key or not equals or not text.isprintable():
            raise ValueError(f"{text!r} is not a label; write it like zone=a")
        if labels.setdefault(key, value) != value:
            raise ValueError(f"{key} is given two values; keep one")
    return labels


def _host_and_port(text: str) -> tuple[str, int]:
    host, port = split_address(text)
    if port is None:
        raise ValueError(f"{text!r} has no port; write it like {DEFAULT_LISTEN}")
    return host, port


def _advertised(text: str) -> tuple[str, int | None]:
    host, port = split_address(text)
    if host in ("0.0.0.0", "::") or port == 0:
        raise ValueError(f"nothing can be reached at {text}; give this host's own name or address")
    return host, port


def _path(text: str, folder: Path | None) -> Path:
    if "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    # Unlike Path's, this leaves an unknown user's name as it is.
    return Path(folder or "", os.path.expanduser(text)).absolute()  # noqa: PTH111


def _cluster_id(text: str) -> str:
    if not text.isalnum():
        raise ValueError(f"{text!r} is not a cluster's id; give the one that the agent's log names")
    return text


def _session_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < _MIN_SESSION_TIMEOUT:
        raise ValueError(f"it must be at least {_MIN_SESSION_TIMEOUT:g}s")
    return seconds


def _machine_name() -> str:
    try:
        return check_host_name(socket.gethostname())
    except ValueError as error:
        raise BadInput(f"this machine's name will not do, so pass --name: {error}") from None


def _token(sources: Sources, required: bool) -> str:
    token = sources.path("token_file", read_token) or token_in_environment()
    if required and not token:
        raise BadInput(
            "a scheduler needs the administrator's token: set SERVICED_SCHED_TOKEN or pass "
            "--token-file (`openssl rand -hex 24` makes one), or run with --role worker"
        )
    return token


def answer_dns(agent: Agent, sources: Sources) -> None:
    """It answers until the process ends."""
    upstream = upstream_of(sources)
    for_containers = (
        sources.one("dns", parse_flag) is not False and "worker" in agent.settings.roles
    )
    outside = sources.one("dns_listen", _bound)
    if not (for_containers or outside):
        return
    lookups = Lookups(agent.store, lambda: agent.membership.joined, steady_time)
    server = NameServer(lookups, upstream)
    if outside:
        server.listen(outside)
    if for_containers:
        agent.names = server
    if agent.network:  # its daemon passes on the questions about published ports
        sockets = bind("127.0.0.1", 0)
        agent.network.agent_dns_port = sockets.streams.getsockname()[1]
        NameServer(lookups, ()).listen(sockets)


def upstream_of(sources: Sources) -> list[Address]:
    return sources.each("dns_upstream", _address) or system_resolvers()[0]


def _address(text: str) -> Address:
    host, port = split_address(text)
    return str(ip_address(host)), port or PORT


def _bound(text: str) -> Sockets:
    try:
        return bind(*_address(text))
    except OSError as error:
        raise ValueError(f"cannot listen on {text}: {error.strerror}") from None


_Choice = Literal["wireguard", "vxlan", "local"]
_ZOOKEEPER_PORT = 2181
_LAST_PORT = 65533  # two more follow it
_GREATEST_MTU = 65000


def network_of(sources: Sources, settings: AgentConfig) -> NetworkSettings | None:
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
    for server in EnsembleAddress.parse(ensemble, "/").servers:
        host, port = split_address(server)
        if (address := address_of(host)) and (address == own or is_loopback(address)):
            ports.add(port or _ZOOKEEPER_PORT)
    return structs.replace(network, control_ports=tuple(sorted(ports)))


def leave_unused_network(settings: AgentConfig) -> None:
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


log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


def open_zookeeper(sources: Sources, session_timeout: float) -> ZooKeeperStore:
    """With whatever TLS and credentials the settings hold. It connects in the background."""
    hosts, root = ensemble_of(sources, DEFAULT_ROOT)
    return ZooKeeperStore(hosts, root, session_timeout, security_of(sources))


def guard(store: ZooKeeperStore, security: Security, stopping: threading.Event) -> None:
    """What an agent does about its passwords when it starts."""
    if security.user and not security.ca_file:
        log.warning("the password to ZooKeeper travels in clear; set zookeeper-ca-file for TLS")
    if security.user == "scheduler":  # apart, so that a large tree does not hold up the election
        threading.Thread(target=_protect, args=(store, stopping), daemon=True).start()


def _protect(store: ZooKeeperStore, stopping: threading.Event) -> None:
    pause = _FIRST_PAUSE
    while not stopping.wait(pause):
        try:
            repaired = store.protect()
        except StoreUnavailable:  # the store logs why
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            log.info("checked the ACLs in ZooKeeper, and changed %d", repaired)
            return
