"""The base of every value that is stored or compared."""

from functools import cache

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields


class Value(Struct, frozen=True, omit_defaults=True):
    """Stored without its defaults, so a new field changes no old record and no revision id.

    For the same reason a default, once released, never changes.
    """


@cache
def defaults_of(kind: type[Struct]) -> list[tuple[str, object]]:
    """Each field's name and default. Cached, as msgspec evaluates the annotations on each call."""
    return [
        (f.name, f.default if f.default_factory is NODEFAULT else f.default_factory())
        for f in fields(kind)
    ]


def differing_fields(one: Value, other: Value) -> list[str]:
    return [name for name in one.__struct_fields__ if getattr(one, name) != getattr(other, name)]
