"""A value's fields as the keys of a document."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from serviced_sched.model.value import Value, defaults_of

Keys = dict[str, Any]


def changed(value: Value, **writers: Callable[[Any], object]) -> Keys:
    """The fields that differ from their defaults, each through its writer if it has one."""
    return {
        name: writers.get(name, _plain)(item)
        for name, default in defaults_of(type(value))
        if (item := getattr(value, name)) != default
    }


def _plain(item: object) -> object:
    if isinstance(item, Value):
        return changed(item)
    if isinstance(item, Struct):  # stored as an array, which would tell a reader nothing
        return {name: _plain(getattr(item, name)) for name in item.__struct_fields__}
    if isinstance(item, dict):
        return {str(key): _plain(member) for key, member in item.items()}
    if isinstance(item, tuple):
        return [_plain(member) for member in item]
    return item


def without(keys: Keys, *names: str) -> Keys:
    return {name: item for name, item in keys.items() if name not in names}


def duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").removesuffix(".") + "s"
