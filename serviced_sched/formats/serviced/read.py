"""Reads serviced's files as definitions. Each reader also returns at most one warning."""

from pathlib import Path

from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.read import read_source
from serviced_sched.formats.native.source import (
    MAX_PROBLEMS_TO_FIND,
    KeyPath,
    Source,
    combine_problems,
    format_path,
)
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.formats.serviced.compiled_template import load_template
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.endpoints import Exports
from serviced_sched.formats.serviced.service import translate_service
from serviced_sched.formats.serviced.source_tree import DEFINITION_FILE, load_tree
from serviced_sched.formats.serviced.warnings import Topic, WarningCollector
from serviced_sched.formats.unique_names import make_names_from_paths
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.limits import Allowance
from serviced_sched.model.names import valid_name
from serviced_sched.model.service import Service


def read_template(
    data: object, path: Path, allowance: Allowance | None = None
) -> tuple[Definitions, list[str]]:
    """Reads a compiled template or a single definition. `data` is the parsed JSON of `path`."""
    warnings = WarningCollector(allowance)
    return _build_definitions(load_template(data, path, warnings)), warnings.format(str(path))


def read_tree(path: Path, allowance: Allowance | None = None) -> tuple[Definitions, list[str]]:
    """Reads a source tree. `path` is its directory, or the service.json in that directory."""
    folder = path.parent if path.name == DEFINITION_FILE else path
    warnings = WarningCollector(allowance)
    return _build_definitions(load_tree(folder, warnings)), warnings.format(str(path))


def _build_definitions(root: Definition) -> Definitions:
    runnable = [definition for definition in root.walk() if definition.has_command]
    if not runnable:
        raise _nothing_to_run_error(root)
    app = valid_name(root.name)
    names = make_names_from_paths([definition.lineage for definition in runnable])
    exports = _collect_exports(runnable, names)
    services: list[Service] = []
    origins: dict[str, str] = {}
    problems: list[Problem] = []
    for definition, name in zip(runnable, names, strict=True):
        if len(problems) >= MAX_PROBLEMS_TO_FIND:
            break
        try:
            service = translate_service(definition, app, name, exports)
        except BadInput as error:
            problems += error.problems
            if definition.fields.warnings.allowance.is_overdrawn:
                break
            continue
        services.append(service)
        origins[service.key] = definition.fields.where()
        problems += _check_as_native(service, origins[service.key])
    if problems:
        raise combine_problems(problems)
    return Definitions(services=tuple(services), apps=frozenset({app}), origins=origins)


def _collect_exports(runnable: list[Definition], names: list[str]) -> Exports:
    exports = Exports()
    problems: list[Problem] = []
    for definition, name in zip(runnable, names, strict=True):
        try:
            exports.add(definition, name)
        except BadInput as error:
            problems += error.problems
            if (
                len(problems) >= MAX_PROBLEMS_TO_FIND
                or definition.fields.warnings.allowance.is_overdrawn
            ):
                break
    if problems:
        raise combine_problems(problems)
    return exports


def _check_as_native(service: Service, origin: str) -> list[Problem]:
    """Applies the native format's checks now, while problems can still name the serviced file."""
    document = definitions_document(Definitions((service,)))
    source = _ConvertedService(document, f"{origin}, converted to {service.name}")
    try:
        read_source(source, Context())
    except BadInput as error:
        return [Problem(p.message, p.where or source.name) for p in error.problems]
    return []


class _ConvertedService(Source):
    """A native document with one service. Its problems point at the serviced definition."""

    def where(self, path: KeyPath) -> str:
        keys = format_path(path[2:])  # without the leading `services[0]`
        return f"{self.name}.{keys}" if keys else self.name


def _nothing_to_run_error(root: Definition) -> BadInput:
    causes = root.fields.warnings.lines(Topic.MISSPELT, Topic.UNKNOWN, Topic.SKIPPED, Topic.LINKED)
    message = "no definition has a Command, so there is nothing to run"
    return root.fields.error("", "; ".join([message, *(causes or ["add one"])]))
