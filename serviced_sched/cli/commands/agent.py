"""`agent`: runs one member of a cluster on ZooKeeper."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from serviced_sched.cli.decorators import command
from serviced_sched.cli.launch.flags import AgentFlags
from serviced_sched.cli.launch.process import (
    exit_now,
    start_logging,
    tune_interpreter,
    warm_up,
    watch_stop_signals,
)

log = logging.getLogger(__name__)

_REFUSAL_CHECK_INTERVAL = 0.2


@command(
    "agent --config /etc/serviced-sched/agent.yaml",
    "agent --zookeeper zk1:2181 --role worker --insecure",
)
def agent(
    flags: AgentFlags,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", envvar="SERVICED_SCHED_CONFIG", help="These settings as YAML."
        ),
    ] = None,
) -> None:
    """Run a cluster member. Each setting can also come from SERVICED_SCHED_<NAME> or --config."""
    from serviced_sched.agent.agent import Agent
    from serviced_sched.api.server import ApiServer
    from serviced_sched.cli.launch import startup
    from serviced_sched.cli.launch.config import (
        SettingSources,
        open_listener,
        open_zookeeper,
        read_agent_config,
        read_ensemble,
        read_logging,
        read_zookeeper_security,
    )
    from serviced_sched.cli.launch.exposure import check_agent_exposure
    from serviced_sched.cli.launch.network_config import read_network

    stopping = watch_stop_signals()
    sources = SettingSources(vars(flags), config)
    ensemble, root = read_ensemble(sources)
    exposure = check_agent_exposure(sources)
    listener = open_listener(sources)
    settings = read_agent_config(sources, listener)
    if network_settings := read_network(sources, settings):
        api_port = listener.getsockname()[1]
        settings = replace(
            settings, network=startup.with_control_ports(network_settings, api_port, ensemble)
        )

    start_logging(*read_logging(sources))
    if exposure:
        log.warning("%s", exposure)
    store = open_zookeeper(sources, settings.session_timeout)
    member = Agent(settings, store, f"ZooKeeper at {ensemble}, under {root}")
    server = ApiServer(member, listener)
    startup.leave_unused_network(settings)
    startup.start_dns(member, sources)
    startup.secure_zookeeper(store, read_zookeeper_security(sources), stopping)
    if "scheduler" in settings.roles:
        warm_up()
    tune_interpreter()
    member.start()
    server.start()
    log.info("%s (%s) serves the API at %s", settings.name, ", ".join(settings.roles), settings.url)
    while not stopping.wait(_REFUSAL_CHECK_INTERVAL) and not member.refusal:
        pass
    server.stop()
    member.stop()
    if member.refusal:
        log.error("%s", member.refusal)
        exit_now(2)
    log.info("stopped; any instances keep running")
    exit_now(0)
