"""`volume`: the data that the cluster knows."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from serviced_sched.cli.commands.reports import show
from serviced_sched.cli.options import (
    CaFile,
    ClusterFile,
    Format,
    OfApp,
    OnHost,
    Output,
    Server,
    TokenFile,
)
from serviced_sched.cli.output import escape_controls, print_json, print_message, print_table
from serviced_sched.cli.target import check_in_sight, connect, look_at, warn_of_unknown
from serviced_sched.cli.typer_ext import group
from serviced_sched.cli.wait import Line, follow, too_late
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Blocked

Row = Mapping[str, Any]

_TIMEOUT = 600.0

Name = Annotated[
    str, typer.Argument(metavar="NAME", help="NAME or APP.NAME, or a bind mount's path.")
]
Index = Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this instance's.")]
OfService = Annotated[str | None, typer.Option(metavar="NAME", help="Only this service's.")]


def list_volumes(
    app: OfApp = None,
    host: OnHost = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List each volume, path and disk that holds data, with its host and its services."""
    source = look_at(server, token_file, ca_file, cluster)
    check_in_sight(source, app)
    rows = [r for r in source.volumes() if app in (None, r["app"]) and host in (None, r["host"])]
    warn_of_unknown(source, rows, app=app, host=host)
    show(rows, output, _print_volumes)


def adopt_volume(
    name: Name,
    app: OfApp = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="The host that has the data now.")
    ] = None,
    index: Index = None,
    service: OfService = None,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Use data that another cluster created, or that you have copied to another host."""
    client = connect(server, token_file, ca_file)
    answer = client.adopt_volume(name, app=app, host=host, index=index, service=service)

    def progress(asked: Row, now: Row | None) -> Line:
        if now and now["adopted"]:
            return Line(_label(asked), f"{_label(asked)} is adopted", "done")
        return Line(_label(asked), f"{_label(asked)} is being adopted", "waiting")

    _finish(client, answer, progress, output)


def remove_volume(
    name: Name,
    app: OfApp = None,
    host: OnHost = None,
    index: Index = None,
    service: OfService = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Delete a volume that no instance is using, with its data. It asks first."""
    client = connect(server, token_file, ca_file)
    which: dict[str, Any] = {"app": app, "host": host, "index": index, "service": service}
    if not yes:
        _confirm(client.remove_volume(name, **which, dry_run=True)["volumes"])
    answer = client.remove_volume(name, **which)

    def progress(asked: Row, now: Row | None) -> Line:
        label = _label(asked)
        if now is None or (now["state"] in ("new", "in use") and not now["problem"]):
            fate = "deleted" if asked["deleted_by_remove"] else "forgotten; its files are kept"
            return Line(label, f"{label} is {fate}", "done")
        if now["problem"]:
            return Line(label, f"{label} could not be removed: {now['problem']}", "failed")
        return Line(label, f"{label} is being removed", "waiting")

    _finish(client, answer, progress, output)


def _confirm(rows: Sequence[Row]) -> None:
    for row in rows:
        fate = "delete the data of" if row["deleted_by_remove"] else "forget, but not delete,"
        typer.echo(escape_controls(f"This will {fate} {_label(row)}."), err=True)
    typer.echo("Go on? [y/N] ", err=True, nl=False)
    answer = sys.stdin.readline()
    if not answer:
        typer.echo(err=True)
        raise BadInput("nothing was removed, as there was no answer; add --yes to confirm")
    if answer.strip().lower() not in ("y", "yes"):
        raise Blocked("nothing was removed")


def _finish(
    client: Client, answer: Row, progress: Callable[[Row, Row | None], Line], output: Format
) -> None:
    def look(client: Client) -> list[Line]:
        present = {_label(row): row for row in client.volumes()}
        return [progress(asked, present.get(_label(asked))) for asked in answer["volumes"]]

    lines = follow(client, look, _TIMEOUT) or []
    if output == Format.json:
        print_json(answer)
    if any(line.state == "waiting" for line in lines):
        print_message("error", too_late(_TIMEOUT, lines))
    if any(line.state != "done" for line in lines):
        raise typer.Exit(1)


def _label(row: Row) -> str:
    index = "" if row["index"] is None else f"/{row['index']}"
    if row["kind"] == "bind":
        return f"path {row['name']} of app {row['app']} on {row['host']}"
    noun = "disk" if row["kind"] == "disk" else "volume"
    return f"{noun} {row['app']}.{row['name']}{index} on {row['host']}"


def _print_volumes(rows: Sequence[Row]) -> None:
    print_table(
        ("APP", "NAME", "INDEX", "HOST", "KIND", "STATE", "SERVICES", "NOTE"),
        (
            (
                *(row[key] for key in ("app", "name", "index", "host", "kind", "state")),
                ", ".join(row["services"]),
                _note(row),
            )
            for row in rows
        ),
    )


def _note(row: Row) -> str:
    notes = [row["problem"]]
    if row["cluster"]:
        notes.append(f"created by cluster {row['cluster']}")
    if row["target"]:
        notes.append(f"at {row['target']}")
    if row["datastore"]:
        notes.append(f"on datastore {row['datastore']}")
    return "; ".join(filter(None, notes))


GROUP = group(
    "volume",
    "List, adopt and remove the volumes that hold data.",
    {"list": list_volumes, "adopt": adopt_volume, "remove": remove_volume},
)
