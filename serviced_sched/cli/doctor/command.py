"""The options of `doctor`.

Help pages import this module, so it imports the checks only to run them.
"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.doctor.findings import (
    all_passed,
    as_json,
    print_findings,
)
from serviced_sched.cli.launch.flags import INSTALLED_CONFIG, AgentDataDir, AgentName
from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import Format, print_json
from serviced_sched.cli.store_options import Root, ZooKeeper
from serviced_sched.cli.target import CaFile, ContextName, Output, TokenFile
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration

_MAX_TIMEOUT = 3600.0


@command(
    "doctor",
    "doctor --server 10.0.0.5",
    "doctor --host a1 --host b7  # test the network between these",
)
def doctor(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="SERVICED_SCHED_CONFIG",
            help=f"The agent's settings. Default, unless a server is named: {INSTALLED_CONFIG}.",
        ),
    ] = None,
    name: AgentName = None,
    data_dir: AgentDataDir = None,
    zookeeper: ZooKeeper = None,
    root: Root = None,
    context: ContextName = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="ADDR", help="Any agent. Default: SERVICED_SCHED_SERVER, or this host's own."
        ),
    ] = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    host: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            metavar="NAME",
            help="Test the network between these. Default: up to 16.",
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for each answer.")
    ] = "10s",
    output: Output = Format.table,
) -> None:
    """Check this host and its cluster, and print the fix for each failure. Changes nothing."""
    from serviced_sched.cli.doctor.probes import find_scope
    from serviced_sched.cli.doctor.runner import run_checks

    seconds = parse_option("timeout", _parse_timeout, timeout)
    # The findings already say everything that the store would log.
    logging.getLogger("serviced_sched").addHandler(logging.NullHandler())
    flags = {"zookeeper": zookeeper, "root": root, "ca_file": ca_file}
    if host and len(set(host)) < 2:
        raise BadInput("--host: a path has two ends; give it for at least two hosts")
    scope = find_scope(config, INSTALLED_CONFIG, flags, server, token_file, context, name, data_dir)
    findings = run_checks(scope, seconds, host or ())
    if output is Format.json:
        print_json(as_json(findings))
    else:
        print_findings(findings)
    raise typer.Exit(0 if all_passed(findings) else 1)


def _parse_timeout(text: str) -> float:
    if not 0 < (seconds := parse_duration(text)) <= _MAX_TIMEOUT:
        raise ValueError("it must be longer than zero and at most 1h, like 10s")
    return seconds
