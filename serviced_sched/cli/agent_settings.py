"""An agent's settings, from flags, the environment and a YAML file, in that order."""

import ipaddress
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from serviced_sched.agent.settings import Settings
from serviced_sched.cli.options import read_text
from serviced_sched.cli.serving import specific_host, split_address, url_of
from serviced_sched.client.locating import checked_token, xdg_folder
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model.errors import BadInput, did_you_mean
from serviced_sched.model.membership import Role
from serviced_sched.model.names import DEFAULT_POOL, check_host_name, check_name
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.units import parse_cpu, parse_duration, parse_size

T = TypeVar("T")

_LISTS = ("role", "runtime", "label", "zookeeper")
_MIN_SESSION_TIMEOUT = 1.0


class Sources:
    """Each setting as the texts that were given for it, and where they were given."""

    def __init__(
        self, flags: Mapping[str, str | Sequence[str] | None], config: Path | None
    ) -> None:
        self._given = _from_file(config, list(flags)) if config else {}
        for name, value in flags.items():
            variable = f"SERVICED_SCHED_{name.upper()}"
            if value:
                texts = [value] if isinstance(value, str) else list(value)
                self._given[name] = f"--{name.replace('_', '-')}", texts
            elif os.environ.get(variable):
                self._given[name] = variable, [os.environ[variable]]

    def one(self, name: str, parse: Callable[[str], T]) -> T | None:
        return next(iter(self.each(name, parse)), None)

    def each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        where, texts = self._given.get(name, ("", []))
        if name in _LISTS:
            texts = [item for text in texts for item in _items(name, text)]
        try:
            return [parse(text.strip()) for text in texts]
        except ValueError as error:
            raise BadInput(f"{where}: {error}") from None


def settings_of(sources: Sources, listener: socket.socket) -> Settings:
    roles: list[Role] = sources.each("role", _one_of(Role)) or ["scheduler", "worker"]
    runtimes: list[RuntimeName] = sources.each("runtime", _one_of(RuntimeName)) or ["docker"]
    host, port = split_address("advertise", sources.one("advertise", str) or "")
    own_host = host or specific_host(listener) or socket.gethostname()
    return Settings(
        name=sources.one("name", check_host_name) or _machine_name(),
        data_dir=sources.one("data_dir", _path) or xdg_folder("XDG_DATA_HOME") / "agent",
        roles=tuple(sorted(set(roles))),
        token=_token(sources.one("token_file", _path), required="scheduler" in roles),
        session_timeout=sources.one("session_timeout", _session_timeout) or 10.0,
        url=url_of(own_host, port or listener.getsockname()[1]),
        address=own_host,
        publish_address=sources.one("publish", lambda ip: str(ipaddress.ip_address(ip))) or "",
        runtimes=tuple(sorted(set(runtimes))),
        pool=sources.one("pool", check_name) or DEFAULT_POOL,
        labels=dict(sources.each("label", _label)),
        cpu=sources.one("cores", parse_cpu),
        memory=sources.one("memory", parse_size),
        reserve_cpu=sources.one("reserve_cpu", parse_cpu),
        reserve_memory=sources.one("reserve_memory", parse_size),
    )


def _from_file(path: Path, names: Sequence[str]) -> dict[str, tuple[str, list[str]]]:
    source = parse_yaml(read_text(path), str(path), if_empty={})
    document = source.tree
    if not isinstance(document, dict):
        raise BadInput(f"{path}: write one setting on each line, like `pool: default`")
    given = {}
    for key, value in document.items():
        name = {"labels": "label", "roles": "role", "runtimes": "runtime"}.get(key, key)
        name, where = name.replace("-", "_"), source.where((key,))
        if name not in names:
            hint = did_you_mean(name, names) or "; `serviced-sched agent --help` lists them"
            raise BadInput(f"{where}: no such setting{hint}")
        if name in given:
            raise BadInput(f"{where}: this setting is given twice; keep one")
        if name == "label" and isinstance(value, dict):
            value = [
                f"{k}={v or ''}" if not isinstance(v, dict | list) else v for k, v in value.items()
            ]
        texts = value if name in _LISTS and isinstance(value, list) else [value]
        if value is not None and not all(isinstance(text, str) for text in texts):
            raise BadInput(f"{where}: give it a plain value")
        if value is not None:
            given[name] = where, texts
    return given


def _items(name: str, text: str) -> list[str]:
    items = text.split(",")
    # A comma may be part of a label's value.
    return items if name != "label" or all("=" in item for item in items) else [text]


def _one_of(literal: Any) -> Callable[[str], Any]:
    def parse(text: str) -> str:
        if text not in get_args(literal):
            raise ValueError(f"{text!r} is not one of {', '.join(get_args(literal))}")
        return text

    return parse


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals or not text.isprintable():
        raise ValueError(f"{text!r} is not a label; write it like zone=a")
    return key.strip(), value.strip()


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _session_timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < _MIN_SESSION_TIMEOUT:
        raise ValueError(f"it must be at least {_MIN_SESSION_TIMEOUT:g}s")
    return seconds


def _machine_name() -> str:
    try:
        return check_host_name(socket.gethostname())
    except ValueError as error:
        raise BadInput(f"this machine's name will not do, so pass --name: {error}") from None


def _token(file: Path | None, required: bool) -> str:
    token = read_text(file) if file else os.environ.get("SERVICED_SCHED_TOKEN")
    if token or file:
        return checked_token(token or "")
    if required:
        raise BadInput(
            "a scheduler needs the administrator's token: set SERVICED_SCHED_TOKEN or pass "
            "--token-file (`openssl rand -hex 24` makes one), or run with --role worker"
        )
    return ""
