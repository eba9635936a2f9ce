"""Works out how a task runs as a plain process: its arguments, environment and user."""

import grp
import os
import pwd
import re
import shlex
import signal
from pathlib import Path

from msgspec import Struct

from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import Task
from serviced_sched.runtime.common import (
    ALL_IPV4_ADDRESSES,
    LOG_FILE_BYTES,
    LOG_FILES,
    driver_id,
    secret_variables,
)
from serviced_sched.runtime.interface import RuntimeFailure

_INHERITED = ("PATH", "HOME", "LANG", "TZ", "TMPDIR")
_SHELL = ("/bin/sh", "-c", "--")
_REAL_TIME_SIGNAL = re.compile(r"(SIGRTMIN|SIGRTMAX)([+-][0-9]+)")


class Account(Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


class Launch(Struct, frozen=True):
    """All that the supervisor needs, and all that a later agent needs to adopt the copy."""

    argv: tuple[str, ...]
    environment: dict[str, str]
    working_dir: str
    account: Account | None  # None for the agent's own user
    endpoints: tuple[Endpoint, ...]
    bind_address: str
    stop_signal: int
    stop_grace_period: float
    log_file_bytes: int = LOG_FILE_BYTES
    log_files: int = LOG_FILES


def base_environment() -> dict[str, str]:
    """Returns the few variables that a process inherits. The agent's others may hold its token."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {"PATH": os.defpath} | inherited


def launch_for(
    task: Task,
    account: Account | None,
    root: Path,
    endpoints: tuple[Endpoint, ...],
    publish_address: str,
) -> Launch:
    working_dir = root / task.working_dir  # an absolute path replaces `root`
    if not working_dir.is_dir():
        raise RuntimeFailure(f"working_dir {task.working_dir} is not a folder on this host")
    for device in task.granted:
        if device.path and not Path(device.path).exists():
            raise RuntimeFailure(f"device {device.id}: {device.path} does not exist on this host")
    bind_address = (endpoints[0].host_ip if endpoints else publish_address) or ALL_IPV4_ADDRESSES

    environment = base_environment()
    if account:
        environment["HOME"] = account.home
    environment |= task.environment | secret_variables(task)
    environment |= {f"SERVICED_SCHED_PORT_{e.target}": str(e.published) for e in endpoints}
    environment |= {"SERVICED_SCHED_BIND": bind_address, "SERVICED_SCHED_DIR": str(root)}
    if gpus := [driver_id(device) for device in task.granted if device.kind == "gpu"]:
        # CUDA's own order is fastest first, which is not how nvidia-smi and Docker number GPUs.
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if endpoints:
        environment["PORT"] = str(endpoints[0].published)

    return Launch(
        argv=_argv(task),
        environment=environment,
        working_dir=str(working_dir),
        account=account,
        endpoints=endpoints,
        bind_address=bind_address,
        stop_signal=_signal_number(task.stop_signal or "SIGTERM"),
        stop_grace_period=task.stop_grace_period,
    )


def account_for(user: str) -> Account | None:
    """Looks up `USER[:GROUP]`, by name or number. Returns None if that is the agent's own user."""
    if not user:
        return None
    name, _, group = user.partition(":")
    account = _user(name)
    if group:
        account = Account(account.uid, _group_id(group), (), account.home)
    if account.uid == os.geteuid() and (not group or account.gid == os.getegid()):
        return None
    if os.geteuid() != 0:
        raise RuntimeFailure(f"cannot run as user {user}: only an agent that runs as root can")
    return account


def _user(name: str) -> Account:
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        if name.isdecimal():
            return Account(int(name), int(name), (), "/")
        raise RuntimeFailure(f"user {name} does not exist on this host") from None
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)


def _group_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise RuntimeFailure(f"group {name} does not exist on this host") from None


def _argv(task: Task) -> tuple[str, ...]:
    parts = [part for part in (task.entrypoint, task.command) if part]
    if not parts:
        raise RuntimeFailure("there is nothing to run; give the service a command")
    match parts:
        case [str(script), tuple(words)]:
            # The words stay outside the script, where a comment or line break would undo quoting.
            return *_SHELL, f'{script.rstrip()} "$@"', _SHELL[0], *words
        case [*_, str()]:
            pieces = (part if isinstance(part, str) else shlex.join(part) for part in parts)
            return *_SHELL, " ".join(pieces)
    return tuple(word for part in parts for word in part)


def _signal_number(name: str) -> int:
    try:
        if name.isdecimal():
            return signal.Signals(int(name)).value
        if found := _REAL_TIME_SIGNAL.fullmatch(name):  # Python names only the two ends
            return signal.Signals[found[1]].value + int(found[2])
        return signal.Signals[f"SIG{name.upper().removeprefix('SIG')}"].value
    except (KeyError, ValueError):
        raise RuntimeFailure(f"stop_signal {name} is not a signal on this host") from None
