"""Translates `Endpoints`: publishes fixed ports, and matches imports to the tree's exports."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from math import comb
from typing import Literal, NamedTuple, TypeVar

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.template_expansion import expand_field
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model import limits
from serviced_sched.model.import_texts import parse_address, parse_port, port_at
from serviced_sched.model.imports import Import, IndexedPort
from serviced_sched.model.placeholders import fill, index_plus
from serviced_sched.model.task import Port, Protocol

T = TypeVar("T")

_Purpose = Literal["export", "import", "import_all"]
_PURPOSES: tuple[_Purpose, ...] = ("export", "import", "import_all")

_MAX_PORT = 65535
_PROTOCOLS: tuple[Protocol, ...] = ("tcp", "udp")
_ENDPOINT_KEYS = (
    *("Name", "Purpose", "Protocol", "PortNumber", "AddressConfig", "AddressAssignment"),
    *("Application", "ApplicationTemplate", "VirtualAddress", "PortTemplate"),
)
_IGNORED_ENDPOINT_KEYS = ("VHosts", "VHostList", "PortList")

_PLAIN_NAME = re.compile(r"[\w -]*")
_MAX_PATTERN = 1000
# Go matches in linear time, but Python can take exponential time on a repeated group that holds a
# choice.
_REPEATED_CHOICE = re.compile(r"[*+?|}].*\)[*+{]", re.DOTALL)


def translate_ports(definition: Fields) -> tuple[Port, ...]:
    """Returns a fixed published port for each endpoint that has an AddressConfig."""
    ports: dict[tuple[int, Protocol], Port] = {}
    for endpoint in definition.objects("Endpoints"):
        endpoint.check_keys(_ENDPOINT_KEYS, _IGNORED_ENDPOINT_KEYS, within="Endpoints")
        address = endpoint.section("AddressConfig")
        address.check_keys(("Port", "Protocol"))
        published = address.whole_number("Port", _MAX_PORT)
        if not published:
            continue
        if endpoint.text("PortTemplate"):
            endpoint.warnings.add(Topic.NO_EFFECT, "PortTemplate for an AddressConfig")
        protocol = (
            address.choice("Protocol", _PROTOCOLS)
            or endpoint.choice("Protocol", _PROTOCOLS)
            or "tcp"
        )
        port = Port(
            endpoint.whole_number("PortNumber", _MAX_PORT) or published, published, protocol
        )
        if ports.setdefault((published, protocol), port) != port:
            message = f"another endpoint already has {published}/{protocol}; choose another port"
            raise address.error("Port", message)
    return tuple(ports.values())


class _Export(NamedTuple):
    service: str
    port: IndexedPort
    protocol: Protocol
    instance: int | None  # set where each instance exports an application of its own


class Exports:
    """The exports of all the definitions in one tree."""

    def __init__(self) -> None:
        self._by_application: dict[str, list[_Export]] = defaultdict(list)
        self._ports: dict[Definition, list[IndexedPort]] = defaultdict(list)
        self._matches: dict[str, list[str] | None] = {}

    def add(self, definition: Definition, service: str) -> None:
        """Records a definition's exports. Call it for every definition before `imports_of`."""
        for endpoint, purpose in _list_endpoints(definition):
            if purpose != "export":
                continue
            number = endpoint.whole_number("PortNumber", _MAX_PORT)
            if not (
                port := _expand_and_parse(definition, endpoint, "PortTemplate", parse_port)
                or number
            ):
                continue
            self._ports[definition].append(port)
            # serviced carries an export of any other protocol over TCP.
            is_udp = endpoint.text("Protocol").strip().lower() == "udp"
            for index, application in _expand_application(definition, endpoint).items():
                export = _Export(service, port, "udp" if is_udp else "tcp", index)
                self._by_application[application].append(export)

    def ports_of(self, definition: Definition) -> tuple[IndexedPort, ...]:
        return tuple(dict.fromkeys(self._ports[definition]))

    def imports_of(self, definition: Definition) -> tuple[Import, ...]:
        imports: dict[Import, None] = {}
        holders: dict[object, str] = {}  # the application that has each port
        for application, wanted in self._match_imports(definition):
            definition.fields.spend(limits.ENTRIES, 1)
            place = wanted.port, wanted.protocol, wanted.for_instance
            if holders.setdefault(place, application) == application:
                imports[wanted] = None
            else:
                definition.fields.warnings.add(Topic.PORT_TAKEN, application, definition.name)
        return tuple(imports)

    def _match_imports(self, definition: Definition) -> Iterator[tuple[str, Import]]:
        for endpoint, purpose in _list_endpoints(definition):
            if purpose == "export":
                continue
            each = purpose == "import_all"
            port, address = _read_local_side(definition, endpoint, each)
            for index, pattern in _expand_application(definition, endpoint).items():
                for application in self._find_applications(pattern, definition, endpoint):
                    exports = self._by_application[application]
                    first_port = port_at(exports[0].port, exports[0].instance or 0)
                    for export in exports:
                        wanted = Import(
                            service=export.service,
                            port=port or (export.port if each else first_port or export.port),
                            target=export.port,
                            protocol=export.protocol,
                            address=address,
                            each=each,
                            instance=export.instance,
                            for_instance=index,
                        )
                        yield application, wanted

    def _find_applications(
        self, pattern: str, definition: Definition, endpoint: Fields
    ) -> list[str]:
        if pattern not in self._matches:
            self._matches[pattern] = _match_applications(
                pattern, self._by_application.keys(), endpoint
            )
        if (found := self._matches[pattern]) is None:
            endpoint.warnings.add(Topic.UNUSABLE, "Application", endpoint.where())
        elif not found:
            endpoint.warnings.add(Topic.NOT_EXPORTED, pattern, definition.name)
        return found or []


def _list_endpoints(definition: Definition) -> Iterator[tuple[Fields, _Purpose]]:
    has_image = bool(definition.fields.text("ImageID").strip())
    for endpoint in definition.fields.objects("Endpoints"):
        purpose = endpoint.choice("Purpose", _PURPOSES)
        if purpose and has_image:
            yield endpoint, purpose
        elif not endpoint.section("AddressConfig").whole_number("Port", _MAX_PORT):
            lacking = "an ImageID" if purpose else "a Purpose"
            endpoint.warnings.add(Topic.NO_EFFECT, f"Endpoints without {lacking}")


def _expand_application(definition: Definition, endpoint: Fields) -> Mapping[int | None, str]:
    """Returns the endpoint's application name, under the key None.

    If the name depends on the instance, it returns one name for each index that the definition
    allows.
    """
    key = "ApplicationTemplate" if endpoint.text("ApplicationTemplate") else "Application"
    expansion = expand_field(definition, endpoint, key)
    if expansion.unexpanded:
        return {}
    text = expansion.text or endpoint.text("Application")
    if not text:
        endpoint.warnings.add(Topic.NO_EFFECT, "Endpoints without an Application")
        return {}
    if fill(text, 0) == text:
        return {None: text}
    count = definition.counts.maximum or max(definition.counts.initial, 1)
    endpoint.spend(limits.ENTRIES, count)
    endpoint.spend(limits.TEMPLATE_TEXT, count * len(text))
    return {index: name for index in range(count) if (name := fill(text, index))}


def _read_local_side(
    definition: Definition, endpoint: Fields, each: bool
) -> tuple[IndexedPort, str]:
    """Returns an import's local port (0 to use the export's port), and its virtual address."""
    number = endpoint.whole_number("PortNumber", _MAX_PORT)
    port = _expand_and_parse(definition, endpoint, "PortTemplate", parse_port)
    address = _expand_and_parse(definition, endpoint, "VirtualAddress", parse_address) or ""
    if each:
        return port or (index_plus(number) if number else 0), address
    return port_at(port or number, 0) or 0, fill(address, 0)


def _expand_and_parse(
    definition: Definition, endpoint: Fields, key: str, parse: Callable[[str], T]
) -> T | None:
    expansion = expand_field(definition, endpoint, key)
    if expansion.unexpanded or not expansion.text.strip():
        return None
    try:
        return parse(expansion.text)
    except ValueError:
        endpoint.warnings.add(Topic.UNUSABLE, key, endpoint.where())
        return None


def _match_applications(
    pattern: str, applications: Collection[str], endpoint: Fields
) -> list[str] | None:
    """Returns the applications that an import's regular expression matches.

    Returns None if the pattern is invalid or not supported.
    """
    if _PLAIN_NAME.fullmatch(pattern):
        return [pattern] if pattern in applications else []
    if not (compiled := _compile_pattern(pattern)):
        return None
    repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "?|"))
    repeats += "|" in pattern  # a branch after the first may start anywhere
    ways = sum(comb(len(name) + repeats, repeats) for name in applications)
    branches = 2**choices if "(" in pattern or "?" in pattern else 1 + choices
    # Even a match that fails at once costs a call.
    endpoint.spend(limits.MATCH_STEPS, ways * branches + 20 * len(applications))
    return [name for name in applications if compiled.search(name)]


def _compile_pattern(pattern: str) -> re.Pattern[str] | None:
    if len(pattern) > _MAX_PATTERN or _REPEATED_CHOICE.search(pattern.replace("(?", "(")):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Python warns of [[:digit:]], which it would misread
        try:
            # As in serviced, the pattern is not put in brackets, so `a|b` has one anchor on each
            # branch.
            return re.compile(f"^{pattern}$", re.ASCII)
        except (re.error, Warning, OverflowError, RecursionError):
            return None
