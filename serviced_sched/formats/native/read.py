"""Validates a parsed native document, and converts it to the model's values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from serviced_sched.formats.native.conflicts import find_conflicts, find_unused_keys
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.local_sources import find_build_faults, find_local_sources
from serviced_sched.formats.native.networks import find_network_conflicts, find_undeclared_networks
from serviced_sched.formats.native.schema import SNAPSHOT_KEYS, Document
from serviced_sched.formats.native.size_limits import check_document_size, find_oversized_records
from serviced_sched.formats.native.snapshot import build_snapshot, find_snapshot_faults
from serviced_sched.formats.native.source import Fault, Source, quote
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.names import service_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import find_image_problem


@dataclass(frozen=True)
class Contents:
    """The result of reading one input, in any format."""

    definitions: Definitions
    warnings: list[str]
    cluster: Snapshot | None = None  # set if the input describes a cluster
    time: float = 0.0
    source: Source | None = None  # the native document, or a Compose project's translation to one


def parse_definitions(document: object) -> Definitions:
    """Reads a parsed document that came from another machine, so it may not refer to files."""
    return read_source(Source(document), Context()).definitions


def describes_cluster(source: Source) -> bool:
    tree = source.tree
    return isinstance(tree, dict) and any(tree.get(key) is not None for key in SNAPSHOT_KEYS)


def read_source(source: Source, context: Context) -> Contents:
    check_document_size(source)
    document = Document.read(source, context)
    definitions = _build_definitions(document, source, context)
    services = definitions.services
    faults = [
        *_find_duplicates(source, "services", [service.key for service in services]),
        *_find_duplicates(source, "pools", [pool.name for pool in document.pools]),
        *_find_duplicates(source, "datastores", [store.name for store in document.datastores]),
        *_find_duplicates(source, "hosts", [host.name for host in document.hosts]),
        *_find_duplicates(source, "history", _list_version_names(document)),
        *_find_duplicates(source, "jobs", [job.id and f"job {job.id}" for job in document.jobs]),
        *_find_duplicates(source, "grants", [f"the grant of {g.app}" for g in document.grants]),
        *_find_duplicates(source, "filters", [f"filter {rule.id}" for rule in document.filters]),
        *_find_duplicates(source, "schedules", [entry.name for entry in document.schedules]),
        *_find_duplicates(source, "runs", [entry.key(document.app) for entry in document.runs]),
        *_find_duplicates(
            source,
            "estimates",
            [f"the estimate of {e.key(document.app)}" for e in document.estimates],
        ),
        *find_oversized_records(document, definitions),
        *_find_all_undeclared_networks(document),
        *find_build_faults(list(zip(services, document.services, strict=True))),
        # A cluster may hold an unusable service that an earlier release accepted, and its snapshot
        # must still open.
        *(() if context.snapshot else _find_unusable_settings(document, definitions)),
        *find_snapshot_faults(document, definitions, source, context.snapshot),
    ]
    if faults:
        raise source.error(faults)
    warnings = [
        f"{source.where(('services', n, key))}: has no effect, as {service.name} has no image"
        for n, service in enumerate(services)
        for key in find_unused_keys(service.task)
    ]
    cluster = build_snapshot(document, definitions, source) if describes_cluster(source) else None
    return Contents(definitions, warnings, cluster, document.time, source)


def _build_definitions(document: Document, source: Source, context: Context) -> Definitions:
    services = tuple(
        entry.to_service(document.app, document.networks) for entry in document.services
    )
    written = list(zip(services, document.services, strict=True))
    pools = tuple(entry.to_pool() for entry in document.pools)
    origins = {service.key: source.origin(("services", n)) for n, service in enumerate(services)}
    origins |= {pool_key(pool.name): source.origin(("pools", n)) for n, pool in enumerate(pools)}
    stores = tuple(entry.to_datastore() for entry in document.datastores)
    origins |= {
        datastore_key(store.name): source.origin(("datastores", n))
        for n, store in enumerate(stores)
    }
    return Definitions(
        services=services,
        pools=pools,
        datastores=stores,
        apps=frozenset(document.named_apps() | {service.app for service in services}),
        uncounted=frozenset(service.key for service, entry in written if entry.instances is None),
        origins=origins,
        projects={entry.app: entry.to_project() for entry in document.projects},
        local=find_local_sources(written, source, context.folder),
    )


def _find_all_undeclared_networks(document: Document) -> Iterator[Fault]:
    for n, run in enumerate(document.runs):
        if run.definition:
            for path, message in find_undeclared_networks(
                run.definition.networks, document.networks
            ):
                yield ("runs", n, "definition", *path), message
    for section, entries in (("services", document.services), ("history", document.history)):
        for n, entry in enumerate(entries):
            for path, message in find_undeclared_networks(entry.networks, document.networks):
                yield (section, n, *path), message


def _find_unusable_settings(document: Document, definitions: Definitions) -> Iterator[Fault]:
    for n, service in enumerate(definitions.services):
        if fault := find_image_problem(service.task.image):
            yield ("services", n, "image"), f"{quote(service.task.image)} {fault}"
        networks = document.services[n].networks
        for path, message in (
            *find_conflicts(service),
            *find_network_conflicts(service.task, networks),
        ):
            yield ("services", n, *path), message


def _list_version_names(document: Document) -> list[str]:
    return [
        f"version {entry.version} of {service_key(entry.app or document.app, entry.name)}"
        for entry in document.history
    ]


def pool_key(name: str) -> str:
    """Returns a pool's key in `Definitions.origins`. No service key contains a space."""
    return f"pool {name}"


def datastore_key(name: str) -> str:
    return f"datastore {name}"


def _find_duplicates(source: Source, section: str, names: Sequence[str]) -> Iterator[Fault]:
    seen: dict[str, int] = {}
    for n, name in enumerate(names):
        if name and (first := seen.setdefault(name, n)) != n:
            yield (section, n), explain_duplicate(name, source.origin((section, first)))


def explain_duplicate(name: str, first_place: str) -> str:
    return f"{name} is already defined at {first_place}; rename or remove one"
