"""Reads a Compose project, by translating it to a native document and reading that."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from serviced_sched.formats.compose.interpolation import Variables, with_env_files
from serviced_sched.formats.compose.keys import check_keys
from serviced_sched.formats.compose.merge import merge_files
from serviced_sched.formats.compose.mounts import (
    SecretsAndConfigs,
    create_missing_folders,
    find_written_paths,
)
from serviced_sched.formats.compose.networks import Networks
from serviced_sched.formats.compose.project import (
    ComposeOptions,
    ComposeProject,
    find_default_files,
    parse_file,
)
from serviced_sched.formats.compose.service import translate_service
from serviced_sched.formats.compose.service_index import ServiceIndex
from serviced_sched.formats.compose.templates import has_template
from serviced_sched.formats.compose.value_tree import File, Node, Translation
from serviced_sched.formats.compose.warnings import Topic, WarningCollector
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.read import Contents, read_source
from serviced_sched.formats.native.source import MAX_PROBLEMS, Source, combine_problems
from serviced_sched.model.errors import BadInput, Problem, parsed_field
from serviced_sched.model.limits import Allowance
from serviced_sched.model.names import check_name
from serviced_sched.model.project import Project

_APP_VARIABLE = "COMPOSE_PROJECT_NAME"


def read_project(
    project: ComposeProject, options: ComposeOptions, allowance: Allowance
) -> Contents:
    warnings = WarningCollector()
    try:
        return _translate_and_read(
            project, options, Variables(dict(os.environ), allowance, warnings)
        )
    except BadInput as error:  # an empty variable is the likeliest cause of a strange value
        raise BadInput(*error.problems, *warnings.lines(Topic.UNSET)) from None
    except OSError as error:
        raise BadInput(Problem(f"cannot be read: {error.strerror}", str(error.filename))) from None


def _translate_and_read(
    project: ComposeProject, options: ComposeOptions, variables: Variables
) -> Contents:
    variables = with_env_files(variables, project.folder, options.env_files)
    sources = _parse_project_files(project, variables)
    chosen = _find_explicit_app(project, sources, options, variables)
    folder = project.folder.resolve()
    app = chosen or _normalize_app_name(folder.name, str(folder))
    variables = replace(variables, values={**variables.values, _APP_VARIABLE: app})
    root = merge_files([File(source, project.folder, variables) for source in sources])
    title = ", ".join(source.name for source in sources)
    # With --prune, an override file alone would remove every service.
    if not root["services"].entries():
        raise BadInput(Problem("has no services; also name the file that has them", title))
    _check_volume_declarations(root)

    listed = variables.values.get("COMPOSE_PROFILES", "").replace(",", " ").split()
    index, secrets_and_configs = (
        ServiceIndex(root["services"], options.profiles or listed),
        SecretsAndConfigs(root, app),
    )
    networks = Networks(root, index)
    services: list[Node] = []
    problems: list[Problem] = []
    for name in index.names:
        try:
            services.append(
                translate_service(name, root, index, secrets_and_configs, networks, app)
            )
        except BadInput as error:
            problems += error.problems
            if variables.allowance.is_overdrawn or len(problems) > MAX_PROBLEMS:
                break
    if problems:
        raise combine_problems(list(dict.fromkeys(problems)))

    sections = {
        "services": root["services"].with_value(services),
        "networks": networks.declarations(),
    }
    document = root.with_value({"app": app, **sections})
    context = Context(project.folder.absolute(), allowance=variables.allowance)
    contents = read_source(Translation.of(document, root, title), context)
    local = contents.definitions.local
    if options.makes_folders:
        create_missing_folders(variables.warnings, project.folder, local.mounts)
    disabled = (
        node for name, node in root["services"].entries().items() if name not in index.names
    )
    named = (s.environment for build in local.builds.values() for s in build.recipe.secrets)
    definitions = replace(
        contents.definitions,
        local=replace(
            local,
            written_by_others=tuple(find_written_paths(disabled)),
            variables={name: variables.values[name] for name in named if name in variables.values},
        ),
        secret_sources=tuple(secrets_and_configs.sources.values()),
        projects={app: Project(str(folder), named_by_folder=not chosen)},
    )
    return Contents(
        definitions,
        [*variables.warnings.format(title), *contents.warnings],
        source=contents.source,
    )


def _parse_project_files(project: ComposeProject, variables: Variables) -> list[Source]:
    if not project.is_whole_folder:
        return project.sources
    listed = variables.values.get("COMPOSE_FILE", "")
    separator = variables.values.get("COMPOSE_PATH_SEPARATOR") or os.pathsep
    paths = [project.folder / name for name in listed.split(separator) if name]
    usual = paths or find_default_files(project.folder)
    return [*(parse_file(path, variables.allowance) for path in usual), *project.sources]


def _find_explicit_app(
    project: ComposeProject,
    sources: Sequence[Source],
    options: ComposeOptions,
    variables: Variables,
) -> str:
    """Returns the app's name from an option, a variable or `name:`, or "" if none gives it."""
    if options.app is not None:
        return parsed_field("--app", check_name, options.app)
    if chosen := variables.values.get(_APP_VARIABLE):
        return parsed_field(_APP_VARIABLE, check_name, chosen)
    name, where = "", ""
    for source in sources:
        if isinstance(source.tree, dict) and "name" in source.tree:
            alone = replace(source, tree={"name": source.tree["name"]})
            node = File(alone, project.folder, variables).root()["name"]
            name, where = (node.text(), node.where) if node.text("") else (name, where)
    return name and _normalize_app_name(name, where)


def _normalize_app_name(name: str, where: str) -> str:
    try:
        return check_name(re.sub("[^a-z0-9_-]", "", name.lower()).lstrip("_-"))
    except ValueError:
        raise BadInput(Problem("cannot name the app; give a name with --app", where)) from None


def _check_volume_declarations(root: Node) -> None:
    for name, volume in root["volumes"].entries().items():
        if has_template(name):
            raise volume.error("has a template in its key; put the template in its `name`")
        check_keys(volume, "name external driver driver_opts labels")
