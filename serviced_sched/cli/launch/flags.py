"""The flags of `agent`. Help pages import this module, so it imports nothing heavy."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from serviced_sched.client.config import DEFAULT_LISTEN

DEFAULT_ROOT = "/serviced-sched"
INSTALLED_CONFIG = Path("/etc/serviced-sched/agent.yaml")

ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="SERVICED_SCHED_CONFIG", help="The agent's settings."),
]
AgentName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The agent's name. Default: the host name.")
]
AgentDataDir = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The agent's state. Default: under XDG_DATA_HOME."),
]

_HOST_PANEL = "What this host offers"

# Every value stays text here, because `SettingSources` also parses it from a variable or a file.
_Text = str | None
_Texts = list[str] | None


def _flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def _host_flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, rich_help_panel=_HOST_PANEL)


def _security_flag(description: str) -> Any:
    return typer.Option(metavar="FILE", help=description, rich_help_panel="TLS and passwords")


@dataclass(eq=False, repr=False)
class AgentFlags:
    """One flag for each setting of an agent. `launch/config.py` parses the values."""

    zookeeper: Annotated[_Text, _flag("HOSTS", "The ensemble, like zk1:2181,zk2:2181.")] = None
    name: Annotated[_Text, _flag("NAME", "Unique in the cluster. Default: the host name.")] = None
    role: Annotated[_Texts, _flag("scheduler|worker", "What it does. Default: both.")] = None
    listen: Annotated[_Text, _flag("ADDR", f"The API's address. Default: {DEFAULT_LISTEN}.")] = None
    advertise: Annotated[_Text, _flag("ADDR", "Where others reach this host.")] = None
    publish: Annotated[_Text, _flag("IP", "Bind published ports to this. Default: all.")] = None
    network: Annotated[
        _Text,
        _flag("wireguard|vxlan|local", "How containers reach other hosts. Default: wireguard."),
    ] = None
    network_port: Annotated[
        _Text, _flag("PORT", "The tunnel's UDP port; the next two are used too. Default: 4981.")
    ] = None
    network_mtu: Annotated[
        _Text, _flag("BYTES", "The containers' MTU. Default: the host's, up to 1500, less 80.")
    ] = None
    network_sidecar: Annotated[
        bool | None,
        typer.Option(
            "--network-sidecar/--no-network-sidecar",
            help="Leave the network daemon to `network serve`. Default: off.",
        ),
    ] = None
    dns: Annotated[
        bool | None, typer.Option("--dns/--no-dns", help="Answer its containers' DNS. Default: on.")
    ] = None
    dns_listen: Annotated[_Text, _flag("IP:PORT", "Also answer DNS there, for others.")] = None
    dns_upstream: Annotated[
        _Texts, _flag("IP", "A DNS server for other names. Default: this host's.")
    ] = None
    token_file: Annotated[_Text, _flag("FILE", "Holds the administrator's token.")] = None
    secret_key_file: Annotated[_Text, _flag("FILE", "Holds the key that encrypts secrets.")] = None
    tls_cert_file: Annotated[_Text, _security_flag("The API's certificate. Turns HTTPS on.")] = None
    tls_key_file: Annotated[_Text, _security_flag("Its key.")] = None
    ca_file: Annotated[
        _Text, _security_flag("The CA of other agents. Default: the system's CAs.")
    ] = None
    zookeeper_ca_file: Annotated[_Text, _security_flag("The CA of ZooKeeper. Turns TLS on.")] = None
    zookeeper_cert_file: Annotated[
        _Text, _security_flag("A client certificate, if ZooKeeper wants one.")
    ] = None
    zookeeper_key_file: Annotated[_Text, _security_flag("Its key.")] = None
    zookeeper_scheduler_password_file: Annotated[
        _Text, _security_flag("The schedulers' password.")
    ] = None
    zookeeper_worker_password_file: Annotated[
        _Text, _security_flag("The password of every agent.")
    ] = None
    insecure: Annotated[
        bool | None,
        typer.Option(
            "--insecure/--no-insecure",
            help="Allow plain HTTP, or an open ZooKeeper, beyond loopback. Default: off.",
            rich_help_panel="TLS and passwords",
        ),
    ] = None
    data_dir: Annotated[_Text, _flag("DIR", "The agent's state. Default: under XDG_DATA_HOME.")] = (
        None
    )
    root: Annotated[_Text, _flag("PATH", f"The root znode. Default: {DEFAULT_ROOT}.")] = None
    leave_cluster: Annotated[
        _Text, _flag("ID", "Leave this cluster, to join or create another.")
    ] = None
    session_timeout: Annotated[
        _Text, _flag("DURATION", "How long a silent agent counts as alive. Default: 10s.")
    ] = None
    pool: Annotated[_Text, _host_flag("NAME", "This host's pool. Default: default.")] = None
    label: Annotated[_Texts, _host_flag("K=V", "A label of this host.")] = None
    device: Annotated[
        _Texts,
        _host_flag(
            "K=V,...", "GPUs or other devices, like kind=gpu,count=2; also model, id and path."
        ),
    ] = None
    resource: Annotated[
        _Texts, _host_flag("NAME=N", "A named resource of this host, like licences=4.")
    ] = None
    burst: Annotated[
        bool | None,
        typer.Option(
            "--burst/--no-burst",
            help="Use it only when others are full.",
            rich_help_panel=_HOST_PANEL,
        ),
    ] = None
    runtime: Annotated[
        _Texts, _host_flag("docker|process", "What runs instances. Default: docker.")
    ] = None
    cores: Annotated[_Text, _host_flag("CORES", "The total CPU. Default: measured.")] = None
    memory: Annotated[_Text, _host_flag("SIZE", "The total memory. Default: measured.")] = None
    reserve_cpu: Annotated[
        _Text, _host_flag("CORES", "Not offered to services. Default: 0.1 if measured.")
    ] = None
    reserve_memory: Annotated[
        _Text,
        _host_flag("SIZE", "Not offered to services. Default: a tenth, up to 2G, if measured."),
    ] = None
    min_free_memory: Annotated[
        _Text,
        _host_flag("SIZE", "With less it gets no new work; 0 for no check. Default: by its size."),
    ] = None
    min_free_disk: Annotated[
        _Text,
        _host_flag("SIZE", "With less it gets no new work; 0 for no check. Default: by its size."),
    ] = None
    kept_logs: Annotated[
        _Text, _host_flag("SIZE", "For removed containers' output; 0 keeps none. Default: 200M.")
    ] = None
    metrics_token_file: Annotated[_Text, _flag("FILE", "Holds a token for /metrics alone.")] = None
    log_format: Annotated[_Text, _flag("text|json", "The log format. Default: text.")] = None
    log_level: Annotated[
        _Text, _flag("debug|info|warning|error", "The lowest level to log. Default: info.")
    ] = None


SETTING_NAMES = tuple(field.name for field in fields(AgentFlags))
