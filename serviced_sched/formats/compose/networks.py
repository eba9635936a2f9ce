"""Translates networks, the services' aliases on them, and published ports."""

from collections.abc import Iterable

from serviced_sched.formats.compose.keys import (
    NATIVE_KEYS,
    check_keys,
    find_declaration,
    warn,
    warn_ignored,
)
from serviced_sched.formats.compose.service_index import ServiceIndex
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic
from serviced_sched.formats.native.networks import DOCKER_NETWORKS
from serviced_sched.formats.native.ports import PortEntry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.unique_names import make_unique_names
from serviced_sched.model.endpoints import is_alias
from serviced_sched.model.names import is_name, valid_name
from serviced_sched.model.network import DEFAULT_NETWORK

_MODES = {"default": "bridge", "bridge": "bridge", "host": "host", "none": "none"}
_NETWORK_KEYS = "name external internal driver driver_opts attachable ipam enable_ipv4 enable_ipv6"
_ADDRESS_KEYS = ("ipv4_address", "ipv6_address", "link_local_ips")
_UNUSED_MEMBER_KEYS = "mac_address driver_opts priority gw_priority interface_name"

_ON_THE_LAN = "remove the driver and publish ports, or give the service `network_mode: host`"
_DRIVER_FIXES = {
    "macvlan": _ON_THE_LAN,
    "ipvlan": _ON_THE_LAN,
    "host": "give the service `network_mode: host` instead",
    "none": "give the service `network_mode: none` instead",
    "null": "give the service `network_mode: none` instead",
}
# These driver options restrict traffic, so ignoring one would open what the file closes. Each has
# the values that restrict nothing, and the fix to suggest.
_ON = ("true", "1")
_BRIDGE = "com.docker.network.bridge"
_RESTRICTIONS = {
    f"{_BRIDGE}.enable_icc": (_ON, "give each service a network of its own"),
    f"{_BRIDGE}.enable_ip_masquerade": (_ON, "write `internal: true` to keep traffic in"),
    f"{_BRIDGE}.host_binding_ipv4": (
        ("0.0.0.0", "::"),
        "give each port the address, like 127.0.0.1:8080:80",
    ),
}


class Networks:
    """Translates a project's networks. Like Compose, it skips those that no service joins."""

    def __init__(self, root: Node, index: ServiceIndex) -> None:
        self._services, self._section, self._index = root["services"], root["networks"], index
        keys = list(dict.fromkeys([DEFAULT_NETWORK, *self._section.entries()]))
        self._native_keys = dict(zip(keys, make_unique_names(keys, dots=True), strict=True))
        self._used: dict[str, Node] = {}

    def declarations(self) -> Node:
        """Returns the native top-level `networks`. Call it after translating every service."""
        return self._section.with_value({self._native_keys[k]: n for k, n in self._used.items()})

    def service_keys(self, name: str) -> dict[str, object]:
        """Returns the native keys for one service's networks, aliases and ports."""
        service = self._services[name]
        mode, joined = self._translate_mode(service), service["networks"].entries()
        if mode.text() != "bridge":
            joined = {}
        elif not joined:
            self._declare(DEFAULT_NETWORK)
        members = {}
        for key, member in joined.items():
            self._declare(key)
            members[self._native_keys[key]] = self._translate_membership(name, key, member)
        return {
            "network_mode": mode,
            "ports": _translate_ports(service, mode.text()),
            "aliases": self._collect_aliases(name),
            "networks": service["networks"].with_value(members),
        }

    def _translate_mode(self, service: Node) -> Node:
        mode, joined = service["network_mode"], service["networks"].entries()
        # Other modes are refused, not ignored: the container may be meant to have no other route
        # out.
        if (text := mode.text("") or "default") not in _MODES:
            raise mode.error(
                f"{quote(text)} is not supported; use host or none, "
                "or remove it for the app's network"
            )
        if text in DOCKER_NETWORKS:
            if joined:
                message = f"cannot be set with network_mode: {text}; remove one of them"
                raise service["networks"].error(message)
            return mode
        for key, member in joined.items():
            if key != DEFAULT_NETWORK:
                find_declaration(member.with_value(key), self._section)
        # A stack has no `network_mode`, and joins Docker's network of that name instead.
        for key in joined or [DEFAULT_NETWORK]:
            if (name := _shared_name(key, self._section[key])) in DOCKER_NETWORKS:
                if len(joined) > 1:
                    message = f"a service on Docker's network {name} can be on no other; keep one"
                    raise service["networks"].error(message)
                return service["networks"].with_value(name)
        return mode.with_value("bridge")

    def _declare(self, key: str) -> None:
        if key in self._used:
            return
        network = self._section[key]
        check_keys(network, _NETWORK_KEYS, "labels")
        _check_driver(network)
        ipam = network["ipam"]
        if ipam["config"].items() or ipam["driver"].text("default") != "default":
            warn_ignored(ipam, Topic.ADDRESS)
        for flag, usual in (("enable_ipv4", True), ("enable_ipv6", False)):
            if network[flag].flag(usual) != usual:
                warn_ignored(network[flag], Topic.ADDRESS)
        name = _shared_name(key, network)
        keys = drop_empty(
            internal=network["internal"],
            external=_is_external(network),
            name=name and network["name"].with_value(valid_name(name, dots=True)),
        )
        self._used[key] = network.with_value(keys)

    def _translate_membership(self, name: str, key: str, member: Node) -> Node:
        check_keys(member, " ".join(("aliases", *_ADDRESS_KEYS)), _UNUSED_MEMBER_KEYS)
        for address in _ADDRESS_KEYS:
            warn_ignored(member[address], Topic.ADDRESS)
        aliases = self._filter_aliases(name, member["aliases"].items(), [key])
        return member.with_value({"aliases": member["aliases"].with_value(aliases)})

    def _collect_aliases(self, name: str) -> list[Node]:
        """Returns the aliases that apply on every network of the service."""
        service = self._services[name]
        wanted = [service["container_name"], *self._index.links_to(name)]
        # A host name that is not added as an alias still resolves to the instance that has it.
        hostname = service["hostname"].text("")
        if is_name(hostname) and is_alias(hostname) and not self._index.has_service(hostname):
            wanted.insert(1, service["hostname"])
        if is_alias(name):  # the native name may differ from the Compose name
            wanted.append(service.with_value(name))
        return self._filter_aliases(name, wanted, self._networks_of(name))

    def _filter_aliases(self, name: str, wanted: Iterable[Node], networks: list[str]) -> list[Node]:
        """Returns the valid aliases that no other service on these networks is named."""
        native_name, usable = self._index.names[name], {}
        for alias in wanted:
            if (text := alias.text("")) in ("", native_name):
                continue
            is_other_service = text != name and self._index.has_service(text)
            if is_alias(text) and not (
                is_other_service and {*networks} & {*self._networks_of(text)}
            ):
                usable[text] = alias
            elif text != name:
                warn(alias, Topic.ALIAS, text, f"use {native_name}")
        return list(usable.values())

    def _networks_of(self, name: str) -> list[str]:
        return list(self._services[name]["networks"].entries()) or [DEFAULT_NETWORK]


def _is_external(network: Node) -> bool:
    external = network["external"]
    return isinstance(external.value, dict) or external.flag()


def _shared_name(key: str, network: Node) -> str:
    """Returns the name under which a network is shared, or "" if it belongs to the app."""
    name, external = network["name"].text(""), network["external"]
    if isinstance(external.value, dict):
        check_keys(external, "name")
        older = external["name"].text("")
        if name and older and name != older:
            raise external["name"].error("differs from the network's `name`; keep one of them")
        name = name or older
    return name or (key if _is_external(network) else "")


def _check_driver(network: Node) -> None:
    if (driver := network["driver"].text("")) not in ("", "default", "bridge", "overlay"):
        fix = _DRIVER_FIXES.get(driver, "remove it, since every network here spans the hosts")
        raise network["driver"].error(f"{quote(driver)} is not supported; {fix}")
    for option, value in network["driver_opts"].entries().items():
        if option in _RESTRICTIONS:
            harmless, fix = _RESTRICTIONS[option]
            if value.text("").lower() not in harmless:
                raise value.error(f"is not supported; remove it, and {fix}")
        elif option != "encrypted":
            warn_ignored(value)


def _translate_ports(service: Node, network_mode: str) -> Node:
    translated = (
        _translate_port(entry, service, network_mode) for entry in service["ports"].items()
    )
    return service["ports"].with_value(
        list({_port_identity(port): port for port in translated}.values())
    )


def _translate_port(entry: Node, service: Node, network_mode: str) -> Node:
    port = entry.with_value(PortEntry.long_form(entry.text())) if entry.is_text else entry
    check_keys(port, "target published host_ip protocol mode name app_protocol")
    mode, published, target = port["mode"], port["published"], port["target"]
    if mode.text("host") not in ("host", "ingress"):
        raise mode.error(f"{quote(mode.text())} is neither host nor ingress")
    keys = drop_empty(target=target, protocol=port["protocol"])
    # On the host's network Docker discards the mapping, and the program listens on its own port.
    if network_mode != "host":
        if "-" in published.text("") and "-" not in target.text(""):
            raise published.error(
                "cannot choose a port from a range; publish it on one port, "
                f"or write only {target.text('')} for any free port"
            )
        keys |= drop_empty(published=published, host_ip=port["host_ip"])
    is_fixed = published.text("").strip() not in ("", "0")
    is_bridged = service[NATIVE_KEYS]["network_mode"].text(network_mode) == "bridge"
    if is_fixed and is_bridged and not port["host_ip"].text(""):
        keys["mode"] = mode or ("ingress" if service["deploy"] else "host")
    # This only warns, because `docker compose config` puts the mode on every port.
    elif mode.text("") == "ingress":
        warn_ignored(mode, Topic.NO_INGRESS, "ingress")
    return port.with_value(keys)


def _port_identity(port: Node) -> tuple[str, ...]:
    """Returns what two entries have in common if one is a duplicate of the other."""
    address, published, target = (port[key].text("") for key in ("host_ip", "published", "target"))
    return (
        "" if address == "0.0.0.0" else address,
        published,
        target,
        port["protocol"].text("tcp").lower(),
    )
