"""`agent`: one member of a cluster on ZooKeeper."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.cli.launch.process import (
    exit_now,
    start_logging,
    stop_signal,
    tune_interpreter,
    warm_up,
)
from serviced_sched.client.config import DEFAULT_LISTEN

log = logging.getLogger(__name__)

_REFUSAL_CHECK_INTERVAL = 0.2
_OFFER = "What this host offers"


def _flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def _offer(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, rich_help_panel=_OFFER)


def _security(description: str) -> Any:
    return typer.Option(metavar="FILE", help=description, rich_help_panel="TLS and passwords")


_One = str | None
_Many = list[str] | None


def agent(
    context: typer.Context,
    zookeeper: Annotated[_One, _flag("HOSTS", "The ensemble, like zk1:2181,zk2:2181.")] = None,
    name: Annotated[_One, _flag("NAME", "Unique in the cluster. Default: the host name.")] = None,
    role: Annotated[_Many, _flag("scheduler|worker", "What it does. Default: both.")] = None,
    listen: Annotated[_One, _flag("ADDR", f"For the API. Default: {DEFAULT_LISTEN}.")] = None,
    advertise: Annotated[_One, _flag("ADDR", "Where others reach this host.")] = None,
    publish: Annotated[_One, _flag("IP", "Bind published ports to this. Default: all.")] = None,
    network: Annotated[
        _One,
        _flag("wireguard|vxlan|local", "How containers reach other hosts. Default: wireguard."),
    ] = None,
    network_port: Annotated[
        _One, _flag("PORT", "The tunnel's UDP port; the next two are used too. Default: 4981.")
    ] = None,
    network_mtu: Annotated[
        _One, _flag("BYTES", "Of containers. Default: the host's, up to 1500, less 80.")
    ] = None,
    network_sidecar: Annotated[
        bool | None,
        typer.Option(
            "--network-sidecar/--no-network-sidecar",
            help="Leave the network daemon to `network serve`. Default: off.",
        ),
    ] = None,
    dns: Annotated[
        bool | None, typer.Option("--dns/--no-dns", help="Answer its containers' DNS. Default: on.")
    ] = None,
    dns_listen: Annotated[_One, _flag("IP:PORT", "Also answer DNS there, for others.")] = None,
    dns_upstream: Annotated[
        _Many, _flag("IP", "Asked for other names. Default: this host's.")
    ] = None,
    token_file: Annotated[_One, _flag("FILE", "Holds the administrator's token.")] = None,
    secret_key_file: Annotated[_One, _flag("FILE", "Holds the key that encrypts secrets.")] = None,
    tls_cert_file: Annotated[_One, _security("The API's certificate. Turns HTTPS on.")] = None,
    tls_key_file: Annotated[_One, _security("Its key.")] = None,
    ca_file: Annotated[_One, _security("Vouches for other agents. Default: the system's.")] = None,
    zookeeper_ca_file: Annotated[_One, _security("Vouches for ZooKeeper. Turns TLS on.")] = None,
    zookeeper_cert_file: Annotated[
        _One, _security("A client certificate, if it wants one.")
    ] = None,
    zookeeper_key_file: Annotated[_One, _security("Its key.")] = None,
    zookeeper_scheduler_password_file: Annotated[_One, _security("For schedulers alone.")] = None,
    zookeeper_worker_password_file: Annotated[_One, _security("For every agent.")] = None,
    data_dir: Annotated[_One, _flag("DIR", "Its state. Default: under XDG_DATA_HOME.")] = None,
    root: Annotated[_One, _flag("PATH", f"In ZooKeeper. Default: {DEFAULT_ROOT}.")] = None,
    leave_cluster: Annotated[
        _One, _flag("ID", "Give up this cluster, to join or create another.")
    ] = None,
    session_timeout: Annotated[
        _One, _flag("DURATION", "How long it counts as live when silent. Default: 10s.")
    ] = None,
    pool: Annotated[_One, _offer("NAME", "This host's pool. Default: default.")] = None,
    label: Annotated[_Many, _offer("K=V", "A label of this host.")] = None,
    device: Annotated[
        _Many,
        _offer("K=V,...", "Cards, like kind=gpu,count=2; also model, id and path."),
    ] = None,
    burst: Annotated[
        bool | None,
        typer.Option(
            "--burst/--no-burst", help="Use it only when others are full.", rich_help_panel=_OFFER
        ),
    ] = None,
    runtime: Annotated[
        _Many, _offer("docker|process", "What runs instances. Default: docker.")
    ] = None,
    cores: Annotated[_One, _offer("CORES", "In total. Default: measured.")] = None,
    memory: Annotated[_One, _offer("SIZE", "In total. Default: measured.")] = None,
    reserve_cpu: Annotated[
        _One, _offer("CORES", "Kept from services. Default: 0.1 if measured.")
    ] = None,
    reserve_memory: Annotated[
        _One, _offer("SIZE", "Kept from services. Default: a tenth, up to 2G, if measured.")
    ] = None,
    metrics_token_file: Annotated[_One, _flag("FILE", "Holds a token for /metrics alone.")] = None,
    log_format: Annotated[_One, _flag("text|json", "Of its log. Default: text.")] = None,
    log_level: Annotated[
        _One, _flag("debug|info|warning|error", "The least that it logs. Default: info.")
    ] = None,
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
    from serviced_sched.cli.launch.config import (
        Sources,
        answer_dns,
        ensemble_of,
        guard,
        leave_unused_network,
        listener_of,
        logging_of,
        network_of,
        open_zookeeper,
        security_of,
        settings_of,
        with_control_ports,
    )

    stopping = stop_signal()
    sources = Sources({k: v for k, v in context.params.items() if k != "config"}, config)
    ensemble, root = ensemble_of(sources, DEFAULT_ROOT)
    listener = listener_of(sources)
    settings = settings_of(sources, listener)
    if network_settings := network_of(sources, settings):
        api_port = listener.getsockname()[1]
        settings = replace(
            settings, network=with_control_ports(network_settings, api_port, ensemble)
        )

    start_logging(*logging_of(sources))
    store = open_zookeeper(sources, settings.session_timeout)
    member = Agent(settings, store, f"ZooKeeper at {ensemble}, under {root}")
    server = ApiServer(member, listener)
    leave_unused_network(settings)
    answer_dns(member, sources)
    guard(store, security_of(sources), stopping)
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
