"""A service's ports and further names, and the networks that have no effect here."""

from serviced_sched.formats.compose.dependencies import Roll
from serviced_sched.formats.compose.keys import check_keys, ignore, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.ports import PortEntry
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.names import is_name

_MODES = {"default": "bridge", "bridge": "bridge", "host": "host", "none": "none"}


def network_keys(service: Node, name: str, roll: Roll) -> dict[str, object]:
    ignore(service["expose"], Topic.NETWORK)
    mode = service["network_mode"]
    # Refused, since the container may be meant to have no other way out.
    if (text := mode.text("") or "default") not in _MODES:
        raise mode.refusal(
            f"{quoted(text)} is not supported; use host or none, or remove it for the app's network"
        )
    ports = (_port(entry, text == "host") for entry in service["ports"].items())
    distinct = list({_identity(port): port for port in ports}.values())
    return {
        "network_mode": mode.holding(_MODES[text]),
        "ports": service["ports"].holding(distinct),
        "aliases": _aliases(service, name, roll),
    }


def _aliases(service: Node, name: str, roll: Roll) -> list[Node]:
    own = roll.names[name]
    hostname = service["hostname"]
    wanted = [service["container_name"], *roll.links_to(name)]
    if _can_be_alias(hostname.text(""), roll):  # any other is still the container's host name
        wanted.insert(1, hostname)
    for network in service["networks"].entries().values():
        wanted += network["aliases"].items()
        for key in ("ipv4_address", "ipv6_address"):
            ignore(network[key], Topic.NETWORK)
    aliases = {alias.text(): alias for alias in wanted if alias.text("") not in ("", name, own)}
    for text in list(aliases):
        if not _can_be_alias(text, roll):
            note(aliases.pop(text), Topic.ALIAS, text, f"use {own}")
    return list(aliases.values())


def _can_be_alias(text: str, roll: Roll) -> bool:
    return is_name(text) and text != "localhost" and not roll.is_a_service(text)


def _port(entry: Node, on_host_network: bool) -> Node:
    port = entry.holding(PortEntry.long_form(entry.text())) if entry.is_text else entry
    check_keys(port, "target published host_ip protocol mode name app_protocol")
    mode, published, target = port["mode"], port["published"], port["target"]
    if mode.text("host") not in ("host", "ingress"):
        raise mode.refusal(f"{quoted(mode.text())} is neither host nor ingress")
    if mode.text("") == "ingress":
        ignore(mode, value="ingress")
    keys = given(target=target, protocol=port["protocol"])
    if on_host_network:  # Docker discards the mapping, and the program listens on its own port
        return port.holding(keys)
    if "-" in published.text("") and "-" not in target.text(""):
        raise published.refusal(
            "cannot choose a port from a range; publish it on one port, "
            f"or write only {target.text('')} for any free port"
        )
    return port.holding(keys | given(published=published, host_ip=port["host_ip"]))


def _identity(port: Node) -> tuple[str, ...]:
    address, published, target = (port[key].text("") for key in ("host_ip", "published", "target"))
    return (
        "" if address == "0.0.0.0" else address,
        published,
        target,
        port["protocol"].text("tcp").lower(),
    )
