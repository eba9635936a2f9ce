"""The services, pools and datastores that a set of definition files describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from serviced_sched.model.builds import Names
from serviced_sched.model.host import Pool
from serviced_sched.model.local_sources import LocalSources
from serviced_sched.model.project import Project
from serviced_sched.model.secret import SecretSource
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Datastore

Definition = Service | Pool | Datastore


def kind_of(definition: Definition) -> str:
    return type(definition).__name__.lower()


@dataclass(frozen=True)
class Definitions:
    services: tuple[Service, ...] = ()  # in file order, each with its `revision` set
    pools: tuple[Pool, ...] = ()
    datastores: tuple[Datastore, ...] = field(default=(), kw_only=True)
    apps: frozenset[str] = frozenset()  # the apps that the files define; pruning affects only these
    uncounted: frozenset[str] = frozenset()  # keys of the services that leave `instances` out
    # Keys of stored services that these replace under new names. Only `up` sets it.
    renamed: frozenset[str] = field(default=frozenset(), kw_only=True)
    # Where each service key or "pool NAME" is defined, like "shop.yaml:12".
    origins: dict[str, str] = field(default_factory=dict)
    # Only the command line uses these; no document holds them.
    secret_sources: tuple[SecretSource, ...] = ()
    local: LocalSources = field(default_factory=LocalSources, kw_only=True)
    # The build that each service's tag refers to, by service key.
    builds: Mapping[str, Names] = field(default_factory=dict)
    # Keys of the services that are built from source and keep their builds. Nobody is asked.
    kept_builds: frozenset[str] = field(default=frozenset(), kw_only=True)
    projects: dict[str, Project] = field(default_factory=dict)  # the Compose project of each app
