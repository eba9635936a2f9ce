"""Matches each `import` and `import_all` endpoint to the exports of its tree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from serviced_sched.formats.serviced.applications import matching
from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.notes import Topic
from serviced_sched.formats.serviced.ports import MAX_PORT
from serviced_sched.formats.serviced.texts import expanded
from serviced_sched.model import limits
from serviced_sched.model.import_texts import parse_address, parse_port, port_at
from serviced_sched.model.imports import Import, IndexedPort
from serviced_sched.model.placeholders import fill, index_plus
from serviced_sched.model.task import Protocol

T = TypeVar("T")

_Purpose = Literal["export", "import", "import_all"]
_PURPOSES: tuple[_Purpose, ...] = ("export", "import", "import_all")


class _Export(NamedTuple):
    service: str
    port: IndexedPort
    protocol: Protocol
    instance: int | None  # set where each instance exports an application of its own


class Exports:
    """What the definitions of one tree export."""

    def __init__(self) -> None:
        self._by_application: dict[str, list[_Export]] = defaultdict(list)
        self._ports: dict[Definition, list[IndexedPort]] = defaultdict(list)
        self._matches: dict[str, list[str] | None] = {}

    def add(self, definition: Definition, service: str) -> None:
        """Call it for every definition before any imports are asked for."""
        for endpoint, purpose in _endpoints(definition):
            if purpose != "export":
                continue
            number = endpoint.whole_number("PortNumber", MAX_PORT)
            if not (port := _template(definition, endpoint, "PortTemplate", parse_port) or number):
                continue
            self._ports[definition].append(port)
            # serviced carries an export of any other protocol over TCP.
            is_udp = endpoint.text("Protocol").strip().lower() == "udp"
            for index, application in _applications(definition, endpoint).items():
                export = _Export(service, port, "udp" if is_udp else "tcp", index)
                self._by_application[application].append(export)

    def ports_of(self, definition: Definition) -> tuple[IndexedPort, ...]:
        return tuple(dict.fromkeys(self._ports[definition]))

    def imports_of(self, definition: Definition) -> tuple[Import, ...]:
        imports: dict[Import, None] = {}
        holders: dict[object, str] = {}  # the application that has each port
        for application, wanted in self._matched(definition):
            definition.fields.spend(limits.ENTRIES, 1)
            place = wanted.port, wanted.protocol, wanted.for_instance
            if holders.setdefault(place, application) == application:
                imports[wanted] = None
            else:
                definition.fields.notes.add(Topic.PORT_TAKEN, application, definition.name)
        return tuple(imports)

    def _matched(self, definition: Definition) -> Iterator[tuple[str, Import]]:
        for endpoint, purpose in _endpoints(definition):
            if purpose == "export":
                continue
            each = purpose == "import_all"
            port, address = _local_end(definition, endpoint, each)
            for index, pattern in _applications(definition, endpoint).items():
                for application in self._named_by(pattern, definition, endpoint):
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

    def _named_by(self, pattern: str, definition: Definition, endpoint: Fields) -> list[str]:
        if pattern not in self._matches:
            self._matches[pattern] = matching(pattern, self._by_application.keys(), endpoint)
        if (found := self._matches[pattern]) is None:
            endpoint.notes.add(Topic.UNUSABLE, "Application", endpoint.where())
        elif not found:
            endpoint.notes.add(Topic.NOT_EXPORTED, pattern, definition.name)
        return found or []


def _endpoints(definition: Definition) -> Iterator[tuple[Fields, _Purpose]]:
    has_image = bool(definition.fields.text("ImageID").strip())
    for endpoint in definition.fields.objects("Endpoints"):
        purpose = endpoint.choice("Purpose", _PURPOSES)
        if purpose and has_image:
            yield endpoint, purpose
        elif not endpoint.section("AddressConfig").whole_number("Port", MAX_PORT):
            lacking = "an ImageID" if purpose else "a Purpose"
            endpoint.notes.add(Topic.NO_EFFECT, f"Endpoints without {lacking}")


def _applications(definition: Definition, endpoint: Fields) -> Mapping[int | None, str]:
    """By index if it depends on the instance, for as many as the definition names."""
    key = "ApplicationTemplate" if endpoint.text("ApplicationTemplate") else "Application"
    expansion = expanded(definition, endpoint, key)
    if expansion.unexpanded:
        return {}
    text = expansion.text or endpoint.text("Application")
    if not text:
        endpoint.notes.add(Topic.NO_EFFECT, "Endpoints without an Application")
        return {}
    if fill(text, 0) == text:
        return {None: text}
    count = definition.counts.most or max(definition.counts.initial, 1)
    endpoint.spend(limits.ENTRIES, count)
    endpoint.spend(limits.TEMPLATE_TEXT, count * len(text))
    return {index: name for index in range(count) if (name := fill(text, index))}


def _local_end(definition: Definition, endpoint: Fields, each: bool) -> tuple[IndexedPort, str]:
    """An import's port, or 0 for that of the export, and its virtual address."""
    number = endpoint.whole_number("PortNumber", MAX_PORT)
    port = _template(definition, endpoint, "PortTemplate", parse_port)
    address = _template(definition, endpoint, "VirtualAddress", parse_address) or ""
    if each:
        return port or (index_plus(number) if number else 0), address
    return port_at(port or number, 0) or 0, fill(address, 0)


def _template(
    definition: Definition, endpoint: Fields, key: str, parse: Callable[[str], T]
) -> T | None:
    expansion = expanded(definition, endpoint, key)
    if expansion.unexpanded or not expansion.text.strip():
        return None
    try:
        return parse(expansion.text)
    except ValueError:
        endpoint.notes.add(Topic.UNUSABLE, key, endpoint.where())
        return None
