"""`depends_on`: a list of names, or Compose's map with a condition for each."""

from typing import Annotated, Literal

from pydantic import Field, PlainValidator, TypeAdapter, field_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import Flag, Name, one_of

_Condition = Literal["service_healthy", "service_started"]


class DependsOnEntry(Entry):
    """Compose's options for a dependency."""

    condition: Annotated[_Condition, one_of(_Condition)] = Field(
        "service_healthy", description="Wait until it is ready, or only until it has started."
    )
    required: Flag = True
    restart: Flag = Field(False, description="Restart this service after that one is replaced.")

    @field_validator("required")
    @classmethod
    def _is_required(cls, required: bool) -> bool:
        if not required:
            raise ValueError("false is not supported by this version; remove it")
        return required


_MAP = TypeAdapter(dict[Name, DependsOnEntry | None])
_LIST = TypeAdapter(tuple[Name, ...])
_PLAIN = DependsOnEntry(condition="service_healthy", restart=False)


def _with_options(value: object) -> dict[str, DependsOnEntry]:
    if not isinstance(value, dict):
        return dict.fromkeys(_LIST.validate_python(value), _PLAIN)
    return {name: options or _PLAIN for name, options in _MAP.validate_python(value).items()}


Dependencies = Annotated[
    dict[str, DependsOnEntry],
    PlainValidator(
        _with_options,
        json_schema_input_type=tuple[Name, ...] | dict[str, DependsOnEntry | None],
    ),
]
