"""A Compose project, read by way of the native document that it stands for."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from serviced_sched.formats.compose.dependencies import Roll
from serviced_sched.formats.compose.interpolation import Variables, with_env_files
from serviced_sched.formats.compose.keys import check_keys
from serviced_sched.formats.compose.merge import assembled
from serviced_sched.formats.compose.mounts import Attachments, make_folders
from serviced_sched.formats.compose.networks import Networks
from serviced_sched.formats.compose.nodes import File, Node, Translation
from serviced_sched.formats.compose.notes import Notes, Topic
from serviced_sched.formats.compose.project import ComposeOptions, Project, parse_file, usual_files
from serviced_sched.formats.compose.service import native_service
from serviced_sched.formats.compose.templates import has_template
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.read import Contents, read_source
from serviced_sched.formats.native.source import MAX_PROBLEMS, Source, capped
from serviced_sched.model.errors import BadInput, Problem, parsed_field
from serviced_sched.model.limits import Allowance
from serviced_sched.model.names import check_name
from serviced_sched.model.project import Project as ProjectRecord

_APP = "COMPOSE_PROJECT_NAME"


def read_project(project: Project, options: ComposeOptions, allowance: Allowance) -> Contents:
    notes = Notes()
    try:
        return _read(project, options, Variables(dict(os.environ), allowance, notes))
    except BadInput as error:  # an empty variable is the likeliest cause of a strange value
        raise BadInput(*error.problems, *notes.lines(Topic.UNSET)) from None
    except OSError as error:
        raise BadInput(Problem(f"cannot be read: {error.strerror}", str(error.filename))) from None


def _read(project: Project, options: ComposeOptions, variables: Variables) -> Contents:
    variables = with_env_files(variables, project.folder, options.env_files)
    sources = _sources(project, variables)
    chosen = _chosen_app(project, sources, options, variables)
    folder = project.folder.resolve()
    app = chosen or _app_name(folder.name, str(folder))
    variables = replace(variables, values={**variables.values, _APP: app})
    root = assembled([File(source, project.folder, variables) for source in sources])
    title = ", ".join(source.name for source in sources)
    if not root["services"].entries():  # with --prune, a lone override would empty the app
        raise BadInput(Problem("has no services; also name the file that has them", title))
    _check_declarations(root)

    listed = variables.values.get("COMPOSE_PROFILES", "").replace(",", " ").split()
    roll, attachments = Roll(root["services"], options.profiles or listed), Attachments(root, app)
    networks = Networks(root, roll)
    services: list[Node] = []
    problems: list[Problem] = []
    for name in roll.names:
        try:
            services.append(native_service(name, root, roll, attachments, networks, app))
        except BadInput as error:
            problems += error.problems
            if variables.allowance.is_overdrawn or len(problems) > MAX_PROBLEMS:
                break
    if problems:
        raise capped(list(dict.fromkeys(problems)))

    sections = {"services": root["services"].holding(services), "networks": networks.declarations()}
    document = root.holding({"app": app, **sections})
    context = Context(project.folder.absolute(), allowance=variables.allowance)
    contents = read_source(Translation.of(document, title), context)
    if options.makes_folders:
        make_folders(variables.notes, project.folder)
    definitions = replace(
        contents.definitions,
        secret_sources=tuple(attachments.sources.values()),
        projects={app: ProjectRecord(str(folder), named_by_folder=not chosen)},
    )
    return Contents(
        definitions,
        [*variables.notes.warnings(title), *contents.warnings],
    )


def _sources(project: Project, variables: Variables) -> list[Source]:
    if not project.is_whole_folder:
        return project.sources
    listed = variables.values.get("COMPOSE_FILE", "")
    separator = variables.values.get("COMPOSE_PATH_SEPARATOR") or os.pathsep
    paths = [project.folder / name for name in listed.split(separator) if name]
    usual = paths or usual_files(project.folder)
    return [*(parse_file(path, variables.allowance) for path in usual), *project.sources]


def _chosen_app(
    project: Project, sources: Sequence[Source], options: ComposeOptions, variables: Variables
) -> str:
    """Empty if nothing names the app, so that its folder does."""
    if options.app is not None:
        return parsed_field("--app", check_name, options.app)
    if chosen := variables.values.get(_APP):
        return parsed_field(_APP, check_name, chosen)
    name, where = "", ""
    for source in sources:
        if isinstance(source.tree, dict) and "name" in source.tree:
            alone = replace(source, tree={"name": source.tree["name"]})
            node = File(alone, project.folder, variables).root()["name"]
            name, where = (node.text(), node.where) if node.text("") else (name, where)
    return name and _app_name(name, where)


def _app_name(name: str, where: str) -> str:
    try:
        return check_name(re.sub("[^a-z0-9_-]", "", name.lower()).lstrip("_-"))
    except ValueError:
        raise BadInput(Problem("cannot name the app; give a name with --app", where)) from None


def _check_declarations(root: Node) -> None:
    for name, volume in root["volumes"].entries().items():
        if has_template(name):
            raise volume.refusal("has a template in its key; put the template in its `name`")
        check_keys(volume, "name external driver driver_opts labels")
