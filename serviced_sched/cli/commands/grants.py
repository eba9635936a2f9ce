"""`grant`: what each app may use, and how much."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.completion import app_names, host_names
from serviced_sched.cli.options import CaFile, ClusterFile, Format, Output, Server, TokenFile
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.target import connect, look_at
from serviced_sched.cli.typer_ext import group
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import format_size


class Part(StrEnum):
    """Each option, under its name in the API."""

    pools = "pool"
    hosts = "host"
    datastores = "datastore"
    networks = "network"
    shared_domains = "shared-domain"
    privileges = "allow"
    cpu = "cpu"
    memory = "memory"
    instances = "instances"


_App = Annotated[
    str,
    typer.Argument(
        metavar="APP", help="Or '*', for every app with no grant.", autocompletion=app_names
    ),
]
_LISTS = ("pools", "hosts", "datastores")
_AMOUNTS: dict[str, Callable[[Any], str]] = {"cpu": str, "memory": format_size, "instances": str}
_PRIVILEGES = "privileged, host-mounts, host-network, capabilities, devices or process"


def list_grants(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List what each app may use, with its use against its quota."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.grants()
    show(rows, output, _print_grants)


def set_grant(
    app: _App,
    pool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A pool that it may use, or a glob.")
    ] = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host, or a glob.", autocompletion=host_names),
    ] = None,
    datastore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A datastore, or a glob.")
    ] = None,
    network: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A shared network that it may join, or a glob."),
    ] = None,
    shared_domain: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name that it may route too, or a glob."),
    ] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="PRIVILEGE", help=f"One of {_PRIVILEGES}.")
    ] = None,
    cpu: Annotated[str | None, typer.Option(metavar="CORES", help="Its quota of cores.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Its quota of memory, like 16G.")
    ] = None,
    instances: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Its quota of instances.")
    ] = None,
    unset: Annotated[
        list[Part] | None,
        typer.Option(
            metavar="OPTION",
            help="Lift that option's limit, or withdraw all that it has allowed.",
        ),
    ] = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Change an app's grant. Each option replaces that part of it, and the rest is kept."""
    values = (pool, host, datastore, network, shared_domain, allow, cpu, memory, instances)
    parts: dict[str, object] = {
        part.name: value for part, value in zip(Part, values, strict=True) if value is not None
    }
    for part in dict.fromkeys(unset or ()):
        if part.name in parts:
            raise BadInput(f"--{part} and --unset {part} contradict each other; keep one")
        parts[part.name] = None
    if not parts:
        raise BadInput("say what to set, such as --pool web or --memory 16G")
    answer = connect(server, token_file, ca_file).set_grant(app, **parts)
    print_warnings(answer["warnings"])
    show(answer, output, lambda row: _print_grants([row]))


def remove_grant(
    app: _App,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Remove an app's grant. That of '*' then holds for it, if there is one."""
    answer = connect(server, token_file, ca_file).remove_grant(app)
    print_warnings(answer["warnings"])
    left = "that of * holds instead" if answer["grant"] else "no limit holds instead"
    show(answer, output, lambda _: print_line(f"removed the grant of {app}; {left}"))


def _print_grants(rows: Sequence[Mapping[str, Any]]) -> None:
    if not rows:
        print_line("no grants: every app may use every host, with no quota")
        return
    headings = ("app", "from", *_LISTS, *_AMOUNTS, "allowed", "networks", "domains")
    print_table([name.upper() for name in headings], map(_cells, rows))


def _cells(row: Mapping[str, Any]) -> list[str]:
    return [
        row["app"],
        row["grant"] * (row["grant"] != row["app"]),
        *("any" if row[kind] is None else ",".join(row[kind]) or "none" for kind in _LISTS),
        *(_against_quota(row, resource) for resource in _AMOUNTS),
        ",".join(row["privileges"]),
        ",".join(row.get("networks", ())),  # an older agent sends none
        ",".join(row.get("shared_domains", ())),
    ]


def _against_quota(row: Mapping[str, Any], resource: str) -> str:
    shown, limit = _AMOUNTS[resource], row["quota"][resource]
    used = shown(row["used"][resource]) if row["used"] else "-"
    return used if limit is None else f"{used}/{shown(limit)}"


GROUP = group(
    "grant",
    "Show and change what each app may use.",
    {"list": list_grants, "set": set_grant, "remove": remove_grant},
)
