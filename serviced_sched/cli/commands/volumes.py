"""`volume`: lists, adopts, removes, exports and imports the volumes that the cluster knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli.confirmation import Yes, confirm
from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import DryRun, OfApp, OnHost
from serviced_sched.cli.output import (
    print_json,
    print_line,
    print_message,
    print_table,
    print_warnings,
)
from serviced_sched.cli.target import (
    AgentTarget,
    Target,
    check_token_sees_app,
    warn_if_filter_is_unknown,
)
from serviced_sched.cli.typer_ext import command_group
from serviced_sched.cli.wait import ProgressLine, format_timeout, poll
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput
from serviced_sched.model.storage import without_number
from serviced_sched.model.units import counted, format_size

if TYPE_CHECKING:
    from serviced_sched.model.api import VolumeArchive, VolumeRow, VolumesResult


_TIMEOUT = 600.0

_Name = Annotated[
    str, typer.Argument(metavar="NAME", help="NAME or APP.NAME, or a bind mount's path.")
]
_Index = Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this instance's.")]
_OfService = Annotated[str | None, typer.Option(metavar="NAME", help="Only this service's.")]
_Old = Annotated[
    bool, typer.Option("--old", help="The old or incomplete copy that a move has left.")
]
_Location = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Its name on its host, if it has several, such as pgdata.1."),
]


@command("volume list --app shop")
def list_volumes(
    app: OfApp = None,
    host: OnHost = None,
    *,
    target: Target,
) -> None:
    """List each volume, path and disk that holds data, with its host and its services."""
    source = target.open()
    check_token_sees_app(source, app)
    rows = [r for r in source.volumes() if app in (None, r["app"]) and host in (None, r["host"])]
    warn_if_filter_is_unknown(source, rows, app=app, host=host)
    target.show(rows, _print_volumes)


@command("volume adopt pgdata", "volume adopt pgdata --host host-2")
def adopt_volume(
    name: _Name,
    app: OfApp = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="The host that has the data now.")
    ] = None,
    index: _Index = None,
    service: _OfService = None,
    old: _Old = False,
    location: _Location = None,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Use data that another cluster created, that you have copied, or that a move has left."""
    client = target.connect()
    answer = client.adopt_volume(
        name,
        app=app,
        host=host,
        index=index,
        service=service,
        old=old,
        location=location,
        dry_run=dry_run,
    )
    if dry_run:
        _show_dry_run(answer, lambda row: f"This would adopt {_describe_volume(row)}.", target)
        return

    def progress(requested: VolumeRow, current: VolumeRow | None) -> ProgressLine:
        label = _describe_volume(requested)
        if current and current["adopted"] and not current["move"]:
            return ProgressLine(label, f"{label} is adopted", "done")
        return ProgressLine(label, f"{label} is being adopted", "waiting")

    _wait_and_report(client, answer, progress, target)


@command("volume remove shop.pgdata", "volume remove pgdata --old --yes")
def remove_volume(
    name: _Name,
    app: OfApp = None,
    host: OnHost = None,
    index: _Index = None,
    service: _OfService = None,
    old: _Old = False,
    location: _Location = None,
    yes: Yes = False,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Delete a volume that no instance is using, with its data. It asks first."""
    client = target.connect()
    remove = partial(
        client.remove_volume,
        name,
        app=app,
        host=host,
        index=index,
        service=service,
        old=old,
        location=location,
    )
    if dry_run:
        _show_dry_run(remove(dry_run=True), partial(_describe_removal, verb="would"), target)
        return
    if not yes:
        confirm(map(_describe_removal, remove(dry_run=True)["volumes"]), "nothing was removed")
    answer = remove()

    def progress(requested: VolumeRow, current: VolumeRow | None) -> ProgressLine:
        label = _describe_volume(requested)
        if current is None or (current["state"] in ("new", "in use") and not current["problem"]):
            outcome = (
                "deleted" if requested["deleted_by_remove"] else "forgotten; its files are kept"
            )
            return ProgressLine(label, f"{label} is {outcome}", "done")
        if current["problem"]:
            return ProgressLine(
                label, f"{label} could not be removed: {current['problem']}", "failed"
            )
        return ProgressLine(label, f"{label} is being removed", "waiting")

    _wait_and_report(client, answer, progress, target)


@command(
    "volume export shop.pgdata pgdata.tar.gz",
    "volume export uploads --live > uploads.tar",
)
def export_volume(
    name: _Name,
    file: Annotated[
        str,
        typer.Argument(
            metavar="[FILE]",
            help="To write; .gz, .zst, .xz, .bz2 or .lz4 compresses it. - is standard output.",
        ),
    ] = "-",
    app: OfApp = None,
    host: OnHost = None,
    index: _Index = None,
    service: _OfService = None,
    old: Annotated[bool, typer.Option("--old", help="The old copy that a move has left.")] = False,
    live: Annotated[
        bool, typer.Option("--live", help="Even while it is in use. Files may be inconsistent.")
    ] = False,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Write a volume as a tar archive. Its services must be stopped or paused."""
    from serviced_sched.cli import archive_files

    export = partial(
        target.connect().export_volume, app=app, host=host, index=index, service=service, old=old
    )
    if dry_run:
        archive_files.check_replaceable(file)
        answer = export(name, BytesIO(), live=live, dry_run=True)
        target.show(answer, lambda _: print_line(_describe_archive("This would export", answer)))
        return
    is_piped = archive_files.is_standard_output(file)
    if is_piped and target.is_json:
        raise BadInput("the archive itself goes to standard output; name a file, or drop -o json")
    with archive_files.open_to_write(file) as output, archive_files.show_progress() as progress:
        answer = export(name, output, live=live, on_progress=progress)
    print_warnings(answer["warnings"])
    if not is_piped:
        target.show(answer, lambda _: print_line(_describe_archive("Exported", answer)))


@command(
    "volume import shop.pgdata pgdata.tar.gz",
    "volume import uploads uploads.tar --replace",
)
def import_volume(
    name: _Name,
    file: Annotated[
        str,
        typer.Argument(
            metavar="[FILE]", help="A tar archive, which may be compressed. - is standard input."
        ),
    ] = "-",
    app: OfApp = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="The host that has it, or is to get it.")
    ] = None,
    index: _Index = None,
    service: _OfService = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete the files that the volume holds.")
    ] = False,
    folder: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The archive's folder to import; . is all of it."),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Even while it is in use. Restart its services after.")
    ] = False,
    *,
    target: AgentTarget,
    dry_run: DryRun = False,
) -> None:
    """Fill a volume from a tar archive. A volume that a service declares need not exist yet."""
    from serviced_sched.cli import archive_files

    send = partial(target.connect().import_volume, app=app, host=host, index=index, service=service)
    with archive_files.open_to_read(file) as source, archive_files.show_progress() as progress:
        answer = send(
            name,
            source,
            replace=replace,
            live=live,
            folder=folder,
            on_progress=progress,
            dry_run=dry_run,
        )
    print_warnings(answer["warnings"])
    verb = "This would import" if dry_run else "Imported"
    target.show(answer, lambda _: print_line(_describe_archive(verb, answer, "into")))


def _describe_archive(verb: str, answer: VolumeArchive, direction: str = "from") -> str:
    volume, size, files = _describe_volume(answer["volume"]), answer["bytes"], answer["files"]
    if size is None or files is None:
        return f"{verb} {volume}."
    folder = f", from the archive's folder {answer['folder']}," if answer["folder"] else ""
    return f"{verb} {counted(files, 'file')} ({format_size(size)}){folder} {direction} {volume}."


def _describe_removal(row: VolumeRow, verb: str = "will") -> str:
    outcome = "delete the data of" if row["deleted_by_remove"] else "forget, but not delete,"
    return f"This {verb} {outcome} {_describe_volume(row)}."


def _show_dry_run(
    answer: VolumesResult, describe: Callable[[VolumeRow], str], target: Target
) -> None:
    def print_rows(answer: VolumesResult) -> None:
        for row in answer["volumes"]:
            print_line(describe(row))

    target.show(answer, print_rows)


def _wait_and_report(
    client: Client,
    answer: VolumesResult,
    progress: Callable[[VolumeRow, VolumeRow | None], ProgressLine],
    target: Target,
) -> None:
    def fetch_lines(client: Client) -> list[ProgressLine]:
        present = {_identity(row): row for row in client.volumes()}
        return [progress(each, present.get(_identity(each))) for each in answer["volumes"]]

    lines = poll(client, fetch_lines, _TIMEOUT) or []
    if target.is_json:
        print_json(answer)
    if any(line.state == "waiting" for line in lines):
        print_message("error", format_timeout(_TIMEOUT, lines))
    if any(line.state != "done" for line in lines):
        raise typer.Exit(1)


def _identity(row: VolumeRow) -> tuple[str, str, str, str]:
    """Stays the same when a copy is adopted, or when the leader first records a volume."""
    return row["app"], row["host"], row["name"], row["location"]


def _describe_volume(row: VolumeRow) -> str:
    index = "" if row["index"] is None else f"/{row['index']}"
    if row["kind"] == "bind":
        return f"path {row['name']} of app {row['app']} on {row['host']}"
    noun = "disk" if row["kind"] == "disk" else "volume"
    if row["move"]:
        noun = f"the {'old' if row['peer'] else 'incomplete'} copy of {noun}"
    location = f" (stored as {row['location']})" if _has_other_name(row) else ""
    return f"{noun} {row['app']}.{row['name']}{index} on {row['host']}{location}"


def _has_other_name(row: VolumeRow) -> bool:
    """Whether it has a number because its usual name was taken."""
    usual = row["name"] if row["index"] is None else f"{row['name']}.{row['index']}"
    return without_number(row["location"]) == usual != row["location"]


def _print_volumes(rows: Sequence[VolumeRow]) -> None:
    print_table(
        ("APP", "NAME", "INDEX", "HOST", "KIND", "STATE", "SERVICES", "NOTE"),
        (
            (
                *(row["app"], row["name"], row["index"], row["host"], row["kind"], row["state"]),
                ", ".join(row["services"]),
                _format_note(row),
            )
            for row in rows
        ),
    )


def _format_note(row: VolumeRow) -> str:
    notes = [row["problem"]]
    if row["peer"]:
        verb = {"moving": "to", "receiving": "from"}.get(row["state"], "the data moved to")
        notes.append(f"{verb} {row['peer']}")
    if row["state"] == "locked":
        notes.append("an old or incomplete copy, from a move that the cluster has forgotten")
    if _has_other_name(row):
        notes.append(f"stored as {row['location']}")
    if row["cluster"]:
        notes.append(f"created by cluster {row['cluster']}")
    if row["target"]:
        notes.append(f"at {row['target']}")
    if row["datastore"]:
        notes.append(f"on datastore {row['datastore']}")
    return "; ".join(filter(None, notes))


GROUP = command_group(
    "volume",
    "List, adopt, remove, export and import the volumes that hold data.",
    {
        "list": list_volumes,
        "adopt": adopt_volume,
        "remove": remove_volume,
        "export": export_volume,
        "import": import_volume,
    },
)
