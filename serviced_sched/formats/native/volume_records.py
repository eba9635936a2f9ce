"""A snapshot's `data` and `disks`: volume records, with one entry for each slot that uses one."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.records import DerivedEntry, derive_entry
from serviced_sched.formats.native.values import (
    Flag,
    HostName,
    Name,
    Size,
    StoredName,
    Text,
    Time,
    Whole,
    one_of,
    whole_number,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.run import MAX_COMPLETIONS
from serviced_sched.model.storage import (
    FoundVolume,
    MeasuredVolume,
    VolumeId,
    VolumeKind,
    VolumeRecord,
)
from serviced_sched.model.transfer import DataSize, Transfer, TransferReport

if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Transfer = DerivedEntry
    _TransferReport = DerivedEntry
else:
    _Transfer, _TransferReport = map(derive_entry, (Transfer, TransferReport))


class TransferEntry(_Transfer):
    """The move that a volume is part of. Its entries on both hosts have the same `number`."""

    source: HostName
    target: HostName


class TransferReportEntry(_TransferReport):
    """How far a host has come with its part of the move of this `number`."""


class _RecordEntry(Entry):
    app: Name = Field("", description="By default, the file's app.")
    index: Annotated[int, whole_number(0, MAX_COMPLETIONS)] = 0
    host: HostName
    location: Text = Field("", description="Its original name, if that has changed.")
    exists: Flag = Field(True, description="False until a container has used it.")
    mount_point: Text = Field("", description="The file system that its folder is on.")
    adopted: Flag = Field(False, description="It may be used although another cluster created it.")
    remove_by: Time = Field(0.0, description="The worker must delete it before this time.")
    problem: Text = Field("", description="Why the last removal failed.")
    size: Size | None = Field(None, description="How much data it holds, which a move copies.")
    files: Whole = Field(0, description="How many files it holds.")
    changing: Size = Field(0, description="The size of the files changed in the last minute.")
    read_ms: Whole = Field(0, description="The milliseconds that it takes to read those files.")
    generation: Whole = Field(0, description="The highest lock of a move that it opens.")
    move: Whole = Field(0, description="If set, it is only a copy, made or left by that move.")
    moved_to: HostName = Field("", description="For an old copy, the host that took over.")
    review_with: HostName = Field(
        "", description="For a copy that the leader has yet to review, its move's other host."
    )
    transfer: TransferEntry | None = None

    @model_validator(mode="after")
    def _check_size_and_move(self) -> Self:
        if self.size is None and (self.files or self.changing or self.read_ms):
            raise ValueError("with `files`, `changing` or `read_ms`, give its `size` too")
        if self.moved_to and not self.move:
            raise ValueError("only an old copy has `moved_to`; add its number, like `move: 1`")
        if transfer := self.transfer:
            if transfer.source == transfer.target:
                raise ValueError("its `transfer` goes nowhere; give it another `target`")
            if self.host != transfer.target and (self.move or self.host != transfer.source):
                where = "its `target`" if self.move else "its `source` or `target`"
                raise ValueError(f"{self.host} has no part in its `transfer`; it must be {where}")
        return self

    def measured(self, volume: VolumeId) -> MeasuredVolume | None:
        if self.size is None:
            return None
        return MeasuredVolume(volume, DataSize(self.size, self.files, self.changing, self.read_ms))

    def _build_record(self, volume: VolumeId, user: str | None) -> VolumeRecord:
        """Nothing mounts a copy, so its entries name the users of the data itself."""
        users = ((service_key(volume.app, user), self.index),) if user else ()
        return VolumeRecord(
            volume._replace(move=self.move) if self.move else volume,
            users=() if self.move else users,
            copy_of=users if self.move else (),
            generation=self.generation,
            transfer=self.transfer.to_struct() if self.transfer else None,
            moved_to=self.moved_to,
            review_with=self.review_with,
            location=self.location,
            exists=self.exists,
            mount_point=self.mount_point,
            adopted=self.adopted,
            remove_by=self.remove_by,
            problem=self.problem,
        )


class DataEntry(_RecordEntry):
    """A volume or path that holds data, and one instance that uses it."""

    service: StoredName | None = Field(None, description="Absent if no instance uses it.")
    volume: Text = Field(
        "", description="The volume's name or path. If absent, all the service's named volumes."
    )
    kind: Annotated[VolumeKind, one_of(VolumeKind)] = "volume"
    per_instance: Flag = Field(False, description="Only this instance uses it.")
    target: Text = Field("", description="Where an anonymous or image volume is mounted.")
    from_image: Flag = Field(False, description="Only the image declares it.")
    docker_name: Text = Field("", description="Its name, if Docker chose one.")
    external: Flag = False

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if not (self.service or self.volume):
            raise ValueError("give `service`, `volume` or both")
        if self.kind == "disk":
            raise ValueError("a disk belongs in `disks`; move it there")
        if not self.volume and (self.size is not None or self.move or self.transfer):
            raise ValueError("a size or a move belongs to one volume; add `volume`")
        return self

    def to_record(self, file_app: str) -> VolumeRecord:
        slot = self.index if self.per_instance else 0
        volume = VolumeId(self.app or file_app, self.kind, self.volume, self.per_instance, slot)
        return replace(
            self._build_record(volume, self.service),
            target=self.target,
            from_image=self.from_image,
            docker_name=self.docker_name,
            external=self.external,
        )


class DiskEntry(_RecordEntry):
    """The datastore of an instance's sized volume, and the host that used it last."""

    service: Name
    volume: Name
    datastore: Name
    path: Text = Field("", description="The datastore's path, for a removal or a move.")
    unused: Flag = Field(False, description="Its instance no longer uses it.")

    def to_record(self, file_app: str) -> VolumeRecord:
        volume = VolumeId(self.app or file_app, "disk", self.volume, True, self.index, self.service)
        record = self._build_record(volume, None if self.unused else self.service)
        return replace(record, datastore=self.datastore, path=self.path)


class FoundVolumeEntry(Entry):
    """A volume that exists on a host. Give its name, or these keys."""

    has_short_form: ClassVar[bool] = True

    name: Text
    app: Name = Field("", description="Absent if the volume has a custom Docker name.")
    cluster: Text = Field("", description="The other cluster that created it.")
    lock: int = Field(0, ge=0, description="Set if a move or an import has locked it.")

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"name": text}

    def to_found_volume(self) -> FoundVolume:
        return FoundVolume(self.name, self.app, self.cluster, self.lock)


def merge_volume_records(records: Iterable[VolumeRecord]) -> tuple[VolumeRecord, ...]:
    """Combines one host's entries into one record for each volume."""
    by_id: dict[VolumeId, VolumeRecord] = {}
    for record in records:
        first = by_id.setdefault(record.id, record)
        by_id[record.id] = replace(
            first,
            users=tuple(sorted({*first.users, *record.users})),
            copy_of=tuple(sorted({*first.copy_of, *record.copy_of})),
        )
    return tuple(by_id[volume] for volume in sorted(by_id))
