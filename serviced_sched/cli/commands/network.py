"""`network`: a host's network daemon, for a sidecar and for uninstalling."""

import logging
import os
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.launch.process import exit_now, start_logging, stop_signal
from serviced_sched.cli.output import say
from serviced_sched.cli.typer_ext import PlainErrors
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.cli.launch.config import Sources

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.1

_Name = Annotated[
    str | None, typer.Option(metavar="NAME", help="The agent's name. Default: the host name.")
]
_DataDir = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The agent's state. Default: under XDG_DATA_HOME."),
]
_Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="SERVICED_SCHED_CONFIG", help="The agent's settings."),
]

GROUP = typer.Typer(name="network", cls=PlainErrors)


@GROUP.callback()
def network() -> None:
    """Run or remove this host's part of the cluster network."""


@GROUP.command()
def serve(name: _Name = None, data_dir: _DataDir = None, config: _Config = None) -> None:
    """Run the network daemon in the foreground, for an agent that has --network-sidecar."""
    from serviced_sched.agent.network import daemon
    from serviced_sched.agent.network.protocol import Folder
    from serviced_sched.cli.launch.config import data_dir_of, logging_of, name_of

    sources = _sources(name, data_dir, config)
    folder = Folder.of_agent(data_dir_of(sources), name_of(sources))
    _require_ability()
    start_logging(*logging_of(sources))
    stopping = stop_signal()
    threading.Thread(target=lambda: stopping.wait() and exit_now(0), daemon=True).start()
    if not folder.settings.exists():
        log.info("waiting for the agent to write %s", folder.settings)
    while not (folder.settings.exists() and folder.key.exists()):
        stopping.wait(_POLL_INTERVAL)
    started_with = folder.settings.read_bytes()
    log.info("running the network daemon in %s", folder.path)
    daemon.serve(folder)
    if folder.settings.exists() and folder.settings.read_bytes() != started_with:
        # Only a new process frees the DNS port. To exit instead would end a sidecar's container,
        # and `wireguard-go` with it.
        log.info("starting again with the agent's new settings")
        os.execv(sys.executable, sys.orig_argv)
    log.info("stopped")


@GROUP.command()
def remove(
    name: _Name = None,
    data_dir: _DataDir = None,
    config: _Config = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if containers would lose their network.")
    ] = False,
) -> None:
    """End the network daemon, and remove its tunnel and rules. Stop the agent first."""
    from serviced_sched.agent.network.protocol import Folder
    from serviced_sched.agent.system import AgentRuns, DataDir
    from serviced_sched.cli.launch.config import data_dir_of, leave_network, name_of, users_of

    sources = _sources(name, data_dir, config)
    name, state = name_of(sources), data_dir_of(sources)
    folder = Folder.of_agent(state, name)
    _require_ability()
    if not folder.path.is_dir():
        raise BadInput(
            f"no agent named {name} has had the cluster network in {state}; "
            "give the agent's --config, or its --name and --data-dir"
        )
    try:
        held = DataDir(state, name)  # which also keeps an agent from starting meanwhile
    except AgentRuns:
        raise BadInput(f"agent {name} runs, and would set the network up again; stop it") from None
    with closing(held):
        if not force and (users := users_of(folder)):
            raise BadInput(
                f"{users}; start the agent and run `drain {name}` first, or pass --force"
            )
        leave_network(folder)
    say(f"removed the cluster network from {name}")


def _sources(name: str | None, data_dir: str | None, config: Path | None) -> "Sources":
    from serviced_sched.cli.doctor.probes import AGENT_SETTINGS
    from serviced_sched.cli.launch.config import Sources

    return Sources(dict.fromkeys(AGENT_SETTINGS) | {"name": name, "data_dir": data_dir}, config)


def _require_ability() -> None:
    from serviced_sched.runtime.network.programs import missing_tools

    if reason := "this command needs root" if os.geteuid() else missing_tools():
        raise BadInput(reason)
