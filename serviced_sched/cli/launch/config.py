"""Reads an agent's settings. A flag overrides a variable, which overrides the YAML file.

`doctor`, `network`, `init`, `backup` and `restore` read the same settings. Each certificate and
password file is loaded at once, so that a bad one fails early.
"""

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import yaml

from serviced_sched.agent.config import AgentConfig
from serviced_sched.cli.launch.flags import DEFAULT_ROOT, SETTING_NAMES
from serviced_sched.cli.launch.process import (
    LogFormat,
    LogLevel,
    is_unspecified,
    listen_on,
    specific_host,
    split_address,
    url_of,
)
from serviced_sched.cli.options import parse_option
from serviced_sched.client.config import (
    DEFAULT_LISTEN,
    read_text,
    read_token,
    token_in_environment,
    xdg_folder,
)
from serviced_sched.formats.native.devices import DeviceEntry, build_devices
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.source import Source
from serviced_sched.formats.native.values import parse_flag
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model.cluster import Role
from serviced_sched.model.devices import Device
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.limits import RECORD_SIZE, record_size
from serviced_sched.model.logs import DEFAULT_KEPT_BYTES, MIN_KEPT_BYTES
from serviced_sched.model.named_resources import parse_resources
from serviced_sched.model.names import DEFAULT_POOL, check_host_name, check_name
from serviced_sched.model.pressure import Thresholds
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import parse_cpu, parse_duration, parse_size
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import parse_keys
from serviced_sched.security.tls import KeyPair, client_context, server_context
from serviced_sched.store.zookeeper.config import EnsembleAddress, Security
from serviced_sched.store.zookeeper.store import ZooKeeperStore

_BETWEEN_KEYS = re.compile(r",(?=\s*[\w-]+\s*=)")  # A model's name may contain a comma.
_ISSUED_TOKEN = re.compile(r".+\.[0-9a-f]{48}")

# Workers can read the hash of the schedulers' password, and it has no salt.
_MIN_PASSWORD_LENGTH = 24


T = TypeVar("T")

_LIST_SETTINGS = ("role", "runtime", "label", "device", "resource", "zookeeper", "dns_upstream")
_PLURALS = {
    "devices": "device",
    "labels": "label",
    "resources": "resource",
    "roles": "role",
    "runtimes": "runtime",
}
# These have no flag, because every user of the machine can read a command line.
SECRET_SETTINGS = (
    "token",
    "secret_key",
    "zookeeper_scheduler_password",
    "zookeeper_worker_password",
)
_MIN_SESSION_TIMEOUT = 1.0
# With passwords, workers can report that they have lost their cluster only after a scheduler has
# created the root. They try once a second, so a scheduler waits this long before it creates a
# cluster.
_CREATION_DELAY = 3.0
_KEY_VARIABLE = "SERVICED_SCHED_SECRET_KEY"


class _RawSetting(NamedTuple):
    where: str
    texts: list[str]
    folder: Path | None = None  # The config file's folder, if the value came from that file.


class SettingSources:
    """Holds each setting's text and where it came from, so that an error can name the source."""

    def __init__(
        self,
        flags: Mapping[str, str | bool | Sequence[str] | None],
        config: Path | None,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self.identity: IdentityFolder | None = None  # See `joined.use_identity`.
        self.unused: list[str] = []  # the settings that its identity has made unnecessary
        self._settings = _read_config_file(config) if config else {}
        # A variable that holds the secret itself overrides its file, unless a flag names the file.
        overridden = {
            f"{s}_file" for s in SECRET_SETTINGS if environment.get(f"SERVICED_SCHED_{s.upper()}")
        }
        for name in SETTING_NAMES:
            value, variable = flags.get(name), f"SERVICED_SCHED_{name.upper()}"
            if texts := [str(value)] if isinstance(value, str | bool) else value:
                items = [item for text in texts for item in _split_items(name, text)]
                self._settings[name] = _RawSetting(f"--{name.replace('_', '-')}", items)
            elif name in overridden:
                self._settings.pop(name, None)
            elif text := environment.get(variable):
                self._settings[name] = _RawSetting(variable, _split_items(name, text))

    def __contains__(self, name: str) -> bool:
        return name in self._settings

    def set_default(self, name: str, *texts: str) -> None:
        self._settings.setdefault(name, _RawSetting(name.replace("_", "-"), list(texts)))

    def add_defaults(self, config: Path) -> None:
        """Takes from this file each setting that has no value yet."""
        self._settings = _read_config_file(config) | self._settings

    def drop(self, names: Iterable[str]) -> list[str]:
        """Forgets these settings, and returns the names of those that were set."""
        return [name for name in names if self._settings.pop(name, None)]

    def as_texts(self) -> dict[str, list[str]]:
        """Returns every value, in a form that means the same in any config file."""
        texts = {name: raw.texts for name, raw in self._settings.items()}
        paths = [name for name in texts if name.endswith(("_file", "_dir"))]
        return texts | {name: [self.parse_path(name, str) or ""] for name in paths}

    def parse_one(self, name: str, parse: Callable[[str], T]) -> T | None:
        return self.parse_all(name, lambda texts: parse(texts[0]))

    def parse_each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        return self.parse_all(name, lambda texts: [parse(text) for text in texts]) or []

    def parse_path(self, name: str, use: Callable[[Path], T]) -> T | None:
        """Passes a path to `use`. A path from the config file is relative to that file's folder."""
        return self.parse_one(
            name, lambda text: use(_resolve_path(text, self._settings[name].folder))
        )

    def parse_all(self, name: str, parse: Callable[[list[str]], T]) -> T | None:
        """Passes all of a setting's values to `parse` at once. Returns None if it is not set."""
        if not (setting := self._settings.get(name)):
            return None
        texts = [text.strip() for text in setting.texts]
        try:
            if not all(texts):
                raise ValueError("it has an empty value; give one, or leave the setting out")
            return parse(texts)
        except (ValueError, BadInput) as error:
            raise BadInput(f"{setting.where}: {error}") from None


def parse_devices(texts: list[str]) -> tuple[Device, ...]:
    """Parses the `device` setting, whose keys are those of `devices` in a definition file."""
    return build_devices(
        tuple(DeviceEntry.read(Source(_split_device_keys(text)), Context()) for text in texts)
    )


def read_api_key_pair(sources: SettingSources) -> KeyPair | None:
    return _read_key_pair(sources, "tls")


def read_ca_file(sources: SettingSources, name: str = "ca_file") -> Path | None:
    def check(path: Path) -> Path:
        client_context(path)
        return path

    return sources.parse_path(name, check)


def read_zookeeper_security(sources: SettingSources) -> Security:
    security = Security(
        read_ca_file(sources, "zookeeper_ca_file"),
        _read_key_pair(sources, "zookeeper"),
        _read_passwords(sources, "scheduler"),
        _read_passwords(sources, "worker"),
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


def read_ensemble(sources: SettingSources) -> tuple[str, str]:
    """Returns ZooKeeper's connection string and the root znode."""

    def check(hosts: str, root: str) -> tuple[str, str]:
        EnsembleAddress.parse(hosts, root)
        return hosts, root

    found = sources.parse_all("zookeeper", lambda texts: check(",".join(texts), DEFAULT_ROOT))
    if not found:
        raise BadInput(
            "this host is in no cluster; run `serviced-sched bootstrap` or `join`, or name the "
            "ensemble with --zookeeper, or as `zookeeper` in the config file; for one machine, "
            "`up` needs none"
        )
    return sources.parse_one("root", lambda root: check(found[0], root)) or found


def read_name(sources: SettingSources) -> str:
    return sources.parse_one("name", check_host_name) or _machine_name()


def read_data_dir(sources: SettingSources) -> Path:
    return sources.parse_path("data_dir", Path) or xdg_folder("XDG_DATA_HOME") / "agent"


def open_listener(sources: SettingSources) -> socket.socket:
    return sources.parse_one("listen", listen_on) or parse_option(
        "listen", listen_on, DEFAULT_LISTEN
    )


def read_logging(sources: SettingSources) -> tuple[LogLevel, LogFormat]:
    level: LogLevel = sources.parse_one("log_level", one_of(LogLevel)) or "info"
    log_format: LogFormat = sources.parse_one("log_format", one_of(LogFormat)) or "text"
    return level, log_format


def read_listen_address(sources: SettingSources) -> tuple[str, int]:
    """Returns the address that `open_listener` would bind."""
    return sources.parse_one("listen", _parse_host_and_port) or _parse_host_and_port(DEFAULT_LISTEN)


def read_agent_config(sources: SettingSources, listener: socket.socket) -> AgentConfig:
    settings = read_config_without_tokens(
        sources, specific_host(listener), listener.getsockname()[1]
    )
    RECORD_SIZE.check(record_size(settings.measure_host()), "this host's record")
    metrics_token = sources.parse_path("metrics_token_file", read_token) or ""
    if settings.identity and settings.identity.enrolment().role == "worker":
        return replace(settings, metrics_token=metrics_token)
    return replace(
        settings,
        token=_read_admin_token(sources, required="scheduler" in settings.roles),
        metrics_token=metrics_token,
        secret_keys=read_secret_keys(sources, settings.identity),
    )


def read_secret_keys(sources: SettingSources, identity: IdentityFolder | None) -> tuple[str, ...]:
    """Returns the configured keys, followed by those that the host got when it joined."""
    keys = sources.parse_path("secret_key_file", read_keys) or keys_in_environment()
    if identity and identity.secret_key_file.exists():
        keys += read_keys(identity.secret_key_file)
    return tuple(dict.fromkeys(keys))


def is_issued_token(token: str) -> bool:
    """Returns whether a cluster made this token, as `token create` does."""
    return bool(_ISSUED_TOKEN.fullmatch(token.strip()))


def uses_own_ensemble(identity: IdentityFolder | None) -> bool:
    """Returns whether the settings say how to reach ZooKeeper, and not the host's identity."""
    enrolment = identity and identity.enrolment()
    return not enrolment or (enrolment.role == "scheduler" and not enrolment.manages_zookeeper)


def read_roles(sources: SettingSources) -> tuple[Role, ...]:
    roles: list[Role] = sources.parse_each("role", one_of(Role)) or ["scheduler", "worker"]
    return tuple(sorted(set(roles)))


def read_advertised(sources: SettingSources) -> tuple[str, int | None]:
    return sources.parse_one("advertise", parse_advertised_address) or ("", None)


def read_keys(path: Path) -> tuple[str, ...]:
    return parse_keys(read_text(path), str(path))


def read_config_without_tokens(
    sources: SettingSources, listen_host: str | None, listen_port: int
) -> AgentConfig:
    """Opens no socket and reads no token, so that `doctor` can use it while an agent runs."""
    roles, identity = read_roles(sources), sources.identity
    runtimes: list[RuntimeName] = sources.parse_each("runtime", one_of(RuntimeName)) or ["docker"]
    host, port = read_advertised(sources)
    own_host = host or listen_host or socket.gethostname()
    key_pair = read_api_key_pair(sources)
    security = read_zookeeper_security(sources) if uses_own_ensemble(identity) else Security()
    _check_roles(security, roles)
    return AgentConfig(
        name=read_name(sources),
        data_dir=read_data_dir(sources),
        roles=roles,
        identity=identity,
        session_timeout=sources.parse_one("session_timeout", _parse_session_timeout) or 10.0,
        leaves_cluster=sources.parse_one("leave_cluster", _parse_cluster_id) or "",
        creation_delay=_CREATION_DELAY if security.user == "scheduler" else 0.0,
        key_pair=key_pair,
        ca_file=read_ca_file(sources),
        stores_commands=security.user != "worker",
        url=url_of(own_host, port or listen_port, tls=bool(key_pair or identity)),
        address=own_host,
        publish_address=sources.parse_one("publish", lambda ip: str(ipaddress.ip_address(ip)))
        or "",
        runtimes=tuple(sorted(set(runtimes))),
        pool=sources.parse_one("pool", check_name) or DEFAULT_POOL,
        labels=sources.parse_all("label", _parse_labels) or {},
        devices=sources.parse_all("device", parse_devices) or (),
        resources=sources.parse_all("resource", parse_resources) or {},
        burst=sources.parse_one("burst", parse_flag) or False,
        cpu=sources.parse_one("cores", parse_cpu),
        memory=sources.parse_one("memory", parse_size),
        reserve_cpu=sources.parse_one("reserve_cpu", parse_cpu),
        reserve_memory=sources.parse_one("reserve_memory", parse_size),
        min_free=Thresholds(
            sources.parse_one("min_free_memory", parse_size),
            sources.parse_one("min_free_disk", parse_size),
        ),
        kept_logs=_read_kept_logs(sources),
    )


def _read_kept_logs(sources: SettingSources) -> int:
    def parse(text: str) -> int:
        if 0 < (size := parse_size(text)) < MIN_KEPT_BYTES:
            raise ValueError(f"{text!r} is too little; give at least 1M, or 0 to keep no logs")
        return size

    size = sources.parse_one("kept_logs", parse)
    return DEFAULT_KEPT_BYTES if size is None else size


def open_zookeeper(sources: SettingSources, session_timeout: float) -> ZooKeeperStore:
    """Opens the store with the configured TLS and passwords. It connects in the background."""
    hosts, root = read_ensemble(sources)
    return ZooKeeperStore(hosts, root, session_timeout, read_zookeeper_security(sources))


def parse_settings(text: str, file_name: str) -> dict[str, list[str]]:
    """Returns the values in a config file's text, as they are written."""
    return {name: raw.texts for name, raw in _parse_config(text, Path(file_name)).items()}


def to_yaml(settings: Mapping[str, list[str]]) -> str:
    """The inverse of `parse_settings`."""
    # A single label or device stays in a list, where its commas do not separate values.
    document = {
        name.replace("_", "-"): texts if len(texts) > 1 or name in ("label", "device") else texts[0]
        for name, texts in settings.items()
    }
    return yaml.safe_dump(document, allow_unicode=True, sort_keys=False, width=1000)


def setting_name(key: str) -> str:
    return _PLURALS.get(key, key).replace("-", "_")


def one_of(literal: Any) -> Callable[[str], Any]:
    """Returns a parser that accepts the values of a `Literal` type, in upper or lower case."""

    def parse(text: str) -> str:
        if text.lower() not in get_args(literal):
            raise ValueError(f"{text!r} is not one of {', '.join(get_args(literal))}")
        return text.lower()

    return parse


def _device_as_text(item: object) -> object:
    """Converts a device's map in the config file to the flag's text, and leaves other values."""
    if isinstance(item, dict) and all(isinstance(value, str | None) for value in item.values()):
        return ",".join(f"{key}={value}" for key, value in item.items() if value is not None)
    return item


def _split_device_keys(text: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for pair in _BETWEEN_KEYS.split(text):
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise ValueError(f"{text!r} is not a device; write it like kind=gpu,model=T4,count=2")
        if keys.setdefault(key, value) != value:
            raise ValueError(f"{key} is given two values; give each device separately")
    return keys


def _check_roles(security: Security, roles: tuple[Role, ...]) -> None:
    if security.user == "worker" and "scheduler" in roles:
        raise BadInput(
            "a scheduler cannot work with the workers' password alone; "
            "set zookeeper-scheduler-password-file, or run with --role worker"
        )


def _read_key_pair(sources: SettingSources, prefix: str) -> KeyPair | None:
    certificate, key = (
        sources.parse_path(f"{prefix}_{part}_file", Path) for part in ("cert", "key")
    )
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise BadInput(f"{prefix}-cert-file and {prefix}-key-file go together; set both")
    server_context(pair := KeyPair(certificate, key))
    return pair


def _read_passwords(sources: SettingSources, user: Role) -> tuple[str, ...]:
    name = f"zookeeper_{user}_password"
    if found := sources.parse_path(
        f"{name}_file", lambda path: _parse_passwords(read_text(path), str(path))
    ):
        return found
    text = os.environ.get(variable := f"SERVICED_SCHED_{name.upper()}")
    return _parse_passwords(text, variable) if text else ()


def _parse_passwords(text: str, where: str) -> tuple[str, ...]:
    """Splits passwords at spaces or line ends. No error message quotes a password."""
    found = tuple(text.split())
    if not found or not all(
        len(each) >= _MIN_PASSWORD_LENGTH and each.isascii() and each.isprintable()
        for each in found
    ):
        raise BadInput(
            f"{where}: a password is a line of at least {_MIN_PASSWORD_LENGTH} random letters "
            "and digits; make one with `openssl rand -hex 24`"
        )
    return found


def keys_in_environment() -> tuple[str, ...]:
    text = os.environ.get(_KEY_VARIABLE)
    return parse_keys(text, _KEY_VARIABLE) if text else ()


def _read_config_file(path: Path) -> dict[str, _RawSetting]:
    return _parse_config(read_text(path), path)


def _parse_config(text: str, path: Path) -> dict[str, _RawSetting]:
    source = parse_yaml(text, str(path), if_empty={})
    document = source.tree
    if not isinstance(document, dict):
        raise BadInput(f"{path}: write one setting on each line, like `pool: default`")
    settings = {}
    for key, value in document.items():
        name, where = setting_name(str(key)), source.where((key,))
        if name not in SETTING_NAMES:
            hint = did_you_mean(name, SETTING_NAMES) or "; `serviced-sched agent --help` lists them"
            raise BadInput(f"{where}: no such setting{hint}")
        if name in settings:
            raise BadInput(f"{where}: this setting is given twice; keep one")
        if texts := _yaml_to_texts(name, value, where):
            settings[name] = _RawSetting(where, texts, path.parent)
    return settings


def _yaml_to_texts(name: str, value: object, where: str) -> list[str]:
    if isinstance(value, str):
        return _split_items(name, value)
    if name in ("label", "resource") and isinstance(value, dict):
        value = [f"{k}={v or ''}" if isinstance(v, str | None) else v for k, v in value.items()]
    if name == "device" and value is not None:
        value = [_device_as_text(item) for item in (value if isinstance(value, list) else [value])]
    if value is None:
        return []
    if (
        name in _LIST_SETTINGS
        and isinstance(value, list)
        and all(isinstance(v, str) for v in value)
    ):
        return value
    raise BadInput(
        f"{where}: give it {'plain values' if name in _LIST_SETTINGS else 'one plain value'}"
    )


def _split_items(name: str, text: str) -> list[str]:
    items = text.split(";" if name == "device" else ",") if name in _LIST_SETTINGS else [text]
    # A comma may be part of a label's value.
    return items if name != "label" or all("=" in item for item in items) else [text]


def _parse_labels(texts: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        key, equals, value = map(str.strip, text.partition("="))
        if not key or not equals or not text.isprintable():
            raise ValueError(f"{text!r} is not a label; write it like zone=a")
        if labels.setdefault(key, value) != value:
            raise ValueError(f"{key} is given two values; keep one")
    return labels


def _parse_host_and_port(text: str) -> tuple[str, int]:
    host, port = split_address(text)
    if port is None:
        raise ValueError(f"{text!r} has no port; write it like {DEFAULT_LISTEN}")
    return host, port


def parse_advertised_address(text: str) -> tuple[str, int | None]:
    host, port = split_address(text)
    if (host and is_unspecified(host)) or port == 0:
        raise ValueError(f"nothing can be reached at {text}; give this host's own name or address")
    return host, port


def _resolve_path(text: str, folder: Path | None) -> Path:
    if "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    # Unlike Path.expanduser, this leaves an unknown user's name as it is.
    return Path(folder or "", os.path.expanduser(text)).absolute()  # noqa: PTH111


def _parse_cluster_id(text: str) -> str:
    if not text.isalnum():
        raise ValueError(f"{text!r} is not a cluster's id; give the one that the agent's log names")
    return text


def _parse_session_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < _MIN_SESSION_TIMEOUT:
        raise ValueError(f"it must be at least {_MIN_SESSION_TIMEOUT:g}s")
    return seconds


def _machine_name() -> str:
    try:
        return check_host_name(socket.gethostname())
    except ValueError as error:
        raise BadInput(
            f"this machine's name is not a valid host name, so pass --name: {error}"
        ) from None


def _read_admin_token(sources: SettingSources, required: bool) -> str:
    token = sources.parse_path("token_file", read_token) or token_in_environment()
    if sources.identity:
        # It has a token of its own. The variable may be meant for commands, and a viewer's token
        # in it must not become the administrator's.
        return "" if is_issued_token(token) else token
    if required and not token:
        raise BadInput(
            "a scheduler needs the administrator's token: set SERVICED_SCHED_TOKEN or pass "
            "--token-file (`openssl rand -hex 24` makes one), or run with --role worker"
        )
    return token
