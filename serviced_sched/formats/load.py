"""Files in: finds out each input's format and reads it."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serviced_sched.formats.bounds import check_text, read_file, read_stream
from serviced_sched.formats.ganeti.read import is_ganeti, read_ganeti
from serviced_sched.formats.native.cluster import snapshot_of
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.json_text import parse_json
from serviced_sched.formats.native.read import (
    Contents,
    datastore_key,
    defined_twice,
    describes_cluster,
    pool_key,
    read_source,
)
from serviced_sched.formats.native.source import Source, capped
from serviced_sched.formats.native.write import cluster_document, definitions_document
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.formats.serviced.read import is_template, read_template, read_tree
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.host import Pool
from serviced_sched.model.limits import Allowance, check_totals
from serviced_sched.model.service import Service
from serviced_sched.model.settings import DEFAULT_SETTINGS
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore

STANDARD_INPUT = Path("-")


def load_definitions(paths: Sequence[Path]) -> tuple[Definitions, list[str]]:
    """What these inputs ask for together, and warnings."""
    parts: list[tuple[str, Definitions]] = []
    warnings: list[str] = []
    problems: list[Problem] = []
    allowance = Allowance()
    for path in paths:
        try:
            contents = _read(path, lambda _: False, allowance)
        except BadInput as error:
            problems += error.problems
            if allowance.is_overdrawn:
                break
            continue
        parts.append((_name(path), contents.definitions))
        warnings += contents.warnings
        if contents.cluster:
            warnings += (f"{_name(path)}: {message}" for message in _ignored(contents.cluster))
    definitions, clashes = _merged(parts)
    if problems or clashes:
        raise BadInput(*problems, *(capped(clashes).problems))
    return definitions, warnings


def _ignored(cluster: Snapshot) -> Iterator[str]:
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
    }
    if keys := [key for key, given in records.items() if given]:
        yield f"keys that only a snapshot has are ignored ({', '.join(keys)}); {advice}"


def load_snapshot(
    path: Path, check: Callable[[Snapshot], None] = lambda _: None
) -> tuple[Snapshot, float, list[str]]:
    """The cluster that a file describes, its time (0.0 if it gives none), and warnings."""
    contents = _read(path, lambda _: True, Allowance())
    snapshot = contents.cluster or snapshot_of(contents.definitions)
    with located(contents.definitions):
        check(snapshot)
    return snapshot, contents.time, contents.warnings


@contextmanager
def located(definitions: Definitions) -> Iterator[None]:
    """Add file and line to the problems that checks of the whole cluster find."""

    def with_origin(problem: Problem) -> Problem:
        subject = problem.service or problem.message.partition(":")[0]  # as in "pool big: ..."
        return Problem(problem.message, definitions.origins.get(subject, problem.where))

    try:
        yield
    except BadInput as error:
        if not any(with_origin(problem).where != problem.where for problem in error.problems):
            raise
        raise capped([with_origin(problem) for problem in error.problems]) from None


def convert(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Any supported input as a native document, and warnings."""
    contents = _read(path, describes_cluster, Allowance())
    document = definitions_document(contents.definitions)
    if contents.cluster:
        document |= cluster_document(contents.cluster, contents.time)
    return document, contents.warnings


def _read(path: Path, is_snapshot: Callable[[Source], bool], allowance: Allowance) -> Contents:
    contents = _recognised(path, is_snapshot, allowance)
    check_totals(contents.cluster or snapshot_of(contents.definitions), _name(path))
    return contents


def _recognised(
    path: Path, is_snapshot: Callable[[Source], bool], allowance: Allowance
) -> Contents:
    """Each format is recognised here: by its path, by its text, or by its parsed keys."""
    name = _name(path)
    try:
        if path != STANDARD_INPUT and (path.is_dir() or path.name == "service.json"):
            return Contents(*read_tree(path, allowance))
        text = _bytes(path, allowance).decode("utf-8-sig")
        # Standard input and pipes are in no folder of their own.
        folder = path.absolute().parent if path.is_file() else Path.cwd()
    except OSError as error:
        raise BadInput(Problem(f"cannot be read: {error.strerror}; check the path", name)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(Problem("is not UTF-8 text; save it as UTF-8", f"{name}:{line}")) from None

    check_text(text, name, allowance)
    if is_ganeti(path, text):
        return read_ganeti(text, name)
    as_json = _lenient_json(text)
    if as_json is not None and is_template(as_json):
        return Contents(*read_template(as_json, Path(name), allowance))
    is_json = as_json is not None or (path.suffix.lower() == ".json" and text.strip())
    del as_json  # or a large file would be in memory twice
    source = parse_json(text, name) if is_json else parse_yaml(text, name)
    return read_source(source, Context(folder, is_snapshot(source), allowance))


def _bytes(path: Path, allowance: Allowance) -> bytearray:
    if path == STANDARD_INPUT:
        return read_stream(sys.stdin.buffer, _name(path), allowance)
    return read_file(path, allowance)


def _name(path: Path) -> str:
    return "<stdin>" if path == STANDARD_INPUT else str(path)


def _lenient_json(text: str) -> object:
    """The text as serviced reads JSON, where the last of two keys wins; None if it is not JSON."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _merged(parts: Sequence[tuple[str, Definitions]]) -> tuple[Definitions, list[Problem]]:
    services: dict[str, Service] = {}
    origins: dict[str, str] = {}
    pools: dict[str, Pool] = {}
    stores: dict[str, Datastore] = {}
    clashes: list[Problem] = []

    def agree(key: str, origin: str, same: bool) -> None:
        first = origins.setdefault(key, origin)
        if not same:
            message = f"{key} has other settings at {first}; keep one of them"
            clashes.append(Problem(message, origin))

    for name, part in parts:
        for service in part.services:
            origin = part.origins.get(service.key, name)
            if service.key in services:
                clashes.append(Problem(defined_twice(service.key, origins[service.key]), origin))
            else:
                services[service.key], origins[service.key] = service, origin
        for pool in part.pools:
            key = pool_key(pool)
            agree(key, part.origins.get(key, name), pool == pools.setdefault(pool.name, pool))
        for store in part.datastores:
            key = datastore_key(store)
            agree(key, part.origins.get(key, name), store == stores.setdefault(store.name, store))
    definitions = Definitions(
        services=tuple(services.values()),
        pools=tuple(pools.values()),
        datastores=tuple(stores.values()),
        apps=frozenset(app for _, part in parts for app in part.apps),
        uncounted=frozenset(key for _, part in parts for key in part.uncounted),
        origins=origins,
    )
    return definitions, clashes
