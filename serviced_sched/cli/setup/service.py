"""Turns a host that has its identity into a service: a config file, and units that run."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import httpx

from serviced_sched import __version__
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.cli.launch.config import (
    SECRET_SETTINGS,
    SettingSources,
    is_issued_token,
    read_data_dir,
    read_name,
)
from serviced_sched.cli.launch.flags import INSTALLED_CONFIG
from serviced_sched.cli.setup import units
from serviced_sched.cli.setup.settings_file import NEW_FILE, with_settings
from serviced_sched.client.config import read_text
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.identity import tls_name
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.private_files import write_private
from serviced_sched.security.tls import named_context

_READY_TIMEOUT = 180.0
_POLL_INTERVAL = 0.1
_PROBE_TIMEOUT = 5.0


def installed_agent() -> tuple[str, Path] | None:
    """Returns the name and the data folder in the unit's file, whatever the environment says."""
    if not INSTALLED_CONFIG.exists():
        return None
    installed = SettingSources({}, INSTALLED_CONFIG, environment={})
    with suppress(BadInput):  # The machine's name may be invalid, and then no agent has run.
        return read_name(installed), read_data_dir(installed)
    return None


def add_installed_settings(sources: SettingSources) -> None:
    """Takes what is not set from the unit's file. Refuses to lose track of that unit's agent."""
    if INSTALLED_CONFIG.exists():
        sources.add_defaults(INSTALLED_CONFIG)
    if agent := installed_agent():
        name, folder = agent
        if any(os.path.lexists(folder / f"{name}.{kind}") for kind in ("state", "zookeeper")):
            sources.set_default("data_dir", str(folder))
            if (read_name(sources), read_data_dir(sources)) != agent:
                raise BadInput(
                    f"this machine's agent is {name}, in {folder}, and finds its containers by "
                    "those; leave out --name and --data-dir, or run `serviced-sched leave` first"
                )
    sources.set_default("data_dir", str(units.STATE_FOLDER))


def save_secret_variables(sources: SettingSources) -> dict[str, list[str]]:
    """Gives each secret in the environment a file, unless a setting names one. Returns those."""
    settings = {}
    for name in SECRET_SETTINGS:
        secret = os.environ.get(f"SERVICED_SCHED_{name.upper()}")
        if secret and f"{name}_file" not in sources and not is_issued_token(secret):
            # The hash in its name keeps it from replacing a file that holds another secret.
            file_name = f"{name.replace('_', '-')}-{sha256(secret.encode()).hexdigest()[:4]}"
            INSTALLED_CONFIG.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            write_private(file := INSTALLED_CONFIG.with_name(file_name), secret)
            settings[f"{name}_file"] = [str(file)]
    return settings


def save_settings(settings: Mapping[str, list[str]]) -> None:
    """Adds them to the unit's file."""
    path = INSTALLED_CONFIG.resolve()
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    old = read_text(path) if path.exists() else ""
    if (new := with_settings(old or NEW_FILE, settings)) != old:
        before = path.stat() if old else None
        write_private(path, new)
        path.chmod(before.st_mode if before else 0o644)
        if before:
            os.chown(path, before.st_uid, before.st_gid)


def start_zookeeper(zookeeper: ManagedZooKeeper) -> None:
    """Puts the member in the charge of its own unit. It does not wait."""
    units.install(units.ZOOKEEPER, zookeeper.command)
    zookeeper.set_unit(units.ZOOKEEPER)
    if not units.is_active(units.ZOOKEEPER):
        zookeeper.stop()  # A run in the foreground may have started it.
        units.systemctl("restart", units.ZOOKEEPER)


def start_agent(folder: IdentityFolder, name: str, url: str) -> None:
    """Waits until the agent is ready. It restarts one that runs only if something has changed."""
    unit = units.install(units.AGENT, [sys.executable, "-P", "-m", "serviced_sched"])
    parts = unit, read_text(INSTALLED_CONFIG), folder.holder().identity, __version__
    digest = sha256(repr((*parts, folder.enrolment().addresses)).encode()).hexdigest()
    # This is a file, so that a command that was interrupted before the restart is made up for.
    started_with = folder.path / "started-with"
    is_current = started_with.exists() and read_text(started_with) == digest
    units.systemctl("start" if is_current else "restart", units.AGENT)
    write_private(started_with, digest)
    _wait_until_ready(folder, name, url)


def _wait_until_ready(folder: IdentityFolder, name: str, url: str) -> None:
    deadline = time.monotonic() + _READY_TIMEOUT
    context = named_context(tls_name(name), folder.cas())
    with httpx.Client(verify=context, timeout=_PROBE_TIMEOUT, trust_env=False) as http:
        while time.monotonic() < deadline and units.state_of(units.AGENT) != "failed":
            with suppress(httpx.TransportError):
                if http.get(f"{url}/readyz").is_success:
                    return
            time.sleep(_POLL_INTERVAL)
    raise Blocked(
        f"the agent did not become ready; see `journalctl -u {units.AGENT}`, fix the cause, and "
        f"repeat this command\n{units.last_log_lines(units.AGENT)}".rstrip()
    )
