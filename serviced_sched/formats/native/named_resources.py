"""The key `resources` of a host or a service, like `{licences: 4}`."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import PAIRS, parse_whole, scalar
from serviced_sched.model.named_resources import MAX_AMOUNT, MAX_NAMES, check_resource_name

# Compose and Kubernetes have a `resources` key too, with these keys in it.
_FOREIGN_KEYS = ("limits", "reservations", "requests")


def _parse_amount(text: str) -> int:
    try:
        return parse_whole(text, 0, MAX_AMOUNT)
    except ValueError:
        raise ValueError(
            f"{quote(text)} is not an amount; give a whole number from 0 to {MAX_AMOUNT:,} with "
            "no unit, and count in a smaller unit if you need fractions"
        ) from None


def _check_count(amounts: dict[str, int]) -> dict[str, int]:
    """Returns the amounts in order of name. Raises ValueError if there are too many."""
    if len(amounts) > MAX_NAMES:
        raise ValueError(f"{len(amounts)} named resources are too many; give at most {MAX_NAMES}")
    return dict(sorted(amounts.items()))


def parse_resources(texts: Iterable[str]) -> dict[str, int]:
    """Parses the values of a `--resource` flag, like "licences=4". Raises ValueError."""
    amounts: dict[str, int] = {}
    for text in texts:
        name, equals, written = map(str.strip, text.partition("="))
        if not name or not equals:
            raise ValueError(f"{quote(text)} is not a resource; write it like licences=4")
        amount = _parse_amount(written)
        if amounts.setdefault(check_resource_name(name), amount) != amount:
            raise ValueError(f"{name} is given two amounts; keep one")
    return _check_count(amounts)


def _check_shape(value: object) -> object:
    if not isinstance(value, dict | list):
        raise ValueError("must be a map of names and amounts, like {licences: 1}")
    if isinstance(value, dict) and any(isinstance(value.get(key), dict) for key in _FOREIGN_KEYS):
        raise ValueError(
            "holds only named resources, like {licences: 1}; "
            "`cpu`, `memory` and `limits` go beside it"
        )
    return value


def without_zeros(amounts: dict[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in amounts.items() if amount}


_SCHEMA = WithJsonSchema(
    {
        "type": ["object", "array"],
        "additionalProperties": {"type": ["integer", "string"], "minimum": 0},
        "items": {"type": "string"},
    }
)

HostResources = Annotated[
    dict[Annotated[str, scalar(check_resource_name)], Annotated[int, scalar(_parse_amount)]],
    PAIRS,
    BeforeValidator(_check_shape),
    AfterValidator(_check_count),
    _SCHEMA,
]
ServiceResources = Annotated[HostResources, AfterValidator(without_zeros)]
