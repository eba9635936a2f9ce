"""`grant`: shows and changes what each app may use, and how much."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from serviced_sched.cli.completion import app_names, host_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun
from serviced_sched.cli.output import print_line, print_table, print_warnings
from serviced_sched.cli.target import AgentTarget, Target
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import format_size

if TYPE_CHECKING:
    from serviced_sched.model.api import GrantRow


_App = Annotated[
    str,
    typer.Argument(
        metavar="APP", help="Or '*', for every app with no grant.", autocompletion=app_names
    ),
]
T = TypeVar("T")
_PRIVILEGES = "privileged, host-mounts, host-network, capabilities, devices or process"


class GrantPart(StrEnum):
    """Each member's name is a field in the API, and its value is the option that sets it."""

    pools = "pool"
    hosts = "host"
    datastores = "datastore"
    networks = "network"
    shared_domains = "shared-domain"
    privileges = "allow"
    cpu = "cpu"
    memory = "memory"
    instances = "instances"


@command("grant list")
def list_grants(target: Target) -> None:
    """List what each app may use, with its use against its quota."""
    target.show(target.open().grants(), _print_grants)


@command("grant set shop --pool web --cpu 8 --memory 16G", "grant set shop --unset memory")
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
        list[GrantPart] | None,
        typer.Option(
            metavar="OPTION",
            help="Lift that option's limit, or withdraw all that it has allowed.",
        ),
    ] = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Change an app's grant. Each option replaces that part of it, and the rest is kept."""
    values = (pool, host, datastore, network, shared_domain, allow, cpu, memory, instances)
    parts: dict[str, object] = {
        part.name: value for part, value in zip(GrantPart, values, strict=True) if value is not None
    }
    for part in dict.fromkeys(unset or ()):
        if part.name in parts:
            raise BadInput(f"--{part} and --unset {part} contradict each other; keep one")
        parts[part.name] = None
    if not parts:
        raise BadInput("say what to set, such as --pool web or --memory 16G")
    answer = target.connect().set_grant(app, dry_run=dry_run, **parts)
    print_warnings(answer["warnings"])
    target.show(answer, lambda row: _print_grants([row]))
    if dry_run and not target.is_json:
        print_line("That would be its grant. Nothing was changed.")


@command("grant remove shop")
def remove_grant(app: _App, target: AgentTarget, dry_run: DryRun = False) -> None:
    """Remove an app's grant. The grant of '*' then applies to the app, if there is one."""
    answer = target.connect().remove_grant(app, dry_run=dry_run)
    print_warnings(answer["warnings"])
    outcome = "the grant of * applies instead" if answer["grant"] else "no limit applies now"
    text = f"removed the grant of {app}; {outcome}"
    if dry_run:
        successor = "the grant of *" if answer["grant"] else "no limit"
        text = f"the grant of {app} would be removed, and {successor} would apply"
    target.show(answer, lambda _: print_line(text))


GROUP = command_group(
    "grant",
    "Show and change what each app may use.",
    {"list": list_grants, "set": set_grant, "remove": remove_grant},
)


def _print_grants(rows: Sequence[GrantRow]) -> None:
    if not rows:
        print_line("no grants: every app may use every host, with no quota")
        return
    headings = (
        *("APP", "FROM", "POOLS", "HOSTS", "DATASTORES", "CPU", "MEMORY", "INSTANCES"),
        *("ALLOWED", "NETWORKS", "DOMAINS"),
    )
    print_table(headings, map(_format_grant, rows))


def _format_grant(row: GrantRow) -> list[str]:
    used, quota = row["used"], row["quota"]
    return [
        row["app"],
        row["grant"] if row["grant"] != row["app"] else "",
        *map(_format_allowed, (row["pools"], row["hosts"], row["datastores"])),
        _format_use(used["cpu"] if used else None, quota["cpu"], str),
        _format_use(used["memory"] if used else None, quota["memory"], format_size),
        _format_use(used["instances"] if used else None, quota["instances"], str),
        ",".join(row["privileges"]),
        ",".join(row["networks"]),
        ",".join(row["shared_domains"]),
    ]


def _format_allowed(names: Sequence[str] | None) -> str:
    return "any" if names is None else ",".join(names) or "none"


def _format_use(used: T | None, limit: T | None, format_amount: Callable[[T], str]) -> str:
    text = "-" if used is None else format_amount(used)
    return text if limit is None else f"{text}/{format_amount(limit)}"
