"""The secrets that a service uses, in Compose's short and long forms."""

from posixpath import join
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.mounts import FileMode, OwnerId
from serviced_sched.formats.native.values import (
    Name,
    VariableName,
    json_type,
    parse_absolute_path,
    scalar,
)
from serviced_sched.model.task import SecretUse

_FOLDER = "/run/secrets"
_FILE_KEYS = ("target", "mode", "uid", "gid")


def _parse_target(text: str) -> str:
    if not text.strip("/.") or text.endswith("/"):
        raise ValueError(f"must name a file, like db_password or {_FOLDER}/db_password")
    return parse_absolute_path(join(_FOLDER, text))


class SecretEntry(Entry):
    """A secret of the app. Give its name to get the file /run/secrets/NAME, or give these keys."""

    has_short_form: ClassVar[bool] = True

    source: Name = Field(description="The secret's name.")
    target: Annotated[str, scalar(_parse_target), json_type("string")] = Field(
        "", description="The file that holds it; a relative path is under /run/secrets."
    )
    environment: VariableName = Field("", description="A variable to hold it, instead of a file.")
    mode: FileMode = Field(
        default_factory=lambda: 0o444, description="Permissions in octal; 0444 by default."
    )
    uid: OwnerId = 0
    gid: OwnerId = 0

    @classmethod
    def long_form(cls, text: str) -> object:
        return {"source": text}

    @model_validator(mode="after")
    def _check_file_or_variable(self) -> Self:
        if self.environment and (keys := [k for k in _FILE_KEYS if k in self.model_fields_set]):
            raise ValueError(
                f"`{keys[0]}` is for a file, and `environment` gives a variable instead; "
                "remove one, or list the secret twice"
            )
        return self

    def to_use(self) -> SecretUse:
        if self.environment:
            return SecretUse(self.source, environment=self.environment)
        target = self.target or join(_FOLDER, self.source)
        return SecretUse(self.source, target, "", self.mode, self.uid, self.gid)
