"""The options of commands that can reach a cluster's store with no agent."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.model.errors import BadInput

_AGENT_VARIABLES = ("SERVICED_SCHED_ZOOKEEPER", "SERVICED_SCHED_CONFIG")

ZooKeeper = Annotated[
    str | None,
    typer.Option(metavar="HOSTS", help="The ensemble, like zk1:2181,zk2:2181; no agent need run."),
]
Root = Annotated[
    str | None, typer.Option(metavar="PATH", help=f"In ZooKeeper. Default: {DEFAULT_ROOT}.")
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An agent's file, which names the ensemble.")
]
DataDir = Annotated[str | None, typer.Option(metavar="DIR", help="The one that `up` is given.")]


def choose_store_access(
    zookeeper: str | None,
    root: str | None,
    config: Path | None,
    data_dir: str | None,
    server: str | None = None,
    ca_file: str | None = None,
) -> Literal["zookeeper", "folder", "agent"] | None:
    """By the options, or else by an agent's variables."""
    named = {"--zookeeper": zookeeper, "--root": root, "--data-dir": data_dir, "--server": server}
    for option in (option for option, text in named.items() if text == ""):
        raise BadInput(f"{option} is empty; give it a value, or leave it out")
    given = [option for option, text in (named | {"--config": config}).items() if text]
    if (data_dir or server) and len(given) > 1:
        raise BadInput(f"name the cluster in one way, not by {' and '.join(given)}")
    if ca_file is not None and given and not server:
        raise BadInput(
            f"--ca-file vouches for an agent, so it does not go with {given[0]}; "
            "for TLS to ZooKeeper, set zookeeper-ca-file in --config or as a variable"
        )
    if data_dir or server or ca_file is not None:
        return "folder" if data_dir else "agent"
    return "zookeeper" if given or any(map(os.environ.get, _AGENT_VARIABLES)) else None
