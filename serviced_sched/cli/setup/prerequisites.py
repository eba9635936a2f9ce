"""Checks everything that a host needs, before `bootstrap` or `join` changes anything."""

import os
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.ensemble.programs import missing_programs
from serviced_sched.agent.network.protocol import DaemonFolder
from serviced_sched.cli.doctor.host_checks import find_data_dir_problem
from serviced_sched.cli.launch.exposure import stays_on_loopback
from serviced_sched.cli.setup import units
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.units import format_list
from serviced_sched.runtime.docker.engine import probe_daemon
from serviced_sched.runtime.helper_files import rsync_problem
from serviced_sched.runtime.network.tools import find_tool, missing_packages

_DOCKER_TIMEOUT = 30.0
_DAY = 86400.0


def find_systemd_problem() -> Iterator[str]:
    if not units.systemd_runs():
        yield (
            "systemd does not run on this machine, so no unit can be installed; "
            "pass --foreground to run the agent in this process"
        )
    elif os.geteuid():
        yield "installing systemd units needs root; run this with sudo, or pass --foreground"


def find_problems(
    settings: AgentConfig, network: NetworkSettings | None, zookeeper_home: str | None
) -> Iterator[str]:
    """Yields each obstacle with its fix. `zookeeper_home` is None if no ZooKeeper will run here."""
    packages = {}
    if zookeeper_home is not None:
        packages["Java and ZooKeeper"] = missing_programs(zookeeper_home)
    if "worker" in settings.roles and "docker" in settings.runtimes:
        daemon = probe_daemon(_DOCKER_TIMEOUT)
        if daemon.denied:
            yield f"{daemon.problem}; run this command with sudo"
        elif daemon.problem and os.environ.get("DOCKER_HOST"):
            yield f"{daemon.problem}; start Docker, or check DOCKER_HOST"
        elif daemon.problem and find_tool("dockerd"):
            yield f"{daemon.problem}; run `systemctl enable --now docker`"
        elif daemon.problem:
            packages["Docker"] = ["docker.io"]
    if network and not network.sidecar:
        needs_wireguard = network.kind == "wireguard"
        packages["the network's tools"] = missing_packages(needs_wireguard=needs_wireguard)
        if os.geteuid():
            yield "the cluster network needs root; run this with sudo, or pass --network local"
    if network and not DaemonFolder.of_agent(settings.data_dir, settings.name).lock.exists():
        yield from _find_busy_network_port(network)
    if found := find_data_dir_problem(settings.data_dir, settings.name):
        yield f"data-dir: {found[0]} {found[1]}; choose another --data-dir, or run this with sudo"
    yield from _find_address_problem(settings.address)
    yield from _find_clock_problem()
    if lacking := {what: names for what, names in packages.items() if names}:
        if find_rsync_problem(settings):  # Alone it is no obstacle, but one command installs both.
            lacking["rsync"] = ["rsync"]
        yield describe_install(lacking, [name for names in lacking.values() for name in names])


def find_rsync_problem(settings: AgentConfig) -> str:
    return rsync_problem() if "worker" in settings.roles else ""


def describe_install(needs: Iterable[str], packages: list[str]) -> str:
    """The last line is the command, so that it can be copied whole."""
    what = format_list(list(needs), 3)
    sudo = "sudo " if os.geteuid() or os.environ.get("SUDO_USER") else ""
    system = "" if shutil.which("apt-get") else " On Debian or Ubuntu, run:"
    # Without --no-install-recommends, apt may install a kernel too.
    install = f"apt-get install -y --no-install-recommends {' '.join(packages)}"
    return (
        f"this host lacks {what}. Install what is missing, and repeat this command.{system}\n"
        f"{sudo}apt-get update && {sudo}{install}"
    )


def _find_busy_network_port(network: NetworkSettings) -> Iterator[str]:
    port = network.port if network.kind == "wireguard" else network.vxlan_port
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("", port))
        except OSError as error:
            yield (
                f"the cluster network cannot use UDP port {port}: {error.strerror}; "
                "stop what listens there, or choose another --network-port"
            )


def _find_address_problem(address: str) -> Iterator[str]:
    # Debian maps a machine's own name to 127.0.1.1.
    if not is_loopback(address) and stays_on_loopback(address):
        yield (
            f"advertise: {address} stands for a loopback address on this host, where no other "
            "could reach it; give this host's IP address, or correct /etc/hosts"
        )


def _find_clock_problem() -> Iterator[str]:
    """A machine whose clock was never set would make certificates that expired long ago."""
    if time.time() + _DAY < Path(__file__).stat().st_mtime:
        yield (
            f"this host's clock says {datetime.now():%Y-%m-%d}, which is before serviced-sched was "
            "installed; set it, such as with `timedatectl set-ntp true`"
        )
