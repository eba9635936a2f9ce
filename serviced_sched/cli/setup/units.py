"""Installs, starts and removes the systemd units. Their text is in the files beside this one."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from serviced_sched.agent.saved_state import replace_file
from serviced_sched.model.errors import Blocked

AGENT = "serviced-sched.service"
ZOOKEEPER = "serviced-sched-zookeeper.service"
STATE_FOLDER = Path("/var/lib/serviced-sched")

_FOLDER = Path("/etc/systemd/system")
_SHIPPED_COMMAND = "/opt/serviced-sched/bin/serviced-sched"
_HEADER = "# `serviced-sched bootstrap` and `join` rewrite this file. Use `systemctl edit`.\n"
# The agent must find the same code and the same Docker as the command that checked them.
_INHERITED = ("PYTHONPATH", "JAVA_HOME", "DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")


def systemd_runs() -> bool:
    return Path("/run/systemd/system").is_dir()


def is_installed(unit: str) -> bool:
    return (_FOLDER / unit).exists()


def render(unit: str, command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the unit's text for the installation that `command` runs."""
    # systemd expands variables in a command's arguments, but not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    variables = "".join(f"Environment={_quote(f'{k}={v}')}\n" for k, v in environment.items())
    shipped = files(__package__).joinpath(unit).read_text()
    start = f"{variables}ExecStart={' '.join(map(_quote, words))}"
    return _HEADER + shipped.replace(f"ExecStart={_SHIPPED_COMMAND}", start)


def install(unit: str, command: Sequence[str]) -> str:
    """Writes and enables the unit, and returns its text."""
    inherited = {name: os.environ[name] for name in _INHERITED if os.environ.get(name)}
    path = _FOLDER / unit
    old = path.read_text(errors="replace") if path.exists() else ""
    text = render(unit, command, inherited)
    if old and not old.startswith(_HEADER):  # Its owner may have edited it.
        replace_file(path.with_name(f"{unit}.old"), old.encode())
    if text != old:
        replace_file(path, text.encode())
        path.chmod(0o644)
    systemctl("enable", unit)  # This also makes systemd read the file again.
    return text


def remove(unit: str) -> None:
    if is_installed(unit):
        systemctl("disable", "--now", unit)
        (_FOLDER / unit).unlink()
        systemctl("daemon-reload")


def state_of(unit: str, name: str = "ActiveState") -> str:
    return systemctl("show", "--value", f"--property={name}", unit)


def is_active(unit: str) -> bool:
    return state_of(unit) == "active"


def last_log_lines(unit: str) -> str:
    """Returns the end of what the unit's own processes have printed."""
    identifier = unit.removesuffix(".service")
    command = ["journalctl", "--quiet", "--output=cat", "--lines=5", f"--identifier={identifier}"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip()


def systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Blocked(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _quote(word: str) -> str:
    escaped = word.replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return escaped if escaped == word and not {" ", "\t", "'"} & set(word) else f'"{escaped}"'
