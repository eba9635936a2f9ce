"""Keeps the worker on a scheduler's host from registering again once the host is removed.

The gateway does this for other hosts. A scheduler writes to the store directly, and its worker may
see that its records are gone before the agent sees why.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from serviced_sched.store import layout, records
from serviced_sched.store.interface import (
    Check,
    Feed,
    Operation,
    Put,
    Record,
    Store,
    StoreUnavailable,
)


class MembersOnlyStore:
    """A store in which a host's own records can be created only while it has an identity."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._identity_key = store, records.IDENTITIES.key(name)
        self._own_keys = {layout.key(folder, name) for folder in (layout.HOSTS, layout.STATUS)}

    def commit(self, operations: Sequence[Operation]) -> None:
        created = {
            each.key for each in operations if isinstance(each, Put) and each.version is None
        }
        if created & self._own_keys:
            if not (identity := self.read([self._identity_key]).get(self._identity_key)):
                raise StoreUnavailable("this host has no identity")
            operations = [*operations, Check(self._identity_key, identity.version)]
        self._store.commit(operations)

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        return self._store.read(keys)

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        return self._store.feed(wake, folders=folders, keys=keys, atomic=atomic)

    def close(self) -> None:
        self._store.close()
