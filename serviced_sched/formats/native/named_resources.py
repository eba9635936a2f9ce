"""The key `resources` of a host or a service, like `{licences: 4}`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from serviced_sched.formats.native.values import PAIRS, scalar
from serviced_sched.model.named_resources import (
    check_count,
    check_resource_name,
    parse_amount,
    without_zeros,
)

# Compose and Kubernetes have a `resources` key too, with these keys in it.
_FOREIGN_KEYS = ("limits", "reservations", "requests")


def _check_shape(value: object) -> object:
    if not isinstance(value, dict | list):
        raise ValueError("must be a map of names and amounts, like {licences: 1}")
    if isinstance(value, dict) and any(isinstance(value.get(key), dict) for key in _FOREIGN_KEYS):
        raise ValueError(
            "holds only named resources, like {licences: 1}; "
            "`cpu`, `memory` and `limits` go beside it"
        )
    return value


_SCHEMA = WithJsonSchema(
    {
        "type": ["object", "array"],
        "additionalProperties": {"type": ["integer", "string"], "minimum": 0},
        "items": {"type": "string"},
    }
)

HostResources = Annotated[
    dict[Annotated[str, scalar(check_resource_name)], Annotated[int, scalar(parse_amount)]],
    PAIRS,
    BeforeValidator(_check_shape),
    AfterValidator(check_count),
    _SCHEMA,
]
ServiceResources = Annotated[HostResources, AfterValidator(without_zeros)]
