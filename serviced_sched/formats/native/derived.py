"""Entries that follow from the model's structs, so that a new field needs no code here."""

from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields
from pydantic import Field, create_model

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import Flag, Number, Text, Whole, one_of

_SCALARS = {bool: Flag, int: Whole, float: Number, str: Text}


class DerivedEntry(Entry):
    """A subclass of `entry_for(...)` may narrow or describe a key, and add others."""

    struct: ClassVar[type[Struct]]

    def value(self, **instead: object) -> Any:
        given = self.model_fields_set & set(self.struct.__struct_fields__)
        return self.struct(**{key: _value(getattr(self, key)) for key in given} | instead)


@cache
def entry_for(struct: type[Struct], *left_out: str) -> Any:
    keys: dict[str, Any] = {}
    for field in (field for field in fields(struct) if field.name not in left_out):
        # An absent key is not passed on, so the struct's own default applies.
        shown = field.default if isinstance(field.default, str | int | float) else None
        required = field.default is NODEFAULT and field.default_factory is NODEFAULT
        keys[field.name] = _annotation(field.type), Field() if required else Field(shown)
    entry = create_model(f"{struct.__name__}Entry", __base__=DerivedEntry, **keys)
    entry.struct = struct
    return entry


def _annotation(kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return Annotated[kind, one_of(kind)]
    if origin in (Union, UnionType):
        (present,) = (part for part in parts if part is not NoneType)
        return _annotation(present) | None
    if origin:
        return origin[tuple(part if part is ... else _annotation(part) for part in parts)]
    return _SCALARS.get(kind) or entry_for(kind)


def _value(item: object) -> object:
    if isinstance(item, DerivedEntry):
        return item.value()
    if isinstance(item, dict):
        return {key: _value(member) for key, member in item.items()}
    return tuple(map(_value, item)) if isinstance(item, tuple) else item
