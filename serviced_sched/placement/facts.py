"""Facts about hosts and datastores: the names that `requires` and `rank` expressions may use."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike

from serviced_sched.model.expressions.facts import Column, Texts
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore
from serviced_sched.model.units import MILLICORES
from serviced_sched.placement.usage.interface import AssignmentView

_Figure = Callable[[AssignmentView], ArrayLike]

_FIXED_FACTS: dict[str, _Figure] = {
    "cores": lambda ledger: ledger.table.total_cpu / MILLICORES,
    "memory": lambda ledger: ledger.table.total_memory,
}
_USAGE_FACTS: dict[str, _Figure] = {
    "used_cpu": lambda ledger: ledger.table.used_cpu / MILLICORES,
    "used_memory": lambda ledger: ledger.table.used_memory,
    "free_cpu": lambda ledger: ledger.table.free_cpu / MILLICORES,
    "free_memory": lambda ledger: ledger.table.free_memory,
    "instances": lambda ledger: ledger.table.instances,
    "load": lambda ledger: ledger.load(),
    "idle_cpu": lambda ledger: (1 - ledger.load()) * ledger.table.real_cpu / MILLICORES,
}
# These are OpenNebula's names for the same facts.
_ALIASES = {"running_vms": "instances", "hostname": "name", "cluster": "pool"}
_LABELS, _DEVICES = "labels.", "devices."

HOST_FACTS = ("name", "pool", "siblings", *_FIXED_FACTS, *_USAGE_FACTS)
DATASTORE_FACTS = ("name", "size", "free", "shared")


def _canonical_name(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def is_usage(name: str) -> bool:
    """Returns whether placing an instance changes this fact."""
    return _canonical_name(name) in _USAGE_FACTS or _canonical_name(name) == "siblings"


class HostFacts:
    """Gives an expression the value of a fact or label for every host.

    The names of facts ignore case. If a label has the same name as a fact, the name means the fact,
    and `labels.NAME` means the label.
    """

    def __init__(self, ledger: AssignmentView, service: Service | None = None) -> None:
        self._ledger, self._service = ledger, service

    def __len__(self) -> int:
        return len(self._ledger.table)

    def column(self, name: str) -> Column | None:
        table, fact = self._ledger.table, _canonical_name(name)
        if figure := _FIXED_FACTS.get(fact) or _USAGE_FACTS.get(fact):
            return np.asarray(figure(self._ledger), np.float64)
        if fact == "siblings" and self._service:
            return self._ledger.siblings(self._service).astype(np.float64)
        if fact in ("name", "pool"):
            return table.texts(fact)
        if name.startswith(_DEVICES):
            matrix = self._ledger.devices.of_kind(name.removeprefix(_DEVICES))
            return np.asarray(matrix.present.sum(axis=1), np.float64)
        return table.label(name.removeprefix(_LABELS))


class Inventory:
    """The labels, devices and named resources of the hosts. Each is gathered when first needed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    @cached_property
    def labels(self) -> set[str]:
        hosts = self.snapshot.hosts.values()
        pools = map(self.snapshot.pool, set(map(attrgetter("pool"), hosts)))
        return set[str]().union(*map(attrgetter("labels"), (*hosts, *pools)))

    @cached_property
    def device_models(self) -> dict[str, set[str]]:
        """The models that the hosts have, by kind of device."""
        models: dict[str, set[str]] = {}
        for host in self.snapshot.hosts.values():
            for device in host.devices:
                models.setdefault(device.kind, set()).add(device.model)
        return models

    @cached_property
    def resources(self) -> set[str]:
        """The names of the hosts' named resources."""
        return set[str]().union(*map(attrgetter("resources"), self.snapshot.hosts.values()))

    @cached_property
    def names(self) -> set[str]:
        """All names that an expression may use, apart from aliases and the `labels.` prefix."""
        return {*HOST_FACTS, *(_DEVICES + kind for kind in self.device_models), *self.labels}

    def has(self, name: str) -> bool:
        if name.startswith(_DEVICES):
            return name in self.names
        return _canonical_name(name) in HOST_FACTS or name.removeprefix(_LABELS) in self.labels


class DatastoreFacts:
    """Gives an expression the value of a fact or label for each of these datastores."""

    def __init__(self, datastores: Sequence[Datastore], free: Sequence[int]) -> None:
        self._datastores, self._free = datastores, free

    def __len__(self) -> int:
        return len(self._datastores)

    def column(self, name: str) -> Column | None:
        stores = self._datastores
        match name.lower():
            case "name":
                return Texts(store.name for store in stores)
            case "shared":
                return Texts(str(store.shared).lower() for store in stores)
            case "size":
                return np.array([store.size for store in stores], np.float64)
            case "free":
                return np.array(self._free, np.float64)
        label = name.removeprefix(_LABELS)
        known = any(label in store.labels for store in stores)
        return Texts(store.labels.get(label) for store in stores) if known else None
