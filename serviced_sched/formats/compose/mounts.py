"""Volumes, bind mounts and device files."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from posixpath import normpath

from serviced_sched.formats.compose.keys import check_keys, declaration, ignore, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Notes, Topic
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.names import volume_name
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.units import parse_size

_WITHOUT_EFFECT = frozenset(
    {"z", "Z", "nocopy", "cached", "delegated", "consistent"}
    | {f"{r}{kind}" for r in ("", "r") for kind in ("shared", "slave", "private")}
)
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\|[A-Za-z]:/.*:/|\\")
_CDI_CARDS = re.compile(r"[\w.-]+/gpu=")


def last_by_target(entries: Iterable[Node]) -> list[Node]:
    """That is how an override file replaces one."""
    return list({normpath(entry["target"].text()): entry for entry in entries}.values())


def volumes(service: Node, name: str, declared: Node) -> Node:
    if service["volumes_from"].items():
        raise service["volumes_from"].refusal(
            "is not supported; mount a named volume in both services, and keep them on one host "
            "with `x-serviced-sched: {affinity: OTHER}`"
        )
    entries = last_by_target(map(_long_form, service["volumes"].items()))
    mounts = [_mount(entry, name, declared) for entry in entries]
    return service["volumes"].holding([mount for mount in mounts if mount])


def _long_form(entry: Node) -> Node:
    if not entry.is_text:
        if missing := [key for key in ("type", "target") if not entry[key]]:
            example = "{type: bind, source: ./data, target: /data}"
            raise entry.refusal(f"has no `{missing[0]}`; write it like {example}")
        return entry
    if _WINDOWS_PATH.match(text := entry.text()):
        raise entry.refusal(f"{quoted(text)} is a Windows path; write it like ./data or /srv/data")
    parts = text.split(":")
    if len(parts) > 3 or not all(parts):
        raise entry.refusal(f"{quoted(text)} is not a mount; write name:/path or ./path:/path:ro")
    if len(parts) == 1:
        return entry.holding({"type": "volume", "target": text})
    source, target, *rest = parts
    options = rest[0].split(",") if rest else []
    for option in options:
        if option in _WITHOUT_EFFECT:
            ignore(entry, value=option)
        elif option not in ("ro", "rw"):
            raise entry.refusal(f"{quoted(option)} is not a mount's option; write ro or rw")
    kind = "bind" if source.startswith(("/", ".", "~")) else "volume"
    keys = {"type": kind, "source": source, "target": target, "read_only": "ro" in options}
    return entry.holding(keys)


def _mount(entry: Node, service: str, declared: Node) -> Node | None:
    check_keys(entry, "type source target read_only volume bind tmpfs image", "consistency")
    check_keys(entry["bind"], "", "create_host_path propagation selinux recursive")
    check_keys(entry["volume"], "subpath", "nocopy labels")
    if subpath := entry["volume"]["subpath"]:
        raise subpath.refusal("is not supported; give that folder a volume of its own")
    source, target = entry["source"], normpath(entry["target"].text())
    keys = given(target=entry["target"].holding(target), read_only=entry["read_only"])
    match entry["type"].text():
        case "bind":
            keys["source"] = source.holding(_host_path(source, service))
        case "volume" if source.text(""):
            if "/" in source.text():
                raise source.refusal(f"{quoted(source.text())} is no name; start a path with ./")
            if folder := bound_folder(declaration(source, declared)):
                keys["source"] = folder.holding(_host_path(folder, service))
            else:
                keys["source"] = source.holding(volume_name(source.text()))
        case "volume":  # anonymous; under Compose it outlasts its container too
            keys |= {"source": volume_name(f"{service}{target}"), "per_instance": True}
        case "tmpfs":  # see `tmpfs_mounts`
            return None
        case other:
            raise entry["type"].refusal(
                f"{quoted(other)} is not supported; use volume, bind or tmpfs"
            )
    return entry.holding(keys)


def tmpfs_mounts(service: Node) -> dict[str, Node]:
    """By folder, in the short form."""
    mounts = service["tmpfs"].items()
    for entry in last_by_target(map(_long_form, service["volumes"].items())):
        if entry["type"].text() == "tmpfs":
            mounts.append(entry.holding(f"{entry['target'].text()}:{_tmpfs_options(entry)}"))
    return {normpath(mount.text().partition(":")[0]): mount for mount in mounts}


def _tmpfs_options(entry: Node) -> str:
    check_keys(entry["tmpfs"], "size mode")
    size, mode = entry["tmpfs"]["size"], entry["tmpfs"]["mode"]
    options = ["ro"] * entry["read_only"].flag()
    if size:
        options.append(f"size={size.checked(lambda: parse_size(size.text()))}")
    if mode:
        options.append(f"mode={mode.text().removeprefix('0o')}")
    return ",".join(options)


def bound_folder(volume: Node) -> Node | None:
    """The host's folder, if this top-level volume is only a name for one."""
    options = volume["driver_opts"]
    is_bind = {"bind", "rbind"} & set(options["o"].text("").replace(" ", "").split(","))
    is_local = volume["driver"].text("local") == "local"
    return options["device"] if is_bind and is_local and options["device"] else None


def _host_path(source: Node, service: str) -> str:
    path = normpath(source.local_path().absolute())
    if not source.text().startswith("/"):
        note(source, Topic.LOCAL_PATH, source.text(), service)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises where it may not look)
        note(source, Topic.MISSING_PATH, path, service)
    return path


def make_folders(notes: Notes, project: Path) -> None:
    """The project's own missing ones. A name with a suffix is most likely meant to be a file."""
    for path in map(Path, notes.items(Topic.MISSING_PATH)):
        if path.is_relative_to(normpath(project.absolute())) and not path.suffix:
            with suppress(OSError):  # the warning then still names it
                path.mkdir(parents=True, exist_ok=True)
                notes.withdraw(Topic.MISSING_PATH, str(path))


def note_shared(services: Iterable[Service], section: Node) -> None:
    """On two hosts, one name is two volumes, and neither service would notice."""
    users: dict[str, dict[str, Service]] = {}
    for service in services:
        for volume in service.task.volumes:
            if volume.type == "volume" and not volume.per_instance:
                users.setdefault(volume.source, {})[service.name] = service
    for name, sharing in users.items():
        roaming = [s for s in sharing.values() if not (s.affinity or s.instances == PER_HOST)]
        if len({service.host or service.key for service in roaming}) > 1:
            for user in sharing:
                note(section, Topic.SHARED, name, user)


def host_devices(entries: Node) -> Node:
    by_target: dict[str, Node] = {}
    for entry in entries.items():
        if not entry.is_text:
            check_keys(entry, "source target permissions")
            source = entry["source"].text()
            words = (source, entry["target"].text(source), entry["permissions"].text("rwm"))
            entry = entry.holding(":".join(words))
        if _CDI_CARDS.match(entry.text()):
            raise entry.refusal("the scheduler chooses the cards here; write `gpus: all` instead")
        paths = [part for part in entry.text().split(":") if part.startswith("/")]
        by_target[paths[-1] if paths else entry.text()] = entry
    return entries.holding(list(by_target.values()))
