"""What a DNS question about a service is answered with, on a host without the cluster network.

A worker's view of the leader's directory: read on demand, and kept through an outage.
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
from typing import Any, NamedTuple, Protocol, TypeVar

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
from dns.message import Message
from dns.rdatatype import AAAA, SRV, A
from msgspec.structs import replace

from serviced_sched.model.endpoints import ZONE, Backend, is_loopback, own_record
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.network import DEFAULT_NETWORK, Group, NetworkUse
from serviced_sched.model.network_records import NetworkRecord
from serviced_sched.store import layout
from serviced_sched.store import records as soundness
from serviced_sched.store.interface import Store, StoreUnavailable

TTL = 2
_MOST_RECORDS = 16  # so many addresses fit the smallest datagram
_ZONE = dns.name.from_text(ZONE)
_SOA = dns.rrset.from_text(_ZONE, TTL, "IN", "SOA", f"{_ZONE} {_ZONE} 1 60 60 60 {TTL}")
_PLAIN = re.compile(r"[a-z0-9][\w-]*(\.[a-z0-9][\w-]*)*", re.ASCII)
_PREFIXED = re.compile(
    r"(?:_(?P<target>\d{1,5})\._(?P<protocol>tcp|udp)|(?P<index>\d{1,9})|tasks)\.(?P<name>.+)"
)

# From each name on a network, in lower case, to the keys of the services that have it.
Names = dict[str, list[str]]


class Records(Protocol):
    """The leader's records. Each method may block, and gives None if it cannot tell."""

    def backends(self, name: str) -> Sequence[Backend] | None: ...

    def names(self, network: str) -> Names | None:
        """Empty if the network has no record."""


class _Wanted(NamedTuple):
    name: str
    slot: int | None = None
    port: tuple[int, str] | None = None

    def among(self, backends: Sequence[Backend]) -> list[Backend]:
        return [
            each
            for each in backends
            if self.slot in (None, each.index) and self.port in (None, (each.target, each.protocol))
        ]


def answer(query: Message, asker: Group | None, records: Records) -> Message | None:
    """None if the name is no service's. `asker` is None for a client outside Docker."""
    name = query.question[0].name.canonicalize()
    if name.is_subdomain(_ZONE):
        return _full_answer(query, name.relativize(_ZONE).to_text(), asker, records)
    text = name.to_text(omit_final_dot=True)
    return _short_answer(query, text, asker, records) if asker else None


def _full_answer(query: Message, text: str, asker: Group | None, records: Records) -> Message:
    rest, _, app = text.rpartition(".")
    if not rest:  # the zone or an app, which have names below them
        return _response(query, asker, dns.rcode.NOERROR)
    for wanted in _readings(rest) if _PLAIN.fullmatch(app) else ():
        known = records.backends(service_key(app, wanted.name))
        if known is None:
            return _response(query, asker, dns.rcode.SERVFAIL)
        if known and asker and asker.app.lower() == app:
            if known[0].ambiguous or not _is_of(known, asker.app):
                known = _first_backends(_services_named(wanted.name, asker, records), records)
        elif known and known[0].ambiguous:
            known = ()
        if found := _usable(wanted.among(known or ()), asker):
            return _found(query, asker, found, service_key(app, wanted.name))
    return _response(query, asker, dns.rcode.NXDOMAIN)


def _short_answer(query: Message, text: str, asker: Group, records: Records) -> Message | None:
    for wanted in _readings(text):
        if (keys := _services_named(wanted.name, asker, records)) is not None:
            known = _first_backends(keys, records)
        elif not (known := _backends_without_networks(wanted.name, asker, records)):
            continue
        # From here on the name is a service's, and so is never left to an outside resolver.
        if known is None:  # after SERVFAIL, Docker would ask one itself
            return _response(query, asker, dns.rcode.NOERROR)
        if not (found := _usable(wanted.among(known), asker)):
            return _response(query, asker, dns.rcode.NXDOMAIN)
        key = (found[0].service or service_key(asker.app, wanted.name)).lower()
        if query.question[0].rdtype != SRV:
            # The asker will use the container's own port, where the host may run anything else.
            found = [each for each in found if each.port == each.target]
        return _found(query, asker, found, key)
    return None


def _readings(text: str) -> Iterator[_Wanted]:
    """`0.db` is an instance of `db`, or else an alias with a dot."""
    if (parts := _PREFIXED.fullmatch(text)) and _PLAIN.fullmatch(parts["name"]):
        port = (int(parts["target"]), parts["protocol"]) if parts["target"] else None
        yield _Wanted(parts["name"], int(parts["index"]) if parts["index"] else None, port)
    if _PLAIN.fullmatch(text):
        yield _Wanted(text)


def _services_named(name: str, asker: Group, records: Records) -> list[str] | None:
    """Of one app, with aliases last. None if no service on the asker's networks has the name.

    The asker's own app comes first. A name that several other apps have leads to none of them.
    """
    keys = {
        key for network in asker.networks for key in (records.names(network) or {}).get(name, ())
    }
    if not keys:
        return None
    keys = {key for key in keys if split_key(key)[0] == asker.app} or keys
    if len({split_key(key)[0] for key in keys}) > 1:
        return []
    return sorted(keys, key=lambda key: (split_key(key)[1].lower() != name, key))


def _first_backends(keys: list[str] | None, records: Records) -> Sequence[Backend] | None:
    for key in keys or ():
        known = records.backends(key.lower())
        if known and known[0].service != key:
            known = records.backends(own_record(key))
        if known is None or known:
            return known
    return ()


def _backends_without_networks(name: str, asker: Group, records: Records) -> Sequence[Backend]:
    """Until an upgrade is complete, every app has one network, and there is no record of it."""
    default = NetworkUse(DEFAULT_NETWORK).id(asker.app)
    if "." in name or asker.networks != (default,) or records.names(default):
        return ()
    known = records.backends(service_key(asker.app.lower(), name)) or ()
    return known if known and _is_of(known, asker.app) else ()


def _is_of(backends: Sequence[Backend], app: str) -> bool:
    """A leader of the previous release does not say whose they are."""
    return split_key(backends[0].service)[0] in ("", app)


def _usable(backends: list[Backend], asker: Group | None) -> list[Backend]:
    """In a container, loopback is the container itself."""
    return [each for each in backends if not (asker and is_loopback(each.address))]


def _found(query: Message, asker: Group | None, found: list[Backend], key: str) -> Message:
    question = query.question[0]
    records, additional = [], []
    if question.rdtype == SRV:
        chosen = sample(found, min(len(found), _MOST_RECORDS))
        names = [_instance_name(key, each.index) for each in chosen]
        records = [f"0 1 {each.port} {own}" for each, own in zip(chosen, names, strict=True)]
        for own, address in dict.fromkeys(zip(names, (b.address for b in chosen), strict=True)):
            additional.append(dns.rrset.from_text(own, TTL, "IN", _kind(address), address))
    elif all_of := sorted({b.address for b in found if _kind(b.address) == question.rdtype}):
        records = sample(all_of, min(len(all_of), _MOST_RECORDS))
    response = _response(query, asker, dns.rcode.NOERROR)
    if records:
        response.answer = [
            dns.rrset.from_text_list(question.name, TTL, "IN", question.rdtype, records)
        ]
        response.authority, response.additional = [], additional
    return response


def _response(query: Message, asker: Group | None, rcode: dns.rcode.Rcode) -> Message:
    """With no records. Docker asks no further server after an authoritative one."""
    response = dns.message.make_response(query, recursion_available=asker is not None)
    response.set_rcode(rcode)
    if rcode != dns.rcode.SERVFAIL:
        response.flags |= dns.flags.AA
        response.authority.append(_SOA)
    return response


def _instance_name(key: str, index: int) -> str:
    app, name = split_key(key)
    return f"{index}.{name}.{app}.{ZONE}."


def _kind(address: str) -> dns.rdatatype.RdataType:
    return A if ip_address(address).version == 4 else AAAA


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
