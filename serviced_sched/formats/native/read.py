"""A native document, checked and turned into the model's values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from serviced_sched.formats.native.cluster import build_snapshot, cluster_faults
from serviced_sched.formats.native.conflicts import conflicts, unused_keys
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.networks import misplaced, undeclared
from serviced_sched.formats.native.schema import SNAPSHOT_KEYS, Document
from serviced_sched.formats.native.sizes import check_shape, oversized
from serviced_sched.formats.native.source import Fault, Source, quoted
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.names import service_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import find_image_problem


@dataclass(frozen=True)
class Contents:
    """What one input holds, whatever its format."""

    definitions: Definitions
    warnings: list[str]
    cluster: Snapshot | None = None  # if it describes one
    time: float = 0.0


def parse_definitions(document: object) -> Definitions:
    """For JSON that came from elsewhere, so nothing in it may refer to a file here."""
    return read_source(Source(document), Context()).definitions


def describes_cluster(source: Source) -> bool:
    tree = source.tree
    return isinstance(tree, dict) and any(tree.get(key) is not None for key in SNAPSHOT_KEYS)


def read_source(source: Source, context: Context) -> Contents:
    check_shape(source)
    document = Document.read(source, context)
    definitions = _definitions(document, source)
    services = definitions.services
    faults = [
        *_defined_twice(source, "services", [service.key for service in services]),
        *_defined_twice(source, "pools", [pool.name for pool in document.pools]),
        *_defined_twice(source, "datastores", [store.name for store in document.datastores]),
        *_defined_twice(source, "hosts", [host.name for host in document.hosts]),
        *_defined_twice(source, "history", _versions(document)),
        *_defined_twice(source, "jobs", [job.id and f"job {job.id}" for job in document.jobs]),
        *_defined_twice(source, "grants", [f"the grant of {g.app}" for g in document.grants]),
        *_defined_twice(source, "filters", [f"filter {rule.id}" for rule in document.filters]),
        *_defined_twice(source, "schedules", [entry.name for entry in document.schedules]),
        *oversized(document, definitions),
        *_undeclared_networks(document),
        # A cluster may hold one that an earlier release let in, and its snapshot must open.
        *(() if context.snapshot else _unusable(document, definitions)),
        *cluster_faults(document, definitions, source, context.snapshot),
    ]
    if faults:
        raise source.refusal(faults)
    warnings = [
        f"{source.where(('services', n, key))}: has no effect, as {service.name} has no image"
        for n, service in enumerate(services)
        for key in unused_keys(service.task)
    ]
    cluster = build_snapshot(document, definitions, source) if describes_cluster(source) else None
    return Contents(definitions, warnings, cluster, document.time)


def _definitions(document: Document, source: Source) -> Definitions:
    services = tuple(entry.service(document.app, document.networks) for entry in document.services)
    written = zip(services, document.services, strict=True)
    pools = tuple(entry.pool() for entry in document.pools)
    origins = {service.key: source.origin(("services", n)) for n, service in enumerate(services)}
    origins |= {pool_key(pool.name): source.origin(("pools", n)) for n, pool in enumerate(pools)}
    stores = tuple(entry.datastore() for entry in document.datastores)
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
        projects={entry.app: entry.project() for entry in document.projects},
    )


def _undeclared_networks(document: Document) -> Iterator[Fault]:
    for section, entries in (("services", document.services), ("history", document.history)):
        for n, entry in enumerate(entries):
            for path, message in undeclared(entry.networks, document.networks):
                yield (section, n, *path), message


def _unusable(document: Document, definitions: Definitions) -> Iterator[Fault]:
    for n, service in enumerate(definitions.services):
        if fault := find_image_problem(service.task.image):
            yield ("services", n, "image"), f"{quoted(service.task.image)} {fault}"
        networks = document.services[n].networks
        for path, message in (*conflicts(service), *misplaced(service.task, networks)):
            yield ("services", n, *path), message


def _versions(document: Document) -> list[str]:
    return [
        f"version {entry.version} of {service_key(entry.app or document.app, entry.name)}"
        for entry in document.history
    ]


def pool_key(name: str) -> str:
    """Its key among the origins, which no service can have."""
    return f"pool {name}"


def datastore_key(name: str) -> str:
    return f"datastore {name}"


def _defined_twice(source: Source, section: str, names: Sequence[str]) -> Iterator[Fault]:
    seen: dict[str, int] = {}
    for n, name in enumerate(names):
        if name and (first := seen.setdefault(name, n)) != n:
            yield (section, n), defined_twice(name, source.origin((section, first)))


def defined_twice(name: str, first_place: str) -> str:
    return f"{name} is already defined at {first_place}; rename or remove one"
