"""What is put into a container's file system: volumes, bind mounts and config files."""

import os
import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from serviced_sched.formats.native.entry import Entry, context_of, spend
from serviced_sched.formats.native.expressions import Requirement, VolumeRank
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    AbsolutePath,
    Flag,
    Size,
    Text,
    as_text,
    one_of,
    scalar,
    typed,
    whole,
)
from serviced_sched.model import limits
from serviced_sched.model.names import check_name
from serviced_sched.model.task import ConfigFile, Volume
from serviced_sched.model.units import format_size

# A revision is one ZooKeeper node, which holds 1M at most.
MAX_TASK_BYTES = 512 * 1024

_VolumeType = Literal["volume", "bind"]
OwnerId = Annotated[int, whole(0, 2**32 - 2)]


class VolumeEntry(Entry):
    """A mount: `name:/path`, `/host/path:/path:ro`, or these keys."""

    has_short_form: ClassVar[bool] = True

    type: Annotated[_VolumeType, one_of(_VolumeType)] | None = Field(
        None, description="By default `bind` for a path and `volume` for a name."
    )
    source: Text = Field(description="A volume's name, or a path on the host.")
    target: AbsolutePath = Field(description="Where it appears in the container.")
    read_only: Flag = False
    per_instance: Flag = Field(False, description="Give each index a named volume of its own.")
    size: Size | None = Field(None, description="The room that each index takes on a datastore.")
    requires: Requirement = Field("", description="What that datastore must meet.")
    rank: VolumeRank = Field("", description="Chooses it: striping, packing, fixed or a formula.")

    @classmethod
    def long_form(cls, text: str) -> object:
        source, *rest = text.split(":")
        if not rest or rest[1:] not in ([], ["ro"], ["rw"]):
            raise ValueError(
                f"{quoted(text)} is not a mount; write name:/path or /host/path:/path, "
                "with :ro or :rw after it if you like"
            )
        return {"source": source, "target": rest[0], "read_only": rest[1:] == ["ro"]}

    @field_validator("source")
    @classmethod
    def _resolve(cls, source: str, info: ValidationInfo) -> str:
        kind = info.data.get("type")
        if source.startswith("~"):
            raise ValueError("~ differs from host to host; write the absolute path")
        if kind == "volume" or (kind is None and not source.startswith(("/", "."))):
            if kind is None and "/" in source:
                raise ValueError(f"{quoted(source)} is not a volume's name; start a path with ./")
            return check_name(source)
        if source.startswith("/"):
            return source
        folder = context_of(info).folder
        if folder is None or not source:
            raise ValueError(f"{quoted(source)} is not an absolute path; write it like /srv/data")
        return as_text(os.path.normpath(folder / source))

    @field_validator("per_instance", "size")
    @classmethod
    def _only_named(cls, value: int, info: ValidationInfo) -> int:
        if info.field_name == "size" and not value:
            raise ValueError("must be above zero, like 10G")
        if value and info.data.get("source", "").startswith("/"):
            raise ValueError("applies only to a named volume; remove it, or name a volume")
        return value

    @field_validator("requires", "rank")
    @classmethod
    def _only_sized(cls, text: str, info: ValidationInfo) -> str:
        if text and "size" in info.data and not info.data["size"]:
            raise ValueError("applies only to a named volume with a size; add one, like size: 10G")
        return text

    def volume(self) -> Volume:
        kind: _VolumeType = "bind" if self.source.startswith("/") else "volume"
        return Volume(
            type=kind,
            source=self.source,
            target=self.target,
            read_only=self.read_only,
            per_instance=self.per_instance,
            size=self.size or 0,
            requires=self.requires,
            rank=self.rank,
        )


def _mode(text: str) -> int:
    if not re.fullmatch(r"(0o|0)?[0-7]{3,4}", text.strip()):
        raise ValueError(f"{quoted(text)} is not an octal file mode; write it like 0644")
    return int(text, 8)


FileMode = Annotated[int, scalar(_mode), typed("string", "integer")]


def _content_of(path: Path, info: ValidationInfo) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TASK_BYTES + 1)
        if len(data) > MAX_TASK_BYTES:
            raise ValueError(f"{path} is over {format_size(MAX_TASK_BYTES)}; mount it instead")
        spend(info, limits.INPUT_SIZE, len(data))
        return as_text(data.decode())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; convert it, or mount it instead") from None


class ConfigEntry(Entry):
    """A text file that is written into the container."""

    target: AbsolutePath = Field(description="Its path in the container.")
    content: Text | None = Field(None, description="Its text.")
    file: Text | None = Field(None, description="A file that holds its text, beside this one.")
    mode: FileMode = Field(
        default_factory=lambda: 0o644, description="Permissions in octal; 0644 by default."
    )
    uid: OwnerId = 0
    gid: OwnerId = 0

    @field_validator("file")
    @classmethod
    def _inline(cls, name: str, info: ValidationInfo) -> str:
        """From here on `file` holds the file's text."""
        if (folder := context_of(info).folder) is None:
            raise ValueError("files are read only beside a definition file; give `content`")
        return _content_of(folder / name, info)

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.content is None) == (self.file is None):
            raise ValueError("give exactly one of `content` and `file`")
        return self

    def config(self) -> ConfigFile:
        return ConfigFile(
            self.target, self.content or self.file or "", self.mode, self.uid, self.gid
        )
