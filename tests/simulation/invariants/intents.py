"""Checks that an acknowledged change lasts, and that an apply is seen whole or not at all."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache

_NOT_INTENT = (layout.STATUS, layout.ASSIGNMENTS, layout.AGENTS, layout.HOSTS, layout.EVENTS)


class Request(NamedTuple):
    keys: list[str]  # of the services that it may change
    is_done: Callable[[dict], bool]  # it is called with the services
    first_state: int


class Intents:
    """Reads the services over a connection with no faults, so it sees all of their states."""

    def __init__(self, world):
        self._kernel = kernel = world.kernel
        self._cache = StoreCache(world.database.connect(), lambda: kernel.now, lambda: None)
        self.snapshot()
        self._states = [{}]
        self._open = []  # requests that may yet take effect
        self._views = {}

    @property
    def services(self):
        return self._states[-1]

    def snapshot(self):
        with self._cache.current() as cache:
            return cache.snapshot

    def sent(self, keys, is_done):
        self._open.append(Request(keys, is_done, len(self._states) - 1))

    def refused(self):
        self._open.pop()

    def acknowledged(self):
        request = self._open.pop()
        if not any(map(request.is_done, self._states[request.first_state :])):
            self._kernel.fail("acknowledged changes last", f"{request.keys} never changed")

    def on_commit(self, changes, sender):
        if all(key.startswith(_NOT_INTENT) for key in changes):
            return
        before, after = self.services, dict(self.snapshot().services)
        if before == after:
            return
        self._states.append(after)
        if not sender:  # the change is damage to the store
            return
        changed = {k for k in before.keys() | after.keys() if before.get(k) != after.get(k)}
        asked = {key for key in changed if not _is_made_by_leader(before.get(key), after.get(key))}
        requests = [request for request in self._open if asked <= set(request.keys)]
        if asked and not requests:
            self._kernel.fail("acknowledged changes last", f"{sorted(asked)} changed unasked")
        elif asked and not any(request.is_done(after) for request in requests):
            self._kernel.fail("applies are whole", f"{sorted(asked)} changed as none asked")
        elif asked:  # any earlier request would now conflict, so it cannot take effect
            self._open = self._open[-1:]

    def on_view(self, name, cache):
        view = cache.snapshot.services
        if view != self._views.get(name) and not cache.corrupt:
            self._views[name] = dict(view)
            if view not in reversed(self._states):
                self._kernel.fail("applies are whole", f"{name} sees a state that never was")


def _is_made_by_leader(old, new):
    if (old or new).run:
        return True
    if not new:
        return old.state == "removed"
    if old and replace(old, cursor=new.cursor) == new:
        return True
    return bool(old and new.cause and new.version > old.version)  # an automatic rollback
