"""Combines Compose files by Compose's rules: override files, `extends` and `include`."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from serviced_sched.formats.compose.interpolation import with_env_files
from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys
from serviced_sched.formats.compose.project import SECTIONS, TOP_LEVEL, parse_file
from serviced_sched.formats.compose.value_tree import File, Node
from serviced_sched.formats.native.source import KeyPath, quote
from serviced_sched.model import limits
from serviced_sched.model.errors import did_you_mean

_NEVER_APPENDED = (("command",), ("entrypoint",), ("healthcheck", "test"))
_REPLACED_BY_KEY = ("environment", "labels", NATIVE_KEYS)


def merge_files(files: Sequence[File], within: tuple[Path, ...] = ()) -> Node:
    """Returns the files as one tree. `within` lists the files whose `include` led to these."""
    return reduce(_merge, (_resolve_file(file, within) for file in files))


def _merge(base: Node, over: Node, path: KeyPath = ()) -> Node:
    """Merges `over` into `base`.

    Lists are joined. The code that reads ports and mounts later keeps the last of two duplicates.
    """
    within = path[2:] if path[:1] == ("services",) else ()
    if over.tag or within in _NEVER_APPENDED or (within[1:] and within[0] in _REPLACED_BY_KEY):
        return over
    # The old options belong to the old driver.
    if within == ("logging",) and _changes_driver(base, over):
        return over
    if isinstance(base.value, dict) and isinstance(over.value, dict):
        keys = dict(base.value)
        for key, node in over.value.items():
            keys[key] = _merge(keys[key], node, (*path, key)) if key in keys else node
        return over.with_value(keys)
    if isinstance(base.value, list) and isinstance(over.value, list):
        return over.with_value([*base.value, *over.value])
    return over if over else base


def _changes_driver(base: Node, over: Node) -> bool:
    old, new = base["driver"].text(""), over["driver"].text("")
    return bool(old and new) and old != new


def _normalize_service(service: Node) -> Node:
    """Converts each key that has two forms to the form in which it can be merged."""
    if (build := service["build"]).is_text:
        build.value = {"context": build.with_value(build.value)}
    if (ssh := build["ssh"]).is_text:
        ssh.value = [ssh.with_value(ssh.value)]
    for holder, key in (
        *((build, key) for key in ("args", "labels", "additional_contexts", "ssh")),
        (service, "environment"),
        (service, "labels"),
        (service, "sysctls"),
        (service, "annotations"),
        (service["deploy"], "labels"),
    ):
        if isinstance((pairs := holder[key]).value, list):
            pairs.value = dict(map(_split_pair, pairs.items()))
    for names in (service["depends_on"], service["networks"]):
        if isinstance(names.value, list):
            names.value = {item.text(): item.with_value({}) for item in names.items()}
    for key in ("env_file", "label_file", "tmpfs", "dns", "dns_search"):
        if (one := service[key]).is_text:
            one.value = [Node(one.value, one.file, one.parent, one.step)]
    for hosts in (service["extra_hosts"], build["extra_hosts"]):
        if isinstance(hosts.value, dict):
            hosts.value = [
                each.with_value(f"{name}={each.text()}")
                for name, node in hosts.entries().items()
                for each in (node.items() if isinstance(node.value, list) else [node])
            ]
    return service


def _split_pair(item: Node) -> tuple[str, Node]:
    if isinstance(item.value, dict):
        raise item.error("write either `NAME: value` without the dash, or `- NAME=value`")
    name, equals, value = item.text().partition("=")
    return name, item.with_value(value if equals else None)


def _resolve_file(file: File, within: tuple[Path, ...]) -> Node:
    """Returns a file's tree, with its `extends` and `include` resolved."""
    root = file.root()
    check_keys(root, TOP_LEVEL, "models", hint=lambda key: _hint_if_service(root[key]))
    if root[NATIVE_KEYS]:
        raise root[NATIVE_KEYS].error(
            "belongs in a service or a volume; move it there, or into a definition file"
        )
    resolver = _ExtendsResolver()
    services = root["services"]
    if isinstance(services.value, dict):
        for name, service in services.value.items():
            if service and not isinstance(service.value, dict):
                raise service.error(f"is not a service; indent `{name}:` below a service's name")
        services.value = {name: resolver.service(services, name) for name in services.value}
    included = [_read_include(entry, within) for entry in root["include"].items()]
    if not included:
        return root
    sections = {key: root[key].with_value(_combine_included(included, key)) for key in SECTIONS}
    return _merge(root.with_value(sections), root)


def _hint_if_service(node: Node) -> str:
    is_service = isinstance(node.value, dict) and (node["image"] or node["build"])
    return "; indent it below `services:`" if is_service else ""


def _read_include(entry: Node, within: tuple[Path, ...]) -> Node:
    entry = entry.with_value({"path": entry}) if entry.is_text else entry
    check_keys(entry, "path project_directory env_file")
    paths = [_existing_path(path) for path in _as_list(entry["path"])]
    if not paths:
        raise entry.error("names no file; give its `path`")
    if any(path.resolve() in within for path in paths):
        raise entry.error("includes itself, through this line; remove one `include`")
    limits.DEPTH.check(len(within) + 1, entry.where)
    chosen = entry["project_directory"]
    folder = chosen.local_path() if chosen else paths[0].parent
    env_files = [_existing_path(path) for path in _as_list(entry["env_file"])]
    variables = with_env_files(entry.file.variables, folder, env_files)
    files = [File(parse_file(path, variables.allowance), folder, variables) for path in paths]
    return merge_files(files, (*within, *(path.resolve() for path in paths)))


def _combine_included(roots: Sequence[Node], section: str) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for root in roots:
        for name, node in root[section].entries().items():
            if name in found and found[name].plain() != node.plain():
                first = found[name].file.source.origin(found[name].path)
                raise node.error(f"is also included from {first}; rename or remove one")
            found.setdefault(name, node)
    return found


def _as_list(node: Node) -> list[Node]:
    return [node] if node.is_text else node.items()


def _existing_path(node: Node) -> Path:
    if "://" in node.text() or node.text().startswith("git@"):
        raise node.error("only local files are read; fetch it, and give its path")
    if not (path := node.local_path()).is_file():
        raise node.error(f"there is no file {path}; check the path")
    return path


class _ExtendsResolver:
    """Resolves `extends` for the services of one file. It reads each other file only once."""

    def __init__(self) -> None:
        self._files: dict[Path, Node] = {}
        self._done: dict[Node, Node] = {}

    def service(self, services: Node, name: str, chain: tuple[Node, ...] = ()) -> Node:
        service = services[name]
        if service not in self._done:
            self._done[service] = self._resolve(_normalize_service(service), services, chain)
        return self._done[service]

    def _resolve(self, service: Node, services: Node, chain: tuple[Node, ...]) -> Node:
        if not (link := service["extends"]):
            return service
        if service in chain:
            raise link.error("leads back to this service; remove one `extends`")
        limits.DEPTH.check(len(chain) + 1, link.where)
        link = link.with_value({"service": link}) if link.is_text else link
        check_keys(link, "service file")
        if link["file"]:
            services = self._read_services(link["file"])
        if not services[name := link["service"].text()]:
            hint = did_you_mean(name, services.entries()) or "; give the `file` that has it"
            raise link.error(f"{services.file.source.name} has no service {quote(name)}{hint}")
        base = self.service(services, name, (*chain, service))
        # A tag on the whole service applies to the earlier files, not to the service that it
        # extends.
        result = _merge(base.count_reuse(), service.with_value(service.value), ("services", name))
        result.tag = service.tag
        return result

    def _read_services(self, name: Node) -> Node:
        path, variables = _existing_path(name), name.file.variables
        if (key := path.resolve()) not in self._files:
            file = File(parse_file(path, variables.allowance), path.parent, variables)
            self._files[key] = file.root()["services"]
        return self._files[key]
