"""Answers the DNS queries of containers on the cluster network, from their host's view."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network
from typing import Literal, NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.reversename
import dns.rrset
from dns.message import Message
from dns.rdatatype import SRV, A

from serviced_sched.agent.dns.service_names import TTL, ZONE_NAME, parse_prefixed
from serviced_sched.model.endpoints import ZONE
from serviced_sched.model.names import split_key
from serviced_sched.model.network import Group
from serviced_sched.model.network_records import NetworkMember, ServiceEndpoints
from serviced_sched.model.network_view import HostView

# Who should answer instead: the agent, which knows all published ports; the host's resolvers; or
# the container's own servers, which Docker asks after a failure.
Referral = Literal["agent", "upstream", "own servers"]

_MAX_RECORDS = 500  # this many SRV records, with their addresses, fit a TCP message
_NO_NAMES: Mapping[str, str] = {}


class _Match(NamedTuple):
    services: list[str]  # several, if they share an alias
    wants_instances: bool = False
    slot: int | None = None
    port: int | None = None


class _GroupNames:
    """The names that one group's containers know, in lower case."""

    def __init__(self, view: HostView, group: Group) -> None:
        self._view, self._group = view, group
        self._aliases: dict[str, list[str]] = defaultdict(list)  # by service
        for network in filter(None, map(view.networks.get, group.networks)):
            for service in network.services.keys() & view.endpoints.keys():
                self._aliases[service] += network.services[service]
        self.short, self.full = self._owners(is_full=False), self._owners(is_full=True)

    @cached_property
    def instances(self) -> dict[str, list[str]]:
        """The addresses of the containers of the group's own app, by host name and short id."""
        found = defaultdict(list)
        for service in self._aliases:
            if split_key(service)[0] == self._group.app:
                for member in self._view.endpoints[service].members:
                    for name in member.names:
                        found[name.lower()].append(member)
        return {name: _addresses(_serving(members) or members) for name, members in found.items()}

    def _owners(self, *, is_full: bool) -> dict[str, list[str]]:
        """Returns the services that each name leads to.

        A name never leads to two apps. The client's own app has it, or else the oldest service's
        app.
        """
        claims = defaultdict(list)
        for service, aliases in self._aliases.items():
            app, order = split_key(service)[0], self._view.endpoints[service].order
            for name, rank in _names_of(service, aliases, app == self._group.app, is_full):
                claims[name.lower()].append((app != self._group.app, rank, order, app, service))
        owners = {}
        for name, name_claims in claims.items():
            is_foreign, rank, _, app, _ = min(name_claims)
            equals = {c[4] for c in name_claims if (c[0], c[1], c[3]) == (is_foreign, rank, app)}
            owners[name] = sorted(equals)
        return owners


def _names_of(
    service: str, aliases: list[str], is_own: bool, is_full: bool
) -> Iterator[tuple[str, int]]:
    """Yields each of a service's names with its rank, where the lowest rank wins.

    The ranks keep another app from taking `shop_db` by giving a service that name.
    """
    app, name = split_key(service)
    suffix = f".{app}" if is_full else ""
    yield name + suffix, 1
    yield from ((alias + suffix, 3) for alias in aliases)
    if not is_full:
        yield f"{app}_{name}", 2 if is_own else 0


class ContainerResolver:
    def __init__(self, view: HostView) -> None:
        self.view = view
        self.clients = {each.real_address: each for each in view.containers}
        self._by_group: dict[Group, _GroupNames] = {}

    def answer(
        self, query: Message, client: str, virtual: Mapping[str, str] = _NO_NAMES
    ) -> Message | Referral:
        """Returns the response, or who should answer instead.

        `client` is one of `clients`. `virtual` has the addresses of its imports' names.
        """
        container, name = self.clients[client], query.question[0].name.canonicalize()
        if container.group not in self._by_group:
            self._by_group[container.group] = _GroupNames(self.view, container.group)
        names = self._by_group[container.group]
        if name.is_subdomain(ZONE_NAME):
            match = _match(names.full, name.relativize(ZONE_NAME).to_text(), container.group.app)
            # A client that uses a full name may rely on the published port numbers.
            if not match or any(self.view.endpoints[key].renumbered for key in match.services):
                return "agent"
            return self._answer_for_services(query, match, is_full=True)
        text = name.to_text(omit_final_dot=True)
        if text in virtual:
            return _with_addresses(query, [virtual[text]])
        if match := _match(names.short, text, container.group.app):
            return self._answer_for_services(query, match, is_full=False)
        if addresses := names.instances.get(text):
            return _with_addresses(query, addresses)
        if self._is_reverse_lookup_in_range(name) or container.group.internal:
            return _response(query, dns.rcode.NXDOMAIN)
        return "own servers" if container.has_own_dns else "upstream"

    def _answer_for_services(self, query: Message, match: _Match, *, is_full: bool) -> Message:
        services = {key: self.view.endpoints[key] for key in match.services}
        if query.question[0].rdtype == SRV:
            return _with_ports(query, services, match, is_full)
        found = [address for each in services.values() for address in _addresses_for(each, match)]
        if match.slot is not None and not found:
            return _response(query, dns.rcode.NXDOMAIN)
        return _with_addresses(query, found)

    def _is_reverse_lookup_in_range(self, name: dns.name.Name) -> bool:
        """Servers look up their clients, and must not wait for an outside resolver to fail."""
        if not name.is_subdomain(dns.reversename.ipv4_reverse_domain):
            return False
        try:
            return IPv4Address(dns.reversename.to_address(name)) in IPv4Network(self.view.range)
        except (dns.exception.DNSException, ValueError):
            return False


def _match(owners: dict[str, list[str]], text: str, app: str) -> _Match | None:
    """Finds a name, preferring the client's own app, so another's alias cannot take `tasks.db`."""
    matches = [_Match(owners[text])] if text in owners else []
    if (prefixed := parse_prefixed(text)) and prefixed.name in owners:
        matches.append(_Match(owners[prefixed.name], True, prefixed.slot, prefixed.port))
    return min(matches, key=lambda each: split_key(each.services[0])[0] != app, default=None)


def _addresses_for(service: ServiceEndpoints, match: _Match) -> list[str]:
    if match.slot is not None:
        return _addresses(_members_for(service, match))
    serving = _addresses(_members_for(service, match))
    if service.hosts and not serving:
        return [address for address in service.hosts if ":" not in address]
    return [service.address] if service.address and not match.wants_instances else serving


def _members_for(service: ServiceEndpoints, match: _Match) -> list[NetworkMember]:
    """An index resolves before it is healthy, so that the members of a cluster can meet."""
    if match.slot is None:
        return _serving(list(service.members))
    members = [member for member in service.members if member.index == match.slot]
    return (_serving(members) or members[::-1])[:1]


def _serving(members: list[NetworkMember]) -> list[NetworkMember]:
    return [member for member in members if member.state == "serving"]


def _addresses(members: list[NetworkMember]) -> list[str]:
    return [member.address for member in members]


def _with_addresses(query: Message, addresses: list[str]) -> Message:
    response, question = _response(query), query.question[0]
    if addresses and question.rdtype == A:
        records = addresses[:_MAX_RECORDS]
        response.answer.append(dns.rrset.from_text_list(question.name, TTL, "IN", A, records))
    return response


def _with_ports(
    query: Message, services: dict[str, ServiceEndpoints], match: _Match, is_full: bool
) -> Message:
    response, records, addresses = _response(query), list[tuple[int, str]](), {}
    for key, service in services.items():
        app, name = split_key(key)
        # `app_name` is a single label, which may be too long for DNS.
        domain = f"{name}.{app}.{ZONE}" if is_full or len(key) > 63 else f"{app}_{name}"
        ports = [match.port] if match.port else sorted({port for port, _ in service.ports})
        for member in _members_for(service, match):
            records += ((port, f"{member.index}.{domain}.") for port in ports if port < 2**16)
            addresses[f"{member.index}.{domain}."] = member.address
    if records := records[:_MAX_RECORDS]:
        texts = [f"0 1 {port} {target}" for port, target in records]
        question = query.question[0].name
        response.answer.append(dns.rrset.from_text_list(question, TTL, "IN", SRV, texts))
        for target in dict.fromkeys(target for _, target in records):
            response.additional.append(dns.rrset.from_text(target, TTL, "IN", A, addresses[target]))
    return response


def _response(query: Message, rcode: dns.rcode.Rcode = dns.rcode.NOERROR) -> Message:
    response = dns.message.make_response(query, recursion_available=True)
    response.flags |= dns.flags.AA
    response.set_rcode(rcode)
    return response
