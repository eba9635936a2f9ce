"""One file laid over another, or a service over the one that it extends, by Compose's rules."""

from serviced_sched.formats.compose.keys import NATIVE_KEYS
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.native.source import KeyPath

_NEVER_APPENDED = (("command",), ("entrypoint",), ("healthcheck", "test"))
_REPLACED_BY_KEY = ("environment", "labels", NATIVE_KEYS)


def merged(base: Node, over: Node, path: KeyPath = ()) -> Node:
    """Lists are joined. Their readers then let the last of two ports or mounts win."""
    within = path[2:] if path[:1] == ("services",) else ()
    if over.tag or within in _NEVER_APPENDED or (within[1:] and within[0] in _REPLACED_BY_KEY):
        return over
    if within == ("logging",) and _changes_driver(base, over):  # the options are the old driver's
        return over
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        keys = dict(base.value)
        for key, node in over.value.items():
            keys[key] = merged(keys[key], node, (*path, key)) if key in keys else node
        return over.holding(keys)
    if isinstance(base.value, list) and isinstance(over.value, list):
        return over.holding([*base.value, *over.value])
    return over if over else base


def _changes_driver(base: Node, over: Node) -> bool:
    old, new = base["driver"].text(""), over["driver"].text("")
    return bool(old and new) and old != new


def in_one_form(service: Node) -> Node:
    """Keys that have two forms get the one in which they can be merged."""
    for holder, key in (
        (service, "environment"),
        (service, "labels"),
        (service, "sysctls"),
        (service, "annotations"),
        (service["deploy"], "labels"),
    ):
        if isinstance((pairs := holder[key]).value, list):
            pairs.value = dict(map(_pair, pairs.items()))
    for names in (service["depends_on"], service["networks"]):
        if isinstance(names.value, list):
            names.value = {item.text(): item.holding({}) for item in names.items()}
    for key in ("env_file", "label_file", "tmpfs", "dns", "dns_search"):
        if (one := service[key]).is_text:
            one.value = [Node(one.value, one.file, one.parent, one.step)]
    if isinstance((hosts := service["extra_hosts"]).value, dict):
        hosts.value = [
            each.holding(f"{name}={each.text()}")
            for name, node in hosts.entries().items()
            for each in (node.items() if isinstance(node.value, list) else [node])
        ]
    return service


def _pair(item: Node) -> tuple[str, Node]:
    if isinstance(item.value, dict):
        raise item.refusal("write either `NAME: value` without the dash, or `- NAME=value`")
    name, equals, value = item.text().partition("=")
    return name, item.holding(value if equals else None)
