"""The records of volumes and other data, and the datastores that hold disks."""

from collections.abc import Container, Iterable
from itertools import count
from typing import Literal, NamedTuple

import msgspec

from serviced_sched.model.names import parent_key, service_key
from serviced_sched.model.project import Project
from serviced_sched.model.transfer import IMPORT_LOCKS, DataSize, Transfer, TransferReport
from serviced_sched.model.value import Value

_CLAIM = "disk:"

# `volume`: a volume that the cluster names, within its app.
# `docker`: a Docker volume that goes by its own name, through `name` or `external`.
# `bind`: a path on the host.
# `disk`: a volume with a size, on a datastore.
# `remote`: network storage that every host can mount.
VolumeKind = Literal["volume", "docker", "bind", "disk", "remote"]
Instance = tuple[str, int]  # a service's key and an index


class VolumeId(NamedTuple):
    app: str
    kind: VolumeKind
    name: str
    per_instance: bool = False
    slot: int = 0  # with `per_instance`, the index that it belongs to
    service: str = ""  # set for a disk, since two services may each have a disk of one name
    # If not 0, this is not the volume itself, and nothing mounts it. It is the copy that the move
    # of this number is filling, has left incomplete, or has left behind on its source.
    move: int = 0

    @property
    def live(self) -> "VolumeId":
        """The id of the volume itself."""
        return self._replace(move=0) if self.move else self

    @property
    def default_location(self) -> str:
        """The usual name under which the volume is created.

        It cannot clash with another volume's name, because names that users write hold no dots.
        """
        if self.kind == "disk":
            return f"{self.service}.{self.slot}.{self.name}"
        if not self.per_instance:
            return self.name
        return f"{self.name}.{self.slot}"

    def __str__(self) -> str:
        noun = {"bind": "path", "disk": "disk"}.get(self.kind, "volume")
        return f"{noun} {self.name}"


class VolumeRecord(Value, frozen=True):
    """One volume, path or disk. It is in the document of the host that holds it or used it last."""

    id: VolumeId
    users: tuple[Instance, ...] = ()  # the instances that mounted it last, even if they are stopped
    target: str = ""  # where an anonymous or image-declared volume is mounted
    from_image: bool = False  # only the image declares it
    datastore: str = ""
    location: str = ""  # the name under which it was created, if that is not the default
    docker_name: str = ""  # set if Docker chose the volume's name
    external: bool = False
    exists: bool = False  # it is known to exist, so it is never created again
    mount_point: str = ""  # the file system that its folder was on, if that is not the root
    adopted: bool = False  # it may be used although another cluster created it
    remove_by: float = 0.0  # if not 0, its worker must delete it before this time
    path: str = ""  # the path of a disk's datastore, for a removal or a move
    project: Project | None = None  # the project of its first user, which the record may outlive
    problem: str = ""  # why the last removal failed
    generation: int = 0  # the highest lock that it opens; see `transfer.py`
    transfer: Transfer | None = None
    moved_to: str = ""  # for an old copy, which a move has left behind: the host that took over
    copy_of: tuple[Instance, ...] = ()  # for an old or incomplete copy: the users of its data
    review_with: str = ""  # for a copy that the leader has yet to review: its move's other host

    @property
    def is_incomplete(self) -> bool:
        """Whether it is a copy that a move is filling, or has given up."""
        return bool(self.id.move) and not self.moved_to

    def is_locked_by(self, lock: int) -> bool:
        """Whether this lock of a move keeps the record's users from mounting the data."""
        return lock > max(self.generation, *IMPORT_LOCKS) and not self.transfer

    def at(self, location: str) -> "VolumeRecord":
        """Returns the record of the same volume under another name."""
        location = "" if location == self.id.default_location else location
        return msgspec.structs.replace(self, location=location, docker_name="", generation=0)

    @property
    def place(self) -> tuple[str, VolumeKind, str]:
        """Identifies the data on its host, even if its id has changed."""
        name = self.docker_name or self.location or self.id.default_location
        return self.id.app, self.id.kind, name

    @property
    def services(self) -> set[str]:
        """The keys of the services that use it. A run's task counts for the run's service."""
        return {parent_key(key) for key, _ in self.users}

    @property
    def disk(self) -> "Disk":
        owner = service_key(self.id.app, self.id.service)
        return Disk(owner, self.id.slot, self.id.name, self.datastore)


def free_location(volume: VolumeId, taken: Container[tuple[str, VolumeKind, str]]) -> str:
    """Returns an unused name for the volume, or an empty string if the default name is free.

    A renamed service may still use the default name for its data.
    """
    usual = volume.default_location
    if (volume.app, volume.kind, usual) not in taken:
        return ""
    others = (f"{usual}.{number}" for number in count(1))
    return next(name for name in others if (volume.app, volume.kind, name) not in taken)


def without_number(location: str) -> str:
    """Returns the usual name from which `free_location` may have made this one."""
    usual, _, number = location.rpartition(".")
    return usual if usual and number.isascii() and number.isdecimal() else location


class FoundVolume(Value, frozen=True):
    """A volume that a runtime has found. One that has its own Docker name belongs to no app."""

    name: str
    app: str = ""
    cluster: str = ""  # the cluster that created it, if that is known and is not the host's
    lock: int = 0  # see `transfer.py`

    @property
    def volume_id(self) -> VolumeId:
        """The volume's id. It is meaningful only if the volume belongs to an app."""
        name, _, slot = self.name.partition(".")
        if slot.isdecimal() and slot == str(int(slot)):
            return VolumeId(self.app, "volume", name, True, int(slot))
        return VolumeId(self.app, "volume", self.name)


class Removal(Value, frozen=True):
    """How a worker's attempt to delete a volume ended."""

    id: VolumeId
    remove_by: float  # copied from the record, so that this result is not used for a later request
    error: str = ""


class VolumeToMeasure(NamedTuple):
    id: VolumeId
    path: str = ""  # of a disk's datastore


class MeasuredVolume(Value, frozen=True):
    id: VolumeId
    data: DataSize


class StorageReport(Value, frozen=True):
    """What a worker knows about its host's data, and the host's document does not say yet."""

    used: tuple[VolumeRecord, ...] = ()  # mounted by a container that has run
    found: tuple[FoundVolume, ...] = ()
    removals: tuple[Removal, ...] = ()
    transfers: tuple[TransferReport, ...] = ()
    sizes: tuple[MeasuredVolume, ...] = ()  # as last measured, for a move or its preview
    free: int | None = None  # the bytes left for new volumes, rounded down, if that is known
    copy_problem: str = ""  # why the host can neither send nor receive data
    omits_found: bool = False  # it comes from a file that does not list the host's volumes


class VolumeRequest(Value, frozen=True):
    """An operator's command, which the leader carries out in the hosts' documents."""

    # `recheck` says that the store has gone back in time while these volumes were moving.
    action: Literal["adopt", "remove", "create", "recheck"]
    volumes: tuple[tuple[str, VolumeId], ...]  # each with its host
    expires: float  # so that a request from an old backup deletes nothing
    record: VolumeRecord | None = None  # for `create`, by which an import claims its volume
    locations: tuple[str, ...] = ()  # the name of each of the volumes on its host
    unlock: bool = False  # for `adopt`: even if a move has locked the data

    def places(self) -> list[tuple[str, VolumeId, str]]:
        """Returns each volume with its host and its location, which may be empty."""
        names = self.locations or [""] * len(self.volumes)
        return [(*volume, name) for volume, name in zip(self.volumes, names, strict=True)]


class Datastore(Value, frozen=True):
    name: str
    path: str  # where each of its hosts has it mounted
    size: int
    shared: bool = False  # one store for all its hosts; otherwise each has its own of this size
    hosts: str = ""  # a requirement that its hosts meet; empty for all
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class Disk(msgspec.Struct, frozen=True, array_like=True, order=True):
    service: str  # the service's key
    index: int
    volume: str
    datastore: str


class DiskPlace(NamedTuple):
    datastore: str
    host: str  # the host that used it last


class DiskClaim(NamedTuple):
    datastore: str
    path: str  # the datastore's path, so that a worker needs no other record


def disk_claim(volume: str, datastore: Datastore) -> str:
    return f"{_CLAIM}{volume}={datastore.name}:{datastore.path}"


def claimed_disks(claims: Iterable[str] | None) -> dict[str, DiskClaim]:
    """Returns the disk claims among these claims, by volume name."""
    found = {}
    for claim in claims or ():
        if claim.startswith(_CLAIM):
            volume, _, place = claim.removeprefix(_CLAIM).partition("=")
            datastore, _, path = place.partition(":")
            found[volume] = DiskClaim(datastore, path)
    return found
