"""Tells a subscriber of the store cache which records have changed, by kind."""

from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from serviced_sched.store.records import RecordKind, kind_of

T = TypeVar("T")

_NONE: Mapping[str, Any] = MappingProxyType({})


class Changes:
    """The records that have changed since a subscriber last asked.

    A record may be listed although its value is the same, for example if only its version changed.
    """

    def __init__(
        self,
        values: Mapping[RecordKind[Any], Mapping[str, Any]],
        unreadable: Collection[str] = (),
    ) -> None:
        self._values = values
        self.unreadable = unreadable  # the keys of the changed records that cannot be read

    @property
    def kinds(self) -> Collection[RecordKind[Any]]:
        """The kinds of which at least one record has changed."""
        return self._values.keys()

    def of(self, kind: RecordKind[T]) -> Mapping[str, T | None]:
        """Returns the new values by name, in the order of the names. None means deleted.

        An unreadable record has its last good value, or else its stand-in, or else None.
        """
        return self._values.get(kind, _NONE)


class Subscription:
    """Collects changes for one subscriber. Use it only inside `StoreCache.current()`."""

    def __init__(
        self, table_of: Callable[[RecordKind[Any]], Mapping[str, Any]], corrupt: Collection[str]
    ) -> None:
        self._table_of, self._corrupt = table_of, corrupt
        self._keys: set[str] = set()

    def add(self, *key_groups: Iterable[str]) -> None:
        """The cache calls this with the keys that have changed."""
        self._keys.update(*key_groups)

    def take(self) -> Changes:
        """Returns what has changed since the last call, or since the subscription began."""
        keys, self._keys = self._keys, set()
        values: dict[RecordKind[Any], dict[str, Any]] = {}
        # Sorting brings the keys of each kind together, so the kind is looked up once for all.
        prefix: tuple[str, ...] = ()
        for key in sorted(keys):
            if not key.startswith(prefix):
                if not (kind := kind_of(key)):
                    continue
                prefix = () if kind.only_name else (kind.key(""),)
                table, changed = self._table_of(kind), values.setdefault(kind, {})
                name_start = len(kind.folder) + 1
            name = key[name_start:]
            changed[name] = table.get(name)
        return Changes(values, [key for key in self._corrupt if key in keys])
