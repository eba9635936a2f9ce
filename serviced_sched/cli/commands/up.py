"""`up`: runs a whole cluster on this machine."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.commands.dashboard import format_link
from serviced_sched.cli.commands.definitions import DefinitionFiles, mention_unread_compose_file
from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.process import exit_now, start_logging, watch_stop_signals
from serviced_sched.cli.options import ComposeFlags, DryRun, Files, parse_option
from serviced_sched.cli.output import print_line, print_message, print_warnings
from serviced_sched.cli.project.options import LocalBuildOptions
from serviced_sched.cli.wait import wait_for_all_services
from serviced_sched.client import Client
from serviced_sched.client.config import xdg_folder
from serviced_sched.client.contexts import UP, load_contexts
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import counted, parse_cpu, parse_size

# After this many seconds the table appears, even if something is still pending.
_SHOW_TABLE_AFTER = 20.0
_SIGNAL_CHECK_INTERVAL = 0.2


@command("up shop.yaml --hosts 3", "up .  # this folder's Compose file")
def up(
    files: Files = None,
    *,
    compose: ComposeFlags,
    hosts: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=100, help="How many hosts. Default: as before, or 1."),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="ADDR", help="The API's address; port 0 takes a free one.")
    ] = "127.0.0.1:0",
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow --listen beyond loopback, in plain HTTP.")
    ] = False,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The cluster's state. Default: under XDG_DATA_HOME."),
    ] = None,
    cores: Annotated[
        str | None, typer.Option(metavar="CORES", help="Each host's CPU. Default: this machine's.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Each host's memory. Default: this machine's."),
    ] = None,
    building: LocalBuildOptions,
    dry_run: DryRun = False,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C stops it and its instances."""
    from serviced_sched.cli.launch.exposure import check_up_exposure
    from serviced_sched.cli.launch.local_cluster import preview_local_cluster, run_local_cluster

    if exposure := check_up_exposure(listen, insecure):
        print_message("warning", exposure)
    loaded = DefinitionFiles(
        files or [], compose.to_options(), building, is_local=True, is_preview=dry_run
    )
    if not files:
        mention_unread_compose_file("up")
    loaded.deployment.check_nothing_is_missing()
    folder = (data_dir or xdg_folder("XDG_DATA_HOME") / "up").absolute()
    cpu = parse_option("cores", parse_cpu, cores) if cores is not None else None
    size = parse_option("memory", parse_size, memory) if memory is not None else None
    if dry_run:
        result = preview_local_cluster(folder, loaded)
        print_warnings(result["warnings"])
        tables.print_changes(result["changes"])
        print_message("note", "this was a dry run, so nothing was changed or started")
        return
    stopping = watch_stop_signals()
    start_logging("warning")
    with run_local_cluster(folder, loaded, hosts, listen, cpu=cpu, memory=size) as (agent, count):
        client = Client(*agent)
        print_line(f"A cluster of {counted(count, 'host')} is up at {agent.server}.")
        wait_for_all_services(client, _SHOW_TABLE_AFTER, stopping.is_set)
        if not stopping.is_set():
            if rows := client.instances():
                print_line()
                tables.print_instances(rows, time.time())
            print_line()
            hint = "" if sys.stdout.isatty() else " (`serviced-sched dashboard` signs you in)"
            print_line(f"Dashboard: {format_link(agent)}{hint}")
            print_line(f"In another terminal, {_first_step()}. Ctrl-C stops everything.")
        # This polls, because a signal that goes to another thread, as after Ctrl-Z, would not
        # interrupt a wait that has no timeout.
        while not stopping.wait(_SIGNAL_CHECK_INTERVAL):
            pass
    exit_now(0)


def _first_step() -> str:
    with suppress(BadInput):  # `up` itself needs no context, so a damaged file must not stop it.
        if load_contexts().current not in ("", UP):
            return f"run `serviced-sched context use {UP}`, and then try `serviced-sched ps`"
    return "try `serviced-sched ps`"
