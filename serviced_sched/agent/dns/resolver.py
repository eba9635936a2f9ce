"""Answers DNS queries about services, on a host without the cluster network.

The answers come from the leader's records, which are read on demand and cached.
"""

import re
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from math import inf
from random import sample
from typing import Any, Protocol, TypeVar

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
from dns.message import Message
from dns.rdatatype import AAAA, SRV, A
from msgspec.structs import replace

from serviced_sched.agent.dns.service_names import TTL, ZONE_NAME, ServiceName, parse_prefixed
from serviced_sched.model.endpoints import ZONE, Backend, is_loopback, own_record
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.network import DEFAULT_NETWORK, Group, NetworkUse
from serviced_sched.model.network_records import NetworkRecord
from serviced_sched.store import layout
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.records import BACKENDS, NETWORKS

T = TypeVar("T")

FRESH_FOR = 1.0  # a cached record is read again after this many seconds
# How long a query waits for the store.
_WAIT_WITH_OLD_VALUE, _WAIT_WITH_NO_VALUE = 0.25, 2.0
_MAX_ENTRIES = 4096
_THREADS = 4
_MAX_RECORDS = 16  # this many addresses fit the smallest datagram
_SOA = dns.rrset.from_text(ZONE_NAME, TTL, "IN", "SOA", f"{ZONE_NAME} {ZONE_NAME} 1 60 60 60 {TTL}")
_PLAIN = re.compile(r"[a-z0-9][\w-]*(\.[a-z0-9][\w-]*)*", re.ASCII)

# From each name on a network, in lower case, to the keys of the services that have it.
Names = dict[str, list[str]]


class Records(Protocol):
    """The leader's records. Each method may block, and returns None if it cannot tell."""

    def backends(self, name: str) -> Sequence[Backend] | None: ...

    def names(self, network: str) -> Names | None:
        """Returns the names on a network, which are empty if it has no record."""


def answer(query: Message, client: Group | None, records: Records) -> Message | None:
    """Returns None if no service has the name. `client` is None for a client outside Docker."""
    name = query.question[0].name.canonicalize()
    if name.is_subdomain(ZONE_NAME):
        return _full_answer(query, name.relativize(ZONE_NAME).to_text(), client, records)
    text = name.to_text(omit_final_dot=True)
    return _short_answer(query, text, client, records) if client else None


def _full_answer(query: Message, text: str, client: Group | None, records: Records) -> Message:
    rest, _, app = text.rpartition(".")
    if not rest:  # the zone or an app: it exists, but has no records of its own
        return _response(query, client, dns.rcode.NOERROR)
    if not _PLAIN.fullmatch(app):
        return _response(query, client, dns.rcode.NXDOMAIN)
    for wanted in _interpretations(rest):
        backends = records.backends(service_key(app, wanted.name))
        if backends is None:
            return _response(query, client, dns.rcode.SERVFAIL)
        if backends and client and client.app.lower() == app:
            if backends[0].ambiguous or not _belongs_to(backends, client.app):
                backends = _first_backends(_services_named(wanted.name, client, records), records)
        elif backends and backends[0].ambiguous:
            backends = ()
        if found := _reachable_by(_matching(wanted, backends or ()), client):
            return _response_with(query, client, found, service_key(app, wanted.name))
    return _response(query, client, dns.rcode.NXDOMAIN)


def _short_answer(query: Message, text: str, client: Group, records: Records) -> Message | None:
    for wanted in _interpretations(text):
        if (keys := _services_named(wanted.name, client, records)) is not None:
            backends = _first_backends(keys, records)
        elif not (backends := _backends_without_networks(wanted.name, client, records)):
            continue
        # The name is a service's, so it must never be passed to an outside resolver.
        if backends is None:  # after SERVFAIL, Docker would ask an outside resolver
            return _response(query, client, dns.rcode.NOERROR)
        if not (found := _reachable_by(_matching(wanted, backends), client)):
            return _response(query, client, dns.rcode.NXDOMAIN)
        key = (found[0].service or service_key(client.app, wanted.name)).lower()
        if query.question[0].rdtype != SRV:
            # The client will use the container's port, which on the host may be another program's.
            found = [each for each in found if each.port == each.target]
        return _response_with(query, client, found, key)
    return None


def _interpretations(text: str) -> Iterator[ServiceName]:
    """Yields what a name may mean: `0.db` is an instance of `db`, or else an alias with a dot."""
    if (prefixed := parse_prefixed(text)) and _PLAIN.fullmatch(prefixed.name):
        yield prefixed
    if _PLAIN.fullmatch(text):
        yield ServiceName(text)


def _matching(wanted: ServiceName, backends: Sequence[Backend]) -> list[Backend]:
    return [
        each
        for each in backends
        if wanted.slot in (None, each.index)
        and wanted.port in (None, each.target)
        and wanted.protocol in (None, each.protocol)
    ]


def _services_named(name: str, client: Group, records: Records) -> list[str] | None:
    """Returns the keys of the services that have this name, with aliases last.

    The result is None if no service on the client's networks has the name. Otherwise all keys are
    of one app, preferably the client's. If several other apps have the name, the list is empty.
    """
    keys = {
        key for network in client.networks for key in (records.names(network) or {}).get(name, ())
    }
    if not keys:
        return None
    keys = {key for key in keys if split_key(key)[0] == client.app} or keys
    if len({split_key(key)[0] for key in keys}) > 1:
        return []
    return sorted(keys, key=lambda key: (split_key(key)[1].lower() != name, key))


def _first_backends(keys: list[str] | None, records: Records) -> Sequence[Backend] | None:
    for key in keys or ():
        backends = records.backends(key.lower())
        if backends and backends[0].service != key:
            backends = records.backends(own_record(key))
        if backends is None or backends:
            return backends
    return ()


def _backends_without_networks(name: str, client: Group, records: Records) -> Sequence[Backend]:
    """Looks a name up while the store has format 1, which has no records of networks."""
    default = NetworkUse(DEFAULT_NETWORK).id(client.app)
    if "." in name or client.networks != (default,) or records.names(default):
        return ()
    backends = records.backends(service_key(client.app.lower(), name)) or ()
    return backends if backends and _belongs_to(backends, client.app) else ()


def _belongs_to(backends: Sequence[Backend], app: str) -> bool:
    """Whether the backends are this app's. Records in format 1 do not name their service."""
    return split_key(backends[0].service)[0] in ("", app)


def _reachable_by(backends: list[Backend], client: Group | None) -> list[Backend]:
    """Leaves out loopback addresses for a container, where they lead to the container itself."""
    return [each for each in backends if not (client and is_loopback(each.address))]


def _response_with(query: Message, client: Group | None, found: list[Backend], key: str) -> Message:
    question = query.question[0]
    records, additional = [], []
    if question.rdtype == SRV:
        sampled = sample(found, min(len(found), _MAX_RECORDS))
        chosen = [(_instance_name(key, each.index), each) for each in sampled]
        records = [f"0 1 {each.port} {name}" for name, each in chosen]
        for name, address in dict.fromkeys((name, each.address) for name, each in chosen):
            additional.append(dns.rrset.from_text(name, TTL, "IN", _record_type(address), address))
    else:
        addresses = {b.address for b in found if _record_type(b.address) == question.rdtype}
        records = sample(sorted(addresses), min(len(addresses), _MAX_RECORDS))
    response = _response(query, client, dns.rcode.NOERROR)
    if records:
        response.answer = [
            dns.rrset.from_text_list(question.name, TTL, "IN", question.rdtype, records)
        ]
        response.authority, response.additional = [], additional
    return response


def _response(query: Message, client: Group | None, rcode: dns.rcode.Rcode) -> Message:
    """Returns a response with no records.

    After an authoritative one Docker asks no other server.
    """
    response = dns.message.make_response(query, recursion_available=client is not None)
    response.set_rcode(rcode)
    if rcode != dns.rcode.SERVFAIL:
        response.flags |= dns.flags.AA
        response.authority.append(_SOA)
    return response


def _instance_name(key: str, index: int) -> str:
    app, name = split_key(key)
    return f"{index}.{name}.{app}.{ZONE}."


def _record_type(address: str) -> dns.rdatatype.RdataType:
    return A if ip_address(address).version == 4 else AAAA


@dataclass
class _Entry:
    value: Any = None
    read_at: float = -inf
    reading: Future[None] | None = None


class RecordCache:
    """Reads the leader's records on demand, and keeps them through an outage of the store."""

    def __init__(self, store: Store, is_trusted: Callable[[], bool], steady: Callable[[], float]):
        self._store, self._is_trusted, self._steady = store, is_trusted, steady
        self._entries: dict[str, _Entry] = {}  # by key; the most recently used comes last
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(_THREADS, "lookup")

    def backends(self, name: str) -> list[Backend] | None:
        """Returns a service's backends with IP addresses, or None if they are unknown."""
        return self._get(layout.key(layout.BACKENDS, name), _parse_backends)

    def names(self, network: str) -> Names | None:
        return self._get(layout.key(layout.NETWORKS, network), _parse_names)

    def _get(self, key: str, parse: Callable[[str, bytes | None], T]) -> T | None:
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            if len(self._entries) > _MAX_ENTRIES:
                keys = (other for other, each in self._entries.items() if not each.value)
                # Evict an empty entry first, so that junk queries push out no answer.
                unknown = next(keys, key)
                oldest = self._entries.pop(next(iter(self._entries)) if unknown == key else unknown)
                if oldest.reading:
                    oldest.reading.cancel()
            is_idle = not entry.reading or entry.reading.done()
            if is_idle and self._steady() - entry.read_at >= FRESH_FOR:
                entry.read_at = self._steady()
                entry.reading = self._readers.submit(self._read, key, parse, entry)
            reading, waited = entry.reading, self._steady() - entry.read_at
        if reading:
            timeout = _WAIT_WITH_NO_VALUE if entry.value is None else _WAIT_WITH_OLD_VALUE
            wait([reading], timeout - waited)
        value: T | None = entry.value
        return value

    def _read(self, key: str, parse: Callable[[str, bytes | None], object], entry: _Entry) -> None:
        with suppress(StoreUnavailable, layout.CorruptRecord):
            record = self._store.read([key]).get(key)
            value = parse(key, record.data if record else None)
            if self._is_trusted():  # a wiped store must not empty the cache
                entry.value = value


def names_on(network: NetworkRecord) -> Names:
    names: Names = defaultdict(list)
    for key, aliases in network.services.items():
        app, service = split_key(key)
        for name in {each.lower() for each in (service, f"{app}_{service}", *aliases)}:
            names[name].append(key)
    return dict(names)


def _parse_names(key: str, data: bytes | None) -> Names:
    return {} if data is None else names_on(layout.decode_checked(key, data, NETWORKS))


def _parse_backends(key: str, data: bytes | None) -> list[Backend]:
    found = () if data is None else layout.decode_checked(key, data, BACKENDS)
    addresses = {name: resolve_host(name) for name in {each.address for each in found}}
    return [
        replace(each, address=address) for each in found if (address := addresses[each.address])
    ]


def resolve_host(host: str) -> str | None:
    """Returns a host name's IP address, preferring IPv4, or None if it does not resolve."""
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    except (OSError, UnicodeError):
        return None
