"""What a DNS question about a service is answered with."""

import re
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from random import sample
from typing import NamedTuple

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
from dns.rdatatype import AAAA, SRV, A

from serviced_sched.model.discovery import ZONE, Backend, is_loopback
from serviced_sched.model.names import service_key

TTL = 2
_MOST_RECORDS = 16  # so many addresses fit the smallest datagram
_ZONE = dns.name.from_text(ZONE)
_SOA = dns.rrset.from_text(_ZONE, TTL, "IN", "SOA", f"{_ZONE} {_ZONE} 1 60 60 60 {TTL}")
_NAME = re.compile(
    r"(?:_(?P<target>\d{1,5})\._(?P<protocol>tcp|udp)\.|(?P<index>\d{1,9})\.)?"
    r"(?P<name>[a-z0-9][\w-]*)\.(?P<app>[a-z0-9][\w-]*)",
    re.ASCII,
)

Lookup = Callable[[str], Sequence[Backend] | None]  # by key, in lower case; None if unknown


class _Wanted(NamedTuple):
    key: str
    slot: int | None
    port: tuple[int, str] | None

    def matches(self, backend: Backend) -> bool:
        port = backend.target, backend.protocol
        return self.slot in (None, backend.index) and self.port in (None, port)


def may_be_a_service(name: dns.name.Name, app: str | None) -> bool:
    """Ask `answer` of no other."""
    return name.is_subdomain(_ZONE) or (app is not None and len(name) == 2)  # one, and the root


def answer(
    query: dns.message.Message, app: str | None, lookup: Lookup
) -> dns.message.Message | None:
    """None if the name is no service's. `app` is that of the asker, if it is a container."""
    question, response = query.question[0], dns.message.make_response(query, app is not None)
    name = question.name.canonicalize()
    if is_full := name.is_subdomain(_ZONE):
        wanted = _wanted(name.relativize(_ZONE).to_text())
    else:
        wanted = _wanted(f"{name.to_text(omit_final_dot=True)}.{app}".lower())
    known = lookup(wanted.key) if wanted else ()
    # In a container, loopback is the container itself.
    found = [b for b in known or () if wanted and wanted.matches(b)]
    found = [b for b in found if not (app and is_loopback(b.address))]
    if not (wanted and found):
        if not is_full:
            return None
        if known is None:
            response.set_rcode(dns.rcode.SERVFAIL)
            return response
        is_above = len(name) <= len(_ZONE) + 1  # the zone or an app, which have names below them
        response.set_rcode(dns.rcode.NOERROR if is_above else dns.rcode.NXDOMAIN)
    elif question.rdtype == SRV:
        chosen = sample(found, min(len(found), _MOST_RECORDS))
        names = [_instance_name(wanted.key, each.index) for each in chosen]
        records = [f"0 1 {each.port} {own}" for each, own in zip(chosen, names, strict=True)]
        response.answer.append(dns.rrset.from_text_list(question.name, TTL, "IN", SRV, records))
        for own, address in dict.fromkeys(zip(names, (b.address for b in chosen), strict=True)):
            response.additional.append(dns.rrset.from_text(own, TTL, "IN", _kind(address), address))
    elif all_of := sorted({b.address for b in found if _kind(b.address) == question.rdtype}):
        records = sample(all_of, min(len(all_of), _MOST_RECORDS))
        response.answer.append(
            dns.rrset.from_text_list(question.name, TTL, "IN", question.rdtype, records)
        )
    response.flags |= dns.flags.AA
    if not response.answer:
        response.authority.append(_SOA)
    return response


def _wanted(text: str) -> _Wanted | None:
    if not (parts := _NAME.fullmatch(text)):
        return None
    index, port = (
        parts["index"],
        (int(parts["target"]), parts["protocol"]) if parts["target"] else None,
    )
    return _Wanted(service_key(parts["app"], parts["name"]), int(index) if index else None, port)


def _instance_name(key: str, index: int) -> str:
    app, _, name = key.partition(".")
    return f"{index}.{name}.{app}.{_ZONE}"


def _kind(address: str) -> dns.rdatatype.RdataType:
    return A if ip_address(address).version == 4 else AAAA
