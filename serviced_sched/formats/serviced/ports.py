"""Endpoints, of which those with an AddressConfig become fixed published ports."""

from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.notes import Topic
from serviced_sched.model.task import Port, Protocol

MAX_PORT = 65535
_PROTOCOLS: tuple[Protocol, ...] = ("tcp", "udp")
_KNOWN = (
    *("Name", "Purpose", "Protocol", "PortNumber", "AddressConfig", "AddressAssignment"),
    *("Application", "ApplicationTemplate", "VirtualAddress", "PortTemplate"),
)
_PUBLIC = ("VHosts", "VHostList", "PortList")


def published_ports(definition: Fields) -> tuple[Port, ...]:
    ports: dict[tuple[int, Protocol], Port] = {}
    for endpoint in definition.objects("Endpoints"):
        endpoint.expect(_KNOWN, _PUBLIC, within="Endpoints")
        address = endpoint.section("AddressConfig")
        address.expect(("Port", "Protocol"))
        published = address.whole_number("Port", MAX_PORT)
        if not published:
            continue
        if endpoint.text("PortTemplate"):
            endpoint.notes.add(Topic.NO_EFFECT, "PortTemplate for an AddressConfig")
        protocol = (
            address.choice("Protocol", _PROTOCOLS)
            or endpoint.choice("Protocol", _PROTOCOLS)
            or "tcp"
        )
        port = Port(endpoint.whole_number("PortNumber", MAX_PORT) or published, published, protocol)
        if ports.setdefault((published, protocol), port) != port:
            message = f"another endpoint already has {published}/{protocol}; choose another port"
            raise address.error("Port", message)
    return tuple(ports.values())
