"""serviced's files as definitions. Each reader also returns its warnings: at most one."""

from pathlib import Path

from serviced_sched.formats.naming import service_names
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.read import read_source
from serviced_sched.formats.native.source import MAX_SOUGHT, KeyPath, Source, capped, format_path
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.formats.serviced.compiled import is_template, load_template
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.imports import Exports
from serviced_sched.formats.serviced.notes import Notes, Topic
from serviced_sched.formats.serviced.service import service_of
from serviced_sched.formats.serviced.tree import DEFINITION_FILE, load_tree
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.limits import Allowance
from serviced_sched.model.names import valid_name
from serviced_sched.model.service import Service

__all__ = ["is_template", "read_template", "read_tree"]


def read_template(
    data: object, path: Path, allowance: Allowance | None = None
) -> tuple[Definitions, list[str]]:
    """A compiled template or a single definition, given as the parsed JSON of `path`."""
    notes = Notes(allowance)
    return _definitions(load_template(data, path, notes)), notes.warnings(str(path))


def read_tree(path: Path, allowance: Allowance | None = None) -> tuple[Definitions, list[str]]:
    """A source tree, given as its directory or as the service.json in it."""
    folder = path.parent if path.name == DEFINITION_FILE else path
    notes = Notes(allowance)
    return _definitions(load_tree(folder, notes)), notes.warnings(str(path))


def _definitions(root: Definition) -> Definitions:
    runnable = [definition for definition in root.walk() if definition.runs]
    if not runnable:
        raise _nothing_to_run(root)
    app = valid_name(root.name)
    names = service_names([definition.lineage for definition in runnable])
    exports = _exports(runnable, names)
    services: list[Service] = []
    origins: dict[str, str] = {}
    problems: list[Problem] = []
    for definition, name in zip(runnable, names, strict=True):
        if len(problems) >= MAX_SOUGHT:
            break
        try:
            service = service_of(definition, app, name, exports)
        except BadInput as error:
            problems += error.problems
            if definition.fields.notes.allowance.is_overdrawn:
                break
            continue
        services.append(service)
        origins[service.key] = definition.fields.where()
        problems += _native_refusals(service, origins[service.key])
    if problems:
        raise capped(problems)
    return Definitions(services=tuple(services), apps=frozenset({app}), origins=origins)


def _exports(runnable: list[Definition], names: list[str]) -> Exports:
    exports = Exports()
    problems: list[Problem] = []
    for definition, name in zip(runnable, names, strict=True):
        try:
            exports.add(definition, name)
        except BadInput as error:
            problems += error.problems
            if len(problems) >= MAX_SOUGHT or definition.fields.notes.allowance.is_overdrawn:
                break
    if problems:
        raise capped(problems)
    return exports


def _native_refusals(service: Service, origin: str) -> list[Problem]:
    """The native format's limits hold for every service; here they can still name its file."""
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


def _nothing_to_run(root: Definition) -> BadInput:
    causes = root.fields.notes.lines(Topic.MISSPELT, Topic.UNKNOWN, Topic.SKIPPED, Topic.LINKED)
    message = "no definition has a Command, so there is nothing to run"
    return root.fields.error("", "; ".join([message, *(causes or ["add one"])]))
