"""An agent's settings, from flags, the environment and a YAML file, in that order."""

import ipaddress
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from serviced_sched.agent.keyring import parse_keys
from serviced_sched.agent.settings import Settings
from serviced_sched.cli.launching.device_settings import as_device_text, parse_devices
from serviced_sched.cli.launching.log_output import LogFormat, LogLevel
from serviced_sched.cli.launching.security_settings import (
    api_pair_of,
    ca_file_of,
    check_roles,
    security_of,
)
from serviced_sched.cli.launching.serving import listen_on, specific_host, split_address, url_of
from serviced_sched.cli.options import parsed
from serviced_sched.client.locating import DEFAULT_LISTEN, token_in_environment, xdg_folder
from serviced_sched.client.small_files import read_text, read_token
from serviced_sched.formats.native.values import parse_flag
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.limits import RECORD_SIZE, record_size
from serviced_sched.model.membership import Role
from serviced_sched.model.names import DEFAULT_POOL, check_host_name, check_name
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import parse_cpu, parse_duration, parse_size
from serviced_sched.store.zookeeper.address import Address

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
        Address.parse(hosts, root)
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


def settings_of(sources: Sources, listener: socket.socket) -> Settings:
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


def tokenless_settings_of(sources: Sources, listen_host: str | None, listen_port: int) -> Settings:
    """Opens no socket and reads no token, so it also serves beside a running agent."""
    roles: list[Role] = sources.each("role", one_of(Role)) or ["scheduler", "worker"]
    runtimes: list[RuntimeName] = sources.each("runtime", one_of(RuntimeName)) or ["docker"]
    host, port = sources.one("advertise", _advertised) or ("", None)
    own_host = host or listen_host or socket.gethostname()
    key_pair, security = api_pair_of(sources), security_of(sources)
    check_roles(security, tuple(roles))
    return Settings(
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
