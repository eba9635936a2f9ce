"""A worker's view of the leader's directory: read on demand, and kept through an outage."""

import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, TypeVar

from msgspec.structs import replace

from serviced_sched.agent.names.answers import Names
from serviced_sched.model.discovery import Backend
from serviced_sched.model.names import split_key
from serviced_sched.model.network_records import NetworkRecord
from serviced_sched.store import layout, soundness
from serviced_sched.store.interface import Store, StoreUnavailable

T = TypeVar("T")

FRESH_FOR = 1.0
_PATIENCE = 0.25  # with the store, when there is an older answer to give
_FIRST_PATIENCE = 2.0
_REMEMBERED = 4096
_THREADS = 4


@dataclass
class _Entry:
    value: Any = None
    asked_at: float = -inf
    reading: Future[None] | None = None


class Lookups:
    def __init__(self, store: Store, is_trusted: Callable[[], bool], steady: Callable[[], float]):
        self._store, self._is_trusted, self._steady = store, is_trusted, steady
        self._entries: dict[str, _Entry] = {}  # by key; the one that was last asked for comes last
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(_THREADS, "lookup")

    def backends(self, name: str) -> list[Backend] | None:
        """With IP addresses. None if that cannot be told."""
        return self._get(layout.key(layout.BACKENDS, name), _backends)

    def names(self, network: str) -> Names | None:
        return self._get(layout.key(layout.NETWORKS, network), _names)

    def _get(self, key: str, parse: Callable[[str, bytes | None], T]) -> T | None:
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > _REMEMBERED:
                keys = (other for other, each in self._entries.items() if not each.value)
                unknown = next(keys, key)  # so that junk does not push answers out
                oldest = self._entries.pop(next(iter(self._entries)) if unknown == key else unknown)
                if oldest.reading:
                    oldest.reading.cancel()
            is_idle = not entry.reading or entry.reading.done()
            if is_idle and self._steady() - entry.asked_at >= FRESH_FOR:
                entry.asked_at = self._steady()
                entry.reading = self._readers.submit(self._read, key, parse, entry)
            reading, waited = entry.reading, self._steady() - entry.asked_at
        if reading:
            wait([reading], (_FIRST_PATIENCE if entry.value is None else _PATIENCE) - waited)
        value: T | None = entry.value
        return value

    def _read(self, key: str, parse: Callable[[str, bytes | None], object], entry: _Entry) -> None:
        with suppress(StoreUnavailable, layout.CorruptRecord):
            record = self._store.read([key]).get(key)
            value = parse(key, record.data if record else None)
            if self._is_trusted():  # a wiped store knows of nothing
                entry.value = value


def names_on(network: NetworkRecord) -> Names:
    names: Names = defaultdict(list)
    for key, aliases in network.services.items():
        app, service = split_key(key)
        for name in {each.lower() for each in (service, f"{app}_{service}", *aliases)}:
            names[name].append(key)
    return dict(names)


def _names(key: str, data: bytes | None) -> Names:
    return {} if data is None else names_on(soundness.decode(key, data, NetworkRecord))


def _backends(key: str, data: bytes | None) -> list[Backend]:
    found = () if data is None else soundness.decode(key, data, tuple[Backend, ...])
    addresses = {name: address_of(name) for name in {each.address for each in found}}
    return [
        replace(each, address=address) for each in found if (address := addresses[each.address])
    ]


def address_of(host: str) -> str | None:
    """IPv4 if it has one."""
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    except (OSError, UnicodeError):
        return None
