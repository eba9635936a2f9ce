"""Datastores, and the disks that sized volumes take on them."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from serviced_sched.model.value import Value

_CLAIM = "disk:"


class Datastore(Value, frozen=True):
    name: str
    path: str  # where each of its hosts has it mounted
    size: int
    shared: bool = False  # one store for all its hosts; otherwise each has its own of this size
    hosts: str = ""  # a requirement that its hosts meet; empty for all
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class Disk(msgspec.Struct, frozen=True, array_like=True, order=True):
    service: str  # its key
    index: int
    volume: str
    datastore: str


class DiskPlace(NamedTuple):
    datastore: str
    host: str  # that used it last


class DiskClaim(NamedTuple):
    datastore: str
    path: str  # the datastore's, so that a worker needs no other record


def disk_claim(volume: str, datastore: Datastore) -> str:
    return f"{_CLAIM}{volume}={datastore.name}:{datastore.path}"


def claimed_disks(claims: Iterable[str] | None) -> dict[str, DiskClaim]:
    """By volume."""
    found = {}
    for claim in claims or ():
        if claim.startswith(_CLAIM):
            volume, _, place = claim.removeprefix(_CLAIM).partition("=")
            datastore, _, path = place.partition(":")
            found[volume] = DiskClaim(datastore, path)
    return found
