"""A service's published ports, and which of them answer on every host."""

from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, ignore
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.ports import PortEntry
from serviced_sched.formats.native.source import quoted


def ports(service: Node, network_mode: str) -> Node:
    translated = (_port(entry, service, network_mode) for entry in service["ports"].items())
    return service["ports"].holding(list({_identity(port): port for port in translated}.values()))


def _port(entry: Node, service: Node, network_mode: str) -> Node:
    port = entry.holding(PortEntry.long_form(entry.text())) if entry.is_text else entry
    check_keys(port, "target published host_ip protocol mode name app_protocol")
    mode, published, target = port["mode"], port["published"], port["target"]
    if mode.text("host") not in ("host", "ingress"):
        raise mode.refusal(f"{quoted(mode.text())} is neither host nor ingress")
    keys = given(target=target, protocol=port["protocol"])
    # On the host's network Docker discards the mapping, and the program listens on its own port.
    if network_mode != "host":
        if "-" in published.text("") and "-" not in target.text(""):
            raise published.refusal(
                "cannot choose a port from a range; publish it on one port, "
                f"or write only {target.text('')} for any free port"
            )
        keys |= given(published=published, host_ip=port["host_ip"])
    is_fixed = published.text("").strip() not in ("", "0")
    is_bridged = service[NATIVE_KEYS]["network_mode"].text(network_mode) == "bridge"
    if is_fixed and is_bridged and not port["host_ip"].text(""):
        keys["mode"] = mode or ("ingress" if service["deploy"] else "host")
    elif mode.text("") == "ingress":  # not refused: `docker compose config` puts it on every port
        ignore(mode, Topic.NO_INGRESS, "ingress")
    return port.holding(keys)


def _identity(port: Node) -> tuple[str, ...]:
    address, published, target = (port[key].text("") for key in ("host_ip", "published", "target"))
    return (
        "" if address == "0.0.0.0" else address,
        published,
        target,
        port["protocol"].text("tcp").lower(),
    )
