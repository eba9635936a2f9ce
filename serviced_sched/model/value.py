"""The base class of every value that is stored or compared."""

from functools import cache

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields


class Value(Struct, frozen=True, omit_defaults=True):
    """An immutable value that is stored without its defaults.

    A new field therefore changes no old record and no revision id. For the same reason, a default
    must never change once it is released.
    """


@cache
def defaults_of(kind: type[Struct]) -> list[tuple[str, object]]:
    """Returns each field's name and default.

    The result is cached, because msgspec evaluates the annotations on each call.
    """
    return [
        (f.name, f.default if f.default_factory is NODEFAULT else f.default_factory())
        for f in fields(kind)
    ]


def differing_fields(one: Value, other: Value) -> list[str]:
    return [name for name in one.__struct_fields__ if getattr(one, name) != getattr(other, name)]
