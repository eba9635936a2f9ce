"""The base of every value that is stored or compared."""

from msgspec import Struct


class Value(Struct, frozen=True, omit_defaults=True):
    """Stored without its defaults, so a new field changes no old record and no revision id.

    For the same reason a default, once released, never changes.
    """
