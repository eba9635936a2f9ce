"""Commands that take definition files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from serviced_sched.cli import tables
from serviced_sched.cli.connecting import connect, look_at
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    ClusterFile,
    Files,
    Format,
    Output,
    Prune,
    Server,
    Timeout,
    TokenFile,
    Wait,
    parsed,
    read_text,
)
from serviced_sched.cli.output import warn_of
from serviced_sched.cli.progress import wait_for
from serviced_sched.cli.reports import print_yaml, show
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.units import parse_duration

_PLAN_FORMAT = 1


class SavedPlan(msgspec.Struct):
    plan_format: int
    definitions: dict[str, Any]
    prune: bool
    expect: dict[str, str]


class DefinitionFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        from serviced_sched.formats.load import load_definitions
        from serviced_sched.formats.native.write import definitions_document

        self.definitions, warnings = load_definitions(paths)
        self.document = definitions_document(self.definitions)
        warn_of(warnings)

    @contextmanager
    def located(self) -> Iterator[None]:
        """Add file and line to the problems that the cluster finds with a service."""
        try:
            yield
        except BadInput as error:
            origins = self.definitions.origins
            located = (Problem(p.message, origins.get(p.service, p.where)) for p in error.problems)
            raise BadInput(*located) from None


def plan(
    files: Files = None,
    prune: Prune = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the plan for `apply --plan`.")
    ] = None,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
) -> None:
    """Show what applying would do, and where. Exits with 1 if something would wait."""
    wanted = DefinitionFiles(files or [])
    with wanted.located():
        report = look_at(server, token_file, cluster).plan(wanted.document, prune=prune)
    if out:
        _save(SavedPlan(_PLAN_FORMAT, wanted.document, prune, report["expect"]), out)
    warn_of(report["warnings"])
    show(report, output, tables.print_plan)
    raise typer.Exit(int(bool(report["pending"] or report["blocked"])))


def apply(
    files: Files = None,
    prune: Prune = False,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Apply what `plan --out` saved, unless it is stale."),
    ] = None,
    wait: Wait = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
) -> None:
    """Store definitions. Repeating it changes nothing."""
    patience = parsed("timeout", parse_duration, timeout)
    client = connect(server, token_file)
    if plan and (files or prune):
        raise BadInput("--plan holds its own files and its own --prune; give it alone")
    if plan:
        saved = _load(plan)
        result = client.apply(saved.definitions, prune=saved.prune, expect=saved.expect)
    elif files:
        wanted = DefinitionFiles(files)
        with wanted.located():
            result = client.apply(wanted.document, prune=prune)
    else:
        raise BadInput("name the files to apply, or a saved plan with --plan")
    warn_of(result["warnings"])
    show(result, output, lambda result: tables.print_changes(result["changes"]))
    if wait and not wait_for(client, result["changes"], patience):
        raise typer.Exit(1)


def convert(
    path: Annotated[Path, typer.Argument(help="A file or tree in any supported format.")],
    output: Output = Format.table,
) -> None:
    """Print any supported format as a definition file."""
    from serviced_sched.formats import load

    document, warnings = load.convert(path)
    warn_of(warnings)
    show(document, output, print_yaml)


def write_privately(path: Path, data: bytes) -> None:
    """For files that hold a token, or a service's environment."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None


def _save(saved: SavedPlan, path: Path) -> None:
    write_privately(path, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")


def _load(path: Path) -> SavedPlan:
    try:
        saved = msgspec.json.decode(read_text(path), type=SavedPlan)
    except msgspec.DecodeError as error:
        raise BadInput(f"{path}: is not a saved plan ({error}); make one with plan --out") from None
    if saved.plan_format > _PLAN_FORMAT:
        raise BadInput(f"{path}: was saved by a newer version; plan again with this one")
    return saved
