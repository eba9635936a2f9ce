"""`up`: a whole cluster on this machine."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.definitions import DefinitionFiles
from serviced_sched.cli.options import Files, parsed
from serviced_sched.cli.output import say, warn_of
from serviced_sched.cli.progress import wait_for
from serviced_sched.cli.serving import exit_now, start_logging, stop_signal
from serviced_sched.client import Client
from serviced_sched.client.locating import xdg_folder
from serviced_sched.model.units import counted, parse_cpu, parse_size

_SHOW_TABLE_AFTER = 20.0  # even if something is still pending


def up(
    files: Files = None,
    hosts: Annotated[int, typer.Option(min=1, max=100, help="How many hosts to act as.")] = 1,
    listen: Annotated[
        str, typer.Option(metavar="ADDR", help="For the API; port 0 takes a free one.")
    ] = "127.0.0.1:0",
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Its state. Default: under XDG_DATA_HOME.")
    ] = None,
    cores: Annotated[
        str | None, typer.Option(metavar="N", help="Of each host. Default: this machine's.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each host. Default: this machine's.")
    ] = None,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C stops it and its instances."""
    from serviced_sched.cli.local_cluster import local_cluster

    wanted = DefinitionFiles(files or [])
    stopping = stop_signal()
    start_logging(logging.WARNING)
    with local_cluster(
        (data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute(),
        hosts,
        listen,
        cpu=parsed("cores", parse_cpu, cores) if cores else None,
        memory=parsed("memory", parse_size, memory) if memory else None,
        needs_docker=any(service.task.image for service in wanted.definitions.services),
    ) as target:
        client = Client(*target)
        with wanted.located():
            warn_of(client.apply(wanted.document)["warnings"])
        say(f"A cluster of {counted(hosts, 'host')} is up at {target.server}.")
        wait_for(client, client.services(), _SHOW_TABLE_AFTER, stopping.is_set, level="warning")
        if rows := client.instances():
            say()
            tables.print_instances(rows)
        say()
        say("In another terminal, try `serviced-sched ps`. Ctrl-C stops everything.")
        stopping.wait()
    exit_now(0)
