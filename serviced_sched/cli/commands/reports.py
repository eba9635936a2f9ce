"""Commands that show the cluster."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.completion import host_names
from serviced_sched.cli.options import (
    CaFile,
    ClusterFile,
    Format,
    InPool,
    InState,
    Limit,
    OfApp,
    OnHost,
    Output,
    Server,
    Services,
    TokenFile,
)
from serviced_sched.cli.output import print_json
from serviced_sched.cli.target import look_at, warn_of_unknown
from serviced_sched.client import Client


def show(data: Any, output: Format, as_table: Callable[[Any], None]) -> None:
    (print_json if output is Format.json else as_table)(data)


def print_yaml(document: dict[str, Any]) -> None:
    from serviced_sched.formats.native.write import to_yaml

    typer.echo(to_yaml(document).encode(), nl=False)


def ps(
    names: Services = None,
    app: OfApp = None,
    host: OnHost = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List instances: where each runs, on which ports, or why it waits."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.instances(
        *names or (), app=app, host=host, pool=pool, state=state or (), limit=limit
    )
    warn_of_unknown(source, rows, pool=pool)
    now = time.time() if isinstance(source, Client) or not source.now else source.now
    show(rows, output, lambda rows: tables.print_instances(rows, now, why=bool(names)))


def services(
    names: Services = None,
    app: OfApp = None,
    host: OnHost = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List services, stopped ones too, with how many instances are ready."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.services(
        *names or (), app=app, host=host, pool=pool, state=state or (), limit=limit
    )
    warn_of_unknown(source, rows, pool=pool)
    show(rows, output, lambda rows: tables.print_services(rows, addresses=bool(names)))


def hosts(
    name: Annotated[
        str | None,
        typer.Argument(metavar="HOST", help="Only this host.", autocompletion=host_names),
    ] = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List hosts, with what is reserved of their capacity."""
    source = look_at(server, token_file, ca_file, cluster)
    rows = source.hosts(host=name, pool=pool, state=state or (), limit=limit)
    warn_of_unknown(source, rows, pool=pool)
    show(rows, output, tables.print_hosts)


def status(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show the leader, the store, counts, and what is under way."""
    source = look_at(server, token_file, ca_file, cluster)

    report = source.status()
    show(
        report,
        output,
        lambda report: tables.print_status(report, source.services(rolled_back=True)),
    )


def snapshot(
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print the live state as a definition file, for use with --cluster."""
    show(look_at(server, token_file, ca_file, cluster).snapshot(), output, print_yaml)
