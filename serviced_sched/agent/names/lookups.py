"""A worker's view of the leader's directory: read on demand, and kept through an outage."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from serviced_sched.model.discovery import Backend
from serviced_sched.store import layout, soundness
from serviced_sched.store.interface import Store, StoreUnavailable

FRESH_FOR = 1.0
_PATIENCE = 0.25  # with the store, when there is an older answer to give
_FIRST_PATIENCE = 2.0
_REMEMBERED = 4096
_THREADS = 4


@dataclass
class _Entry:
    backends: list[Backend] | None = None
    asked_at: float = -inf
    reading: Future[None] | None = None


class Lookups:
    def __init__(self, store: Store, is_trusted: Callable[[], bool], steady: Callable[[], float]):
        self._store, self._is_trusted, self._steady = store, is_trusted, steady
        self._entries: dict[str, _Entry] = {}  # the one that was last asked for comes last
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(_THREADS, "lookup")

    def backends(self, service: str) -> list[Backend] | None:
        """With IP addresses. None if that cannot be told."""
        with self._lock:
            entry = self._entries[service] = self._entries.pop(service, _Entry())
            if len(self._entries) > _REMEMBERED:
                names = (name for name, each in self._entries.items() if not each.backends)
                unknown = next(names, service)  # so that junk does not push answers out
                oldest = self._entries.pop(
                    next(iter(self._entries)) if unknown == service else unknown
                )
                if oldest.reading:
                    oldest.reading.cancel()
            is_idle = not entry.reading or entry.reading.done()
            if is_idle and self._steady() - entry.asked_at >= FRESH_FOR:
                entry.asked_at = self._steady()
                entry.reading = self._readers.submit(self._read, service, entry)
            reading, waited = entry.reading, self._steady() - entry.asked_at
        if reading:
            wait([reading], (_FIRST_PATIENCE if entry.backends is None else _PATIENCE) - waited)
        return entry.backends

    def _read(self, service: str, entry: _Entry) -> None:
        key, kind = layout.key(layout.BACKENDS, service), tuple[Backend, ...]
        with suppress(StoreUnavailable, layout.CorruptRecord):
            record = self._store.read([key]).get(key)
            found = soundness.decode(key, record.data, kind) if record else ()
            addresses = {name: _address_of(name) for name in {each.address for each in found}}
            if self._is_trusted():  # a wiped store knows of nothing
                entry.backends = [
                    replace(each, address=address)
                    for each in found
                    if (address := addresses[each.address])
                ]


def _address_of(host: str) -> str | None:
    """IPv4 if it has one."""
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    except (OSError, UnicodeError):
        return None
