"""A snapshot's `data` and `disks`: volume records, with one entry for each slot that uses one."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import (
    Flag,
    HostName,
    Name,
    StoredName,
    Text,
    Time,
    one_of,
    whole_number,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.run import MAX_COMPLETIONS
from serviced_sched.model.storage import FoundVolume, VolumeId, VolumeKind, VolumeRecord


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

    def _build_record(self, volume: VolumeId, user: str | None) -> VolumeRecord:
        return VolumeRecord(
            volume,
            users=((service_key(volume.app, user), self.index),) if user else (),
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
    path: Text = Field("", description="The datastore's path, during removal.")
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

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"name": text}

    def to_found_volume(self) -> FoundVolume:
        return FoundVolume(self.name, self.app, self.cluster)


def merge_volume_records(records: Iterable[VolumeRecord]) -> tuple[VolumeRecord, ...]:
    """Combines one host's entries into one record for each volume."""
    by_id: dict[VolumeId, VolumeRecord] = {}
    for record in records:
        first = by_id.setdefault(record.id, record)
        by_id[record.id] = replace(first, users=tuple(sorted({*first.users, *record.users})))
    return tuple(by_id[volume] for volume in sorted(by_id))
