"""The options that `bootstrap` and `join` have beside the agent's. It imports nothing heavy."""

from dataclasses import dataclass
from typing import Annotated

import typer

from serviced_sched.cli.launch.flags import ConfigFile
from serviced_sched.cli.options import DryRun


@dataclass
class SetupOptions:
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Run the agent here, and install no unit.")
    ] = False
    config: ConfigFile = None
    dry_run: DryRun = False
    public_address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDR",
            envvar="SERVICED_SCHED_PUBLIC_ADDRESS",
            help="Another address of this scheduler's API, such as a load balancer's.",
        ),
    ] = None
    zookeeper_port: Annotated[
        int | None,
        typer.Option(
            metavar="PORT",
            envvar="SERVICED_SCHED_ZOOKEEPER_PORT",
            help="The managed ZooKeeper's port; the next two are used too. Default: 4984.",
        ),
    ] = None
    zookeeper_home: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="An unpacked Apache ZooKeeper. Default: the system's package."
        ),
    ] = None
