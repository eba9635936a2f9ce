"""The mounts of a container: volumes, bind mounts and config files."""

import os
import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from serviced_sched.formats.native.entry import Entry, get_context, spend
from serviced_sched.formats.native.expressions import Requirement, VolumeRank
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import (
    AbsolutePath,
    Flag,
    Size,
    Text,
    as_text,
    json_type,
    one_of,
    scalar,
    whole_number,
)
from serviced_sched.model import limits
from serviced_sched.model.hidden_values import is_placeholder
from serviced_sched.model.names import check_name
from serviced_sched.model.placeholders import fill
from serviced_sched.model.task import ConfigFile, MountOption, ProjectFiles, Volume
from serviced_sched.model.units import format_size

# A revision is one ZooKeeper node, which holds 1M at most.
MAX_TASK_BYTES = 512 * 1024

_VolumeType = Literal["volume", "bind"]
OwnerId = Annotated[int, whole_number(0, 2**32 - 2)]


def _parse_docker_name(text: str) -> str:
    name = fill(text, 0).replace("@{host.name}", "host")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{1,199}", name):
        raise ValueError(
            f"{quote(text)} is not a Docker volume's name; use 2 to 200 letters, digits, "
            "dots, - and _, starting with a letter or digit"
        )
    if name.startswith("serviced-sched"):
        raise ValueError(f"{quote(text)} starts like the cluster's own volumes; choose another")
    return text


def _parse_mount_option(value: object) -> str:
    """Keeps the case of the text, because z and Z are different options."""
    if (text := as_text(value)) not in get_args(MountOption):
        raise ValueError(f"{quote(text)} is not one of {', '.join(get_args(MountOption))}")
    return text


class RelativeSource(str):
    """The absolute path of a bind mount whose source was written as a relative path."""

    __slots__ = ()


class VolumeEntry(Entry):
    """A volume or bind mount. Write `name:/path`, `/host/path:/path:ro`, or these keys."""

    has_short_form: ClassVar[bool] = True

    type: Annotated[_VolumeType, one_of(_VolumeType)] | None = Field(
        None, description="By default `bind` for a path and `volume` for a name."
    )
    source: Text = Field(description="A volume's name, or a path on the host.")
    target: AbsolutePath = Field(description="Where it appears in the container.")
    read_only: Flag = False
    per_instance: Flag = Field(False, description="Give each instance its own named volume.")
    size: Size | None = Field(None, description="The space that each instance uses on a datastore.")
    requires: Requirement = Field("", description="A requirement that the datastore must meet.")
    rank: VolumeRank = Field(
        "", description="How the datastore is chosen: striping, packing, fixed or a formula."
    )
    name: Annotated[str, scalar(_parse_docker_name), json_type("string")] = Field(
        "", description="Docker's own name for the volume. By default the cluster names it."
    )
    external: Flag = Field(False, description="The volume exists already, and is never created.")
    driver: Text = Field("", description="Docker's volume driver.")
    driver_opts: dict[Text, Text] = Field({}, description="Driver options, such as those for NFS.")
    labels: dict[Text, Text] = Field({}, description="Labels for a new Docker volume.")
    shared: Flag = Field(False, description="Every host has the same files there.")
    create: Flag = Field(False, description="Create a bind mount's folder on first use.")
    send: Flag | None = Field(
        None,
        description="Send its files to the hosts. By default, a read-only relative path is sent.",
    )
    project_path: Text = Field(
        "", description="Set by `apply`: the path in the project that the source stands for."
    )
    options: tuple[Annotated[MountOption, BeforeValidator(_parse_mount_option)], ...] = Field(
        (), description="Docker's mount options: nocopy, z, Z or a propagation mode."
    )

    @classmethod
    def long_form(cls, text: str) -> object:
        source, *rest = text.split(":")
        if not rest or rest[1:] not in ([], ["ro"], ["rw"]):
            raise ValueError(
                f"{quote(text)} is not a mount; write name:/path or /host/path:/path, "
                "with :ro or :rw after it if you like"
            )
        return {"source": source, "target": rest[0], "read_only": rest[1:] == ["ro"]}

    @field_validator("source")
    @classmethod
    def _resolve_source(cls, source: str, info: ValidationInfo) -> str:
        kind = info.data.get("type")
        if source.startswith("~"):
            raise ValueError("~ differs from host to host; write the absolute path")
        if kind == "volume" or (kind is None and not source.startswith(("/", "."))):
            if kind is None and "/" in source:
                raise ValueError(f"{quote(source)} is not a volume's name; start a path with ./")
            return check_name(source)
        if source.startswith("/"):
            return source
        folder = get_context(info).folder
        if folder is None or not source:
            raise ValueError(f"{quote(source)} is not an absolute path; write it like /srv/data")
        return RelativeSource(as_text(os.path.normpath(folder / source)))

    @field_validator("per_instance", "size", "name", "external", "driver", "driver_opts", "labels")
    @classmethod
    def _require_named_volume(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "size" and not value:
            raise ValueError("must be above zero, like 10G")
        if value and info.data.get("source", "").startswith("/"):
            raise ValueError("applies only to a named volume; remove it, or name a volume")
        return value

    @field_validator("name", "external", "driver", "driver_opts", "labels", "shared")
    @classmethod
    def _refuse_with_size_or_external(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("size"):
            raise ValueError("a volume with a size is a folder on a datastore; remove one of them")
        if value and info.field_name in ("driver", "driver_opts") and info.data.get("external"):
            raise ValueError("an external volume has its driver already; remove one of them")
        return value

    @field_validator("create", "send", "project_path")
    @classmethod
    def _require_bind_mount(cls, value: object, info: ValidationInfo) -> object:
        if value and not info.data.get("source", "/").startswith("/"):
            raise ValueError("applies only to a bind mount; remove it")
        return value

    @field_validator("send")
    @classmethod
    def _check_send(cls, send: bool, info: ValidationInfo) -> bool:
        if send and get_context(info).folder is None:
            raise ValueError("an agent cannot read your files; run the `apply` command beside them")
        if send and not info.data.get("read_only", True):
            raise ValueError("a copy would lose what is written to it; mount it read-only")
        if send and info.data.get("shared"):
            raise ValueError("a shared path is on every host already; remove one of them")
        return send

    @field_validator("options")
    @classmethod
    def _check_options(
        cls, options: tuple[MountOption, ...], info: ValidationInfo
    ) -> tuple[MountOption, ...]:
        is_bind = info.data.get("source", "").startswith("/") or info.data.get("size")
        if is_bind and "nocopy" in options:
            raise ValueError("nocopy applies only to a Docker volume; remove it")
        modes = [option for option in options if option not in ("nocopy", "z", "Z")]
        if modes and not is_bind:
            raise ValueError(f"{modes[0]} applies only to a bind mount; remove it")
        if len(set(modes)) > 1 or {"z", "Z"} <= set(options):
            raise ValueError(f"{' and '.join(options)} contradict each other; keep one")
        return tuple(sorted(set(options)))

    @field_validator("requires", "rank")
    @classmethod
    def _require_size(cls, text: str, info: ValidationInfo) -> str:
        if text and "size" in info.data and not info.data["size"]:
            raise ValueError("applies only to a named volume with a size; add one, like size: 10G")
        return text

    def to_volume(self) -> Volume:
        kind: _VolumeType = "bind" if self.source.startswith("/") else "volume"
        return Volume(
            type=kind,
            source=str(self.source),
            target=self.target,
            read_only=self.read_only,
            per_instance=self.per_instance or fill(self.name, 0) != fill(self.name, 1),
            size=self.size or 0,
            requires=self.requires,
            rank=self.rank,
            create=self.create,
            shared=self.shared,
            name=self.name or (self.source if self.external else ""),
            external=self.external,
            driver="" if self.driver == "local" else self.driver,
            driver_opts=self.driver_opts,
            labels=self.labels,
            options=self.options,
            project_path=self.project_path,
        )


def _parse_digest(text: str) -> str:
    if not (re.fullmatch("sha256:[0-9a-f]{64}", text) or is_placeholder(text)):
        raise ValueError(f"{quote(text)} is not a digest; mount the files in `volumes` instead")
    return text


class ProjectFilesEntry(Entry):
    """A file or a folder that `apply` has sent, in place of a read-only bind mount."""

    target: AbsolutePath = Field(description="Where it appears in the container.")
    digest: Annotated[str, scalar(_parse_digest), json_type("string")]

    def to_files(self) -> ProjectFiles:
        return ProjectFiles(self.target, self.digest)


def _parse_file_mode(text: str) -> int:
    if not re.fullmatch(r"(0o|0)?[0-7]{3,4}", text.strip()):
        raise ValueError(f"{quote(text)} is not an octal file mode; write it like 0644")
    return int(text, 8)


FileMode = Annotated[int, scalar(_parse_file_mode), json_type("string", "integer")]


def _read_config_file(path: Path, info: ValidationInfo) -> str:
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
    file: Text | None = Field(None, description="A file with the text, relative to this one.")
    mode: FileMode = Field(
        default_factory=lambda: 0o644, description="Permissions in octal; 0644 by default."
    )
    uid: OwnerId = 0
    gid: OwnerId = 0

    @field_validator("file")
    @classmethod
    def _read_file(cls, name: str, info: ValidationInfo) -> str:
        """Replaces the file's name with its text, so that `file` holds the text from here on."""
        if (folder := get_context(info).folder) is None:
            raise ValueError("files are read only beside a definition file; give `content`")
        return _read_config_file(folder / name, info)

    @model_validator(mode="after")
    def _check_content_or_file(self) -> Self:
        if (self.content is None) == (self.file is None):
            raise ValueError("give exactly one of `content` and `file`")
        return self

    def to_config(self) -> ConfigFile:
        return ConfigFile(
            self.target, self.content or self.file or "", self.mode, self.uid, self.gid
        )
