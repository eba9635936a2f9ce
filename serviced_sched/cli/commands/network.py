"""`network`: runs a host's network daemon in a sidecar, or removes it when uninstalling."""

import logging
import os
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.flags import AgentDataDir, AgentName, ConfigFile
from serviced_sched.cli.launch.process import exit_now, start_logging, watch_stop_signals
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line
from serviced_sched.cli.typer_ext import PlainErrorGroup
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.cli.launch.config import SettingSources

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.1

GROUP = typer.Typer(name="network", cls=PlainErrorGroup)


@GROUP.callback()
def network() -> None:
    """Run or remove this host's part of the cluster network."""


@GROUP.command()
@command("network serve --config /etc/serviced-sched/agent.yaml")
def serve(name: AgentName = None, data_dir: AgentDataDir = None, config: ConfigFile = None) -> None:
    """Run the network daemon in the foreground, for an agent that has --network-sidecar."""
    from serviced_sched.agent.network import daemon
    from serviced_sched.agent.network.protocol import DaemonFolder
    from serviced_sched.cli.launch.config import read_data_dir, read_logging, read_name

    sources = _read_sources(name, data_dir, config)
    folder = DaemonFolder.of_agent(read_data_dir(sources), read_name(sources))
    _check_root_and_tools()
    start_logging(*read_logging(sources))
    stopping = watch_stop_signals()
    threading.Thread(target=lambda: stopping.wait() and exit_now(0), daemon=True).start()
    if not folder.settings.exists():
        log.info("waiting for the agent to write %s", folder.settings)
    while not (folder.settings.exists() and folder.key.exists()):
        stopping.wait(_POLL_INTERVAL)
    started_with = folder.settings.read_bytes()
    log.info("running the network daemon in %s", folder.path)
    daemon.serve(folder)
    if folder.settings.exists() and folder.settings.read_bytes() != started_with:
        # Only a new process image frees the DNS port. Exiting instead would end the sidecar's
        # container, and `wireguard-go` with it.
        log.info("starting again with the agent's new settings")
        os.execv(sys.executable, sys.orig_argv)
    log.info("stopped")


@GROUP.command()
@command("network remove --config /etc/serviced-sched/agent.yaml")
def remove(
    name: AgentName = None,
    data_dir: AgentDataDir = None,
    config: ConfigFile = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if containers would lose their network.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """End the network daemon, and remove its tunnel and rules. Stop the agent first."""
    from serviced_sched.agent.network.protocol import DaemonFolder
    from serviced_sched.agent.system import DataDir, DataDirInUse
    from serviced_sched.cli.launch.config import read_data_dir, read_name
    from serviced_sched.cli.launch.startup import describe_network_users, leave_network

    sources = _read_sources(name, data_dir, config)
    name, state_dir = read_name(sources), read_data_dir(sources)
    folder = DaemonFolder.of_agent(state_dir, name)
    _check_root_and_tools()
    if not folder.path.is_dir():
        raise BadInput(
            f"no agent named {name} has had the cluster network in {state_dir}; "
            "give the agent's --config, or its --name and --data-dir"
        )
    try:
        lock = DataDir(state_dir, name)  # The lock also keeps an agent from starting meanwhile.
    except DataDirInUse:
        raise BadInput(f"agent {name} runs, and would set the network up again; stop it") from None
    with closing(lock):
        if not force and (users := describe_network_users(folder)):
            raise BadInput(
                f"{users}; start the agent and run `drain {name}` first, or pass --force"
            )
        if dry_run:
            print_line(f"the cluster network would be removed from {name}")
            return
        leave_network(folder)
    print_line(f"removed the cluster network from {name}")


def _read_sources(name: str | None, data_dir: str | None, config: Path | None) -> "SettingSources":
    from serviced_sched.cli.launch.config import SettingSources

    return SettingSources({"name": name, "data_dir": data_dir}, config)


def _check_root_and_tools() -> None:
    from serviced_sched.runtime.network.tools import missing_tools

    if reason := "this command needs root" if os.geteuid() else missing_tools():
        raise BadInput(reason)
