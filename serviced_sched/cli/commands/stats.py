"""The `stats` command, which shows measured use."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.completion import service_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import InPool, OfApp, OnHost, split_instance
from serviced_sched.cli.output import print_table
from serviced_sched.cli.tables import format_service, instance_name
from serviced_sched.cli.target import AgentTarget, warn_if_filter_is_unknown
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import parent_name
from serviced_sched.model.units import format_size

if TYPE_CHECKING:
    from serviced_sched.model import api

_MISSING = "?"
_NONE = "-"
_Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SERVICE[/INDEX]", help="Services, or instances.", autocompletion=service_names
    ),
]


class Grouping(StrEnum):
    instance = "instance"
    service = "service"
    host = "host"


@command("stats", "stats web/0", "stats --by service --app shop", "stats --by host -o json")
def stats(
    names: _Targets = None,
    by: Annotated[Grouping, typer.Option(help="What each row sums.")] = Grouping.instance,
    app: OfApp = None,
    host: OnHost = None,
    pool: InPool = None,
    *,
    target: AgentTarget,
) -> None:
    """Show measured CPU and memory, beside reservations and limits.

    CPU is in cores, and memory is the working set. A `?` marks a figure that is not known.
    """
    wanted = [split_instance(name) for name in names or ()]
    if by is not Grouping.instance and any(index is not None for _, index in wanted):
        raise BadInput(f"--by {by} sums whole services; leave out the index")
    client, services = target.connect(), [name for name, _ in wanted]
    rows: Sequence[api.MeasuredUse]
    if by is Grouping.host:
        rows = hosts = client.host_stats(*services, app=app, host=host, pool=pool)
        target.show(hosts, _print_hosts)
    elif by is Grouping.service:
        rows = sums = client.service_stats(*services, app=app, host=host, pool=pool)
        target.show(sums, _print_services)
    else:
        found = client.stats(*services, app=app, host=host, pool=pool)
        rows = instances = [row for row in found if not wanted or _is_among(row, wanted)]
        target.show(instances, _print_instances)
    warn_if_filter_is_unknown(client, rows, pool=pool)


def _is_among(row: api.InstanceStats, wanted: Sequence[tuple[str, int | None]]) -> bool:
    services = (row["service"], parent_name(row["service"]))
    names = {*services, *(f"{row['app']}.{service}" for service in services)}
    return any(name in names and index in (None, row["index"]) for name, index in wanted)


def _print_instances(rows: Sequence[api.InstanceStats]) -> None:
    print_table(
        ("INSTANCE", "HOST", *_headings("LIMIT"), "DETAIL"),
        (
            (instance_name(row), row["host"], *_figures(row, row["limits"]), row["reason"])
            for row in rows
        ),
    )


def _print_services(rows: Sequence[api.ServiceStats]) -> None:
    print_table(
        ("SERVICE", "INSTANCES", *_headings("LIMIT"), "DETAIL"),
        (
            (
                format_service(row["app"], row["service"]),
                row["instances"],
                *_figures(row, row["limits"]),
                _describe_gaps(row),
            )
            for row in rows
        ),
    )


def _print_hosts(rows: Sequence[api.HostStats]) -> None:
    print_table(
        ("HOST", "INSTANCES", *_headings("CAPACITY"), "DETAIL"),
        (
            (
                row["host"],
                row["instances"],
                *_figures(row, row["capacity"]),
                row["reason"] or _describe_gaps(row),
            )
            for row in rows
        ),
    )


def _headings(ceiling: str) -> tuple[str, ...]:
    return "CPU USED", "RESERVED", ceiling, "MEMORY USED", "RESERVED", ceiling


def _figures(row: api.MeasuredUse, ceiling: api.UseLimits | api.Resources) -> tuple[str, ...]:
    cpu, memory, reserved = row["cpu"], row["memory"], row["reserved"]
    return (
        _MISSING if cpu is None else f"{cpu:.3f}",
        *(f"{cores:g}" if cores else _NONE for cores in (reserved["cpu"], ceiling["cpu"])),
        _MISSING if memory is None else format_size(memory),
        *(format_size(size) if size else _NONE for size in (reserved["memory"], ceiling["memory"])),
    )


def _describe_gaps(row: api.SummedUse) -> str:
    missing = row["instances"] - row["measured"]
    return f"{missing} of {row['instances']} not measured" if missing else ""
