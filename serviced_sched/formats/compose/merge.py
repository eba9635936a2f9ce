"""One file laid over another, or a service over the one that it extends, by Compose's rules.

Several files made into one, with `extends` and `include` carried out.
"""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from serviced_sched.formats.compose.interpolation import with_env_files
from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys
from serviced_sched.formats.compose.nodes import File, Node
from serviced_sched.formats.compose.project import SECTIONS, TOP_LEVEL, parse_file
from serviced_sched.formats.native.source import KeyPath, quoted
from serviced_sched.model import limits
from serviced_sched.model.errors import did_you_mean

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


def assembled(files: Sequence[File], within: tuple[Path, ...] = ()) -> Node:
    """`within` lists the files whose `include` led here."""
    return reduce(merged, (_whole(file, within) for file in files))


def _whole(file: File, within: tuple[Path, ...]) -> Node:
    root = file.root()
    check_keys(root, TOP_LEVEL, "models", hint=lambda key: _if_service(root[key]))
    if root[NATIVE_KEYS]:
        raise root[NATIVE_KEYS].refusal(
            "belongs in a service or a volume; move it there, or into a definition file"
        )
    extender = _Extender()
    services = root["services"]
    if isinstance(services.value, dict):
        for name, service in services.value.items():
            if service and not isinstance(service.value, dict):
                raise service.refusal(f"is not a service; indent `{name}:` below a service's name")
        services.value = {name: extender.service(services, name) for name in services.value}
    included = [_included(entry, within) for entry in root["include"].items()]
    if not included:
        return root
    sections = {key: root[key].holding(_gathered(included, key)) for key in SECTIONS}
    return merged(root.holding(sections), root)


def _if_service(node: Node) -> str:
    is_service = isinstance(node.value, dict) and (node["image"] or node["build"])
    return "; indent it below `services:`" if is_service else ""


def _included(entry: Node, within: tuple[Path, ...]) -> Node:
    entry = entry.holding({"path": entry}) if entry.is_text else entry
    check_keys(entry, "path project_directory env_file")
    paths = [_existing(path) for path in _one_or_more(entry["path"])]
    if not paths:
        raise entry.refusal("names no file; give its `path`")
    if any(path.resolve() in within for path in paths):
        raise entry.refusal("includes itself, through this line; remove one `include`")
    limits.DEPTH.check(len(within) + 1, entry.where)
    chosen = entry["project_directory"]
    folder = chosen.local_path() if chosen else paths[0].parent
    env_files = [_existing(path) for path in _one_or_more(entry["env_file"])]
    variables = with_env_files(entry.file.variables, folder, env_files)
    files = [File(parse_file(path, variables.allowance), folder, variables) for path in paths]
    return assembled(files, (*within, *(path.resolve() for path in paths)))


def _gathered(roots: Sequence[Node], section: str) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for root in roots:
        for name, node in root[section].entries().items():
            if name in found and found[name].plain() != node.plain():
                first = found[name].file.source.origin(found[name].path)
                raise node.refusal(f"is also included from {first}; rename or remove one")
            found.setdefault(name, node)
    return found


def _one_or_more(node: Node) -> list[Node]:
    return [node] if node.is_text else node.items()


def _existing(node: Node) -> Path:
    if "://" in node.text() or node.text().startswith("git@"):
        raise node.refusal("only local files are read; fetch it, and give its path")
    if not (path := node.local_path()).is_file():
        raise node.refusal(f"there is no file {path}; check the path")
    return path


class _Extender:
    """For one file's services. It reads each file that they name once."""

    def __init__(self) -> None:
        self._files: dict[Path, Node] = {}
        self._done: dict[Node, Node] = {}

    def service(self, services: Node, name: str, chain: tuple[Node, ...] = ()) -> Node:
        own = services[name]
        if own not in self._done:
            self._done[own] = self._extended(in_one_form(own), services, chain)
        return self._done[own]

    def _extended(self, own: Node, services: Node, chain: tuple[Node, ...]) -> Node:
        if not (link := own["extends"]):
            return own
        if own in chain:
            raise link.refusal("leads back to this service; remove one `extends`")
        limits.DEPTH.check(len(chain) + 1, link.where)
        link = link.holding({"service": link}) if link.is_text else link
        check_keys(link, "service file")
        if link["file"]:
            services = self._services_of(link["file"])
        if not services[name := link["service"].text()]:
            hint = did_you_mean(name, services.entries()) or "; give the `file` that has it"
            raise link.refusal(f"{services.file.source.name} has no service {quoted(name)}{hint}")
        base = self.service(services, name, (*chain, own))
        # A tag on the whole service is meant for the files before this one.
        whole = merged(base.repeated(), own.holding(own.value), ("services", name))
        whole.tag = own.tag
        return whole

    def _services_of(self, name: Node) -> Node:
        path, variables = _existing(name), name.file.variables
        if (key := path.resolve()) not in self._files:
            file = File(parse_file(path, variables.allowance), path.parent, variables)
            self._files[key] = file.root()["services"]
        return self._files[key]
