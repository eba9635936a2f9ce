"""Commands that take definition files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli import secret_sources, tables
from serviced_sched.cli.decorators import command
from serviced_sched.cli.files import SavedPlan
from serviced_sched.cli.optimize import SolverOptions, print_optimization
from serviced_sched.cli.options import (
    ComposeFlags,
    DryRun,
    Files,
    JobOptions,
    Prune,
    WaitOptions,
    report_created_jobs,
)
from serviced_sched.cli.output import (
    Format,
    print_json,
    print_message,
    print_warnings,
    print_yaml,
    show,
)
from serviced_sched.cli.project.options import BuildOptions
from serviced_sched.cli.project_identity import add_identity
from serviced_sched.cli.target import AgentTarget, Output, Target
from serviced_sched.cli.wait import wait_for_changes
from serviced_sched.client import Client
from serviced_sched.client.config import find_running_up
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.formats.compose.project import ComposeOptions
    from serviced_sched.model.api import ApplyResult
    from serviced_sched.model.definitions import Definitions


class DefinitionFiles:
    """Reads definition files in any format, and prepares them for a cluster.

    With `is_local`, the cluster's hosts are this machine.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        options: ComposeOptions | None = None,
        building: BuildOptions | None = None,
        *,
        is_local: bool = False,
        is_preview: bool = False,
        select: Callable[[Definitions], Definitions] = lambda definitions: definitions,
    ) -> None:
        from serviced_sched.cli.project.deploy import Deployment
        from serviced_sched.formats.compose.project import NO_OPTIONS
        from serviced_sched.formats.load import load_definitions

        options = replace(options or NO_OPTIONS, makes_folders=is_local and not is_preview)
        definitions, warnings = load_definitions(paths, options)
        print_warnings(warnings)
        definitions = select(definitions)
        projects = {app: add_identity(each) for app, each in definitions.projects.items()}
        self.deployment = Deployment(
            replace(definitions, projects=projects), building or BuildOptions(), is_local=is_local
        )
        self.definitions, self.document = self.deployment.definitions, self.deployment.document

    def add_file_locations(self) -> AbstractContextManager[None]:
        """Returns a context in which each problem that an agent reports gains its file and line."""
        from serviced_sched.formats.load import add_file_locations

        return add_file_locations(self.definitions)


@command(
    "plan shop.yaml",
    "plan .  # this folder's Compose file",
    "plan --without zone=a  # what losing that zone would do",
)
def plan(
    files: Files = None,
    *,
    compose: ComposeFlags,
    prune: Prune = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the plan for `apply --plan`.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST|LABEL=VALUE", help="As if these hosts were lost."),
    ] = None,
    building: BuildOptions,
    solver: SolverOptions,
    target: Target,
) -> None:
    """Show what applying would do, and where. Exits with 1 if something would wait."""
    target_files = (target.cluster, target.token_file, target.ca_file)
    paths = (*(files or ()), *(compose.env_file or ()), *target_files)
    if out and out.resolve() in {Path(path).resolve() for path in paths if path}:
        raise BadInput(f"--out: {out} is also an input, and would be lost; choose another name")
    if out and without:
        raise BadInput("--without shows a loss that has not happened, so it cannot go with --out")
    if not (files or without or solver.request or target.cluster):
        mention_unread_compose_file("plan")
    loaded = DefinitionFiles(
        files or [], compose.to_options(), building, is_local=is_up(target), is_preview=True
    )
    deployment = loaded.deployment
    if out:
        deployment.check_nothing_is_missing()
    print_warnings(f"`apply` would stop: {problem}" for problem in deployment.missing)
    with loaded.add_file_locations():
        report = target.open().plan(
            loaded.document,
            prune=prune,
            optimize=solver.request,
            without=without or (),
            builds=deployment.unbuilt,
        )
    deployment.mention_unbuilt()
    if out:
        SavedPlan.from_report(*deployment.to_saved(), prune, report).save(out)
    else:  # A saved plan holds no secret values, so `apply --plan` would not fix these warnings.
        report["warnings"] = secret_sources.drop_warnings_that_apply_fixes(
            loaded.definitions, report["warnings"]
        )
    if not target.cluster and loaded.definitions.secret_sources:
        report["warnings"] += secret_sources.find_changed_secret_warnings(
            loaded.definitions, target.connect()
        )
    print_warnings(report["warnings"])
    target.show(report, tables.print_plan)
    if "optimization" in report and not target.is_json:
        print_optimization(report["optimization"])
    raise typer.Exit(1 if report["pending"] or report["blocked"] else 0)


@command("apply shop.yaml --wait", "apply compose.yaml prod.yaml --app shop --prune")
def apply(
    files: Files = None,
    *,
    compose: ComposeFlags,
    prune: Prune = False,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Apply what `plan --out` saved, unless it is stale."),
    ] = None,
    no_start: Annotated[
        bool, typer.Option("--no-start", help="Leave new services stopped, as for `volume import`.")
    ] = False,
    building: BuildOptions,
    solver: SolverOptions,
    job: JobOptions,
    waiting: WaitOptions,
    dry_run: DryRun = False,
    target: AgentTarget,
) -> None:
    """Build what has `build`, and store the definitions. Repeating it changes nothing."""
    client = target.connect()
    if plan and (files or prune or no_start or compose.app or compose.profile or compose.env_file):
        raise BadInput("--plan holds its own files and its own --prune; give it alone")
    if plan and solver.request:
        raise BadInput("--plan holds its own placements; give --optimize to `plan --out` instead")
    if plan:
        result = _apply_saved_plan(target, plan, job, building, dry_run)
    elif files:
        loaded = DefinitionFiles(
            files,
            compose.to_options(),
            building,
            is_local=is_up(target),
            is_preview=dry_run,
            select=_with_services_stopped if no_start else lambda definitions: definitions,
        )
        send = partial(client.apply, prune=prune, optimize=solver.request, job=job.request)
        result = apply_files(client, loaded, send, dry_run)
    else:
        raise BadInput(
            "name the files to apply (`apply .` reads this folder's Compose file), "
            "or a saved plan with --plan"
        )
    print_warnings(result["warnings"] if result["changes"] else ["there was nothing to apply"])
    target.show(result, lambda result: tables.print_changes(result["changes"]))
    if "optimization" in result and not target.is_json:
        print_optimization(result["optimization"])
    if dry_run:
        print_message("note", "this was a dry run, so nothing was changed")
        return
    report_created_jobs(result["jobs"], job, target)
    if waiting.wait and not wait_for_changes(client, result, waiting.seconds):
        raise typer.Exit(1)


@command("convert compose.yaml > shop.yaml")
def convert(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Files or folders in any format; - is standard input."),
    ],
    compose: ComposeFlags,
    output: Output = Format.table,
) -> None:
    """Print any supported format as a definition file."""
    from serviced_sched.formats import load

    document, warnings = load.convert(*paths, options=compose.to_options())
    print_warnings(warnings)
    show(document, output, print_yaml)


@command("schema > serviced-sched.schema.json")
def schema(output: Output = Format.json) -> None:
    """Print the JSON Schema of definition files, for editors. It is always JSON."""
    from serviced_sched.formats.native.schema import json_schema

    print_json(json_schema())


def mention_unread_compose_file(command_name: str) -> None:
    """Says that this folder's Compose file is not read unless named, as Compose would read it."""
    from serviced_sched.formats.compose.project import find_default_files

    try:
        found = find_default_files(Path())
    except OSError:  # For example, this is another user's home folder after `sudo -u`.
        return
    if found:
        note = f"{found[0]} is not read unless it is named, as in `{command_name} .`"
        print_message("note", note)


def is_up(target: Target) -> bool:
    """Returns whether the cluster is an `up` on this machine, whose hosts see its files."""
    running = None if target.cluster else find_running_up()
    return running is not None and running.server in target.connect().destination.servers


def _with_services_stopped(definitions: Definitions) -> Definitions:
    """A service that exists already keeps its state."""
    from msgspec import structs

    services = tuple(structs.replace(each, state="stopped") for each in definitions.services)
    return replace(definitions, services=services)


def apply_files(
    client: Client, loaded: DefinitionFiles, send: Callable[..., ApplyResult], dry_run: bool
) -> ApplyResult:
    """`send` is `Client.apply` with everything but the definitions, the builds and `dry_run`."""
    definitions, deployment = loaded.definitions, loaded.deployment
    deployment.check_nothing_is_missing()
    with loaded.add_file_locations():
        secrets = secret_sources.NewSecrets(definitions, loaded.document, client)
        if dry_run:
            result = deployment.preview(send)
            result["warnings"] = secrets.preview(result["warnings"])
            return result
        delivery = deployment.deliver(client, send)
        with secrets.stored():
            return delivery.apply(send)


def _apply_saved_plan(
    target: Target, path: Path, job: JobOptions, building: BuildOptions, dry_run: bool
) -> ApplyResult:
    saved, client = SavedPlan.load(path), target.connect()
    send = partial(
        client.apply,
        prune=saved.prune,
        expect=saved.expect,
        proposal=saved.proposal,
        job=job.request,
    )
    try:
        if not saved.sources:
            return send(saved.definitions, dry_run=dry_run)
        from serviced_sched.cli.project.deploy import Deployment

        if building != BuildOptions():
            raise BadInput("holds its own options for building; give them to `plan --out` instead")
        deployment = Deployment.from_saved(saved.definitions, saved.sources, is_up(target))
        return deployment.preview(send) if dry_run else deployment.deliver(client, send).apply(send)
    except BadInput as error:
        raise BadInput(*(f"{path}: {problem}" for problem in error.problems)) from None
