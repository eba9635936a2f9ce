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

from serviced_sched.formats.native.entry import Entry, context_of
from serviced_sched.formats.native.source import Fault, quoted
from serviced_sched.formats.native.values import Flag, HostName, Name, as_text, scalar, typed
from serviced_sched.model.endpoints import check_alias
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse, distinct_uses
from serviced_sched.model.task import Task

MAX_ALIASES = 20
MAX_NETWORKS = 100
DOCKERS_OWN = ("host", "none")  # Docker's predefined networks, each a `network_mode` here


def _few_aliases(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) > MAX_ALIASES:  # each has a record of its own in the store
        raise ValueError(f"are more than {MAX_ALIASES}; remove some")
    return tuple(dict.fromkeys(names))


Aliases = Annotated[
    tuple[Annotated[str, scalar(check_alias), typed("string", "number")], ...],
    AfterValidator(_few_aliases),
]


class NetworkEntry(Entry):
    """A network. It belongs to its app, unless it has a `name` or is `external`."""

    internal: Flag = Field(False, description="It gives no way out of the cluster.")
    name: HostName = Field("", description="Every app that gives this name shares the network.")
    external: Flag = Field(False, description="Join a shared network that is declared elsewhere.")

    def use(self, key: str) -> NetworkUse:
        shared = self.external or bool(self.name)
        return NetworkUse(
            self.name or key, internal=self.internal, shared=shared, external=self.external
        )


class MembershipEntry(NetworkEntry):
    """A service's place on a network. Any key but `aliases` declares the network right here."""

    aliases: Aliases = Field((), description="Further names, on this network alone.")
    owner: Name = Field("", description="In snapshots: the app whose own network it is.")

    @field_validator("owner")
    @classmethod
    def _kept_only_in_snapshots(cls, owner: str, info: ValidationInfo) -> str:
        return owner if context_of(info).snapshot else ""

    @model_validator(mode="after")
    def _is_named_after_its_owner(self) -> Self:
        if self.owner and not self.name.startswith(f"{self.owner}_"):
            raise ValueError(f"with this owner, `name` must be like {self.owner}_default")
        return self

    @property
    def declares(self) -> bool:
        return not self.model_fields_set.isdisjoint(NetworkEntry.model_fields)

    def use(self, key: str) -> NetworkUse:
        use = super().use(key)
        if not self.owner:
            return use
        name = use.name.removeprefix(f"{self.owner}_")
        return replace(use, name=name, shared=False, owner=self.owner)


def _as_map(value: object) -> object:
    """A network with no keys is written as a bare name."""
    if isinstance(value, list):
        return {as_text(name): {} for name in value}
    if isinstance(value, dict):
        return {name: {} if keys is None else keys for name, keys in value.items()}
    raise ValueError("must be a list or a map of names, like [front, back]")


def _few_networks(networks: dict[str, MembershipEntry]) -> dict[str, MembershipEntry]:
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
    AfterValidator(_few_networks),
]


def with_networks(
    task: Task, memberships: Mapping[str, MembershipEntry], declared: Mapping[str, NetworkEntry]
) -> Task:
    uses = [
        replace(_declaration(key, entry, declared).use(key), aliases=entry.aliases)
        for key, entry in memberships.items()
    ]
    if not uses and task.needs_address and DEFAULT_NETWORK in declared:
        uses = [declared[DEFAULT_NETWORK].use(DEFAULT_NETWORK)]
    if len(uses) == 1 and replace(uses[0], aliases=()) == NetworkUse(DEFAULT_NETWORK):
        # This is how a task was stored before there were networks, so its revision is the same.
        return replace(task, aliases=tuple(dict.fromkeys(task.aliases + uses[0].aliases)))
    return replace(task, networks=distinct_uses(uses)) if uses else task


def _declaration(
    key: str, entry: MembershipEntry, declared: Mapping[str, NetworkEntry]
) -> NetworkEntry:
    return entry if entry.declares else declared.get(key, entry)


def undeclared(
    memberships: Mapping[str, MembershipEntry], declared: Mapping[str, NetworkEntry]
) -> Iterator[Fault]:
    """A misspelt name would cut the service off, or lose `internal`. Paths start in the service."""
    for key, entry in memberships.items():
        if not (entry.declares or key in declared or key == DEFAULT_NETWORK):
            fix = did_you_mean(key, declared) or "; add it there"
            yield ("networks", key), f"{quoted(key)} is not in the top-level `networks`{fix}"


def misplaced(task: Task, memberships: Mapping[str, MembershipEntry]) -> Iterator[Fault]:
    """The networks that a task cannot be on. Paths start in the service."""
    if memberships and task.runtime == "process":
        yield ("networks",), "cannot take effect in a plain process; remove it, or give an `image`"
    elif memberships and task.network_mode != "bridge":
        message = f"cannot be set with network_mode: {task.network_mode}; remove one of them"
        yield ("networks",), message
    if len(task.aliases) > MAX_ALIASES:
        yield ("aliases",), f"are more than {MAX_ALIASES}; remove some"
    for use in task.networks:
        if use.shared and use.name in DOCKERS_OWN:
            yield ("networks",), f"{use.name} is Docker's own; write `network_mode: {use.name}`"
