"""A project's networks, which of them each service is on, and its further names there."""

from collections.abc import Iterable

from serviced_sched.formats.compose.dependencies import Roll
from serviced_sched.formats.compose.keys import check_keys, declaration, ignore, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.compose.ports import ports
from serviced_sched.formats.naming import distinct_names
from serviced_sched.formats.native.networks import DOCKERS_OWN
from serviced_sched.formats.native.source import quoted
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
# The options that restrict traffic, so that ignoring one would open what the file closes. Each has
# the values that restrict nothing, and the fix.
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
    """Like Compose, it looks only at the networks that a service is on."""

    def __init__(self, root: Node, roll: Roll) -> None:
        self._services, self._section, self._roll = root["services"], root["networks"], roll
        keys = list(dict.fromkeys([DEFAULT_NETWORK, *self._section.entries()]))
        self._native_keys = dict(zip(keys, distinct_names(keys, dots=True), strict=True))
        self._used: dict[str, Node] = {}

    def declarations(self) -> Node:
        """The native top-level `networks`, once every service has been translated."""
        return self._section.holding({self._native_keys[k]: n for k, n in self._used.items()})

    def service_keys(self, name: str) -> dict[str, object]:
        service = self._services[name]
        mode, joined = self._mode(service), service["networks"].entries()
        if mode.text() != "bridge":
            joined = {}
        elif not joined:
            self._declare(DEFAULT_NETWORK)
        members = {}
        for key, member in joined.items():
            self._declare(key)
            members[self._native_keys[key]] = self._member(name, key, member)
        return {
            "network_mode": mode,
            "ports": ports(service, mode.text()),
            "aliases": self._aliases(name),
            "networks": service["networks"].holding(members),
        }

    def _mode(self, service: Node) -> Node:
        mode, joined = service["network_mode"], service["networks"].entries()
        # Refused, since the container may be meant to have no other way out.
        if (text := mode.text("") or "default") not in _MODES:
            raise mode.refusal(
                f"{quoted(text)} is not supported; use host or none, "
                "or remove it for the app's network"
            )
        if text in DOCKERS_OWN:
            if joined:
                message = f"cannot be set with network_mode: {text}; remove one of them"
                raise service["networks"].refusal(message)
            return mode
        for key, member in joined.items():
            if key != DEFAULT_NETWORK:
                declaration(member.holding(key), self._section)
        # A stack has no `network_mode`, and joins Docker's network of that name instead.
        for key in joined or [DEFAULT_NETWORK]:
            if (name := _shared_name(key, self._section[key])) in DOCKERS_OWN:
                if len(joined) > 1:
                    message = f"a service on Docker's network {name} can be on no other; keep one"
                    raise service["networks"].refusal(message)
                return service["networks"].holding(name)
        return mode.holding("bridge")

    def _declare(self, key: str) -> None:
        if key in self._used:
            return
        network = self._section[key]
        check_keys(network, _NETWORK_KEYS, "labels")
        _check_driver(network)
        ipam = network["ipam"]
        if ipam["config"].items() or ipam["driver"].text("default") != "default":
            ignore(ipam, Topic.ADDRESS)
        for flag, usual in (("enable_ipv4", True), ("enable_ipv6", False)):
            if network[flag].flag(usual) != usual:
                ignore(network[flag], Topic.ADDRESS)
        name = _shared_name(key, network)
        keys = given(
            internal=network["internal"],
            external=_is_external(network),
            name=name and network["name"].holding(valid_name(name, dots=True)),
        )
        self._used[key] = network.holding(keys)

    def _member(self, name: str, key: str, member: Node) -> Node:
        check_keys(member, " ".join(("aliases", *_ADDRESS_KEYS)), _UNUSED_MEMBER_KEYS)
        for address in _ADDRESS_KEYS:
            ignore(member[address], Topic.ADDRESS)
        aliases = self._usable(name, member["aliases"].items(), [key])
        return member.holding({"aliases": member["aliases"].holding(aliases)})

    def _aliases(self, name: str) -> list[Node]:
        """Those that hold on every network of the service."""
        service = self._services[name]
        wanted = [service["container_name"], *self._roll.links_to(name)]
        # Any other host name still leads to the instance that has it.
        hostname = service["hostname"].text("")
        if is_name(hostname) and is_alias(hostname) and not self._roll.is_a_service(hostname):
            wanted.insert(1, service["hostname"])
        if is_alias(name):  # it may have been renamed
            wanted.append(service.holding(name))
        return self._usable(name, wanted, self._keys_of(name))

    def _usable(self, name: str, wanted: Iterable[Node], networks: list[str]) -> list[Node]:
        own, usable = self._roll.names[name], {}
        for alias in wanted:
            if (text := alias.text("")) in ("", own):
                continue
            is_anothers = text != name and self._roll.is_a_service(text)
            if is_alias(text) and not (is_anothers and {*networks} & {*self._keys_of(text)}):
                usable[text] = alias
            elif text != name:
                note(alias, Topic.ALIAS, text, f"use {own}")
        return list(usable.values())

    def _keys_of(self, name: str) -> list[str]:
        return list(self._services[name]["networks"].entries()) or [DEFAULT_NETWORK]


def _is_external(network: Node) -> bool:
    external = network["external"]
    return isinstance(external.value, dict) or external.flag()


def _shared_name(key: str, network: Node) -> str:
    """Empty for a network that is the app's own."""
    name, external = network["name"].text(""), network["external"]
    if isinstance(external.value, dict):
        check_keys(external, "name")
        older = external["name"].text("")
        if name and older and name != older:
            raise external["name"].refusal("differs from the network's `name`; keep one of them")
        name = name or older
    return name or (key if _is_external(network) else "")


def _check_driver(network: Node) -> None:
    if (driver := network["driver"].text("")) not in ("", "default", "bridge", "overlay"):
        fix = _DRIVER_FIXES.get(driver, "remove it, since every network here spans the hosts")
        raise network["driver"].refusal(f"{quoted(driver)} is not supported; {fix}")
    for option, value in network["driver_opts"].entries().items():
        if option in _RESTRICTIONS:
            harmless, fix = _RESTRICTIONS[option]
            if value.text("").lower() not in harmless:
                raise value.refusal(f"is not supported; remove it, and {fix}")
        elif option != "encrypted":
            ignore(value)
