"""The options of commands that can reach a cluster's store with no agent."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.cli.target import Target
from serviced_sched.client.config import xdg_folder
from serviced_sched.model.errors import BadInput

_AGENT_VARIABLES = ("SERVICED_SCHED_ZOOKEEPER", "SERVICED_SCHED_CONFIG")

ZooKeeper = Annotated[
    str | None,
    typer.Option(metavar="HOSTS", help="The ensemble, like zk1:2181,zk2:2181; no agent need run."),
]
Root = Annotated[
    str | None, typer.Option(metavar="PATH", help=f"The root znode. Default: {DEFAULT_ROOT}.")
]


@dataclass
class StoreOptions:
    """The options that lead straight to a store, in ZooKeeper or in the folder of `up`."""

    zookeeper: ZooKeeper = None
    root: Root = None
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An agent's file, which leads to ZooKeeper.")
    ] = None
    data_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder of `up`, or of a scheduler.")
    ] = None

    @property
    def folder(self) -> Path:
        return Path(self.data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute()

    def choose_access(self, target: Target) -> Literal["zookeeper", "folder", "agent"] | None:
        """Returns how the options, or else an agent's variables, say to reach the cluster."""
        texts = {
            "--zookeeper": self.zookeeper,
            "--root": self.root,
            "--data-dir": self.data_dir,
            "--server": target.server,
            "--context": target.context,
        }
        for option, text in texts.items():
            if text == "":
                raise BadInput(f"{option} is empty; give it a value, or leave it out")
        used = [option for option, value in (texts | {"--config": self.config}).items() if value]
        of_agent = {"--server", "--context"}.intersection(used)
        if (self.data_dir and len(used) > 1) or (of_agent and of_agent != set(used)):
            raise BadInput(f"name the cluster in one way, not by {' and '.join(used)}")
        if target.ca_file is not None and used and not of_agent:
            raise BadInput(
                f"--ca-file is the CA of an agent, so it does not go with {used[0]}; "
                "for TLS to ZooKeeper, set zookeeper-ca-file in --config or as a variable"
            )
        if self.data_dir:
            return "folder"
        if of_agent or target.ca_file is not None:
            return "agent"
        return "zookeeper" if used or any(map(os.environ.get, _AGENT_VARIABLES)) else None
