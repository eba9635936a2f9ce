"""What a set of files asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from serviced_sched.model.builds import Names
from serviced_sched.model.host import Pool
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
    apps: frozenset[str] = frozenset()  # those that the files speak for; pruning goes no further
    uncounted: frozenset[str] = frozenset()  # keys of the services that leave `instances` out
    # Keys of stored services that these replace under new names. Only `up` sets it.
    renamed: frozenset[str] = field(default=frozenset(), kw_only=True)
    origins: dict[str, str] = field(default_factory=dict)  # key or "pool NAME": "shop.yaml:12"
    secret_sources: tuple[SecretSource, ...] = ()  # for the command line; never in a document
    builds: Mapping[str, Names] = field(default_factory=dict)  # by key: what each tag stands for
    projects: dict[str, Project] = field(default_factory=dict)  # of Compose files, by app
