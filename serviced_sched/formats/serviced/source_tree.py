"""Reads a source tree: one directory for each definition, each holding a service.json."""

import json
from collections.abc import Iterable
from pathlib import Path

from serviced_sched.formats.input import check_text_size, read_file
from serviced_sched.formats.serviced.compiled_template import load_nested_children
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.json_fields import Fields, JsonObject
from serviced_sched.formats.serviced.warnings import Topic, WarningCollector
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.limits import Allowance

DEFINITION_FILE = "service.json"
_CONFIGS = "-CONFIGS-"
_FILTERS = "FILTERS"


def load_tree(root: Path, warnings: WarningCollector) -> Definition:
    allowance = warnings.allowance

    def load(folder: Path, name: str, parent: Definition | None) -> Definition:
        file = folder / DEFINITION_FILE
        definition = Definition(
            name, Fields(_read_json(file, allowance), str(file), warnings), parent
        )
        for entry in _list_within_limit(folder.iterdir(), allowance):
            if not entry.is_dir():
                continue
            if entry.name == _CONFIGS:
                definition.config_contents = _read_configs(entry, allowance)
            elif entry.name == _FILTERS:
                warnings.add(Topic.NO_EFFECT, "LogFilters")
            elif entry.is_symlink():
                warnings.add(Topic.LINKED, str(entry.relative_to(root)))
            elif (entry / DEFINITION_FILE).is_file():
                definition.children.append(load(entry, entry.name, definition))
            elif not entry.name.startswith("."):
                warnings.add(Topic.SKIPPED, str(entry.relative_to(root)))
        if not parent and not definition.children:  # a single file, so no directory overrides them
            definition.children = load_nested_children(definition)
        elif definition.fields.get("Services"):
            warnings.add(Topic.NO_EFFECT, "Services (a tree takes them from subdirectories)")
        return definition

    try:
        if root.is_dir() and not (root / DEFINITION_FILE).is_file():
            raise _not_a_tree_error(root)
        return load(root, root.resolve().name, None)
    except OSError as error:
        where = str(error.filename or root)
        raise BadInput(Problem(f"cannot be read: {error.strerror}", where)) from None


def _not_a_tree_error(folder: Path) -> BadInput:
    below = min(folder.glob(f"*/{DEFINITION_FILE}"), default=None)
    fix = f"did you mean {below.parent}?" if below else "name a file, or a folder that has one"
    return BadInput(
        Problem(f"this directory has no {DEFINITION_FILE} or compose.yaml; {fix}", str(folder))
    )


def _list_within_limit(paths: Iterable[Path], allowance: Allowance) -> list[Path]:
    found = []
    for path in paths:
        allowance.spend(limits.TREE_FILES, 1, str(path))
        found.append(path)
    return sorted(found)


def _read_json(file: Path, allowance: Allowance) -> object:
    text = _read_text(file, "utf-8-sig", allowance)
    check_text_size(text, str(file), allowance)
    try:
        return json.loads(text, object_pairs_hook=JsonObject)
    except json.JSONDecodeError as error:
        message = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        raise BadInput(Problem(message + _json_hint(error), f"{file}:{error.lineno}")) from None
    except (RecursionError, ValueError):
        message = "holds a number too long, or nesting too deep, to be read"
        raise BadInput(Problem(message, str(file))) from None


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "; the file is empty, and needs at least {}"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "; remove the comma before it"
    return "; JSON has no comments" if after.startswith(("//", "/*", "#")) else ""


def _read_configs(folder: Path, allowance: Allowance) -> dict[str, str]:
    return {
        f"/{file.relative_to(folder).as_posix()}": _read_text(file, "utf-8", allowance)
        for file in _list_within_limit(folder.rglob("*"), allowance)
        if file.is_file()
    }


def _read_text(file: Path, encoding: str, allowance: Allowance) -> str:
    try:
        return read_file(file, allowance).decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(Problem("not UTF-8 text; save it as UTF-8", f"{file}:{line}")) from None
