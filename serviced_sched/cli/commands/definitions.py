"""Commands that take definition files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serviced_sched.cli import exact as optimizing
from serviced_sched.cli import secret_sources, tables
from serviced_sched.cli.commands.reports import print_yaml, show
from serviced_sched.cli.files import SavedPlan
from serviced_sched.cli.options import (
    DEFAULT_TIMEOUT,
    After,
    CaFile,
    ClusterFile,
    ComposeApp,
    EnvFiles,
    Files,
    Format,
    Output,
    Priority,
    Profiles,
    Prune,
    Reason,
    Server,
    Timeout,
    TokenFile,
    Wait,
    job_options,
    parse_option,
    tell_of_jobs,
)
from serviced_sched.cli.output import print_json, print_warnings
from serviced_sched.cli.project_identity import add_identity
from serviced_sched.cli.target import connect, look_at, warn_of_unread_compose_file
from serviced_sched.cli.wait import wait_for
from serviced_sched.model.errors import BadInput
from serviced_sched.model.units import parse_duration

if TYPE_CHECKING:
    from serviced_sched.formats.compose.project import ComposeOptions


def compose_options(
    app: str | None = None, profiles: Profiles = None, env_files: EnvFiles = None
) -> "ComposeOptions":
    from serviced_sched.formats.compose.project import ComposeOptions

    return ComposeOptions(app, tuple(profiles or ()), tuple(env_files or ()))


class DefinitionFiles:
    def __init__(self, paths: Sequence[Path], options: "ComposeOptions | None" = None) -> None:
        from serviced_sched.formats.load import load_definitions
        from serviced_sched.formats.native.write import definitions_document, non_default_fields

        self.definitions, warnings = load_definitions(paths, options or compose_options())
        self.document = definitions_document(self.definitions)
        if projects := {app: add_identity(each) for app, each in self.definitions.projects.items()}:
            self.definitions = replace(self.definitions, projects=projects)
            self.document["projects"] = [
                {"app": a} | non_default_fields(p) for a, p in projects.items()
            ]
        print_warnings(warnings)

    def located(self) -> AbstractContextManager[None]:
        from serviced_sched.formats.load import add_file_locations

        return add_file_locations(self.definitions)


def plan(
    files: Files = None,
    app: ComposeApp = None,
    profile: Profiles = None,
    env_file: EnvFiles = None,
    prune: Prune = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the plan for `apply --plan`.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST|LABEL=VALUE", help="As if these hosts were lost."),
    ] = None,
    optimize: optimizing.Optimize = False,
    time_limit: optimizing.TimeLimit = None,
    fewest_hosts: optimizing.FewestHosts = False,
    output: Output = Format.table,
    cluster: ClusterFile = None,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show what applying would do, and where. Exits with 1 if something would wait."""
    named = (*(files or ()), *(env_file or ()), cluster, token_file, ca_file)
    inputs = {Path(path).resolve() for path in named if path}
    if out and out.resolve() in inputs:
        raise BadInput(f"--out: {out} is also an input, and would be lost; choose another name")
    if out and without:
        raise BadInput("--without shows a loss that has not happened, so it cannot go with --out")
    exact = optimizing.request(optimize, time_limit, fewest_hosts)
    if not (files or without or exact or cluster):
        warn_of_unread_compose_file("plan")
    wanted = DefinitionFiles(files or [], compose_options(app, profile, env_file))
    with wanted.located():
        report = look_at(server, token_file, ca_file, cluster).plan(
            wanted.document, prune=prune, optimize=exact, without=without or ()
        )
    if out:
        SavedPlan.of(wanted.document, prune, report).save(out)
    else:  # a saved plan holds no values, so `apply --plan` stores none
        report["warnings"] = secret_sources.drop_warnings_that_apply_fixes(
            wanted.definitions, report["warnings"]
        )
    if not cluster and wanted.definitions.secret_sources:
        client = connect(server, token_file, ca_file)
        report["warnings"] += secret_sources.find_changed_secret_warnings(
            wanted.definitions, client
        )
    print_warnings(report["warnings"])
    show(report, output, tables.print_plan)
    if output is Format.table:
        optimizing.print_outcome(report)
    raise typer.Exit(int(bool(report["pending"] or report["blocked"])))


def apply(
    files: Files = None,
    app: ComposeApp = None,
    profile: Profiles = None,
    env_file: EnvFiles = None,
    prune: Prune = False,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Apply what `plan --out` saved, unless it is stale."),
    ] = None,
    optimize: optimizing.Optimize = False,
    time_limit: optimizing.TimeLimit = None,
    fewest_hosts: optimizing.FewestHosts = False,
    priority: Priority = None,
    reason: Reason = None,
    after: After = None,
    wait: Wait = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    output: Output = Format.table,
    server: Server = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Store definitions. Repeating it changes nothing."""
    patience = parse_option("timeout", parse_duration, timeout)
    job = job_options(priority, reason, after)
    exact = optimizing.request(optimize, time_limit, fewest_hosts)
    client = connect(server, token_file, ca_file)
    if plan and (files or prune or app or profile or env_file):
        raise BadInput("--plan holds its own files and its own --prune; give it alone")
    if plan and exact:
        raise BadInput("--plan holds its own placements; give --optimize to `plan --out` instead")
    if plan:
        saved = SavedPlan.load(plan)
        try:
            result = client.apply(
                saved.definitions,
                prune=saved.prune,
                expect=saved.expect,
                proposal=saved.proposal,
                job=job,
            )
        except BadInput as error:
            raise BadInput(*(f"{plan}: {problem}" for problem in error.problems)) from None
    elif files:
        wanted = DefinitionFiles(files, compose_options(app, profile, env_file))
        with (
            wanted.located(),
            secret_sources.store_missing_secrets(wanted.definitions, wanted.document, client),
        ):
            result = client.apply(wanted.document, prune=prune, optimize=exact, job=job)
    else:
        raise BadInput(
            "name the files to apply (`apply .` reads this folder's Compose file), "
            "or a saved plan with --plan"
        )
    print_warnings(result["warnings"] if result["changes"] else ["there was nothing to apply"])
    show(result, output, lambda result: tables.print_changes(result["changes"]))
    if output is Format.table:
        optimizing.print_outcome(result)
    tell_of_jobs(result, job, format_names=output is Format.table)
    if wait and not wait_for(client, result["changes"], patience, jobs=result.get("jobs", ())):
        raise typer.Exit(1)


def convert(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Files or folders in any format; - is standard input."),
    ],
    app: ComposeApp = None,
    profile: Profiles = None,
    env_file: EnvFiles = None,
    output: Output = Format.table,
) -> None:
    """Print any supported format as a definition file."""
    from serviced_sched.formats import load

    document, warnings = load.convert(*paths, options=compose_options(app, profile, env_file))
    print_warnings(warnings)
    show(document, output, print_yaml)


def schema(output: Output = Format.json) -> None:
    """Print the JSON Schema of definition files, for editors. It is always JSON."""
    from serviced_sched.formats.native.schema import json_schema

    print_json(json_schema())
