"""Commands that show the cluster."""

import time
from typing import Annotated

import typer

from serviced_sched.cli import tables
from serviced_sched.cli.completion import host_names
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import InPool, InState, Limit, OfApp, OnHost, Services
from serviced_sched.cli.output import print_yaml
from serviced_sched.cli.target import Target, warn_if_filter_is_unknown
from serviced_sched.client import Client


@command("ps", "ps web  # also says why each is on its host", "ps --state pending -o json")
def ps(
    names: Services = None,
    app: OfApp = None,
    host: OnHost = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    *,
    target: Target,
) -> None:
    """List instances: where each runs, on which ports, or why it waits."""
    source = target.open()
    rows = source.instances(
        *names or (), app=app, host=host, pool=pool, state=state or (), limit=limit
    )
    warn_if_filter_is_unknown(source, rows, pool=pool)
    now = time.time() if isinstance(source, Client) or not source.now else source.now
    target.show(rows, lambda rows: tables.print_instances(rows, now, why=bool(names)))


@command("services --app shop")
def services(
    names: Services = None,
    app: OfApp = None,
    host: OnHost = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    *,
    target: Target,
) -> None:
    """List services, stopped ones too, with how many instances are ready."""
    source = target.open()
    rows = source.services(
        *names or (), app=app, host=host, pool=pool, state=state or (), limit=limit
    )
    warn_if_filter_is_unknown(source, rows, pool=pool)
    target.show(rows, lambda rows: tables.print_services(rows, addresses=bool(names)))


@command("hosts", "hosts --state unreachable")
def hosts(
    name: Annotated[
        str | None,
        typer.Argument(metavar="HOST", help="Only this host.", autocompletion=host_names),
    ] = None,
    pool: InPool = None,
    state: InState = None,
    limit: Limit = None,
    *,
    target: Target,
) -> None:
    """List hosts, with what is reserved of their capacity."""
    source = target.open()
    rows = source.hosts(host=name, pool=pool, state=state or (), limit=limit)
    warn_if_filter_is_unknown(source, rows, pool=pool)
    target.show(rows, tables.print_hosts)


@command("status")
def status(target: Target) -> None:
    """Show the leader, the store, counts, and what is under way."""
    source = target.open()
    target.show(
        source.status(),
        lambda report: tables.print_status(report, source.services(rolled_back=True)),
    )


@command("snapshot > cluster.yaml")
def snapshot(target: Target) -> None:
    """Print the live state as a definition file, for use with --cluster."""
    target.show(target.open().snapshot(), print_yaml)
