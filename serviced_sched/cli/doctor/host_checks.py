"""Checks that an agent could start on this host, as this user, and run containers."""

import os
import re
import shlex
import socket
from pathlib import Path

from serviced_sched.cli.doctor.cluster_checks import ADVERTISE, is_loopback
from serviced_sched.cli.doctor.findings import RESTART, Finding, failed, ok, warning
from serviced_sched.cli.doctor.probes import LocalHost
from serviced_sched.cli.launch.process import url_of
from serviced_sched.runtime.docker.engine import Daemon

_OLDEST_TESTED_API = [1, 41]  # Docker 20.10
_RUN_AS_AGENT_USER = "run doctor as the agent's user (with sudo)"


def check_docker(daemon: Daemon) -> Finding:
    if daemon.denied:
        fix = (
            f"{_RUN_AS_AGENT_USER}; to give another user access, "
            f"run `usermod -aG docker USER`, then {RESTART}"
        )
        return failed("docker", daemon.problem, fix)
    if daemon.problem:
        fix = (
            "install Docker and run `systemctl enable --now docker`, or set DOCKER_HOST; "
            "a host that runs no containers needs `role: scheduler` or `runtime: process`"
        )
        return failed("docker", daemon.problem, fix)
    found = f"Docker {daemon.version} answers (API {daemon.api_version})"
    if [int(part) for part in re.findall(r"\d+", daemon.api_version)] < _OLDEST_TESTED_API:
        return warning(
            "docker", f"{found}, and is older than any tested", "upgrade to 20.10 or later"
        )
    return ok("docker", found)


def check_rsync(problem: str) -> Finding:
    if not problem:
        return ok("rsync", "volumes can move to and from this host")
    reason, _, fix = problem.partition("; ")
    message = f"no volume can move to or from this host: {reason}"
    return warning("rsync", message, fix or "drain it with --no-move-data")


def find_data_dir_problem(folder: Path, name: str) -> tuple[Path, str] | None:
    """Returns the path that keeps an agent from creating its folder or lock file, and why."""
    lock = folder / f"{name}.lock"
    nearest = next(path for path in (lock, *lock.parents) if os.path.lexists(path))
    if nearest == lock:
        return None if os.access(lock, os.R_OK | os.W_OK) else (lock, "is not writable")
    if not os.path.isdir(nearest):  # noqa: PTH112 (Path.is_dir raises if a link cannot be followed)
        return nearest, "is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else (nearest, "is not writable")


def check_data_dir(folder: Path, problem: tuple[Path, str] | None) -> Finding:
    if not problem:
        return ok("data-dir", f"{folder} is writable")
    quoted = shlex.quote(str(folder))
    fix = (
        f"{_RUN_AS_AGENT_USER}; `mkdir -p {quoted} && chown -R USER {quoted}` for that user, "
        "or choose another `data-dir`"
    )
    return failed("data-dir", f"{problem[0]} {problem[1]}", fix)


def find_listen_problem(host: str) -> str:
    """Returns why the address cannot be bound, or an empty string if it can.

    It binds a free port, because taking the agent's own port could keep the agent from starting.
    """
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError as error:
        return error.strerror or str(error)
    return ""


def check_listen(host: LocalHost, problem: str) -> Finding:
    if problem:
        fix = "set `listen` to one of this host's addresses, which `ip -brief address` lists"
        return failed("listen", f"cannot listen on {host.listen[0]}: {problem}", fix)
    url = host.settings.url
    if is_loopback(url_of(*host.listen)) and not is_loopback(url):
        message = f"this host advertises {url}, but listens only on {host.listen[0]}"
        return warning("listen", message, f"unless a proxy joins the two, {ADVERTISE}")
    servers = host.ensemble.servers if host.ensemble else ()
    if is_loopback(url) and not all(is_loopback(f"//{each}") for each in servers):
        message = f"ZooKeeper is on other machines, but this host advertises {url}"
        return warning("listen", message, ADVERTISE)
    return ok("listen", f"this host advertises {url}")
