"""The entry point for reading files: detects the format of each input, and calls its reader."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serviced_sched.formats.compose.project import (
    NO_OPTIONS,
    ComposeOptions,
    ComposeProject,
    find_default_files,
    is_compose,
)
from serviced_sched.formats.compose.read import read_project
from serviced_sched.formats.ganeti.read import is_ganeti, read_ganeti
from serviced_sched.formats.input import STANDARD_INPUT, display_name, read_text
from serviced_sched.formats.local_mounts import plan_mounts, with_host_folders
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.json_text import parse_json
from serviced_sched.formats.native.read import (
    Contents,
    datastore_key,
    describes_cluster,
    explain_duplicate,
    pool_key,
    read_source,
)
from serviced_sched.formats.native.snapshot import snapshot_without_hosts
from serviced_sched.formats.native.source import Source, combine_problems
from serviced_sched.formats.native.write import (
    cluster_document,
    definitions_document,
    with_local_sources,
)
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.formats.serviced.compiled_template import is_template
from serviced_sched.formats.serviced.read import read_template, read_tree
from serviced_sched.formats.serviced.source_tree import DEFINITION_FILE
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.host import Pool
from serviced_sched.model.limits import Allowance, check_totals
from serviced_sched.model.local_sources import combine_sources
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore

_ONLY_FOR_COMPOSE = (
    "--app, --profile and --env-file are for Compose files, and none was given; "
    "a definition file names its app with `app:`"
)


def load_definitions(
    paths: Sequence[Path], options: ComposeOptions = NO_OPTIONS
) -> tuple[Definitions, list[str]]:
    """Returns the combined definitions of these inputs, and the warnings."""
    parts, problems = _read_all(paths, lambda _: False, options)
    warnings: list[str] = []
    for name, contents in parts:
        warnings += contents.warnings
        if contents.cluster:
            warnings += (
                f"{name}: {message}" for message in _warn_of_snapshot_keys(contents.cluster)
            )
    definitions, clashes = _merge_definitions(
        [(name, contents.definitions) for name, contents in parts]
    )
    if problems or clashes:
        raise BadInput(*problems, *(combine_problems(clashes).problems))
    return definitions, warnings


def _warn_of_snapshot_keys(cluster: Snapshot) -> Iterator[str]:
    """Yields warnings for the keys that are ignored when a snapshot is read as definitions."""
    advice = "to plan on them, pass the file with --cluster"
    if cluster.hosts:
        yield f"its hosts and placements are ignored, as live hosts register themselves; {advice}"
    records = {
        "settings": cluster.settings != DEFAULT_SETTINGS,
        "history": cluster.history,
        "jobs": cluster.jobs,
        "grants": cluster.grants,
        "filters": cluster.filters,
        "schedules": cluster.schedules,
        "runs": cluster.runs,
        "estimates": cluster.estimates,
    }
    if keys := [key for key, given in records.items() if given]:
        yield f"keys that only a snapshot has are ignored ({', '.join(keys)}); {advice}"


def load_snapshot(
    path: Path, check: Callable[[Snapshot], None] = lambda _: None
) -> tuple[Snapshot, float, list[str]]:
    """Returns the cluster that a file describes, its time (0.0 if absent), and the warnings."""
    contents = _read_one(path, lambda _: True, NO_OPTIONS)
    snapshot = contents.cluster or snapshot_without_hosts(contents.definitions)
    with add_file_locations(contents.definitions):
        check(snapshot)
    return snapshot, contents.time, contents.warnings


@contextmanager
def add_file_locations(definitions: Definitions) -> Iterator[None]:
    """Adds the file and line to problems that checks of the whole cluster raise in this block."""

    def with_origin(problem: Problem) -> Problem:
        if problem.pool:
            key = pool_key(problem.pool)
        elif problem.datastore:
            key = datastore_key(problem.datastore)
        else:
            key = problem.service
        return Problem(problem.message, definitions.origins.get(key, problem.where))

    try:
        yield
    except BadInput as error:
        if not any(with_origin(problem).where != problem.where for problem in error.problems):
            raise
        raise combine_problems([with_origin(problem) for problem in error.problems]) from None


def convert(*paths: Path, options: ComposeOptions = NO_OPTIONS) -> tuple[dict[str, Any], list[str]]:
    """Returns the inputs as one native document, and the warnings.

    A snapshot is converted as a snapshot only if it is the only input.
    """
    if len(paths) == 1:
        contents = _read_one(paths[0], describes_cluster, options)
    else:
        contents = Contents(*load_definitions(paths, options))
    mounts = plan_mounts(contents.definitions)
    if mounts.conflicts:
        raise combine_problems(mounts.conflicts)
    definitions = with_host_folders(contents.definitions, mounts)
    document = with_local_sources(definitions_document(definitions), definitions, mounts.sent)
    if contents.cluster:
        document |= cluster_document(contents.cluster, contents.time)
    unset = [
        f"the value of secret {source.key} is left out; store it with `secret set {source.key}`"
        for source in contents.definitions.secret_sources
    ]
    return document, contents.warnings + mounts.warnings + unset


def read_inputs(paths: Sequence[Path], options: ComposeOptions) -> list[tuple[str, Contents]]:
    """Returns the name and contents of each input, where `load_definitions` would combine them."""
    parts, problems = _read_all(paths, lambda _: False, options)
    _, clashes = _merge_definitions([(name, contents.definitions) for name, contents in parts])
    if problems or clashes:
        raise BadInput(*problems, *(combine_problems(clashes).problems))
    return parts


def _read_one(
    path: Path, is_snapshot: Callable[[Source], bool], options: ComposeOptions
) -> Contents:
    parts, problems = _read_all([path], is_snapshot, options)
    if problems:
        raise BadInput(*problems)
    return parts[0][1]


def _read_all(
    paths: Sequence[Path], is_snapshot: Callable[[Source], bool], options: ComposeOptions
) -> tuple[list[tuple[str, Contents]], list[Problem]]:
    """Returns the name and contents of each input, and the problems of those that failed.

    A folder with a Compose file starts a project. A single Compose file joins the project before
    it, if there is one.
    """
    allowance = Allowance()
    inputs: list[tuple[str, Contents | ComposeProject]] = []
    problems: list[Problem] = []
    project: ComposeProject | None = None
    for path in paths:
        if allowance.is_overdrawn:
            break
        with _collect_problems(problems):
            found = _detect_and_read(path, is_snapshot, allowance)
            if isinstance(found, ComposeProject) and project and not found.is_whole_folder:
                project.sources += found.sources
            else:
                project = found if isinstance(found, ComposeProject) else project
                inputs.append((display_name(path), found))
    if options != NO_OPTIONS and not project and not problems:
        raise BadInput(_ONLY_FOR_COMPOSE)

    parts: list[tuple[str, Contents]] = []
    # A project that lacks one of its files would give misleading problems.
    has_every_file = not problems
    for name, found in inputs:
        with _collect_problems(problems):
            if isinstance(found, ComposeProject):
                if not has_every_file or allowance.is_overdrawn:
                    continue
                found = read_project(found, options, allowance)
            check_totals(found.cluster or snapshot_without_hosts(found.definitions), name)
            parts.append((name, found))
    return parts, problems


@contextmanager
def _collect_problems(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        problems += error.problems


def _detect_and_read(
    path: Path, is_snapshot: Callable[[Source], bool], allowance: Allowance
) -> Contents | ComposeProject:
    """Detects an input's format from its path, its text or its keys, and reads it.

    A Compose project is returned unread, because later inputs may add files to it.
    """
    name = display_name(path)
    try:
        if path != STANDARD_INPUT and (path.is_dir() or path.name == DEFINITION_FILE):
            if find_default_files(path) and not (path / DEFINITION_FILE).exists():
                return ComposeProject(path, is_whole_folder=True)
            return Contents(*read_tree(path, allowance))
        # Standard input and pipes have no folder, so they use the current one.
        folder = path.parent if path.is_file() else Path()
    except OSError as error:
        raise BadInput(Problem(f"cannot be read: {error.strerror}; check the path", name)) from None

    text = read_text(path, allowance)
    if is_ganeti(path, text):
        return read_ganeti(text, name)
    as_json = _parse_lenient_json(text)
    if as_json is not None and not is_compose(as_json) and is_template(as_json):
        return Contents(*read_template(as_json, Path(name), allowance))
    is_json = as_json is not None or (path.suffix.lower() == ".json" and text.strip())
    del as_json  # otherwise a large file would be in memory twice
    source = parse_json(text, name) if is_json else parse_yaml(text, name, allows_tags=is_compose)
    if is_compose(source.tree):
        return ComposeProject(folder, sources=[source])
    return read_source(source, Context(folder.absolute(), is_snapshot(source), allowance))


def _parse_lenient_json(text: str) -> object:
    """Parses JSON as serviced does: the last of two equal keys wins. Returns None if it fails."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _merge_definitions(
    parts: Sequence[tuple[str, Definitions]],
) -> tuple[Definitions, list[Problem]]:
    """Returns the definitions of several inputs as one, and the conflicts between them."""
    services: dict[str, Service] = {}
    origins: dict[str, str] = {}
    pools: dict[str, Pool] = {}
    stores: dict[str, Datastore] = {}
    clashes: list[Problem] = []

    def check_same(key: str, origin: str, same: bool) -> None:
        first = origins.setdefault(key, origin)
        if not same:
            message = f"{key} has other settings at {first}; keep one of them"
            clashes.append(Problem(message, origin))

    for name, part in parts:
        for service in part.services:
            origin = part.origins.get(service.key, name)
            if service.key in services:
                clashes.append(
                    Problem(explain_duplicate(service.key, origins[service.key]), origin)
                )
            else:
                services[service.key], origins[service.key] = service, origin
        for pool in part.pools:
            key = pool_key(pool.name)
            check_same(key, part.origins.get(key, name), pool == pools.setdefault(pool.name, pool))
        for store in part.datastores:
            key = datastore_key(store.name)
            check_same(
                key, part.origins.get(key, name), store == stores.setdefault(store.name, store)
            )
    definitions = Definitions(
        services=tuple(services.values()),
        pools=tuple(pools.values()),
        datastores=tuple(stores.values()),
        apps=frozenset(app for _, part in parts for app in part.apps),
        uncounted=frozenset(key for _, part in parts for key in part.uncounted),
        origins=origins,
        projects={app: each for _, part in parts for app, each in part.projects.items()},
        secret_sources=tuple(source for _, part in parts for source in part.secret_sources),
        local=combine_sources([part.local for _, part in parts]),
    )
    return definitions, clashes
