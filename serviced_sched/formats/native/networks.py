"""Networks: their declarations at the top of a file, and a service's `networks`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Self

from msgspec.structs import replace
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from serviced_sched.formats.native.entry import Entry, get_context
from serviced_sched.formats.native.source import Fault, quote
from serviced_sched.formats.native.values import Flag, HostName, Name, as_text, json_type, scalar
from serviced_sched.model.endpoints import check_alias
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse, distinct_uses
from serviced_sched.model.task import Task

MAX_ALIASES = 20
MAX_NETWORKS = 100
DOCKER_NETWORKS = ("host", "none")  # Docker's predefined networks, each a `network_mode` here


def _check_aliases(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) > MAX_ALIASES:  # each alias is a separate record in the store
        raise ValueError(f"are more than {MAX_ALIASES}; remove some")
    return tuple(dict.fromkeys(names))


Aliases = Annotated[
    tuple[Annotated[str, scalar(check_alias), json_type("string", "number")], ...],
    AfterValidator(_check_aliases),
]


class NetworkEntry(Entry):
    """A network. It belongs to its app, unless it has a `name` or is `external`."""

    internal: Flag = Field(False, description="It has no route out of the cluster.")
    name: HostName = Field("", description="Every app that gives this name shares the network.")
    external: Flag = Field(False, description="Join a shared network that is declared elsewhere.")

    def to_use(self, key: str) -> NetworkUse:
        shared = self.external or bool(self.name)
        return NetworkUse(
            self.name or key, internal=self.internal, shared=shared, external=self.external
        )


class MembershipEntry(NetworkEntry):
    """A network that a service joins. Any key other than `aliases` also declares the network."""

    aliases: Aliases = Field((), description="Additional names, on this network only.")
    owner: Name = Field("", description="In snapshots: the app that owns the network.")

    @field_validator("owner")
    @classmethod
    def _drop_outside_snapshots(cls, owner: str, info: ValidationInfo) -> str:
        return owner if get_context(info).snapshot else ""

    @model_validator(mode="after")
    def _check_name_has_owner(self) -> Self:
        if self.owner and not self.name.startswith(f"{self.owner}_"):
            raise ValueError(f"with this owner, `name` must be like {self.owner}_default")
        return self

    @property
    def is_declaration(self) -> bool:
        return not self.model_fields_set.isdisjoint(NetworkEntry.model_fields)

    def to_use(self, key: str) -> NetworkUse:
        use = super().to_use(key)
        if not self.owner:
            return use
        name = use.name.removeprefix(f"{self.owner}_")
        return replace(use, name=name, shared=False, owner=self.owner)


def _as_map(value: object) -> object:
    """Converts a list of names, or a map with blank values, to a map of maps."""
    if isinstance(value, list):
        return {as_text(name): {} for name in value}
    if isinstance(value, dict):
        return {name: {} if keys is None else keys for name, keys in value.items()}
    raise ValueError("must be a list or a map of names, like [front, back]")


def _check_network_count(networks: dict[str, MembershipEntry]) -> dict[str, MembershipEntry]:
    if len(networks) > MAX_NETWORKS:
        raise ValueError(f"are more than {MAX_NETWORKS}; share some between services")
    return networks


Declarations = Annotated[
    dict[HostName, NetworkEntry],
    BeforeValidator(
        _as_map, json_schema_input_type=tuple[HostName, ...] | dict[str, NetworkEntry | None]
    ),
]
Memberships = Annotated[
    dict[HostName, MembershipEntry],
    BeforeValidator(
        _as_map, json_schema_input_type=tuple[HostName, ...] | dict[str, MembershipEntry | None]
    ),
    AfterValidator(_check_network_count),
]


def with_networks(
    task: Task, memberships: Mapping[str, MembershipEntry], declared: Mapping[str, NetworkEntry]
) -> Task:
    """Returns the task with its networks. `declared` is the file's top-level `networks`."""
    uses = [
        replace(_find_declaration(key, entry, declared).to_use(key), aliases=entry.aliases)
        for key, entry in memberships.items()
    ]
    if not uses and task.needs_address and DEFAULT_NETWORK in declared:
        uses = [declared[DEFAULT_NETWORK].to_use(DEFAULT_NETWORK)]
    if len(uses) == 1 and replace(uses[0], aliases=()) == NetworkUse(DEFAULT_NETWORK):
        # A task that is only on the default network stores no network, so that its revision is the
        # same as in releases that had no networks.
        return replace(task, aliases=tuple(dict.fromkeys(task.aliases + uses[0].aliases)))
    return replace(task, networks=distinct_uses(uses)) if uses else task


def _find_declaration(
    key: str, entry: MembershipEntry, declared: Mapping[str, NetworkEntry]
) -> NetworkEntry:
    return entry if entry.is_declaration else declared.get(key, entry)


def find_undeclared_networks(
    memberships: Mapping[str, MembershipEntry], declared: Mapping[str, NetworkEntry]
) -> Iterator[Fault]:
    """Yields a fault, with a path relative to the service, for each undeclared network.

    If it were accepted, a misspelt name would disconnect the service, or lose `internal`.
    """
    for key, entry in memberships.items():
        if not (entry.is_declaration or key in declared or key == DEFAULT_NETWORK):
            fix = did_you_mean(key, declared) or "; add it there"
            yield ("networks", key), f"{quote(key)} is not in the top-level `networks`{fix}"


def find_network_conflicts(
    task: Task, memberships: Mapping[str, MembershipEntry]
) -> Iterator[Fault]:
    """Yields a fault, with a path relative to the service, for each network it cannot join."""
    if memberships and task.runtime == "process":
        yield ("networks",), "cannot take effect in a plain process; remove it, or give an `image`"
    elif memberships and task.network_mode != "bridge":
        message = f"cannot be set with network_mode: {task.network_mode}; remove one of them"
        yield ("networks",), message
    if len(task.aliases) > MAX_ALIASES:
        yield ("aliases",), f"are more than {MAX_ALIASES}; remove some"
    for use in task.networks:
        if use.shared and use.name in DOCKER_NETWORKS:
            yield ("networks",), f"{use.name} is Docker's own; write `network_mode: {use.name}`"
